"""The tiles that each GPU architecture can choose from."""

from dataclasses import dataclass, replace

_NO_LIMIT = 2**31
LATENT_TILE_DIM = 256
"""The latent size that tiles are given for. A larger latent takes fewer queries and keys."""


@dataclass(frozen=True)
class GemmTile:
    rows: int
    outputs: int
    input_bytes: int
    """The bytes of each activation row that one iteration of the K loop reads."""
    warps: int
    stages: int
    blocks_per_sm: int
    dense_only: bool = False
    """Whether it lacks the registers for the addresses of an expert's scattered rows."""

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.outputs}x{self.input_bytes} stages {self.stages}"

    @property
    def useful_rows(self) -> range:
        """The numbers of rows for which this tile is worth trying."""
        min_rows = 1 if self.rows <= 32 else self.rows // 2 + 1
        return range(min_rows, {16: 16, 32: 64, 64: 1024}.get(self.rows, _NO_LIMIT) + 1)


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int
    """The keys in a block at a head size of 128, or 64 for images. Larger heads take fewer."""
    warps: int
    stages: int
    blocks_per_sm: int

    @property
    def name(self) -> str:
        return f"{self.queries}x{self.keys} stages {self.stages}"


@dataclass(frozen=True)
class LatentTiles:
    """A latent's sums take most of the registers, which leaves one tile for each use."""

    decode: AttentionTile
    verify: AttentionTile
    chunk: AttentionTile


@dataclass(frozen=True, kw_only=True)
class Architecture:
    sm: int
    shared_kib: int
    """The shared memory of one SM. The driver keeps 1 KiB of it for each block."""
    gemm_tiles: tuple[GemmTile, ...]
    expert_gemm_tiles: tuple[GemmTile, ...] = ()
    """Tiles that experts take in place of those in `gemm_tiles` that are `dense_only`."""
    converting_gemm_tiles: tuple[GemmTile, ...]
    """Tiles for operands of two types, as in W8A16, which are converted in registers."""
    quantized_gemm_tiles: tuple[GemmTile, ...]
    """Tiles for weights with a scale for each group. A format may get fewer stages or inputs."""
    decode_tiles: tuple[AttentionTile, ...]
    verify_tiles: tuple[AttentionTile, ...]
    """Tiles for the short sequences of a step that is not all decodes, such as a speculative step.
    """
    chunk_tiles: tuple[AttentionTile, ...]
    latent_tiles: LatentTiles
    fp8_latent_tiles: LatentTiles
    """Tiles for an FP8 cache, whose conversion needs registers too."""
    image_tiles: tuple[AttentionTile, ...]

    def block_shared_bytes(self, blocks_per_sm: int) -> int:
        return (self.shared_kib // blocks_per_sm - 1) * 1024

    @property
    def fp8(self) -> bool:
        """Whether it has FP8 tensor cores. If so FP8 layers run as W8A8, and otherwise as W8A16."""
        return self.sm >= 89

    @property
    def mma_sync(self) -> bool:
        """Whether its tensor cores take both operands from registers."""
        return self.sm not in (90, 100)

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch: see kernels/overlap.py."""
        return self.sm >= 90


UNALIGNED_TILE = GemmTile(64, 64, 64, 4, 2, 2)
"""The tile for rows not aligned to 16 bytes, such as pixels, whose loads take many registers."""
HOPPER = Architecture(
    sm=90,
    shared_kib=228,
    gemm_tiles=(
        GemmTile(16, 64, 256, 4, 5, 2),
        GemmTile(16, 64, 128, 4, 5, 4),
        GemmTile(32, 64, 256, 4, 4, 2),
        GemmTile(64, 64, 128, 4, 6, 2),
        GemmTile(128, 128, 128, 4, 3, 2, dense_only=True),
        GemmTile(128, 256, 128, 8, 4, 1),
    ),
    expert_gemm_tiles=(GemmTile(128, 128, 128, 8, 4, 1),),
    converting_gemm_tiles=(
        GemmTile(16, 64, 256, 4, 4, 2),
        GemmTile(32, 64, 256, 4, 4, 2),
        GemmTile(64, 64, 128, 4, 4, 2),
        GemmTile(128, 128, 128, 8, 4, 1),
    ),
    quantized_gemm_tiles=(
        GemmTile(16, 64, 512, 4, 4, 3),
        GemmTile(32, 64, 256, 4, 5, 3),
        GemmTile(64, 64, 256, 4, 4, 2),
        GemmTile(128, 128, 256, 8, 4, 1),
        GemmTile(256, 128, 128, 8, 5, 1, dense_only=True),
    ),
    decode_tiles=(AttentionTile(16, 64, 4, 5, 2), AttentionTile(16, 32, 4, 5, 3)),
    verify_tiles=(AttentionTile(64, 64, 4, 5, 2),),
    chunk_tiles=(AttentionTile(128, 64, 8, 5, 1), AttentionTile(64, 64, 4, 5, 2)),
    latent_tiles=LatentTiles(
        AttentionTile(16, 64, 4, 5, 2),
        AttentionTile(64, 32, 8, 5, 1),
        AttentionTile(128, 32, 8, 5, 1),
    ),
    fp8_latent_tiles=LatentTiles(
        AttentionTile(16, 32, 4, 5, 2),
        AttentionTile(32, 32, 8, 5, 1),
        AttentionTile(64, 32, 8, 5, 1),
    ),
    image_tiles=(AttentionTile(128, 64, 8, 3, 2), AttentionTile(128, 128, 8, 3, 1)),
)
AMPERE = Architecture(
    sm=80,
    shared_kib=164,
    gemm_tiles=(
        GemmTile(16, 64, 256, 4, 4, 2),
        GemmTile(16, 64, 128, 4, 4, 4),
        GemmTile(32, 64, 256, 4, 4, 2),
        GemmTile(64, 64, 128, 4, 5, 2),
        GemmTile(128, 128, 128, 4, 3, 2, dense_only=True),
        GemmTile(128, 256, 128, 8, 4, 1, dense_only=True),
    ),
    expert_gemm_tiles=(GemmTile(128, 128, 128, 8, 4, 1),),
    converting_gemm_tiles=(
        GemmTile(16, 64, 512, 4, 4, 2),
        GemmTile(32, 64, 256, 4, 5, 2),
        GemmTile(64, 64, 256, 4, 4, 2),
        GemmTile(128, 128, 128, 4, 4, 2, dense_only=True),
    ),
    quantized_gemm_tiles=(
        GemmTile(16, 64, 512, 4, 4, 3),
        GemmTile(32, 64, 256, 4, 5, 3),
        GemmTile(64, 64, 256, 4, 4, 2),
        GemmTile(64, 128, 256, 4, 4, 2, dense_only=True),
    ),
    decode_tiles=(AttentionTile(16, 64, 4, 5, 2), AttentionTile(16, 32, 4, 5, 4)),
    verify_tiles=(AttentionTile(64, 32, 4, 5, 2),),
    chunk_tiles=(AttentionTile(128, 64, 8, 5, 1), AttentionTile(64, 32, 4, 5, 2)),
    latent_tiles=LatentTiles(
        AttentionTile(16, 64, 4, 5, 1),
        AttentionTile(64, 64, 8, 5, 1),
        AttentionTile(64, 64, 8, 5, 1),
    ),
    fp8_latent_tiles=LatentTiles(
        AttentionTile(16, 32, 4, 5, 2),
        AttentionTile(64, 32, 8, 5, 1),
        AttentionTile(64, 32, 8, 5, 1),
    ),
    image_tiles=(AttentionTile(128, 64, 4, 3, 2),),
)
ADA = Architecture(
    sm=89,
    shared_kib=100,
    gemm_tiles=(
        GemmTile(16, 64, 256, 4, 3, 2),
        GemmTile(32, 64, 128, 4, 3, 3),
        GemmTile(64, 64, 128, 4, 3, 3),
        GemmTile(128, 64, 128, 4, 3, 2),
        GemmTile(128, 128, 128, 8, 4, 1),
    ),
    converting_gemm_tiles=(
        GemmTile(16, 64, 256, 4, 4, 2),
        GemmTile(32, 64, 256, 4, 3, 2),
        GemmTile(64, 64, 128, 4, 4, 2),
        GemmTile(128, 128, 128, 8, 4, 1),
    ),
    quantized_gemm_tiles=(
        GemmTile(16, 64, 512, 4, 4, 2),
        GemmTile(32, 64, 256, 4, 4, 2),
        GemmTile(64, 64, 256, 4, 3, 2),
        GemmTile(64, 128, 256, 4, 3, 2, dense_only=True),
    ),
    decode_tiles=(AttentionTile(16, 32, 4, 5, 2), AttentionTile(16, 64, 4, 5, 1)),
    verify_tiles=(AttentionTile(32, 32, 4, 5, 2),),
    chunk_tiles=(AttentionTile(128, 32, 8, 5, 1),),
    latent_tiles=LatentTiles(
        AttentionTile(16, 32, 4, 5, 1),
        AttentionTile(64, 32, 8, 5, 1),
        AttentionTile(64, 32, 8, 5, 1),
    ),
    fp8_latent_tiles=LatentTiles(
        AttentionTile(16, 32, 4, 5, 1),
        AttentionTile(64, 32, 8, 5, 1),
        AttentionTile(64, 32, 8, 5, 1),
    ),
    image_tiles=(AttentionTile(128, 32, 4, 3, 2),),
)
AMPERE_RTX = replace(ADA, sm=86)
BLACKWELL_RTX = replace(
    ADA,
    sm=120,
    fp8_latent_tiles=replace(ADA.fp8_latent_tiles, chunk=AttentionTile(32, 32, 8, 5, 1)),
)
BLACKWELL = replace(
    AMPERE,
    sm=100,
    shared_kib=228,
    expert_gemm_tiles=(),
    gemm_tiles=(
        GemmTile(16, 64, 256, 4, 4, 2),
        GemmTile(32, 64, 256, 4, 4, 2),
        GemmTile(64, 64, 128, 4, 5, 2),
        GemmTile(128, 128, 128, 8, 5, 1),
    ),
    converting_gemm_tiles=(
        GemmTile(16, 64, 256, 4, 4, 2),
        GemmTile(32, 64, 256, 4, 4, 2),
        GemmTile(64, 64, 128, 4, 4, 2),
        GemmTile(128, 128, 128, 8, 4, 1),
    ),
    quantized_gemm_tiles=(
        GemmTile(16, 64, 512, 4, 4, 2),
        GemmTile(32, 64, 256, 4, 4, 2),
        GemmTile(64, 64, 256, 4, 4, 2),
        GemmTile(128, 128, 128, 8, 4, 1, dense_only=True),
    ),
    decode_tiles=(AttentionTile(16, 64, 4, 5, 2),),
    verify_tiles=(AttentionTile(64, 32, 4, 5, 2),),
    chunk_tiles=(AttentionTile(128, 32, 8, 5, 1),),
    latent_tiles=LatentTiles(
        AttentionTile(16, 64, 4, 5, 1),
        AttentionTile(32, 64, 8, 5, 1),
        AttentionTile(32, 64, 8, 5, 1),
    ),
    fp8_latent_tiles=LatentTiles(
        AttentionTile(16, 32, 4, 5, 2),
        AttentionTile(32, 32, 8, 5, 1),
        AttentionTile(32, 32, 8, 5, 1),
    ),
    image_tiles=(AttentionTile(128, 64, 8, 3, 1),),
)
