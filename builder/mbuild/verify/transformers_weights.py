"""Gives transformers the dequantized weights that it cannot work out for itself."""

from typing import Any

import torch
from torch import Tensor, nn

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.inventory import take_inventory
from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.tensors import read_tensor
from mbuild.models.declared import declared_modules
from mbuild.models.linear import Linear
from mbuild.verify.dequantize import dequantize, read_module
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import VisionSpec

# Rounding to int4 moves a matrix by about 10%, and rows in the wrong order move it by over 100%.
_ROUNDING_LIMIT = 0.25


def dequantized_state(location: Location, vision: VisionSpec | None) -> dict[str, Tensor]:
    """Returns a checkpoint's tensors by their stored names, as mbuild's readers dequantize them."""
    config = HUGGING_FACE.read_config(location.folder / HUGGING_FACE.config_file)
    state, quantized = {}, set()
    for parts in take_inventory(location, config, vision).modules.values():
        for part in (part for part in parts if part.quantized):
            quantized.add(module := part.weight.name.rpartition(".")[0])
            state[f"{module}.weight"] = part.weight.dequantized(0, part.weight.outputs)
            if part.bias:
                state[f"{module}.bias"] = read_tensor(part.bias)
    return state | {
        name: read_tensor(tensor)
        for name, tensor in (location.tensors or {}).items()
        if name.rpartition(".")[0] not in quantized
    }


def round_as_the_engine(model: Any, checkpoint: Checkpoint) -> None:
    """Replaces the model's weights with what `--quantize` made of them, if those are near."""
    spec, modules = checkpoint.spec, declared_modules(checkpoint.spec)
    for module, format_name in spec.weight_formats.items():
        if format_name == "bf16":
            continue
        linear = modules[module]
        assert isinstance(linear, Linear)
        stacked = dequantize(module, linear, read_module(checkpoint, module))
        weights = torch.split(stacked, linear.outputs)
        for name, ours in zip(HUGGING_FACE.stored_modules(module), weights, strict=True):
            theirs = model.lm_head if module == "head" else model.get_decoder().get_submodule(name)
            distance, size = torch.dist(ours, theirs.weight.data), theirs.weight.data.norm()
            if not distance <= _ROUNDING_LIMIT * size + 1e-6:
                raise MbuildError(
                    f"{name} differs from transformers' own by {distance / size:.0%} once it is "
                    f"quantized, where the limit is {_ROUNDING_LIMIT:.0%}"
                )
            theirs.weight = nn.Parameter(ours)
    if spec.tied_head:
        model.lm_head.weight = model.get_input_embeddings().weight
