"""Seeded checkpoints with a published config's structure and small sizes."""

import copy
import json
import re
from functools import cached_property
from pathlib import Path

import torch
import transformers

CONFIGS = Path(__file__).parents[1] / "configs"
FAMILIES = {
    "small-3.1": "Mistral-Small-3.1-24B-Instruct-2503",
    "small-3.1-fp8": "Mistral-Small-3.1-24B-Instruct-2503-FP8-dynamic",
    "ministral-8b": "Ministral-8B-Instruct-2410",
    "ministral-3": "Ministral-3-3B-Instruct-2512",
    "devstral-small-2": "Devstral-Small-2-24B-Instruct-2512",
    "devstral-2": "Devstral-2-123B-Instruct-2512",
    "pixtral": "Pixtral-12B-2409",
    "mistral-7b-v0.1": "Mistral-7B-Instruct-v0.1",
    "mistral-7b-v0.2": "Mistral-7B-Instruct-v0.2",
    "mistral-7b-v0.3": "Mistral-7B-Instruct-v0.3",
    "codestral": "Codestral-22B-v0.1",
    "large-2": "Mistral-Large-Instruct-2411",
    "pixtral-large": "Pixtral-Large-Instruct-2411",
    "mixtral": "Mixtral-8x7B-Instruct-v0.1",
    "mixtral-8x22b": "Mixtral-8x22B-Instruct-v0.1",
    "small-4": "Mistral-Small-4-119B-2603",
    "medium-3.5": "Mistral-Medium-3.5-128B",
    "draft": "Mistral-Small-3.1-DRAFT-0.5B",
    "llama": "SmolLM2-135M-Instruct",
}
WINDOW, YARN_LENGTH, VOCABULARY = 24, 32, 512

# Each config.json key has its params.json name and its size. Hidden / heads is 20, so a reader that
# ignores head_dim goes wrong.
_SIZES = {
    "hidden_size": ("dim", 80),
    "intermediate_size": ("hidden_dim", 168),
    "num_hidden_layers": ("n_layers", 4),
    "num_attention_heads": ("n_heads", 4),
    "num_key_value_heads": ("n_kv_heads", 2),
    "head_dim": ("head_dim", 16),
    "vocab_size": ("vocab_size", VOCABULARY),
    "max_position_embeddings": ("max_position_embeddings", 2048),
}
_VISION_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}

transformers.logging.disable_progress_bar()


def published(family, file="config.json"):
    return json.loads((CONFIGS / FAMILIES[family] / file).read_text())


def text_of(config):
    return config.get("text_config", config)


class Miniature:
    """A small seeded model. `config` and `params` are the published files, with small sizes.

    `model` is the transformers model in float32, with weights that BF16 holds exactly.
    """

    def __init__(self, family, **sizes):
        self.family = family
        self.sizes = {key: size for key, (_, size) in _SIZES.items()} | sizes
        self.config = published(family)
        text = text_of(self.config)
        text.update(self.sizes)
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
        if text.get("sliding_window") and text.get("use_sliding_window", True):
            text["sliding_window"] = WINDOW
        if "factor" in text.get("rope_parameters", {}):
            rope = text["rope_parameters"]
            rope["original_max_position_embeddings"] = YARN_LENGTH
            text["max_position_embeddings"] = int(YARN_LENGTH * rope["factor"])
        if "vision_config" in self.config:
            self.config["vision_config"].update(_VISION_SIZES, head_dim=16)

    def _published_params(self):
        return published(self.family, "params.json")

    @cached_property
    def params(self):
        params = self._published_params()
        params.update({native: text_of(self.config)[key] for key, (native, _) in _SIZES.items()})
        if isinstance(windows := params.get("sliding_window"), list):
            params["sliding_window"] = [window and WINDOW for window in windows]
        elif windows:
            params["sliding_window"] = WINDOW
        for block in ("yarn", "llama_4_scaling"):
            if block in params:
                params[block]["original_max_position_embeddings"] = YARN_LENGTH
        if "vision_encoder" in params:
            params["vision_encoder"].update(_VISION_SIZES)
        return params

    @cached_property
    def model(self):
        model = self.build(self.config)
        generator = torch.Generator().manual_seed(0)
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                values = 0.5 * noise if name.endswith("bias") else 1 + 0.2 * noise
            else:
                values = noise * _gain(name) / weight.shape[2 if weight.ndim == 3 else 1] ** 0.5
            weight.data = values.bfloat16().float()
        return model

    def altered(self, **changes):
        """Returns the same weights under a wrong config, as a control that must fail parity."""
        config = copy.deepcopy(self.config)
        for key, value in changes.items():
            rope = text_of(config).get("rope_parameters", {})
            (rope if key in rope else text_of(config))[key] = value
        model = self.build(config)
        model.load_state_dict(self.model.state_dict())
        return model

    @staticmethod
    def build(config):
        config = {k: v for k, v in copy.deepcopy(config).items() if k != "quantization_config"}
        config["tie_word_embeddings"] = text_of(config).get("tie_word_embeddings", False)
        kind = config.pop("model_type")
        if kind == "mistral" and "layer_types" in config:
            kind = "ministral"  # as AutoConfig reroutes such a file
        auto = loader(config)
        return auto.from_config(transformers.AutoConfig.for_model(kind, **config)).float().eval()


def loader(config):
    if "text_config" in config or "kv_lora_rank" in config:  # Mistral4ForCausalLM is listed there
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _gain(name):
    """At the default scale attention is almost uniform, and a wrong window or RoPE would pass."""
    if "embed_tokens" in name or "lm_head" in name:
        return 2.5
    if "vision_tower" in name or "projector" in name:
        return 1.0
    if "experts." in name or name.endswith(("gate.weight", "kv_b_proj.weight")):
        return 0.8
    return 1.4 if re.search("(q|k|q_b|kv_a)_proj", name) else 0.5
