"""Whether a model's weights leave room for a useful KV cache on a GPU."""

import warnings
from dataclasses import replace

from mbuild.inject.shard import degrees
from mbuild.models.declared import weight_bytes
from mbuild_plugins.gpu.skus import Sku
from mbuild_runtime.executors.gpu.executor import RESERVE_BYTES
from mbuild_runtime.folder.spec import DecoderSpec, LayerSpec
from mbuild_runtime.kv_cache import KvGeometry
from mbuild_runtime.units import format_bytes

_LEAST_CONTEXT = 4096
_WORKING_BYTES = RESERVE_BYTES + 2**30  # the driver's context, activations and logits


def usable_bytes(sku: Sku) -> int:
    return sku.memory_gib * 2**30 - _WORKING_BYTES


def _needed(spec: DecoderSpec) -> int:
    return weight_bytes(spec.one_rank()) + KvGeometry(spec).bytes_for(
        min(_LEAST_CONTEXT, spec.max_positions)
    )


def warn_unless_it_fits(spec: DecoderSpec, sku: Sku) -> None:
    if _needed(spec) <= usable_bytes(sku):
        return
    in_fp8 = replace(spec, layers=tuple(LayerSpec(la.window, *["fp8"] * 4) for la in spec.layers))  # type: ignore[arg-type]
    degree = next(
        (n for n in degrees(spec) if _needed(replace(spec, tp=n)) <= usable_bytes(sku)), None
    )
    advice = "Choose a GPU with more memory"
    if _needed(in_fp8) <= usable_bytes(sku):
        size = format_bytes(weight_bytes(in_fp8.one_rank()))
        advice = f"With --quantize fp8 the weights are {size}, which fits"
    elif degree:
        advice = f"It would fit on {degree} of them (--tp {degree})"
    warnings.warn(
        f"this model will not fit one {sku.name}: its weights are "
        f"{format_bytes(weight_bytes(spec.one_rank()))}, {format_bytes(_needed(spec))} with "
        f"{_LEAST_CONTEXT:,} tokens of context, and that GPU's {sku.memory_gib} GiB leave "
        f"{format_bytes(usable_bytes(sku))} for both. {advice}",
        stacklevel=1,
    )
