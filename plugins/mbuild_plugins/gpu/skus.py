"""The GPUs that mbuild builds for, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmTile:
    rows: int
    outputs: int
    input_bytes: int
    """The depth of one step, in bytes of a row of activations."""
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int
    """At a head size of 128. Larger heads take proportionally fewer."""
    warps: int
    stages: int


@dataclass(frozen=True)
class Architecture:
    """Tiles are the largest that fit the shared memory and registers. None has been timed."""

    sm: int
    shared_bytes: int
    gemm_tiles: tuple[GemmTile, ...]
    """By rising rows. A step takes the first that holds its rows, or the last."""
    chunk_tile: AttentionTile
    decode_tile: AttentionTile = AttentionTile(16, 64, 4, 2)

    @property
    def fp8(self) -> bool:
        """It multiplies FP8, so FP8 layers run as W8A8. Otherwise they run as W8A16."""
        return self.sm >= 89


_SMALL_TILES = (GemmTile(16, 64, 256, 4, 4), GemmTile(64, 64, 128, 4, 4))
_AMPERE = Architecture(
    80, 163 * 1024, (*_SMALL_TILES, GemmTile(128, 128, 128, 8, 4)), AttentionTile(64, 32, 4, 3)
)
_ADA = Architecture(
    89, 99 * 1024, (*_SMALL_TILES, GemmTile(128, 128, 128, 8, 3)), AttentionTile(64, 32, 4, 2)
)
_HOPPER = Architecture(
    90, 227 * 1024, (*_SMALL_TILES, GemmTile(128, 128, 128, 8, 5)), AttentionTile(128, 64, 8, 3)
)
_BLACKWELL = Architecture(
    100, 227 * 1024, (*_SMALL_TILES, GemmTile(256, 128, 128, 8, 4)), AttentionTile(128, 64, 8, 2)
)
_BLACKWELL_RTX = Architecture(120, _ADA.shared_bytes, _ADA.gemm_tiles, _ADA.chunk_tile)


@dataclass(frozen=True)
class Sku:
    name: str
    architecture: Architecture
    multiprocessors: int
    memory_gib: int


SKUS = {
    sku.name: sku
    for sku in (
        Sku("a100", _AMPERE, 108, 80),
        Sku("l40s", _ADA, 142, 45),
        Sku("rtx4090", _ADA, 128, 24),
        Sku("rtx5090", _BLACKWELL_RTX, 170, 32),
        Sku("h100", _HOPPER, 132, 80),
        Sku("h200", _HOPPER, 132, 140),
        Sku("b200", _BLACKWELL, 148, 179),
    )
}
