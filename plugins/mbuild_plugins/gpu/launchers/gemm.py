"""The GEMM launcher. Its tactics are the architecture's tiles, each with a few split-K factors."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Launch, Tactic, ceil_div, power_of_two
from mbuild_plugins.gpu.launchers import rowwise
from mbuild_plugins.gpu.launchers.call import OpCall, Tensor, Width, Workspace
from mbuild_plugins.gpu.launchers.routing import Routing
from mbuild_plugins.gpu.tiles import UNALIGNED_TILE, GemmTile

MIN_WAVE_USE = 0.7
MAX_TACTICS = 4
MIN_TUNED_BYTES = 2**20
"""A GEMM with smaller weights gets one tactic, since launch overhead is nearly all of its time."""
_MAX_SPLITS = 8
_STEPS_PER_SPLIT = 4  # fewer would never fill the pipeline of loads
_MAX_PARTIAL_BYTES = 2**26
# The wave model's rates, for one SM. They are estimates: none has been measured on a GPU.
_SHARE_OF_PEAK_FLOPS = 0.7
_L2_BYTES_PER_SECOND = 45e9
_SUMMED_BYTES_PER_SECOND = 25e9
_TILE_START_SECONDS = 2e-6


def gemm(call: OpCall) -> list[Tactic]:
    return Gemm(call).tactics()


def best_few(tactics: list[Tactic], multiprocessors: int, weight_bytes: int) -> list[Tactic]:
    """Returns the tactics that the wave model ranks best, preferring those that fill the GPU."""
    full = _filling_the_gpu(tactics, multiprocessors)
    ranked = sorted(full or tactics, key=lambda tactic: tactic.estimate(multiprocessors))
    return ranked[: MAX_TACTICS if weight_bytes >= MIN_TUNED_BYTES else 1]


def _filling_the_gpu(tactics: Iterable[Tactic], multiprocessors: int) -> list[Tactic]:
    return [tactic for tactic in tactics if tactic.wave_use(multiprocessors) >= MIN_WAVE_USE]


class Gemm:
    """A GEMM with BF16 or FP8 weights. Another kernel's launcher can derive from it."""

    def __init__(self, call: OpCall, routing: Routing | None = None) -> None:
        self.call, self.sku, self.routing = call, call.config.sku, routing
        self.x, self.weight, self.out = (call.tensors[name] for name in ("x", "weight", "out"))
        self.rows, self.inputs = self.x.shape
        self.rows_per_weight = routing.usual_rows if routing else self.rows
        self.weights_read = routing.usual_experts if routing else 1
        self.grouping: dict[str, Any] = dict.fromkeys(
            ("pair_lists", "pair_counts", "pairs_per_row")
        )
        """The arguments that divide the rows among experts."""
        self.grouping["EXPERTS"] = power_of_two(routing.experts) if routing else 0
        self.gated = self.weight.shape[0] != self.out.shape[1]
        self.quantizes = bool(call.attributes.get("quantize_input"))
        self.x_item = 1 if self.quantizes else DTYPES[self.x.dtype].bytes
        self.weight_item: float = DTYPES[self.weight.dtype].bytes
        self.unaligned = self.inputs % 16 != 0 or self.x.dtype == "F32"
        self.converts = self.x_item != self.weight_item

    def tactics(self) -> list[Tactic]:
        return [self.with_launches(tactic, tile) for tactic, tile in self.best().items()]

    def best(self) -> dict[Tactic, GemmTile]:
        """Returns the tactics that are worth keeping, best first, with no launches."""
        multiprocessors = self.sku.multiprocessors
        options = self.options(self.usual_tiles())
        if not _filling_the_gpu(options, multiprocessors):
            # Shorter tiles make more thread blocks.
            shorter = self.options(
                tile for tile in self.tiles() if tile.rows < self.rows_per_weight
            )
            options |= {each: shorter[each] for each in _filling_the_gpu(shorter, multiprocessors)}
        weight_bytes = int(
            self.weights_read * self.weight.shape[0] * self.inputs * self.weight_item
        )
        kept = best_few(list(options), multiprocessors, weight_bytes)
        return {tactic: options[tactic] for tactic in kept}

    def usual_tiles(self) -> Sequence[GemmTile]:
        usual = [tile for tile in self.tiles() if self.rows_per_weight in tile.useful_rows]
        return usual or self.tiles()

    def tiles(self) -> Sequence[GemmTile]:
        architecture = self.sku.architecture
        if self.unaligned:
            return [UNALIGNED_TILE]
        if self.converts:
            return self.allowed(architecture.converting_gemm_tiles)
        further = architecture.expert_gemm_tiles if self.routing else ()
        return self.allowed(architecture.gemm_tiles + further)

    def allowed(self, tiles: Iterable[GemmTile]) -> tuple[GemmTile, ...]:
        return tuple(tile for tile in tiles if not (self.routing and tile.dense_only))

    def options(self, tiles: Iterable[GemmTile]) -> dict[Tactic, GemmTile]:
        return {self.estimated(tile, n): tile for tile in tiles for n in self.splits(tile)}

    def splits(self, tile: GemmTile) -> range:
        """SwiGLU needs whole sums, so a gated GEMM is never split."""
        max_splits = min(
            _MAX_SPLITS,
            self.inputs // (self.depth(tile) * _STEPS_PER_SPLIT),
            _MAX_PARTIAL_BYTES // (4 * self.rows * self.out.shape[1]),
        )
        return range(1, 1 + (1 if self.gated else max(max_splits, 1)))

    def depth(self, tile: GemmTile) -> int:
        return tile.input_bytes // self.x_item

    def _row_tiles(self, tile: GemmTile, splits: int) -> int:
        """With experts, this is the likely number that uses its waves worst."""
        if not self.routing:
            return ceil_div(self.rows, tile.rows)
        across, wave = (
            self._output_tiles(tile) * splits,
            self.sku.multiprocessors * tile.blocks_per_sm,
        )
        return min(
            self.routing.likely_tiles(tile.rows), key=lambda n: n / ceil_div(n * across, wave)
        )

    def _output_tiles(self, tile: GemmTile) -> int:
        return ceil_div(self.weight.shape[0], tile.outputs)

    def converting_seconds(self, weights: float) -> float:
        """Returns the time that one SM takes to convert so many weights, if that is significant."""
        return 0

    def estimated(self, tile: GemmTile, splits: int) -> Tactic:
        """Returns a tactic with estimated times and no launches.

        A tile is bound by its arithmetic, its loads from L2, or its share of memory bandwidth.
        """
        sku, inputs, row_tiles = self.sku, self.inputs / splits, self._row_tiles(tile, splits)
        flops = sku.teraflops * 1e12 * (2 if self.x_item == 1 else 1) / sku.multiprocessors
        bandwidth = sku.gigabytes_per_second * 1e9 / sku.multiprocessors
        weights = tile.outputs * inputs * self.weight_item
        loaded = weights + min(tile.rows, self.rows_per_weight) * inputs * self.x_item
        multiplying = 2 * tile.rows * tile.outputs * inputs / (flops * _SHARE_OF_PEAK_FLOPS)
        seconds = max(
            multiplying + self.converting_seconds(tile.outputs * inputs),
            loaded / _L2_BYTES_PER_SECOND,
            weights * self.weights_read / row_tiles / bandwidth,
        )
        partial_bytes = 4 * splits * self.rows * self.out.shape[1] if splits > 1 else 0
        return Tactic(
            f"{tile.name} split {splits}" if splits > 1 else tile.name,
            (),
            splits=splits,
            tiles=row_tiles * self._output_tiles(tile) * splits,
            blocks_per_sm=tile.blocks_per_sm,
            tile_seconds=seconds + _TILE_START_SECONDS / tile.blocks_per_sm,
            other_seconds=2 * partial_bytes / (sku.multiprocessors * _SUMMED_BYTES_PER_SECOND),
        )

    def with_launches(self, tactic: Tactic, tile: GemmTile) -> Tactic:
        config, splits = self.call.config, tactic.splits
        workspace, launches = Workspace(), list[Launch]()
        sums = workspace.take("F32", splits, *self.out.shape) if splits > 1 else self.out
        x, x_scale = self.x, self.call.tensors.get("x_scale")
        if self.quantizes:
            x, x_scale = workspace.take("F8_E4M3", *x.shape), workspace.take("F32", self.rows, 1)
            tensors = {**self.call.tensors, "out": x, "out_scale": x_scale}
            launches += rowwise.copy(replace(self.call, tensors=tensors))[0].launches
        launches.append(self.multiply(tile, splits, x, x_scale, sums))
        if splits > 1:
            size = Width(self.rows * self.out.shape[1])
            add = config.launch(
                "gemm.sum_splits",
                (ceil_div(size, 1024),),
                partial_sums=sums,
                out=self.out,
                size=size,
                splits=splits,
                BLOCK=1024,
                OVERLAP=self.call.overlap,
            )
            launches.append(add)
        return replace(tactic, launches=tuple(launches), workspace=workspace.used)

    def multiply(
        self, tile: GemmTile, splits: int, x: Tensor, x_scale: Tensor | None, sums: Tensor
    ) -> Launch:
        operands = {
            "x": x,
            "x_scale": x_scale,
            "weight": self.weight,
            "scale": self.call.tensors.get("scale"),
            **self.grouping,
            "WEIGHT_FIRST": tile.rows < 128 or self.converts,
        }
        return self.launch("gemm.gemm", tile, splits, sums, operands)

    def launch(
        self, function: str, tile: GemmTile, splits: int, sums: Tensor, operands: dict[str, Any]
    ) -> Launch:
        """Adds to a kernel's own operands the arguments that all GEMM kernels take."""
        row_tiles = (
            self.routing.max_tiles(tile.rows) if self.routing else ceil_div(self.rows, tile.rows)
        )
        return self.call.config.launch(
            function,
            (row_tiles * self._output_tiles(tile), splits),
            warps=tile.warps,
            stages=tile.stages,
            blocks_per_sm=tile.blocks_per_sm,
            **operands,
            out=replace(self.out, dtype="BF16"),
            partial_sums=None if self.gated else replace(sums, dtype="F32"),
            keep_float32=int(sums.dtype == "F32"),
            rows=self.rows,
            outputs=Width(self.out.shape[1]),
            inputs=Width(self.inputs),
            GATED=self.gated,
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_INPUTS=self.depth(tile),
            WHOLE_BLOCKS=self.inputs % self.depth(tile) == 0,
            OVERLAP=self.call.overlap,
        )
