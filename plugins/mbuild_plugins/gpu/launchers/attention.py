from typing import Any

from mbuild_plugins.gpu.launch import Array, Call, Launch, ceil_div, power_of_two
from mbuild_plugins.gpu.skus import AttentionTile

_PAGE_TOKENS = 16
_NO_WINDOW = 2**30
_MAX_SPLITS = 32


def attention(call: Call) -> list[Launch]:
    """A step with as many rows as sequences, padding included, must hold only decodes."""
    layer = _Layer(call)
    chunks = [layer.attend_chunks()] if layer.rows > layer.sequences else []
    return [layer.rotate_and_cache(), *chunks, *layer.attend_decodes()]


class _Layer:
    def __init__(self, call: Call) -> None:
        self.call, self.launch, self.out = call, call.setup.launch, call.arrays["out"]
        self.architecture = call.setup.sku.architecture
        self.heads, self.kv_heads = int(call.attributes["heads"]), int(call.attributes["kv_heads"])
        self.sharing = self.heads // self.kv_heads
        self.rows, self.dim = call.arrays["rotary"].shape
        self.sequences = call.arrays["sequence_offsets"].shape[0] - 1
        self.window = min(int(call.attributes["window"]) or _NO_WINDOW, _NO_WINDOW)
        self.queries = call.workspace.take("BF16", *self.out.shape)

    def _step(self, *names: str) -> dict[str, Array]:
        return {name: self.call.arrays[name] for name in names}

    def _paging(self) -> dict[str, Any]:
        setup = self.call.setup
        return {
            **self._step("positions", "sequence_offsets", "table_offsets", "page_table", "kv_pool"),
            "sequences": self.sequences,
            "group": int(self.call.attributes["group"]),
            "slot": int(self.call.attributes["slot"]),
            "KV_HEADS": self.kv_heads,
            "SHARING": self.sharing,
            "DIM": self.dim,
            "PAGE_SIZE": setup.layers_per_group * self.kv_heads * 2 * _PAGE_TOKENS * self.dim,
            "CACHE": setup.triton_type(setup.kv_dtype),
            "BLOCK_DIM": self._block_dim(),
        }

    def _block_dim(self) -> int:
        return power_of_two(self.dim)

    def _tiling(self, tile: AttentionTile) -> dict[str, Any]:
        shrink = max(self._block_dim() // 128, 1)
        return {
            "warps": tile.warps,
            "stages": tile.stages,
            "BLOCK_QUERIES": max(tile.queries // shrink, power_of_two(self.sharing), 16),
            "BLOCK_KEYS": tile.keys // shrink,
        }

    def rotate_and_cache(self) -> Launch:
        return self.launch(
            "attention.rotate_and_cache",
            (self.rows, self.kv_heads),
            qkv=self.call.arrays["qkv"],
            rotary=self.call.arrays["rotary"],
            queries=self.queries,
            beta=float(self.call.attributes["query_scale_beta"]),
            scale_length=int(self.call.attributes["query_scale_length"]),
            **self._paging(),
            BLOCK_HEADS=power_of_two(self.sharing),
        )

    def attend_chunks(self) -> Launch:
        tiling = self._tiling(self.architecture.chunk_tile)
        tokens = tiling["BLOCK_QUERIES"] // self.sharing
        return self.launch(
            "attention.attend_chunks",
            (self.rows // tokens + self.sequences, self.kv_heads),
            queries=self.queries,
            out=self.out,
            window=self.window,
            **self._paging(),
            **tiling,
        )

    def attend_decodes(self) -> list[Launch]:
        # Enough programs to fill the GPU, and some even in a full batch, where one may be long.
        wanted = ceil_div(4 * self.call.setup.sku.multiprocessors, self.sequences * self.kv_heads)
        splits = min(max(wanted, 4), _MAX_SPLITS)
        parts = self.call.workspace.take("F32", self.sequences, self.heads, splits, self.dim)
        log_totals = self.call.workspace.take("F32", self.sequences, self.heads, splits)
        attend = self.launch(
            "attention.attend_decodes",
            (self.sequences, self.kv_heads, splits),
            queries=self.queries,
            parts=parts,
            log_totals=log_totals,
            window=self.window,
            **self._paging(),
            **self._tiling(self.architecture.decode_tile),
        )
        merge = self.launch(
            "attention.merge_splits",
            (self.sequences, self.heads),
            parts=parts,
            log_totals=log_totals,
            out=self.out,
            window=self.window,
            positions=self.call.arrays["positions"],
            sequence_offsets=self.call.arrays["sequence_offsets"],
            splits=splits,
            DIM=self.dim,
            BLOCK_DIM=self._block_dim(),
            BLOCK_SPLITS=_MAX_SPLITS,
        )
        return [attend, merge]
