"""Gives transformers the dequantized weights that it cannot work out for itself."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.config import Config
from mbuild.checkpoints.inventory import take_inventory
from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.tensors import read_tensor
from mbuild.models.declared import declared_modules
from mbuild.models.linear import Linear, holds_experts
from mbuild.verify.dequantize import dequantize, dequantize_expert, read_module
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import VisionSpec

# Rounding to int4 moves a matrix by about 10%, and rows in the wrong order move it by over 100%.
_ROUNDING_LIMIT = 0.25
_STACKS = {"experts_gate_up": "experts.gate_up_proj", "experts_down": "experts.down_proj"}
_WHOLE_STACK = re.compile(r"\.experts\.(gate_up|down)_proj$")
_MIXTRALS_EXPERT = re.compile(r"\.w\d\.(weight|weight_scale_inv|activation_scale)$")


def needs_our_experts(location: Location) -> bool:
    """Returns whether transformers would misread the checkpoint's experts.

    It reads unquantized stacks, and Mixtral's separate experts, in FP8 too. It would leave out the
    scales of a quantized stack, with no error.
    """
    names = (name for name in location.tensors or () if ".experts." in name)
    return not all(_WHOLE_STACK.search(name) or _MIXTRALS_EXPERT.search(name) for name in names)


def dequantized_state(
    location: Location, config: Config, vision: VisionSpec | None
) -> dict[str, Tensor]:
    """Returns a checkpoint's tensors by their stored names, as mbuild's readers dequantize them."""
    state, quantized = {}, set()
    for name, parts in take_inventory(location, config, vision).modules.items():
        if config.spec.experts and holds_experts(name):
            layer, own_name = parts[0].weight.name.partition(".experts.")[0], name.split(".")[-1]
            weights = [part.weight.dequantized(0, part.weight.outputs) for part in parts]
            shape = config.spec.experts.count, -1, weights[0].shape[1]
            state[f"{layer}.{_STACKS[own_name]}"] = torch.cat(weights).float().view(shape)
            continue
        for part in (part for part in parts if part.quantized):
            quantized.add(module := part.weight.name.rpartition(".")[0])
            state[f"{module}.weight"] = part.weight.dequantized(0, part.weight.outputs)
            if part.bias:
                state[f"{module}.bias"] = read_tensor(part.bias)
    return state | {
        name: read_tensor(tensor)
        for name, tensor in (location.tensors or {}).items()
        if name.rpartition(".")[0] not in quantized and ".experts." not in name
    }


def round_as_the_engine(model: Any, checkpoint: Checkpoint) -> None:
    """Replaces the model's weights with what `--quantize` made of them, if those are near."""
    spec, modules = checkpoint.spec, declared_modules(checkpoint.spec)
    for module, format_name in spec.weight_formats.items():
        if format_name == "bf16":
            continue
        linear = modules[module]
        assert isinstance(linear, Linear)
        if holds_experts(module):
            layer, _, own_name = module.rpartition(".")
            name = f"{layer}.mlp.{_STACKS[own_name]}"
            for n, theirs in enumerate(model.get_decoder().get_parameter(name).data):
                ours = dequantize_expert(checkpoint, module, linear, n)
                theirs.copy_(_checked(f"{name}[{n}]", ours, theirs))
            continue
        stacked = dequantize(module, linear, read_module(checkpoint, module))
        weights = torch.split(stacked, linear.outputs)
        for name, ours in zip(HUGGING_FACE.stored_modules(module), weights, strict=True):
            theirs = model.lm_head if module == "head" else model.get_decoder().get_submodule(name)
            theirs.weight = nn.Parameter(_checked(name, ours, theirs.weight.data))
    if spec.tied_head:
        model.lm_head.weight = model.get_input_embeddings().weight


def _checked(name: str, ours: Tensor, theirs: Tensor) -> Tensor:
    distance, size = torch.dist(ours, theirs), torch.linalg.vector_norm(theirs)
    if not distance <= _ROUNDING_LIMIT * size + 1e-6:
        raise MbuildError(
            f"{name} differs from transformers' own by {distance / size:.0%} once it is "
            f"quantized, where the limit is {_ROUNDING_LIMIT:.0%}"
        )
    return ours
