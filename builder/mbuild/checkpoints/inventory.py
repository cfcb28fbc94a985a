"""Matches a checkpoint's stored tensors to our modules, without reading any weight."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.layouts import HUGGING_FACE, Layout
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.packings import WEIGHT_SUFFIXES, open_weight
from mbuild.checkpoints.packings.base import StoredWeight
from mbuild.checkpoints.packings.block_fp8 import BlockFp8Weight
from mbuild.checkpoints.packings.grouped import refuse_act_order
from mbuild.checkpoints.packings.plain import PlainWeight
from mbuild.checkpoints.quantization.fp8 import DYNAMIC
from mbuild.checkpoints.quantization.scheme import Quantization, Scheme
from mbuild.checkpoints.stacked_experts import StackedPart, unstacked
from mbuild.checkpoints.tensors import FLOATS, SCALAR_SHAPES, ModuleTensors, Shape, read_tensor
from mbuild.models.blocks import Norm
from mbuild.models.declared import declared_modules
from mbuild.models.encoder import PREFIX
from mbuild.models.linear import Linear, holds_experts
from mbuild.utils.progress import note
from mbuild_plugins.schemas import EMBEDDING_FORMATS
from mbuild_plugins.weight_formats.base import EXPERT_STACKS, WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import ExpertsSpec, VisionSpec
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
_ONLY_IN_BF16 = {
    "router": "a router only in BF16",
    "kv_up": "the latent's up-projection, which attention absorbs, only in BF16",
}
_MIXED_EXPERTS = "all of a layer's experts in one format, and these experts differ"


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
    for_fp8 = config.quantization is None or config.quantization.fp8_kv_scales
    if for_fp8 and not config.spec.latent:  # a latent is normalized, and needs no scale
        layers = (f"layers.{n}" for n in range(len(config.spec.layers)))
        kv_scales = {name: pair for name in layers if any(pair := unclaimed.take_kv_scales(name))}
    unclaimed.check_empty(encoder_left_out=config.read_vision is not None and vision is None)

    _dequantize_where_needed(modules)
    return Inventory(modules, kv_scales)


def _dequantize_where_needed(modules: dict[str, list[StoredModule]]) -> None:
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for name, parts in modules.items():
        stacks = _stacks_beside(name)
        mixed = len({part.format.name for stack in stacks for part in modules[stack]}) > 1
        for index, part in enumerate(parts):
            reason = _MIXED_EXPERTS if mixed else _why_not_held(name, part.format.name)
            if reason and part.quantized:
                parts[index] = replace(part, dequantize=True)
                reasons[reason].append(part.weight.name)
    for reason, names in reasons.items():
        note(f"dequantizing {len(names)} weights, such as {names[0]}: the engine holds {reason}")


def formats_in_config(config: Config, layout: Layout, module: str) -> list[str]:
    """Returns the engine's format for each projection of a module, from the config alone."""
    if not (stacks := _stacks_beside(module)):
        return _formats_in_config(config, layout, module)
    # The first expert stands for the rest, since matching every name would take seconds.
    first, *others = {name for each in stacks for name in _formats_in_config(config, layout, each)}
    return [BF16.name if others else first] * len(
        layout.stored_modules(module, config.spec.experts)
    )


def _formats_in_config(config: Config, layout: Layout, module: str) -> list[str]:
    formats = []
    for names in _names_in_configs(layout, module):
        if scheme := (config.quantization or Quantization()).scheme_of(*names):
            refuse_act_order(scheme)
        name = _as_held(scheme, module).format.name if scheme else BF16.name
        formats.append(BF16.name if _why_not_held(module, name) else name)
    return formats


def _stacks_beside(module: str) -> list[str]:
    """Returns both of a layer's stacks of experts, if the module is one of them."""
    layer = module.rpartition(".")[0]
    return [f"{layer}.experts_{stack}" for stack in EXPERT_STACKS if holds_experts(module)]


def _as_held(scheme: Scheme, module: str) -> Scheme:
    """Experts have no static scales for their activations."""
    return replace(scheme, static=False) if holds_experts(module) else scheme


def _why_not_held(module: str, format_name: str) -> str | None:
    """Returns the limit, if there is one, that keeps a module from having this format."""
    if format_name == BF16.name:
        return None
    if module == "embedding" and format_name not in EMBEDDING_FORMATS:
        return "the embedding only in BF16 or symmetric int8"
    if module.startswith(PREFIX):
        return "an image encoder only in BF16"
    return _ONLY_IN_BF16.get(module.rpartition(".")[2])


def _names_in_configs(
    layout: Layout, module: str, experts: ExpertsSpec | None = None
) -> list[tuple[str, ...]]:
    """Returns each projection's names. A native config's lists may use Hugging Face's names."""
    pairs = zip(
        *(each.stored_modules(module, experts) for each in (layout, HUGGING_FACE)), strict=True
    )
    return [
        tuple(dict.fromkeys(layout.spellings(own) + HUGGING_FACE.spellings(theirs)))
        for own, theirs in pairs
    ]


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
        experts = config.spec.experts.count if config.spec.experts else 0
        for whole_name, whole in (location.tensors or {}).items():
            for name, tensor in unstacked(self._layout.prefix.sub("", whole_name), whole, experts):
                if (first := self._tensors.setdefault(name, tensor)) is not tensor:
                    raise MbuildError(f"{self._model} holds both {first.name} and {whole_name}")

    @contextmanager
    def _claiming(self, stored_module: str) -> Iterator[ModuleTensors]:
        stored = ModuleTensors(stored_module, self._tensors, self._model, self._layout.config_file)
        yield stored
        for name in stored.taken:
            del self._tensors[name]

    def has(self, module: str) -> bool:
        return self._has_weight(*self._layout.stored_modules(module))

    def _has_weight(self, stored_module: str) -> bool:
        return any(f"{stored_module}.{suffix}" in self._tensors for suffix in WEIGHT_SUFFIXES)

    def _as_spelt(self, stored_module: str) -> str:
        """Returns the name that this checkpoint uses, or if it has none, the one to ask for."""
        names = self._layout.spellings(stored_module)
        usual = names[0] if self._config.spec.latent else names[-1]
        return next(filter(self._has_weight, names), usual)

    def take_weight(self, module: str, shape: Shape) -> StoredTensor:
        with self._claiming(*self._layout.stored_modules(module)) as stored:
            return stored.take(["weight"], [shape], FLOATS)

    def take(self, name: str, module: Linear | Norm) -> list[StoredModule]:
        if isinstance(module, Norm):
            vector = self.take_weight(name, tuple(module.weight.shape))
            return [StoredModule(PlainWeight.unquantized(vector))]
        parts, quantization = [], self._config.quantization or Quantization()
        projections = _names_in_configs(self._layout, name, self._config.spec.experts)
        for names, outputs in zip(projections, module.outputs, strict=True):
            schemes = [_as_held(scheme, name) for scheme in quantization.candidates(*names)]
            schemes += [DYNAMIC] if holds_experts(name) else []  # or FP8 might be read as static
            with self._claiming(self._as_spelt(names[0])) as stored:
                weight = open_weight(stored, outputs, module.inputs, schemes)
                if name.endswith("experts_gate_up"):
                    _check_blocks_of_a_stack(weight)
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
        left = {
            name: tensor.name
            for name, tensor in self._tensors.items()
            if not (encoder_left_out and self._layout.is_vision(name))
            and not (_HARMLESS_IF_ZERO.fullmatch(name) and _is_zero(tensor))
        }
        not_needed = [left.pop(name) for name in list(left) if _NOT_NEEDED.fullmatch(name)]
        scales = [left.pop(name) for name in list(left) if _ACTIVATION_SCALE.fullmatch(name)]
        if unused := list(left.values()):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise MbuildError(
                f"{self._model} holds unused tensors, for which the model in "
                f"{self._layout.config_file} has no place: {', '.join(unused[:3])}{more}"
            )
        if scales:
            note(
                f"not using {len(scales)} activation scales, such as {scales[0]}: where the engine "
                "rounds these activations, it takes their scales from the activations themselves"
            )
        if not_needed:
            note(
                f"leaving out {len(not_needed)} tensors that the engine has no use for, "
                f"such as {not_needed[0]}"
            )


def _check_blocks_of_a_stack(weight: StoredWeight) -> None:
    if not (isinstance(weight, BlockFp8Weight) and isinstance(weight.codes, StackedPart)):
        return
    if weight.outputs % weight.scheme.block_rows:
        raise MbuildError(
            f"in {weight.name}, a block of {weight.scheme.block_rows} rows would span both the "
            f"gate and the up projection, which have {weight.outputs} rows each"
        )


def _is_zero(tensor: StoredTensor) -> bool:
    return not (read_tensor(tensor) if tensor.dtype in FLOATS else tensor.read()).any()
