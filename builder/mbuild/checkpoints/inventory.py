"""Matches a checkpoint's stored tensors to our modules, from their headers alone."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.locate import Location
from mbuild.models.blocks import Norm
from mbuild.models.declared import declared_modules
from mbuild.models.encoder import PREFIX
from mbuild.models.linear import Linear
from mbuild.utils.progress import note
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.base import WeightFormat, WeightTensor
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.format.tensor_file import StoredTensor

_Shape = tuple[int, ...]
FLOATS = ("BF16", "F16", "F32")
_SCALAR_SHAPES: list[_Shape] = [(), (1,), (1, 1)]
# RoPE's frequencies are recomputed. The others are for an attention that computes in FP8.
_NOT_NEEDED = re.compile(
    r".*\.(inv_freq|(q|k|v|kv)_fake_quantizer\.qscale_act|(q|k|v|kv|prob)_scale|[qkv]_zero_point)"
)
# Some versions of compressed-tensors store the zeros that a symmetric scheme has for zero points.
_ZERO_POINT = re.compile(r".*\.(weight|input|output)_zero_point")


@dataclass(frozen=True)
class StoredModule:
    """One projection or norm, as the checkpoint stores it."""

    tensors: dict[str, StoredTensor]
    """The stored tensors, by their names in the weight format."""
    format: WeightFormat = BF16
    bias: StoredTensor | None = None
    dequantize: bool = False
    """Whether the module is quantized, and the engine can hold it only in BF16."""

    @property
    def engine_format(self) -> WeightFormat:
        return BF16 if self.dequantize else self.format


@dataclass(frozen=True)
class Inventory:
    modules: dict[str, list[StoredModule]]
    """The stored modules that are stacked into each of ours. A tied head is left out."""
    kv_scales: dict[str, tuple[StoredTensor | None, StoredTensor | None]]
    """The key and value scales of each layer that has any, by a name such as `layers.0`."""


@contextmanager
def suggesting_text_only() -> Iterator[None]:
    """Adds the way out to any error about the image encoder."""
    try:
        yield
    except MbuildError as error:
        raise MbuildError(f"{error}. --text-only leaves the encoder out") from None


def take_inventory(location: Location, config: Config, vision: VisionSpec | None) -> Inventory:
    unclaimed = _UnclaimedTensors(location, config)
    ours = declared_modules(replace(config.spec, vision=vision))
    modules = {}
    if config.spec.tied_head and not (unclaimed.has("embedding") and unclaimed.has("head")):
        # Of two tied tensors, safetensors may have kept either.
        del ours["head"]
        source = "head" if unclaimed.has("head") else "embedding"
        modules["embedding"] = unclaimed.take(source, ours.pop("embedding"))
    for name, module in ours.items():
        if vision and name.startswith(PREFIX):
            with suggesting_text_only():
                modules[name] = _take_from_encoder(unclaimed, name, module, vision)
        else:
            modules[name] = unclaimed.take(name, module)
    kv_scales = {}
    if config.quantization is None or config.quantization.fp8_kv_scales:
        layers = (f"layers.{n}" for n in range(len(config.spec.layers)))
        kv_scales = {name: pair for name in layers if any(pair := unclaimed.take_kv_scales(name))}
    unclaimed.check_empty(encoder_left_out=config.read_vision is not None and vision is None)
    if wider := [p.tensors["weight"] for parts in modules.values() for p in parts if p.dequantize]:
        note(
            f"dequantizing {len(wider)} weights, such as {wider[0].name}: only a decoder layer's "
            "can stay quantized, and only if those that run as one GEMM are quantized alike"
        )
    return Inventory(modules, kv_scales)


def is_quantizable(module: str) -> bool:
    """Only the decoder's layers may have another weight format than BF16."""
    return module.startswith("layers.")


def _take_from_encoder(
    unclaimed: "_UnclaimedTensors", name: str, module: Linear | Norm, vision: VisionSpec
) -> list[StoredModule]:
    if name != f"{PREFIX}patches":
        return unclaimed.take(name, module)
    # A convolution whose stride is its size is a GEMM over patches.
    kernel = unclaimed.take_weight(name, (vision.hidden_size, 3, *[vision.patch_size] * 2))
    return [StoredModule({"weight": replace(kernel, shape=tuple(module.weight.shape))})]


class _UnclaimedTensors:
    """The checkpoint's tensors that no module has taken yet, by their names without a prefix."""

    def __init__(self, location: Location, config: Config) -> None:
        self._model, self._layout, self._config = location.model, location.layout, config
        self._tensors: dict[str, StoredTensor] = {}
        for name, tensor in (location.tensors or {}).items():
            first = self._tensors.setdefault(self._layout.prefix.sub("", name), tensor)
            if first is not tensor:
                raise MbuildError(f"{self._model} holds both {first.name} and {name}")

    def has(self, module: str) -> bool:
        return self._find(self._layout.stored_modules(module)[0], ["weight"]) is not None

    def take_weight(self, module: str, shape: _Shape) -> StoredTensor:
        [stored] = self._layout.stored_modules(module)
        return self._take(stored, ["weight"], [shape], FLOATS)

    def take(self, name: str, module: Linear | Norm) -> list[StoredModule]:
        if isinstance(module, Norm):
            return [StoredModule({"weight": self.take_weight(name, tuple(module.weight.shape))})]
        parts = []
        for stored, outputs in zip(self._layout.stored_modules(name), module.outputs, strict=True):
            weight_format = self._format_of(stored)
            tensors = {
                role: self._take_tensor(stored, tensor, outputs, module.inputs)
                for role, tensor in weight_format.tensors.items()
            }
            biased = module.bias is not None
            bias = self._take(stored, ["bias"], [(outputs,)], FLOATS) if biased else None
            parts.append(StoredModule(tensors, weight_format, bias))
        if is_quantizable(name) and len({part.format.name for part in parts}) == 1:
            return parts
        return [replace(part, dequantize=part.format is not BF16) for part in parts]

    def take_kv_scales(self, layer: str) -> tuple[StoredTensor | None, StoredTensor | None]:
        names = [self._find(layer, self._layout.kv_scale_names(which)) for which in "kv"]
        found = {}
        for name in set(filter(None, names)):  # one tensor may serve both
            shapes = [*_SCALAR_SHAPES, (self._config.spec.kv_heads, 1, 1)]
            shapes += [(self._config.spec.kv_heads,)]
            found[name] = self._take(layer, [name.removeprefix(f"{layer}.")], shapes, FLOATS)
        key, value = (found[name] if name else None for name in names)
        return key, value

    def _format_of(self, stored: str) -> WeightFormat:
        """The weight's type selects the candidates. The config, or else the tensors, decide."""
        candidates = []
        for weight_format in WEIGHT_FORMATS.values():
            declared = weight_format.tensors["weight"]
            weight = self._find(stored, declared.checkpoint_names)
            if weight and self._tensors[weight].dtype in _stored_dtypes(declared):
                candidates.append(weight_format)
        if not candidates:
            weights = (each.tensors["weight"] for each in WEIGHT_FORMATS.values())
            weights = (each for each in weights if each.checkpoint_names)
            dtypes = dict.fromkeys(dtype for each in weights for dtype in _stored_dtypes(each))
            self._take(
                stored, ["weight"], [], list(dtypes)
            )  # raises the error that names the cause

        quantization = self._config.quantization
        declared_formats = quantization.format_names if quantization else ()
        candidates = [each for each in candidates if each.name in declared_formats] or candidates
        complete = [
            each
            for each in candidates
            if all(self._find(stored, t.checkpoint_names) for t in each.tensors.values())
        ]
        return max(complete, key=lambda each: len(each.tensors), default=candidates[0])

    def _take_tensor(
        self, stored: str, tensor: WeightTensor, outputs: int, inputs: int
    ) -> StoredTensor:
        shapes = [tensor.shape([outputs], inputs)]
        if tensor.axes == ("outputs",):  # one value may stand for every output
            shapes = [*_SCALAR_SHAPES, (outputs, 1), (outputs,)]
        elif tensor.axes == ("projections",):
            shapes = _SCALAR_SHAPES
        return self._take(stored, tensor.checkpoint_names, shapes, _stored_dtypes(tensor))

    def _find(self, stored: str, suffixes: Sequence[str]) -> str | None:
        names = (f"{stored}.{suffix}" for suffix in suffixes)
        return next((name for name in names if name in self._tensors), None)

    def _take(
        self, stored: str, suffixes: Sequence[str], shapes: list[_Shape], dtypes: Sequence[str]
    ) -> StoredTensor:
        if (name := self._find(stored, suffixes)) is None:
            wanted = " or ".join(f"{stored}.{suffix}" for suffix in suffixes)
            raise MbuildError(f"the tensor {wanted} is missing from {self._model}")
        tensor = self._tensors.pop(name)
        where = f"the tensor {tensor.name} in {tensor.path}"
        if tensor.dtype not in dtypes:
            raise MbuildError(f"{where} is {tensor.dtype}, and must be one of {', '.join(dtypes)}")
        if tensor.shape not in shapes:
            raise MbuildError(
                f"{where} has the shape {list(tensor.shape)}, where {self._layout.config_file} "
                f"calls for {' or '.join(str(list(shape)) for shape in shapes)}"
            )
        return tensor

    def check_empty(self, *, encoder_left_out: bool) -> None:
        rest = [
            tensor.name
            for name, tensor in self._tensors.items()
            if not (encoder_left_out and self._layout.is_vision(name))
            and not (_ZERO_POINT.fullmatch(name) and not tensor.read().any())
        ]
        if unused := [name for name in rest if not _NOT_NEEDED.fullmatch(name)]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise MbuildError(
                f"{self._model} holds unused tensors, for which the model in "
                f"{self._layout.config_file} has no place: {', '.join(unused[:3])}{more}"
            )
        if rest:
            note(
                f"leaving out {len(rest)} tensors that the engine has no use for, such as {rest[0]}"
            )


def _stored_dtypes(tensor: WeightTensor) -> Sequence[str]:
    """A checkpoint may store a float tensor in any float type. Codes must have their own type."""
    return FLOATS if tensor.dtype in FLOATS else [tensor.dtype]
