"""A checkpoint that has been opened and checked, with none of its weights read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.inventory import (
    Inventory,
    StoredModule,
    formats_in_config,
    suggesting_text_only,
    take_inventory,
)
from mbuild.checkpoints.kv_scales import KvScales
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.stream import Conversion, Rescaling, stream_module
from mbuild.checkpoints.tokenizer import end_tokens
from mbuild.checkpoints.vision_config import with_tekkens_image_size
from mbuild.models.decoder import rotary_frequencies
from mbuild.models.encoder import PREFIX, grid_frequencies
from mbuild.models.linear import LatentUp, holds_experts, projection_format, tensor_name
from mbuild.quantize.formats import INT4, INT8, quantized_spec
from mbuild.quantize.probe import Probe
from mbuild.quantize.rounding import quantize_rows
from mbuild.utils.progress import note
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_runtime.format.manifest import Source
from mbuild_runtime.format.spec import (
    DecoderSpec,
    VisionSpec,
    projection_formats,
    stacked_format,
)


class Checkpoint:
    def __init__(
        self,
        location: Location,
        quantize: str | None = None,
        text_only: bool = False,
        kv_dtype: Literal["bf16", "fp8"] = "bf16",
    ) -> None:
        self.location = location
        self.source = Source(
            location.model, location.revision, location.layout.name, quantize, text_only
        )
        config = location.layout.read_config(location.folder / location.layout.config_file)
        vision = None
        if config.read_vision and not text_only:
            with suggesting_text_only():
                vision = with_tekkens_image_size(config.read_vision(), location.folder)
        config, stored = self._take_inventory(config, vision)
        self._modules, self.has_kv_scales = stored.modules, bool(stored.kv_scales)
        used = stored.kv_scales if kv_dtype == "fp8" else {}
        self._kv_scales = {layer: KvScales.read(*pair) for layer, pair in used.items()}
        self.spec = replace(self._complete_spec(config), vision=vision, kv_dtype=kv_dtype)
        if quantize:
            as_stored, self.spec = self.spec, quantized_spec(self.spec, quantize)
            _note_what_is_already_quantized(self.source, as_stored, self.spec)
        self._probe = Probe(self.spec, self._unquantized)

    def _take_inventory(
        self, config: Config, vision: VisionSpec | None
    ) -> tuple[Config, Inventory]:
        """A subclass may change the modules here, and the config with them."""
        if not self.location.tensors:
            return config, Inventory({}, {})
        return config, take_inventory(self.location, config, vision)

    def _complete_spec(self, config: Config) -> DecoderSpec:
        """Adds what the config alone does not decide: weight formats, tying and end tokens."""
        spec = config.spec
        ends = {*spec.eos_token_ids, *end_tokens(self.location.folder)}
        return replace(
            spec,
            weight_only=bool(config.quantization and config.quantization.weight_only),
            tied_head="head" not in self._modules if self._modules else spec.tied_head,
            eos_token_ids=tuple(sorted(token for token in ends if token < spec.vocab_size)),
        ).with_formats(lambda module: stacked_format(self._stored_formats(module, config)))

    def _stored_formats(self, module: str, config: Config) -> list[str]:
        if self._modules:
            return [part.engine_format.name for part in self._modules[module]]
        return formats_in_config(config, self.location.layout, module)

    @property
    def rounded_dtypes(self) -> list[str]:
        """The stored types of the weights that lose bits in becoming BF16."""
        return Inventory(self._modules, {}).rounded_dtypes

    def stream(
        self, only: str | None = None, expert: int | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields a declared weight's name with its next rows, for every module or only one.

        If that one is a stack of experts, `expert` may select the rows of one of them.
        """
        if only in (None, "frequencies"):
            yield "frequencies", rotary_frequencies(self.spec)
        if self.spec.vision and only in (None, f"{PREFIX}frequencies"):
            yield f"{PREFIX}frequencies", grid_frequencies(self.spec.vision)
        for module in self._modules if only is None else self._modules.keys() & {only}:
            if module.endswith(".kv_up"):
                yield from self._stream_absorbed(module)
                continue
            for index, part in self._parts(module, expert):
                yield from self._stream_part(module, index, part)

    def _parts(self, module: str, expert: int | None) -> list[tuple[int, StoredModule]]:
        parts = enumerate(self._modules[module])
        return [(n, part) for n, part in parts if expert in (None, _expert_of(module, n))]

    def _stream_absorbed(self, module: str) -> Iterator[tuple[str, Tensor]]:
        weight = torch.cat([rows.bfloat16() for _, rows in self._unquantized(module)])
        for name, matrix in LatentUp.absorbed(weight, self.spec.heads, self.spec.value_dim).items():
            yield f"{module}.{name}", matrix

    def _stream_part(
        self, module: str, index: int, part: StoredModule
    ) -> Iterator[tuple[str, Tensor]]:
        vision = self.spec.vision if module.startswith(PREFIX) else None
        stacked = self.spec.format_of(module)
        held = projection_format(stacked, index)
        layer, _, own_name = module.rpartition(".")
        rescaling = self._kv_scales.get(layer, KvScales()).rescaling(own_name, index)
        convert = None if held is part.engine_format else self._conversion(module, index, held)
        for name, rows in stream_module(part, convert, self._head_dim(module, index), rescaling):
            if vision and module.endswith(".merger"):
                # The merger's inputs are stored channel by channel, and ours come patch by patch.
                rows = rows.view(len(rows), -1, vision.cell_patches).transpose(1, 2).flatten(1)
            yield f"{module}.{tensor_name(stacked, index, name)}", rows

    def _head_dim(self, module: str, index: int) -> int | None:
        """Returns the size of a head, if the projection's rows must be reordered for RoPE."""
        if module.endswith(".qkv") and index < 2 and self.location.layout.rotates_neighbours:
            vision = self.spec.vision if module.startswith(PREFIX) else None
            return (vision or self.spec).head_dim
        return None

    def _conversion(self, module: str, index: int, target: WeightFormat) -> Conversion | None:
        if target is INT4 or target is INT8:
            importance = self._probe.importance(module, _expert_of(module, index))
            return partial(quantize_rows, target=target, importance=importance)
        return target.quantize

    def _unquantized(self, module: str, expert: int | None = None) -> Iterator[tuple[str, Tensor]]:
        for index, part in self._parts(module, expert):
            head_dim = self._head_dim(module, index)
            yield from stream_module(part, lambda rows: {"weight": rows}, head_dim, Rescaling())


def _expert_of(module: str, projection: int) -> int | None:
    """Returns the expert that one of a module's stacked projections belongs to, if any."""
    if not holds_experts(module):
        return None
    return projection // 2 if module.endswith("gate_up") else projection


def _note_what_is_already_quantized(source: Source, stored: DecoderSpec, held: DecoderSpec) -> None:
    """Says what `--quantize` does to a checkpoint that has quantized weights of its own."""
    counts = Counter(stored.weight_formats.values())
    if set(counts) == {"bf16"}:
        return
    own = dict.fromkeys(name for stacked in counts for name in projection_formats(stacked, 1))
    changed = [name for each, name in stored.weight_formats.items() if held.format_of(each) != name]
    effect = (
        f"changes {len(changed)} of its {counts.total()} weights" if changed else "changes nothing"
    )
    if any("bf16" not in projection_formats(stacked, 1) for stacked in changed):
        effect += ". Rounding twice loses more, so use the unquantized model if there is one"
    note(
        f"{source.model} is already quantized ({', '.join(name for name in own if name != 'bf16')})"
        f", and --quantize {source.quantize} {effect}"
    )
