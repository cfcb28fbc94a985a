"""The settings of one compilation, which come from flags or from a recipe."""

from dataclasses import dataclass
from pathlib import Path

from mbuild_plugins.gpu.skus import SKUS
from mbuild_plugins.weight_formats import WEIGHT_FORMATS

TARGETS = ("cpu", *SKUS)
QUANTIZATIONS = tuple(name for name, each in WEIGHT_FORMATS.items() if each.quantize)


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """A setting that is None takes the prebuilt engine's value, or else its default."""

    model: str
    revision: str | None = None
    chat_template: Path | None = None
    targets: tuple[str, ...] | None = None
    quantize: str | None = None
    kv_dtype: str | None = None
    tp: int | None = None
    draft: str | None = None
    text_only: bool | None = None
    weights: bool = True
    prebuilt: Path | None = None
