"""The GPUs that mbuild builds for, as data."""

from dataclasses import dataclass

from mbuild_plugins.gpu import tiles


@dataclass(frozen=True)
class Sku:
    """One GPU product. An engine runs on any GPU of its architecture.

    The other fields guide the choice of tactics, and the memory estimates of `mbuild inspect`.
    """

    name: str
    architecture: tiles.Architecture
    multiprocessors: int
    memory_gib: int
    gigabytes_per_second: int
    teraflops: int
    """NVIDIA's stated rate for dense BF16 with float32 accumulation."""


SKUS = {
    sku.name: sku
    for sku in (
        Sku("a100", tiles.AMPERE, 108, 80, 2039, 312),
        Sku("a100-40gb", tiles.AMPERE, 108, 40, 1555, 312),
        Sku("a10", tiles.AMPERE_RTX, 72, 22, 600, 125),
        Sku("l40s", tiles.ADA, 142, 45, 864, 362),
        Sku("l4", tiles.ADA, 58, 22, 300, 121),
        Sku("rtx4090", tiles.ADA, 128, 24, 1008, 165),
        Sku("rtx5090", tiles.BLACKWELL_RTX, 170, 32, 1792, 210),
        Sku("rtx-pro-6000", tiles.BLACKWELL_RTX, 188, 95, 1792, 504),
        Sku("h100", tiles.HOPPER, 132, 80, 3350, 989),
        Sku("h100-pcie", tiles.HOPPER, 114, 80, 2000, 756),
        Sku("h200", tiles.HOPPER, 132, 140, 4800, 989),
        Sku("b200", tiles.BLACKWELL, 148, 179, 7700, 2250),
    )
}
