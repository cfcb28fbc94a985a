"""The launcher of paged attention. Each tile is a tactic, and the kernels split the keys."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from mbuild_plugins.gpu.launch import (
    MAX_MULTIPROCESSORS,
    MAX_SEQUENCES,
    Launch,
    Symbol,
    Tactic,
    ceil_div,
    power_of_two,
)
from mbuild_plugins.gpu.launchers.call import PARTIAL_SUMS, OpCall, Tensor, Workspace
from mbuild_plugins.gpu.launchers.rowwise import warps_for
from mbuild_plugins.gpu.tiles import AttentionTile

_PAGE_TOKENS = 16
_NO_WINDOW = 2**30
_EXTRA_WAVES = 3
"""How many waves of tasks the splits of prefill chunks may add."""
_Tiles = Sequence[AttentionTile]


def attention(call: OpCall) -> list[Tactic]:
    tiles = call.config.sku.architecture
    layer = _WindowLayer(call, int(call.attributes["kv_heads"]), call.tensors["rotary"].shape[1])
    return layer.tactics(tiles.decode_tiles, tiles.verify_tiles, tiles.chunk_tiles)


def tiling(
    tile: AttentionTile, dim: int, min_queries: int = 16, *, tile_dim: int = 128
) -> dict[str, Any]:
    """`tile_dim` is the head size that the tile was chosen for. A larger head shrinks the tile."""
    shrink = max(power_of_two(dim) // tile_dim, 1)
    return {
        "warps": tile.warps,
        "stages": tile.stages,
        "blocks_per_sm": tile.blocks_per_sm,
        "BLOCK_QUERIES": max(tile.queries // shrink, min_queries, 16),
        "BLOCK_KEYS": max(tile.keys // shrink, 16),
    }


class PagedLayer(ABC):
    """Describes the launches that attend and merge. A subclass adds those before and after."""

    def __init__(self, call: OpCall, kv_heads: int, dim: int) -> None:
        self.call, self.launch, self.workspace = call, call.config.launch, Workspace()
        self.heads, self.kv_heads, self.dim = int(call.attributes["heads"]), kv_heads, dim
        self.gqa_group, self.rows = self.heads // kv_heads, call.tensors["rotary"].shape[0]
        self.window = min(int(call.attributes.get("window", 0)) or _NO_WINDOW, _NO_WINDOW)
        self.rotary, self.key_dim = 0, dim
        self.token_size = 2 * kv_heads * dim
        """The number of values that the layer caches for a token."""

    @abstractmethod
    def prepare(self, queries: Tensor) -> list[Launch]:
        """Returns the launches that write the queries and the cache."""

    @abstractmethod
    def finish(self, queries: Tensor, results: dict[str, Any]) -> list[Launch]:
        """Returns the launches that turn the splits' results into the op's output."""

    def tactics(self, decode: _Tiles, verify: _Tiles, chunk: _Tiles) -> list[Tactic]:
        """Every tile fills the GPU, so the architecture's first tile is the default."""
        options: list[tuple[AttentionTile, AttentionTile | None]]
        if self.call.decoding:
            options = [(tile, None) for tile in decode]
        elif self.rows <= self.tile_rows(verify[0]):
            options = [(tile, None) for tile in verify if self.rows <= self.tile_rows(tile)]
        else:
            options = [(verify[0], tile) for tile in chunk]
        # Small heads are found only in small models, where attention has little to tune.
        return [self.tactic(*option) for option in options[: None if self.dim > 32 else 1]]

    def tiling(self, tile: AttentionTile) -> dict[str, Any]:
        return tiling(tile, self.dim, power_of_two(self.gqa_group))

    def tile_rows(self, tile: AttentionTile) -> int:
        return int(self.tiling(tile)["BLOCK_QUERIES"]) // self.gqa_group

    def _wave(self, tile: AttentionTile) -> int:
        """The most programs that one KV head can have at once."""
        return MAX_MULTIPROCESSORS * tile.blocks_per_sm // self.kv_heads

    def tactic(self, decode: AttentionTile, chunk: AttentionTile | None) -> Tactic:
        self.workspace = Workspace()
        queries = self.workspace.take("BF16", self.rows, self.heads * self.key_dim)
        decode_rows = 1 if self.call.decoding else self.tile_rows(decode)
        first_chunk_slot = self.rows + (self._wave(decode) + 1) * decode_rows
        max_extra_tiles = _EXTRA_WAVES * self._wave(chunk) if chunk else 0
        slots = first_chunk_slot + (max_extra_tiles * self.tile_rows(chunk) if chunk else 0)
        results: dict[str, Any] = {
            "attended": self.workspace.take("BF16", slots, self.heads, self.dim),
            "log_totals": self.workspace.take("F32", slots, self.heads),
            "split_index": self.workspace.take("I32", self.rows, 3),
        }

        def attend(function: str, grid: Any, tile: AttentionTile, **extra_slots: Any) -> Launch:
            return self.launch(
                f"attention.{function}",
                grid,
                queries=queries,
                **results,
                **extra_slots,
                window=self.window,
                **self.paging(),
                ROTARY=self.rotary,
                KEY_DIM=self.key_dim,
                DECODE_ROWS=decode_rows,
                **self.tiling(tile),
                BLOCK_SEQUENCES=MAX_SEQUENCES,
            )

        shares = Symbol("multiprocessors", times=decode.blocks_per_sm, per=self.kv_heads)
        launches = [
            attend("attend_decodes", (self.kv_heads, shares), decode, first_extra_slot=self.rows)
        ]
        if chunk:
            grid = (Symbol("multiprocessors", times=chunk.blocks_per_sm),)
            extra_slots = {"first_extra_slot": first_chunk_slot, "max_extra_tiles": max_extra_tiles}
            launches.append(attend("attend_chunks", grid, chunk, **extra_slots))
        launches = [*self.prepare(queries), *launches, *self.finish(queries, results)]
        return Tactic((chunk or decode).name, tuple(launches), self.workspace.used)

    def paging(self) -> dict[str, Any]:
        config, arrays = self.call.config, ("positions", "sequence_offsets", "table_offsets")
        return {
            **{name: Tensor.named(name, "I32") for name in (*arrays, "page_table")},
            "kv_pool": Tensor.named("kv_pool", "I64"),
            **{name: Symbol(name) for name in ("sequences", "group", "slot")},
            "KV_HEADS": self.kv_heads,
            "GQA_GROUP": self.gqa_group,
            "DIM": self.dim,
            "PAGE_SIZE": config.layers_per_group * _PAGE_TOKENS * self.token_size,
            "CACHE": config.triton_type(config.kv_dtype),
            "BLOCK_DIM": power_of_two(self.dim),
            "OVERLAP": self.call.overlap,
        }

    def merge(self, results: dict[str, Any], out: Tensor, block_heads: int) -> Launch:
        tensors = self.call.tensors
        return self.launch(
            "attention_merge.merge_splits",
            (self.rows, ceil_div(self.heads, block_heads)),
            warps=min(warps_for(block_heads * power_of_two(self.dim), 8), 16),
            **results,
            input_scale=tensors.get("input_scale"),
            out=out,
            out_scale=tensors.get("out_scale"),
            sequence_offsets=Tensor.named("sequence_offsets", "I32"),
            sequences=Symbol("sequences"),
            HEADS=self.heads,
            DIM=self.dim,
            SCALES=self.call.stored_scales,
            BLOCK_HEADS=block_heads,
            BLOCK_DIM=power_of_two(self.dim),
            OVERLAP=self.call.overlap,
        )


class _WindowLayer(PagedLayer):
    def prepare(self, queries: Tensor) -> list[Launch]:
        block = power_of_two(self.gqa_group + 2)
        product: dict[str, Any] = PARTIAL_SUMS
        launch = self.launch(
            "kv_cache.rotate_and_cache",
            (self.rows, self.kv_heads),
            warps=warps_for(block * power_of_two(self.dim), 16),
            qkv=self.call.tensors["qkv"],
            **product,
            rotary=self.call.tensors["rotary"],
            queries=queries,
            beta=float(self.call.attributes["query_scale_beta"]),
            scale_length=int(self.call.attributes["query_scale_length"]),
            **self.paging(),
            BLOCK_HEADS=block,
        )
        return [launch]

    def finish(self, queries: Tensor, results: dict[str, Any]) -> list[Launch]:
        return [self.merge(results, self.call.tensors["out"], power_of_two(self.heads))]
