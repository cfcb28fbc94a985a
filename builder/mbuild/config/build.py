"""What to compile, from flags or a recipe."""

from dataclasses import dataclass
from pathlib import Path

from mbuild_plugins.gpu.skus import SKUS

TARGETS = ("cpu", *SKUS)


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """None is a choice that was not made: the default, or else the prebuilt engine's."""

    model: str
    targets: tuple[str, ...] | None = None
    quantize: str | None = None
    kv_dtype: str | None = None
    tp: int | None = None
    draft: str | None = None
    text_only: bool | None = None
    weights: bool = True
    prebuilt: Path | None = None
