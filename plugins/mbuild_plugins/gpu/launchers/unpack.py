"""The launches that rearrange stored panels as weights are loaded."""

from mbuild_plugins import panels
from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Launch, Symbol, ceil_div
from mbuild_plugins.gpu.launchers.call import TargetConfig, Tensor, Width

_BLOCK_BYTES = 4096


def unpack(config: TargetConfig, layout: panels.Layout, dtype: str, columns: int) -> Launch:
    if layout == panels.PAIRS:
        return config.launch(
            "unpack.panels_to_rows",
            (Symbol("panel_count"), ceil_div(columns, 256)),
            panels=Tensor.named("panels", dtype),
            out=Tensor.named("out", dtype),
            outputs=Symbol("outputs"),
            inputs=Width(columns),
            BLOCK=256,
        )
    item = DTYPES[dtype].bytes
    size = panels.WIDTH * ceil_div(columns, layout.column_multiple) * layout.column_multiple * item
    return config.launch(
        "unpack.pack_groups" if layout == panels.SCALES else "unpack.interleave_codes",
        (Symbol("panel_count"), ceil_div(size, _BLOCK_BYTES)),
        warps=8,
        panels=Tensor.named("panels", "U8"),
        out=Tensor.named("out", "U8"),
        size=size,
        BITS=4 if layout == panels.NIBBLE_CODES else 8 * item,
        BLOCK=_BLOCK_BYTES,
    )
