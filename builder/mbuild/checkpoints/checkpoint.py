"""A checkpoint that has been opened and checked, with none of its weights read."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.inventory import projection_shapes, take_inventory
from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.stream import stream_module
from mbuild.checkpoints.tokenizer import end_tokens
from mbuild.models.decoder import rotary_frequencies
from mbuild.report import note
from mbuild_runtime.folder.manifest import Source
from mbuild_runtime.folder.spec import DecoderSpec, LayerSpec, Precision


class Checkpoint:
    def __init__(self, location: Location, quantize: str | None = None) -> None:
        self.location = location
        self.source = Source(location.model, location.revision, location.layout.name, quantize)
        config = location.layout.read_config(location.folder / location.layout.config_file)
        self._modules = take_inventory(location, config) if location.tensors else {}
        self.spec = self._settle(config)
        if config.has_vision:
            note("compiling the decoder alone: the engine will not take images")

    def _settle(self, config: Config) -> DecoderSpec:
        spec = config.spec
        layers = tuple(
            LayerSpec(
                layer.window,
                **{
                    name: self._precision(f"layers.{n}.{name}", config)
                    for name in projection_shapes(spec)
                },
            )
            for n, layer in enumerate(spec.layers)
        )
        ends = {*spec.eos_token_ids, *end_tokens(self.location.folder)}
        return replace(
            spec,
            layers=layers,
            tied_head="head" not in self._modules if self._modules else spec.tied_head,
            eos_token_ids=tuple(sorted(token for token in ends if token < spec.vocab_size)),
        )

    def _precision(self, module: str, config: Config) -> Precision:
        stored: Precision = "bf16"
        if self._modules:
            stored = self._modules[module][0].precision
        elif config.quantization:
            stored = config.quantization.precision_of(HUGGING_FACE.stored_modules(module)[0])
        return "fp8" if stored == "bf16" and self.source.quantize else stored

    @property
    def rounded_dtypes(self) -> list[str]:
        """The stored types that lose bits in becoming BF16."""
        weights = (part.weight for parts in self._modules.values() for part in parts)
        return sorted(
            {weight.dtype for weight in weights if len(weight.shape) == 2} & {"F16", "F32"}
        )

    def stream(self, only: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """Pairs of a declared weight's name and its next rows, for all modules or one."""
        if only in (None, "frequencies"):
            yield "frequencies", rotary_frequencies(self.spec)
        for module, parts in self._modules.items():
            if only not in (None, module):
                continue
            quantize = self.source.quantize is not None and module.startswith("layers.")
            for index, part in enumerate(parts):
                rotated = module.endswith(".qkv") and index < 2
                reorder = rotated and self.location.layout.rotates_neighbours
                head_dim = self.spec.head_dim if reorder else None
                for name, rows in stream_module(
                    part, quantize=quantize, neighbour_head_dim=head_dim
                ):
                    yield f"{module}.{name}", rows
