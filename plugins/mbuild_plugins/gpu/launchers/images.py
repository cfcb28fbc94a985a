"""Launchers of the image encoder's rotary table and attention."""

from typing import Any

from mbuild_plugins.gpu.launch import Symbol, Tactic, power_of_two
from mbuild_plugins.gpu.launchers.attention import tiling
from mbuild_plugins.gpu.launchers.call import OpCall, Tensor, Workspace
from mbuild_plugins.gpu.launchers.rowwise import only

_TILE_DIM = 64


def grid_rotary_table(call: OpCall) -> list[Tactic]:
    rows, width = call.tensors["out"].shape
    launch = call.config.launch(
        "images.grid_rotary_table",
        (rows,),
        warps=1,
        coordinates=call.tensors["coordinates"],
        frequencies=call.tensors["frequencies"],
        out=call.tensors["out"],
        HALF=width // 2,
        BLOCK=power_of_two(width // 2),
    )
    return only(launch)


def attention(call: OpCall) -> list[Tactic]:
    qkv, rotary, workspace = call.tensors["qkv"], call.tensors["rotary"], Workspace()
    (rows, dim), heads = rotary.shape, int(call.attributes["heads"])
    rotated = workspace.take("BF16", rows, 2 * heads * dim)
    sizes: dict[str, Any] = {"HEADS": heads, "DIM": dim, "BLOCK_DIM": max(power_of_two(dim), 16)}
    rotate = call.config.launch(
        "images.rotate_patches",
        (rows,),
        qkv=qkv,
        rotary=rotary,
        rotated=rotated,
        **sizes,
        BLOCK_HEADS=power_of_two(2 * heads),
    )
    tactics = []
    for tile in call.config.sku.architecture.image_tiles[: None if dim > 32 else 1]:
        tiled = tiling(tile, dim, tile_dim=_TILE_DIM)
        if dim > _TILE_DIM:  # four warps are enough for the 64 queries that are left
            tiled["warps"] = 4
        attend = call.config.launch(
            "images.attend_patches",
            (Symbol("images", offset=rows // tiled["BLOCK_QUERIES"]), heads),
            qkv=qkv,
            rotated=rotated,
            out=call.tensors["out"],
            image_offsets=Tensor.named("image_offsets", "I32"),
            images=Symbol("images"),
            **sizes,
            **tiled,
        )
        tactics.append(Tactic(tile.name, (rotate, attend), workspace.used))
    return tactics
