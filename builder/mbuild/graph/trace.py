"""Exports the decoder and the encoder to standard ONNX, with no weights and no GPU.

Both graphs compute in float32, with no cache, and take each weight as models/ declares it. An op
that is not standard gets its function body from functions.py. The decoder computes one sequence:

    tokens            int32   [tokens]              IMAGE_TOKEN + i takes image embedding i
    image_embeddings  float32 [tokens, hidden]      only where there is an encoder
    positions         int32   [tokens]
    sample_rows       int32   [samples]             the rows whose logits are wanted
 -> logits            float32 [samples, vocabulary]

The encoder computes one image, whose patches come cell by cell:

    pixels            float32 [patches, 3 * patch_size ** 2]   by channel, then row, then column
    coordinates       float32 [patches, 2]                     each patch's row and column
 -> embeddings        float32 [cells, the decoder's hidden]

The residual stream is named `hidden.N` where it enters layer N, and once more after the last.
"""

from dataclasses import dataclass

import onnx
import torch
from torch import nn

from mbuild.graph.export import example_input, export_module
from mbuild.graph.retype import retype
from mbuild.models.decoder import Expert, Head, Layer, Stem
from mbuild.models.encoder import PREFIX, PatchStem, Projector, tower_layer
from mbuild.models.linear import IN_STANDARD_OPS
from mbuild_plugins.schemas import SAMPLES, TOKENS
from mbuild_runtime.format.spec import DecoderSpec, LayerSpec, VisionSpec


def hidden_name(layer: int) -> str:
    return f"hidden.{layer}"


@dataclass(frozen=True)
class Part:
    """One use of an exported module. It runs alone, and the parts in order are the model."""

    name: str
    model: onnx.ModelProto
    names: dict[str, str]
    """The whole graph's names for the model's inputs and outputs."""


def trace_parts(spec: DecoderSpec, *, retyping: bool = True) -> list[Part]:
    """Traces the decoder. An export takes seconds, so each kind of layer is exported only once.

    With `retyping`, layers that differ only in their weight formats may share one export.
    """
    stand_ins = {kind: _as_exported(kind) if retyping else kind for kind in spec.layers}
    with torch.device("meta"):
        stem, head = Stem(spec), Head(spec)
        kinds = {kind: Layer(spec, kind) for kind in stand_ins}
        exported = {kind: Layer(spec, kind) for kind in dict.fromkeys(stand_ins.values())}
        tokens, positions = example_input(TOKENS), example_input(TOKENS)
        hidden, rotary = (
            example_input(TOKENS, spec.hidden_size),
            example_input(TOKENS, spec.rotary_dim),
        )
        sample_rows = example_input(SAMPLES)

    images = {"image_embeddings": hidden} if spec.vision else {}
    model = export_module(
        stem, {"tokens": tokens, "positions": positions, **images}, ["output", "rotary"]
    )
    parts = [_part("stem", model, {"output": hidden_name(0)})]

    inputs = {"hidden": hidden, "rotary": rotary, "positions": positions}
    models = {kind: export_module(layer, inputs, ["output"]) for kind, layer in exported.items()}
    for kind in kinds.keys() - models.keys():
        models[kind] = retype(models[stand_ins[kind]], kinds[kind])
    for n, kind in enumerate(spec.layers):
        parts.append(_layer_part(n, models[kind], _prefixed(f"layers.{n}.", kinds[kind])))

    model = export_module(head, {"hidden": hidden, "sample_rows": sample_rows}, ["logits"])
    names = {"hidden": hidden_name(len(spec.layers))}
    if spec.tied_head:
        names |= {f"head.{name}": f"embedding.{name}" for name, _ in head.head.named_buffers()}
    return [*parts, _part("head", model, names)]


def _as_exported(layer: LayerSpec) -> LayerSpec:
    """A layer is exported in BF16 and then retyped, unless it is all in one standard format.

    In latent attention two GEMMs have one input, and their patterns would share its FP8 rounding.
    """
    first, *others = set(layer.weight_formats.values())
    as_it_is = first in IN_STANDARD_OPS and not others and layer.qkv and layer.gate_up
    return layer if as_it_is else layer.with_formats(lambda _: "bf16")


def trace_expert(hidden_size: int, size: int, format_name: str) -> Part:
    """Traces one expert, so that `verify` can run a layer's experts one at a time."""
    with torch.device("meta"):
        expert, x = Expert(hidden_size, size, format_name), example_input(TOKENS, hidden_size)
    return _part("expert", export_module(expert, {"x": x}, ["output"]), {})


def trace_encoder_parts(vision: VisionSpec, outputs: int) -> list[Part]:
    """Traces the image encoder. `outputs` is the decoder's hidden size."""
    with torch.device("meta"):
        stem, layer, projector = PatchStem(vision), tower_layer(vision), Projector(vision, outputs)
        pixels, coordinates = example_input(TOKENS, vision.patch_values), example_input(TOKENS, 2)
        hidden, rotary = (
            example_input(TOKENS, vision.hidden_size),
            example_input(TOKENS, vision.head_dim),
        )
        cells = example_input(TOKENS, vision.hidden_size, vision.cell_patches)

    model = export_module(
        stem, {"pixels": pixels, "coordinates": coordinates}, ["output", "rotary"]
    )
    parts = [_part("stem", model, _prefixed(PREFIX, stem) | {"output": hidden_name(0)})]
    model = export_module(layer, {"hidden": hidden, "rotary": rotary}, ["output"])
    for n in range(vision.layers):
        parts.append(_layer_part(n, model, _prefixed(f"{PREFIX}layers.{n}.", layer)))
    model = export_module(projector, {"hidden": cells}, ["embeddings"], vision.cell_patches)
    names = _prefixed(PREFIX, projector) | {"hidden": hidden_name(vision.layers)}
    return [*parts, _part("projector", model, names)]


def _prefixed(prefix: str, module: nn.Module) -> dict[str, str]:
    return {name: prefix + name for name, _ in module.named_buffers()}


def _layer_part(n: int, model: onnx.ModelProto, weights: dict[str, str]) -> Part:
    residual = {"hidden": hidden_name(n), "output": hidden_name(n + 1)}
    return _part(f"layers.{n}", model, weights | residual)


def _part(name: str, model: onnx.ModelProto, renamed: dict[str, str]) -> Part:
    """The model's inputs and outputs keep their own names, unless `renamed` has another."""
    values = (*model.graph.input, *model.graph.output)
    return Part(name, model, {v.name: renamed.get(v.name, v.name) for v in values})
