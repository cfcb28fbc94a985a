"""Launchers turn an op into its tactics when a target is built. `LAUNCHERS` maps ops to them.

Launches depend on shapes and never on values, so a CUDA graph can replay them.
"""

from collections.abc import Callable

from mbuild_plugins import schemas
from mbuild_plugins.gpu.launch import Tactic
from mbuild_plugins.gpu.launchers import attention, gemm, images, rowwise
from mbuild_plugins.gpu.launchers.call import OpCall

_BY_SCHEMA = [
    (schemas.EMBEDDING, rowwise.embedding),
    (schemas.ROTARY_TABLE, rowwise.rotary_table),
    (schemas.RMS_NORM, rowwise.rms_norm),
    (schemas.ADD_RMS_NORM, rowwise.rms_norm),
    (schemas.BIAS_ADD, rowwise.bias_add),
    (schemas.COPY, rowwise.copy),
    (schemas.GATHER_ROWS, rowwise.gather_rows),
    (schemas.JOIN_SHARDS, rowwise.join_shards),
    *((schema, gemm.gemm) for schema in schemas.GEMMS),
    (schemas.PAGED_WINDOW_ATTENTION, attention.attention),
    (schemas.EMBEDDING_WITH_IMAGES, rowwise.embedding_with_images),
    (schemas.GRID_ROTARY_TABLE, images.grid_rotary_table),
    (schemas.IMAGE_ATTENTION, images.attention),
    (schemas.MERGE_PATCHES, rowwise.copy),  # a cell's patches are adjacent
    (schemas.RESIDUAL_ADD, rowwise.residual_add),
    (schemas.GELU, rowwise.gelu),
]
LAUNCHERS: dict[str, Callable[[OpCall], list[Tactic]]] = {
    schema.name: launcher for schema, launcher in _BY_SCHEMA
}
LAUNCHERS |= {fused.name: LAUNCHERS[name] for (name, _), fused in schemas.QUANTIZING.items()}
