from typing import Any

from mbuild_plugins.gpu.launch import Call, Launch, power_of_two


def grid_rotary_table(call: Call) -> list[Launch]:
    rows, width = call.arrays["out"].shape
    launch = call.setup.launch(
        "images.grid_rotary_table",
        (rows,),
        warps=1,
        coordinates=call.arrays["coordinates"],
        frequencies=call.arrays["frequencies"],
        out=call.arrays["out"],
        HALF=width // 2,
        BLOCK=power_of_two(width // 2),
    )
    return [launch]


def attention(call: Call) -> list[Launch]:
    qkv, rotary, offsets = (call.arrays[name] for name in ("qkv", "rotary", "image_offsets"))
    (rows, dim), heads, images = rotary.shape, int(call.attributes["heads"]), offsets.shape[0] - 1
    turned = call.workspace.take("BF16", rows, 2 * heads * dim)
    sizes: dict[str, Any] = {"HEADS": heads, "DIM": dim, "BLOCK_DIM": max(power_of_two(dim), 16)}
    rotate = call.setup.launch(
        "images.rotate_patches",
        (rows,),
        qkv=qkv,
        rotary=rotary,
        turned=turned,
        **sizes,
        BLOCK_HEADS=power_of_two(2 * heads),
    )
    tile, shrink = call.setup.sku.architecture.chunk_tile, max(sizes["BLOCK_DIM"] // 128, 1)
    attend = call.setup.launch(
        "images.attend_patches",
        (rows // (tile.queries // shrink) + images, heads),
        warps=tile.warps,
        stages=tile.stages,
        qkv=qkv,
        turned=turned,
        out=call.arrays["out"],
        image_offsets=offsets,
        images=images,
        **sizes,
        BLOCK_QUERIES=tile.queries // shrink,
        BLOCK_KEYS=tile.keys // shrink,
    )
    return [rotate, attend]
