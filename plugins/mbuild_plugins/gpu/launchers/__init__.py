"""Launchers turn an op into its tactics when a target is built. `LAUNCHERS` maps ops to them.

Launches depend on shapes and never on values, so a CUDA graph can replay them.
"""

from collections.abc import Callable
from functools import partial

from mbuild_plugins import schemas
from mbuild_plugins.gpu.launch import Tactic
from mbuild_plugins.gpu.launchers import (
    attention,
    experts,
    gemm,
    images,
    latent,
    quantized,
    rowwise,
)
from mbuild_plugins.gpu.launchers.call import OpCall

LAUNCHERS: dict[str, Callable[[OpCall], list[Tactic]]] = {
    schemas.EMBEDDING.name: rowwise.embedding,
    schemas.ROTARY_TABLE.name: rowwise.rotary_table,
    schemas.RMS_NORM.name: rowwise.rms_norm,
    schemas.ADD_RMS_NORM.name: rowwise.rms_norm,
    schemas.BIAS_ADD.name: rowwise.bias_add,
    schemas.CONCAT.name: rowwise.concat,
    schemas.COPY.name: rowwise.copy,
    schemas.GATHER_ROWS.name: rowwise.gather_rows,
    schemas.JOIN_SHARDS.name: rowwise.join_shards,
    **{schema.name: gemm.gemm for schema in schemas.GEMMS},
    **{name: partial(quantized.gemm, codes) for name, codes in schemas.QUANTIZED_GEMMS.items()},
    schemas.PAGED_WINDOW_ATTENTION.name: attention.attention,
    schemas.PAGED_LATENT_ATTENTION.name: latent.latent_attention,
    **{
        name: partial(experts.experts, schemas.QUANTIZED_EXPERTS.get(name))
        for name in schemas.EXPERTS
    },
    schemas.EMBEDDING_WITH_IMAGES.name: rowwise.embedding_with_images,
    schemas.INT8_EMBEDDING.name: quantized.int8_embedding,
    schemas.INT8_EMBEDDING_WITH_IMAGES.name: quantized.int8_embedding,
    schemas.GRID_ROTARY_TABLE.name: images.grid_rotary_table,
    schemas.IMAGE_ATTENTION.name: images.attention,
    schemas.MERGE_PATCHES.name: rowwise.copy,  # a cell's patches are adjacent
    schemas.RESIDUAL_ADD.name: rowwise.residual_add,
    **{op.name: partial(rowwise.activate, name) for name, op in schemas.ACTIVATIONS.items()},
    **{op.name: partial(rowwise.glu, name) for name, op in schemas.GLUS.items()},
}
LAUNCHERS |= {fused.name: LAUNCHERS[name] for (name, _), fused in schemas.QUANTIZING.items()}
