"""The launcher of paged latent attention. It has one tactic for each shape."""

from typing import Any

from mbuild_plugins.gpu.launch import Launch, Symbol, Tactic, ceil_div, power_of_two
from mbuild_plugins.gpu.launchers.attention import PagedLayer, tiling
from mbuild_plugins.gpu.launchers.call import PARTIAL_SUMS, OpCall, Tensor
from mbuild_plugins.gpu.tiles import LATENT_TILE_DIM, AttentionTile

_MAX_GROUP = 16
"""The most heads in one program. Further groups of heads read the same keys from L2."""
_MERGED_VALUES, _PROJECTION_BLOCK = 1024, 64


def latent_attention(call: OpCall) -> list[Tactic]:
    architecture, fp8 = call.config.sku.architecture, call.config.kv_dtype != "BF16"
    tiles = architecture.fp8_latent_tiles if fp8 else architecture.latent_tiles
    return _LatentLayer(call).tactics([tiles.decode], [tiles.verify], [tiles.chunk])


class _LatentLayer(PagedLayer):
    """Each group of heads takes the place of a KV head, and `dim` is the latent's size."""

    def __init__(self, call: OpCall) -> None:
        heads, [latent] = int(call.attributes["heads"]), call.tensors["kv_norm"].shape
        group = max(size for size in range(1, _MAX_GROUP + 1) if heads % size == 0)
        super().__init__(call, heads // group, latent)
        self.rotary, self.plain = call.tensors["rotary"].shape[1], call.tensors["key_up"].shape[1]
        self.key_dim = self.token_size = ceil_div(latent + self.rotary, 16) * 16

    def tiling(self, tile: AttentionTile) -> dict[str, Any]:
        """A chunk keeps at least 32 queries, or it would mostly wait for its keys."""
        return tiling(tile, self.dim, min(tile.queries, 32), tile_dim=LATENT_TILE_DIM)

    def prepare(self, queries: Tensor) -> list[Launch]:
        tensors, attributes = self.call.tensors, self.call.attributes
        scales = self.workspace.take("F32", self.rows)
        product: dict[str, Any] = PARTIAL_SUMS
        cache = self.launch(
            "latent.cache_latent",
            (self.rows,),
            q=tensors["q"],
            kv=tensors["kv"],
            **product,
            rotary=tensors["rotary"],
            kv_norm=tensors["kv_norm"],
            queries=queries,
            query_scales=scales,
            epsilon=float(attributes["epsilon"]),
            softmax_scale=float(attributes["softmax_scale"]),
            beta=float(attributes["query_scale_beta"]),
            scale_length=int(attributes["query_scale_length"]),
            **self.paging(),
            ROTARY=self.rotary,
            KEY_DIM=self.key_dim,
            PLAIN=self.plain,
            INTERLEAVED=bool(attributes["interleaved"]),
            BLOCK_HEADS=power_of_two(self.heads),
            BLOCK_HALF=power_of_two(self.rotary // 2),
        )
        return [cache, self._project(tensors["q"], scales, tensors["key_up"], queries)]

    def finish(self, queries: Tensor, results: dict[str, Any]) -> list[Launch]:
        # The queries are no longer needed, and their memory is large enough.
        merged = Tensor(queries.address, "BF16", (self.rows, self.heads * self.dim))
        tensors = self.call.tensors
        heads = min(max(_MERGED_VALUES // power_of_two(self.dim), 1), power_of_two(self.heads))
        return [
            self.merge(results, merged, heads),
            self._project(merged, None, tensors["value_up"], tensors["out"]),
        ]

    def _project(self, x: Tensor, scales: Tensor | None, weight: Tensor, out: Tensor) -> Launch:
        outputs, block = weight.shape[0] // self.heads, _PROJECTION_BLOCK
        return self.launch(
            "latent.project_heads",
            (ceil_div(outputs, block), self.heads, ceil_div(self.rows, block)),
            stages=3,
            x=x,
            x_scale=scales,
            weight=weight,
            out=out,
            sequence_offsets=Tensor.named("sequence_offsets", "I32"),
            sequences=Symbol("sequences"),
            INPUTS=weight.shape[1],
            OUTPUTS=outputs,
            X_STRIDE=x.shape[1] // self.heads,
            OUT_STRIDE=out.shape[1] // self.heads,
            BLOCK=block,
            OVERLAP=self.call.overlap,
        )
