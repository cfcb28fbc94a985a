"""A checkpoint that has been opened and checked, with none of its weights read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from torch import Tensor

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.inventory import (
    Inventory,
    StoredModule,
    formats_in_config,
    is_quantizable,
    suggesting_text_only,
    take_inventory,
)
from mbuild.checkpoints.kv_scales import KvScales
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.stream import stream_module
from mbuild.checkpoints.tokenizer import end_tokens
from mbuild.checkpoints.vision_config import with_tekkens_image_size
from mbuild.models.decoder import rotary_frequencies
from mbuild.models.encoder import PREFIX, grid_frequencies
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime.format.manifest import Source
from mbuild_runtime.format.spec import DecoderSpec, LayerSpec, VisionSpec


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
        layers = tuple(
            LayerSpec(
                layer.window,
                **{
                    name: self._format(f"layers.{n}.{name}", config)
                    for name in layer.weight_formats
                },
            )
            for n, layer in enumerate(spec.layers)
        )
        ends = {*spec.eos_token_ids, *end_tokens(self.location.folder)}
        return replace(
            spec,
            layers=layers,
            weight_only=bool(config.quantization and config.quantization.weight_only),
            tied_head="head" not in self._modules if self._modules else spec.tied_head,
            eos_token_ids=tuple(sorted(token for token in ends if token < spec.vocab_size)),
        )

    def _format(self, module: str, config: Config) -> str:
        """Returns the name of the weight format that the engine holds the module in."""
        stored = "bf16"
        if self._modules:
            stored = self._modules[module][0].engine_format.name
        elif config.quantization:
            formats = set(formats_in_config(config, self.location.layout, module))
            stored = formats.pop() if len(formats) == 1 else "bf16"
        return self.source.quantize if stored == "bf16" and self.source.quantize else stored

    @property
    def rounded_dtypes(self) -> list[str]:
        """The stored types of the weights that lose bits in becoming BF16."""
        return Inventory(self._modules, {}).rounded_dtypes

    def stream(self, only: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields a declared weight's name with its next rows, for every module or only one."""
        if only in (None, "frequencies"):
            yield "frequencies", rotary_frequencies(self.spec)
        if self.spec.vision and only in (None, f"{PREFIX}frequencies"):
            yield f"{PREFIX}frequencies", grid_frequencies(self.spec.vision)
        for module, parts in self._modules.items():
            if only in (None, module):
                for index, part in enumerate(parts):
                    yield from self._stream_part(module, index, part)

    def _stream_part(
        self, module: str, index: int, part: StoredModule
    ) -> Iterator[tuple[str, Tensor]]:
        vision = self.spec.vision if module.startswith(PREFIX) else None
        quantize = self.source.quantize if is_quantizable(module) else None
        target = WEIGHT_FORMATS[quantize] if quantize else None
        reorder = module.endswith(".qkv") and index < 2 and self.location.layout.rotates_neighbours
        head_dim = (vision or self.spec).head_dim if reorder else None
        layer, _, own_name = module.rpartition(".")
        rescaling = self._kv_scales.get(layer, KvScales()).rescaling(own_name, index)
        for name, rows in stream_module(
            part, quantize_to=target, interleaved_head_dim=head_dim, rescaling=rescaling
        ):
            if vision and module.endswith(".merger"):
                # The merger's inputs are stored channel by channel, and ours come patch by patch.
                rows = rows.view(len(rows), -1, vision.cell_patches).transpose(1, 2).flatten(1)
            yield f"{module}.{name}", rows
