"""Estimates whether a model's weights leave room for a useful KV cache on a GPU."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

from mbuild.graph.shard import degrees
from mbuild.models.declared import weight_bytes
from mbuild.quantize.formats import quantized_spec
from mbuild_plugins.gpu.skus import Sku
from mbuild_runtime.executors.gpu.executor import RESERVE_BYTES
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.utils.units import format_bytes

_MIN_CONTEXT = 4096
_BATCH_TOKENS, _SEQUENCES = 512, 256  # an engine's defaults
_DRIVER_BYTES, _WORKSPACE_BYTES, _NCCL_BYTES = 2**29, 2**28, 2**31


def working_bytes(spec: DecoderSpec) -> int:
    """Returns the memory that either executor needs beside the weights and the KV cache."""

    def activations(tokens: int, hidden: int, mlp: int) -> int:
        """A TensorRT plan may hold gate, up and their product in BF16, and eight float32 rows."""
        return tokens * (3 * 2 * mlp + 8 * 4 * hidden)

    logits_bytes = 4 * _SEQUENCES * spec.vocab_size
    size = _DRIVER_BYTES + RESERVE_BYTES + _WORKSPACE_BYTES
    size += activations(_BATCH_TOKENS, spec.hidden_size, spec.mlp_size // spec.tp)
    size += 4 * logits_bytes  # the sampler has three arrays of the same size
    if spec.tp > 1:
        size += _NCCL_BYTES + 2 * logits_bytes  # the shards are gathered before they are joined
    if vision := spec.vision:
        patches = vision.max_cells * vision.cell_patches
        size += activations(patches, vision.hidden_size, vision.mlp_size)
    return size


def usable_bytes(spec: DecoderSpec, sku: Sku) -> int:
    return sku.memory_gib * 2**30 - working_bytes(spec)


def _bytes_needed(spec: DecoderSpec) -> int:
    return weight_bytes(spec.one_rank()) + KvGeometry(spec).bytes_for(
        min(_MIN_CONTEXT, spec.max_positions)
    )


def _fits(spec: DecoderSpec, sku: Sku) -> bool:
    return _bytes_needed(spec) <= usable_bytes(spec, sku)


def _ways_to_fit(spec: DecoderSpec, sku: Sku) -> Iterator[str]:
    for quantize in ("fp8", "int4"):
        if _fits(smaller := quantized_spec(spec, quantize), sku):
            size = format_bytes(weight_bytes(smaller.one_rank()))
            yield f"With --quantize {quantize} the weights are {size}, which fits"
            break
    if degree := next((n for n in degrees(spec) if _fits(replace(spec, tp=n), sku)), None):
        yield f"It would fit on {degree} of them (--tp {degree})"


def warn_unless_it_fits(spec: DecoderSpec, sku: Sku) -> None:
    if _fits(spec, sku):
        return
    advice = ". ".join(_ways_to_fit(spec, sku)) or "Choose a GPU with more memory"
    warnings.warn(
        f"this model will not fit one {sku.name}: its weights are "
        f"{format_bytes(weight_bytes(spec.one_rank()))}, {format_bytes(_bytes_needed(spec))} with "
        f"{_MIN_CONTEXT:,} tokens of context, and that GPU's {sku.memory_gib} GiB leave "
        f"{format_bytes(usable_bytes(spec, sku))} for both. {advice}",
        stacklevel=1,
    )
