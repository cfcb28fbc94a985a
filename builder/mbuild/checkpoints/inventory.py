"""Matches a checkpoint's stored tensors to our modules, from their headers alone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.locate import Location
from mbuild.models.encoder import PREFIX
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec, Precision, VisionSpec
from mbuild_runtime.format.tensor_file import StoredTensor

FP8 = "F8_E4M3"
_FLOATS = ("BF16", "F16", "F32")
# Each of them multiplies to dequantize, whatever its name suggests.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")
_INPUT_SCALES = ("activation_scale", "input_scale", "qscale_act")
# RoPE's frequencies are recomputed. The others are scales for an FP8 attention.
_NOT_NEEDED = re.compile(r".*\.(rotary_emb\.inv_freq|(q|k|v|kv)_fake_quantizer\.qscale_act)")


@dataclass(frozen=True)
class StoredModule:
    weight: StoredTensor
    scale: StoredTensor | None = None
    input_scale: StoredTensor | None = None
    bias: StoredTensor | None = None

    @property
    def precision(self) -> Precision:
        return "fp8_static" if self.input_scale else "fp8" if self.scale else "bf16"


def projection_shapes(spec: DecoderSpec) -> dict[str, list[tuple[int, int]]]:
    hidden, q, kv = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    return {
        "qkv": [(q, hidden), (kv, hidden), (kv, hidden)],
        "out": [(hidden, q)],
        "gate_up": [(spec.mlp_size, hidden)] * 2,
        "down": [(hidden, spec.mlp_size)],
    }


@contextmanager
def about_the_encoder() -> Iterator[None]:
    try:
        yield
    except MbuildError as error:
        raise MbuildError(f"{error}. --text-only leaves the encoder out") from None


def take_inventory(
    location: Location, config: Config, vision: VisionSpec | None
) -> dict[str, list[StoredModule]]:
    """Our modules by name, each with what is stacked into it. A tied head is left out."""
    spec, shelf = config.spec, _Shelf(location, config)
    table, vector = (spec.vocab_size, spec.hidden_size), (spec.hidden_size,)
    # Of two tied tensors, safetensors keeps either.
    tied = spec.tied_head and not (shelf.has("embedding") and shelf.has("head"))
    source = "head" if tied and shelf.has("head") else "embedding"
    modules = {"embedding": shelf.plain(source, table)}
    for n in range(len(spec.layers)):
        for name in ("attention_norm", "mlp_norm"):
            modules[f"layers.{n}.{name}"] = shelf.plain(f"layers.{n}.{name}", vector)
        for name, shapes in projection_shapes(spec).items():
            biased = spec.qkv_bias and name == "qkv"
            modules[f"layers.{n}.{name}"] = shelf.projections(f"layers.{n}.{name}", shapes, biased)
    modules["norm"] = shelf.plain("norm", vector)
    if not tied:
        modules["head"] = shelf.plain("head", table)
    if vision:
        with about_the_encoder():
            modules |= _take_encoder(shelf, vision, spec.hidden_size)
    shelf.check_empty(encoder_left_out=config.read_vision is not None and vision is None)
    return modules


def _take_encoder(
    shelf: "_Shelf", vision: VisionSpec, outputs: int
) -> dict[str, list[StoredModule]]:
    hidden, mlp, patch = vision.hidden_size, vision.mlp_size, vision.patch_size
    shapes: dict[str, tuple[int, ...]] = {"patches": (hidden, 3, patch, patch), "norm": (hidden,)}
    layer = {"attention_norm": (hidden,), "qkv": (hidden, hidden), "out": (hidden, hidden)}
    layer |= {"mlp_norm": (hidden,), "gate_up": (mlp, hidden), "down": (hidden, mlp)}
    for n in range(vision.layers):
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
    if vision.projector_norm_epsilon is not None:
        shapes["projector_norm"] = (hidden,)
    if vision.merger:
        shapes["merger"] = (hidden, vision.cell_patches * hidden)
    shapes |= {"adapter_in": (outputs, hidden), "adapter_out": (outputs, outputs)}
    modules = {
        name: shelf.plain(PREFIX + name, shape, vision.projector_bias and "adapter" in name)
        for name, shape in shapes.items()
    }
    # A convolution whose stride is its size is a GEMM over patches.
    kernel = replace(modules["patches"][0].weight, shape=(hidden, vision.patch_values))
    modules["patches"] = [StoredModule(kernel)]
    return {PREFIX + name: parts for name, parts in modules.items()}


class _Shelf:
    """The tensors that no module has taken yet, by their names less any prefix."""

    def __init__(self, location: Location, config: Config) -> None:
        self._model, self._layout, self._config = location.model, location.layout, config
        self._tensors: dict[str, StoredTensor] = {}
        for name, tensor in (location.tensors or {}).items():
            first = self._tensors.setdefault(self._layout.prefix.sub("", name), tensor)
            if first is not tensor:
                raise MbuildError(f"{self._model} holds both {first.name} and {name}")

    def has(self, module: str) -> bool:
        return f"{self._layout.stored_modules(module)[0]}.weight" in self._tensors

    def plain(
        self, module: str, shape: tuple[int, ...], biased: bool = False
    ) -> list[StoredModule]:
        return [
            StoredModule(
                self._take(stored, ("weight",), [shape]),
                bias=self._take(stored, ("bias",), [shape[:1]]) if biased else None,
            )
            for stored in self._layout.stored_modules(module)
        ]

    def projections(
        self, module: str, shapes: list[tuple[int, int]], biased: bool
    ) -> list[StoredModule]:
        names = self._layout.stored_modules(module)
        parts = [self._projection(*pair, biased) for pair in zip(names, shapes, strict=True)]
        if len({part.precision for part in parts}) > 1:
            raise MbuildError(
                f"{', '.join(part.weight.name for part in parts)} run as one GEMM, so they must be "
                f"quantized alike, but are {', '.join(part.precision for part in parts)}"
            )
        return parts

    def _projection(self, stored: str, shape: tuple[int, int], biased: bool) -> StoredModule:
        weight = self._take(stored, ("weight",), [shape], (*_FLOATS, FP8))
        bias = self._take(stored, ("bias",), [shape[:1]]) if biased else None
        if weight.dtype != FP8:
            return StoredModule(weight, bias=bias)
        scalar: list[tuple[int, ...]] = [(), (1,), (1, 1)]
        scale = self._take(stored, _WEIGHT_SCALES, [*scalar, (shape[0], 1), (shape[0],)])
        if declared := self._config.quantization:
            static = declared.precision == "fp8_static"
        else:
            static = any(f"{stored}.{suffix}" in self._tensors for suffix in _INPUT_SCALES)
        input_scale = self._take(stored, _INPUT_SCALES, scalar) if static else None
        return StoredModule(weight, scale, input_scale, bias)

    def _take(
        self,
        stored: str,
        suffixes: tuple[str, ...],
        shapes: list[tuple[int, ...]],
        dtypes: tuple[str, ...] = _FLOATS,
    ) -> StoredTensor:
        name = next(
            (n for suffix in suffixes if (n := f"{stored}.{suffix}") in self._tensors), None
        )
        if name is None:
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
            t.name
            for n, t in self._tensors.items()
            if not (encoder_left_out and self._layout.is_vision(n))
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
