from mbuild_plugins.gpu.launch import ITEM_BYTES, Array, Call, Launch, Setup, Width, ceil_div

_MAX_SPLITS = 8
_STEPS_PER_SPLIT = 4  # fewer would never fill the pipeline of loads
_BLOCK = 1024


def gemm(call: Call) -> list[Launch]:
    setup, arrays = call.setup, call.arrays
    x, out = arrays["x"], arrays["out"]
    (rows, inputs), outputs = x.shape, out.shape[1]
    tiles = setup.sku.architecture.gemm_tiles
    tile = next((tile for tile in tiles if rows <= tile.rows), tiles[-1])
    depth = tile.input_bytes // ITEM_BYTES[x.dtype]
    programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)

    # A decode step is bound by memory, which takes a few programs on every SM to saturate.
    splits = 1
    if tile is not tiles[-1]:
        wanted = ceil_div(2 * setup.sku.multiprocessors, programs)
        splits = max(1, min(wanted, _MAX_SPLITS, inputs // (depth * _STEPS_PER_SPLIT)))
    parts = call.workspace.take("F32", splits, rows, outputs) if splits > 1 else out
    multiply = setup.launch(
        "gemm.gemm",
        (programs, splits),
        warps=tile.warps,
        stages=tile.stages,
        x=x,
        x_scale=arrays.get("x_scale"),
        weight=arrays["weight"],
        scale=arrays.get("scale"),
        out=parts,
        rows=rows,
        outputs=Width(outputs),
        inputs=Width(inputs),
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK_INPUTS=depth,
    )
    if splits == 1:
        return [multiply]
    size = Width(rows * outputs)
    grid = (ceil_div(size, _BLOCK),)
    add = setup.launch(
        "gemm.sum_splits", grid, parts=parts, out=out, size=size, splits=splits, BLOCK=_BLOCK
    )
    return [multiply, add]


def unpack_panels(setup: Setup, panels: int, out: Array) -> Launch:
    """From the stored layout, at the address `panels`, to the rows that the GEMM reads."""
    outputs, inputs = out.shape
    return setup.launch(
        "gemm.unpack_panels",
        (ceil_div(outputs, 16), ceil_div(inputs, 256)),
        panels=Array(panels, out.dtype, ()),
        out=out,
        outputs=outputs,
        inputs=Width(inputs),
        BLOCK=256,
    )
