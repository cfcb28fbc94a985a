"""Applies an adapter to a transformers model, sharing no code with mbuild's own merging."""

import re
import warnings
from typing import Any

import torch

from mbuild.lora.adapter import Adapter
from mbuild_runtime.errors import MbuildError

_NATIVE_MODULE = re.compile(r"(layers\.\d+)\.(?:attention|feed_forward)\.(w\w)\.lora_A\.weight")
_HUGGING_FACE_NAMES = {
    **{f"w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "w1": "mlp.gate_proj",
    "w2": "mlp.down_proj",
    "w3": "mlp.up_proj",
}


def apply_adapter(model: Any, adapter: Adapter, vocabulary: int) -> Any:
    """Returns the fine-tuned model, which has `vocabulary` tokens."""
    if vocabulary != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return _with_peft(model, adapter) if adapter.is_peft else _with_mistrals(model, adapter)


def _with_peft(model: Any, adapter: Adapter) -> Any:
    """The adapter is left unmerged, as it was in training."""
    try:
        import peft
    except ImportError:
        raise MbuildError("peft is not installed: pip install '.[all]' adds it") from None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, str(adapter.folder)).float().eval()
    except (ValueError, RuntimeError, UserWarning) as error:
        raise MbuildError(f"peft cannot load {adapter.source.model}: {str(error)[:500]}") from None


def _with_mistrals(model: Any, adapter: Adapter) -> Any:
    """peft cannot read mistral-finetune's adapters, so this adds them as mistral-inference does."""
    from safetensors.torch import load_file

    tensors, decoder = load_file(adapter.weights), model.get_decoder()
    for found in filter(None, map(_NATIVE_MODULE.fullmatch, list(tensors))):
        a, b = (tensors.pop(found[0].replace("lora_A", name)) for name in ("lora_A", "lora_B"))
        if found[2] in ("wq", "wk"):  # Hugging Face's conversion separates RoPE's pairs
            pairs = decoder.get_submodule(f"{found[1]}.self_attn").head_dim // 2
            b = b.view(-1, pairs, 2, b.shape[1]).transpose(1, 2).flatten(0, 2)
        with torch.no_grad():
            weight = decoder.get_submodule(f"{found[1]}.{_HUGGING_FACE_NAMES[found[2]]}").weight
            weight += adapter.settings.alpha * b.float() @ a.float()
    if tensors:
        raise MbuildError(
            "--against transformers takes a mistral-finetune adapter only for the decoder's "
            f"layers, and {adapter.weights} holds {min(tensors)}"
        )
    return model
