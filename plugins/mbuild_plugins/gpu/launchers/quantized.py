"""Launchers of the ops whose weights have a scale for each group of inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Launch, Tactic, ceil_div
from mbuild_plugins.gpu.launchers.call import OpCall, Tensor
from mbuild_plugins.gpu.launchers.gemm import Gemm
from mbuild_plugins.gpu.launchers.routing import Routing
from mbuild_plugins.gpu.launchers.rowwise import only
from mbuild_plugins.gpu.tiles import UNALIGNED_TILE, GemmTile
from mbuild_plugins.weight_formats.grouped import CODES

MIN_W8A8_GROUP = 32
"""FP8 tensor cores multiply this many inputs at once, so smaller groups run as W8A16."""
_MAX_W8A8_DEPTH = 128
_MAX_W8A8_SUMS = 64  # for each thread, which holds a group's sums beside the totals
_MIN_STAGES = 3
# The wave model's cost of converting weights: the main loops' instructions, at an assumed clock.
_INSTRUCTIONS_PER_WEIGHT = 3
_INSTRUCTIONS_PER_SECOND = 128 * 1.7e9


def gemm(codes: str, call: OpCall) -> list[Tactic]:
    return QuantizedGemm(codes, call).tactics()


def int8_embedding(call: OpCall) -> list[Tactic]:
    tensors, block = call.tensors, 512
    rows, width = tensors["out"].shape
    launch = call.config.launch(
        "embedding.gather_int8",
        (rows, ceil_div(width, block)),
        table=tensors["table"],
        scale=_as_words(tensors["scale"]),
        output_scale=tensors["output_scale"],
        images=tensors.get("image_embeddings"),
        tokens=Tensor.named("tokens", "I32"),
        out=tensors["out"],
        SCALE=tensors["scale"].dtype,
        GROUP=int(call.attributes["group_size"]),
        WIDTH=width,
        BLOCK=block,
    )
    return only(launch)


def _as_words(tensor: Tensor | None) -> Tensor | None:
    return tensor and replace(tensor, dtype="I32")


class QuantizedGemm(Gemm):
    def __init__(self, codes: str, call: OpCall, routing: Routing | None = None) -> None:
        super().__init__(call, routing)
        self.codes, self.group = codes, int(call.attributes["group_size"])
        self.code_bytes = 1 / CODES[codes].per_element
        self.w8a8, self.mma_sync = self.x_item == 1, self.sku.architecture.mma_sync
        self.per_group = [call.tensors[r] for r in ("scale", "zero_point") if r in call.tensors]
        group_bytes = sum(DTYPES[each.dtype].bytes for each in self.per_group)
        self.weight_item = self.code_bytes + group_bytes / (self.group or self.inputs)

    def tiles(self) -> Sequence[GemmTile]:
        tiles = self.allowed(self.sku.architecture.quantized_gemm_tiles)
        if self.unaligned:
            tiles = (UNALIGNED_TILE,)
        if self.w8a8:
            depth = min(self.group, _MAX_W8A8_DEPTH)
            tiles = tuple(
                replace(tile, input_bytes=min(depth, tile.input_bytes))
                for tile in tiles
                if tile.rows * tile.outputs <= _MAX_W8A8_SUMS * 32 * tile.warps
            )
        return [self._fitted(tile) for tile in tiles]

    def usual_tiles(self) -> Sequence[GemmTile]:
        """The last tile serves any number of rows that is too large for the others."""
        (*others, last), rows = self.tiles(), self.rows_per_weight
        usual = [tile for tile in others if rows in tile.useful_rows]
        return [*usual, last] if rows >= last.useful_rows.start or not usual else usual

    def depth(self, tile: GemmTile) -> int:
        return tile.input_bytes // min(self.x_item, 2)

    def _dots(self, tile: GemmTile) -> int:
        return 2 if self.mma_sync and tile.rows > 16 and not (self.w8a8 or self.unaligned) else 1

    def _fitted(self, tile: GemmTile) -> GemmTile:
        """Returns the tile with the stages, and if need be the depth, that shared memory allows."""
        depth, dots = self.depth(tile), self._dots(tile)
        groups = ceil_div(depth // dots, self.group or depth)
        words = sum(ceil_div(groups * DTYPES[each.dtype].bytes, 4) for each in self.per_group)
        stage = tile.rows * tile.input_bytes
        stage += int(tile.outputs * (depth * self.code_bytes + 4 * words * dots))
        room = self.sku.architecture.block_shared_bytes(tile.blocks_per_sm)
        stages = room // stage + self.mma_sync  # whose last stage is in registers
        if stages < min(_MIN_STAGES, tile.stages):
            return self._fitted(replace(tile, input_bytes=tile.input_bytes // 2))
        return replace(tile, stages=min(stages, tile.stages))

    def converting_seconds(self, weights: float) -> float:
        return 0 if self.w8a8 else weights * _INSTRUCTIONS_PER_WEIGHT / _INSTRUCTIONS_PER_SECOND

    def multiply(
        self, tile: GemmTile, splits: int, x: Tensor, x_scale: Tensor | None, sums: Tensor
    ) -> Launch:
        tensors, packed = self.call.tensors, self.codes != "fp8"
        operands: dict[str, Any] = {
            "x": x,
            "x_scale": x_scale,
            # Packed codes are loaded as halfwords, whose type is never used.
            "weight": replace(self.weight, dtype="F16") if packed else self.weight,
            "scale": _as_words(tensors["scale"]),
            "output_scale": tensors["output_scale"],
            "zero_point": _as_words(tensors.get("zero_point")),
            **self.grouping,
            "CODES": self.codes,
            "SCALE": tensors["scale"].dtype,
            "GROUP": self.group,
            "IN_HALVES": packed and self.mma_sync,
            "DOTS": self._dots(tile),
            "STAGES": tile.stages,
        }
        return self.launch("quantized_gemm.gemm", tile, splits, sums, operands)
