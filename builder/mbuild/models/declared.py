"""The weights that the modules declare: the one source of their names, shapes and types."""

import torch
from torch import Tensor, nn

from mbuild.models.blocks import Norm
from mbuild.models.decoder import Head, Layer, Stem
from mbuild.models.encoder import PREFIX, PatchStem, Projector, tower_layer
from mbuild.models.linear import Gemm, LatentUp, Linear
from mbuild_plugins.panels import PAIRS, Layout
from mbuild_runtime.format.spec import DecoderSpec


def declared_weights(spec: DecoderSpec) -> dict[str, Tensor]:
    """Returns every weight of the engine by name, as a meta tensor."""
    weights = {
        prefix + name: weight
        for prefix, part in _parts(spec)
        for name, weight in part.named_buffers()
    }
    if spec.tied_head:
        return {name: weight for name, weight in weights.items() if not name.startswith("head.")}
    return weights


def declared_modules(spec: DecoderSpec) -> dict[str, Linear | Norm]:
    """Returns the modules whose weights come from a checkpoint, a tied head included, by name."""
    return {
        prefix + name: module
        for prefix, part in _parts(spec)
        for name, module in part.named_modules()
        if isinstance(module, Linear | Norm)
    }


def declared_gemms(spec: DecoderSpec) -> list[tuple[str, Linear, Gemm]]:
    """Returns each weight matrix's GEMM, after its module's name and that module."""
    return [
        (name, module, gemm)
        for name, module in declared_modules(spec).items()
        if isinstance(module, Linear) and not (spec.tied_head and name == "head")
        for gemm in module.gemms
    ]


def weights_in_panels(spec: DecoderSpec) -> dict[str, Layout]:
    """Returns the layout of each weight that is stored in panels, by its name."""
    absorbed = {
        f"{name}.{own}": PAIRS
        for name, module in declared_modules(spec).items()
        if isinstance(module, LatentUp)
        for own, _ in module.named_buffers()
    }
    return absorbed | {
        f"{name}.{gemm.tensor_names[role]}": layout
        for name, _, gemm in declared_gemms(spec)
        for role, layout in gemm.format.gemm.in_panels.items()
    }


def weight_bytes(spec: DecoderSpec) -> int:
    return sum(weight.nbytes for weight in declared_weights(spec).values())


def _parts(spec: DecoderSpec) -> list[tuple[str, nn.Module]]:
    """Returns the model's top-level modules, each with the prefix of its weights' names."""
    with torch.device("meta"):
        kinds = {kind: Layer(spec, kind) for kind in set(spec.layers)}
        parts: list[tuple[str, nn.Module]] = [("", Stem(spec))]
        parts += [(f"layers.{n}.", kinds[kind]) for n, kind in enumerate(spec.layers)]
        parts.append(("", Head(spec)))
        if vision := spec.vision:
            layer = tower_layer(vision)
            parts.append((PREFIX, PatchStem(vision)))
            parts += [(f"{PREFIX}layers.{n}.", layer) for n in range(vision.layers)]
            parts.append((PREFIX, Projector(vision, spec.hidden_size)))
    return parts
