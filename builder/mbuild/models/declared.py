"""The weights that the modules declare."""

import torch
from torch import Tensor, nn

from mbuild.models.decoder import Head, Layer, Stem
from mbuild.models.encoder import PREFIX, PatchStem, Projector, tower_layer
from mbuild_runtime.format.spec import DecoderSpec


def declared_weights(spec: DecoderSpec) -> dict[str, Tensor]:
    """Every weight of the engine by name, as a meta tensor."""
    with torch.device("meta"):
        weights = _named(Stem(spec), [Layer(spec, layer) for layer in spec.layers], Head(spec))
        if vision := spec.vision:
            tower: list[nn.Module] = [tower_layer(vision)] * vision.layers
            named = _named(PatchStem(vision), tower, Projector(vision, spec.hidden_size))
            weights |= {PREFIX + name: weight for name, weight in named.items()}
    if spec.tied_head:
        del weights["head.weight"]
    return weights


def weight_bytes(spec: DecoderSpec) -> int:
    return sum(weight.nbytes for weight in declared_weights(spec).values())


def _named(first: nn.Module, layers: list[nn.Module], last: nn.Module) -> dict[str, Tensor]:
    modules = [("", first), *((f"layers.{n}", layer) for n, layer in enumerate(layers)), ("", last)]
    return dict(pair for prefix, module in modules for pair in module.named_buffers(prefix))
