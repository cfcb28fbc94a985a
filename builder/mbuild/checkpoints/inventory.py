"""Matches a checkpoint's stored tensors to our modules, without reading any weight."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.layouts import HUGGING_FACE, Layout
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.packings import WEIGHT_SUFFIXES, open_weight
from mbuild.checkpoints.packings.base import StoredWeight
from mbuild.checkpoints.packings.grouped import refuse_act_order
from mbuild.checkpoints.packings.plain import PlainWeight
from mbuild.checkpoints.quantization.scheme import Quantization
from mbuild.checkpoints.tensors import FLOATS, SCALAR_SHAPES, ModuleTensors, Shape, read_tensor
from mbuild.models.blocks import Norm
from mbuild.models.declared import declared_modules
from mbuild.models.encoder import PREFIX
from mbuild.models.linear import Linear
from mbuild.utils.progress import note
from mbuild_plugins.schemas import EMBEDDING_FORMATS
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.format.tensor_file import StoredTensor

# RoPE's frequencies are recomputed. The others are for an attention that computes in FP8.
_NOT_NEEDED = re.compile(
    r".*\.(inv_freq|(q|k|v|kv)_fake_quantizer\.qscale_act|(q|k|v|kv|prob)_scale|[qkv]_zero_point)"
)
_ACTIVATION_SCALE = re.compile(
    r".*\.((input|output)_(scale|global_scale|zero_point)|activation_scale|qscale_act)"
)
# Some writers store zeros for a symmetric scheme's zero points, and for a bias that is absent.
_HARMLESS_IF_ZERO = re.compile(r".*\.(weight_zero_point|bias)")


@dataclass(frozen=True)
class StoredModule:
    """One projection or norm, as the checkpoint stores it."""

    weight: StoredWeight
    bias: StoredTensor | None = None
    dequantize: bool = False
    """Whether the module is quantized, and the engine can hold it only in BF16."""

    @property
    def format(self) -> WeightFormat:
        return self.weight.format

    @property
    def quantized(self) -> bool:
        return self.format is not BF16

    @property
    def engine_format(self) -> WeightFormat:
        return BF16 if self.dequantize else self.format


@dataclass(frozen=True)
class Inventory:
    modules: dict[str, list[StoredModule]]
    """The stored modules that are stacked into each of ours. A tied head is left out."""
    kv_scales: dict[str, tuple[StoredTensor | None, StoredTensor | None]]
    """The key and value scales of each layer that has any, by a name such as `layers.0`."""

    @property
    def rounded_dtypes(self) -> list[str]:
        """The stored types of the weights that lose bits in becoming BF16."""
        weights = (part.weight for parts in self.modules.values() for part in parts)
        matrices = (each for each in weights if isinstance(each, PlainWeight) and each.inputs)
        return sorted({each.tensors["weight"].dtype for each in matrices} & {"F16", "F32"})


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

    for name, parts in modules.items():
        parts[:] = [replace(p, dequantize=not _can_hold(name, p.format.name)) for p in parts]
    if wider := [part.weight for parts in modules.values() for part in parts if part.dequantize]:
        note(
            f"dequantizing {len(wider)} weights, such as {wider[0].name}: the engine holds an "
            "image encoder only in BF16, and the embedding only in BF16 or symmetric int8"
        )
    return Inventory(modules, kv_scales)


def formats_in_config(config: Config, layout: Layout, module: str) -> list[str]:
    """Returns the engine's format for each projection of a module, from the config alone."""
    formats = []
    for names in _names_in_configs(layout, module):
        if scheme := (config.quantization or Quantization()).scheme_of(*names):
            refuse_act_order(scheme)
        held = scheme and _can_hold(module, scheme.format.name)
        formats.append(scheme.format.name if scheme and held else BF16.name)
    return formats


def _can_hold(module: str, format_name: str) -> bool:
    if module == "embedding":
        return format_name in EMBEDDING_FORMATS
    return format_name == BF16.name or not module.startswith(PREFIX)


def _names_in_configs(layout: Layout, module: str) -> list[tuple[str, str]]:
    """Returns each projection's names. A native config's lists may use Hugging Face's names."""
    return list(
        zip(layout.stored_modules(module), HUGGING_FACE.stored_modules(module), strict=True)
    )


def _take_from_encoder(
    unclaimed: "_UnclaimedTensors", name: str, module: Linear | Norm, vision: VisionSpec
) -> list[StoredModule]:
    if name != f"{PREFIX}patches":
        return unclaimed.take(name, module)
    # A convolution whose stride is its size is a GEMM over patches.
    kernel = unclaimed.take_weight(name, (vision.hidden_size, 3, *[vision.patch_size] * 2))
    matrix = replace(kernel, shape=(vision.hidden_size, 3 * vision.patch_size**2))
    return [StoredModule(PlainWeight.unquantized(matrix))]


class _UnclaimedTensors:
    """The checkpoint's tensors that no module has taken yet, by their names without a prefix."""

    def __init__(self, location: Location, config: Config) -> None:
        self._model, self._layout, self._config = location.model, location.layout, config
        self._tensors: dict[str, StoredTensor] = {}
        for name, tensor in (location.tensors or {}).items():
            first = self._tensors.setdefault(self._layout.prefix.sub("", name), tensor)
            if first is not tensor:
                raise MbuildError(f"{self._model} holds both {first.name} and {name}")

    @contextmanager
    def _claiming(self, stored_module: str) -> Iterator[ModuleTensors]:
        stored = ModuleTensors(stored_module, self._tensors, self._model, self._layout.config_file)
        yield stored
        for name in stored.taken:
            del self._tensors[name]

    def has(self, module: str) -> bool:
        [stored] = self._layout.stored_modules(module)
        return any(f"{stored}.{suffix}" in self._tensors for suffix in WEIGHT_SUFFIXES)

    def take_weight(self, module: str, shape: Shape) -> StoredTensor:
        with self._claiming(*self._layout.stored_modules(module)) as stored:
            return stored.take(["weight"], [shape], FLOATS)

    def take(self, name: str, module: Linear | Norm) -> list[StoredModule]:
        if isinstance(module, Norm):
            vector = self.take_weight(name, tuple(module.weight.shape))
            return [StoredModule(PlainWeight.unquantized(vector))]
        parts, quantization = [], self._config.quantization or Quantization()
        for names, outputs in zip(
            _names_in_configs(self._layout, name), module.outputs, strict=True
        ):
            with self._claiming(names[0]) as stored:
                weight = open_weight(
                    stored, outputs, module.inputs, quantization.candidates(*names)
                )
                biased = module.bias is not None
                bias = stored.take(["bias"], [(outputs,)], FLOATS) if biased else None
            parts.append(StoredModule(weight, bias))
        return parts

    def take_kv_scales(self, layer: str) -> tuple[StoredTensor | None, StoredTensor | None]:
        heads = self._config.spec.kv_heads
        shapes = [*SCALAR_SHAPES, (heads, 1, 1), (heads,)]
        with self._claiming(layer) as stored:  # one tensor may serve both
            key, value = (
                stored.take(names, shapes, FLOATS) if stored.find(*names) else None
                for names in map(self._layout.kv_scale_names, "kv")
            )
        return key, value

    def check_empty(self, *, encoder_left_out: bool) -> None:
        rest = [
            tensor.name
            for name, tensor in self._tensors.items()
            if not (encoder_left_out and self._layout.is_vision(name))
            and not (_HARMLESS_IF_ZERO.fullmatch(name) and _is_zero(tensor))
        ]
        not_needed = [name for name in rest if _NOT_NEEDED.fullmatch(name)]
        rest = [name for name in rest if not _NOT_NEEDED.fullmatch(name)]
        if unused := [name for name in rest if not _ACTIVATION_SCALE.fullmatch(name)]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise MbuildError(
                f"{self._model} holds unused tensors, for which the model in "
                f"{self._layout.config_file} has no place: {', '.join(unused[:3])}{more}"
            )
        if rest:
            note(
                f"not using {len(rest)} activation scales, such as {rest[0]}: where the engine "
                "rounds these activations, it takes their scales from the activations themselves"
            )
        if not_needed:
            note(
                f"leaving out {len(not_needed)} tensors that the engine has no use for, "
                f"such as {not_needed[0]}"
            )


def _is_zero(tensor: StoredTensor) -> bool:
    return not (read_tensor(tensor) if tensor.dtype in FLOATS else tensor.read()).any()
