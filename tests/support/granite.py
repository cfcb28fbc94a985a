"""Real weights for the experts: IBM's smallest Granite mixture, written as a Mixtral checkpoint.

Granite is Mixtral with four constant multipliers, and each of them folds into a weight.
"""

import json
import re
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from support.real_models import COMMITS, GRANITE


def save_granite_as_mixtral(folder):
    wanted = ["*.json", "model.safetensors"]
    source = Path(snapshot_download(GRANITE, revision=COMMITS[GRANITE], allow_patterns=wanted))
    config = json.loads((source / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    factors = {
        "embed_tokens": config.pop("embedding_multiplier"),
        "q_proj": config.pop("attention_multiplier") * head_dim**0.5,
        "o_proj|output_linear": config.pop("residual_multiplier"),
        "lm_head": 1 / config.pop("logits_scaling"),
    }
    stored, tensors = load_file(source / "model.safetensors"), {}
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
    for name, weight in stored.items():
        factor = next((each for part, each in factors.items() if re.search(part, name)), None)
        tensors |= _renamed(name, weight * factor if factor else weight)

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    return folder


def _renamed(name, weight):
    """Granite stacks a layer's experts, with each one's gate before its up."""
    if not (found := re.fullmatch(r"(.*)\.(input|output)_linear\.weight", name)):
        return {name.replace("router.layer", "gate"): weight}
    projections = ["w1", "w3"] if found[2] == "input" else ["w2"]
    return {
        f"{found[1]}.experts.{n}.{projection}.weight": rows
        for n, expert in enumerate(weight)
        for projection, rows in zip(projections, expert.chunk(len(projections)), strict=True)
    }
