"""The settings of one compilation, which come from flags or from a recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mbuild_plugins.gpu.skus import SKUS
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime.format.engine_folder import EngineFolder

CHECKPOINT_CONFIGS = ("params.json", "config.json")
"""A checkpoint holds at least one of these files."""
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MISTRAL_LORA = "lora.safetensors"
ADAPTER_FILES = (PEFT_CONFIG, PEFT_WEIGHTS, MISTRAL_LORA)
"""A LoRA adapter holds at least one of these files."""
TARGETS = ("cpu", *SKUS)
QUANTIZATIONS = ("int4", "int8", *(name for name, each in WEIGHT_FORMATS.items() if each.quantize))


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
    # The engine cache names its folders by the repr, and adds the adapter only if there is one.
    lora: str | None = field(default=None, repr=False)


def holds_adapter(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ADAPTER_FILES)


def choices_of(engine: EngineFolder) -> dict[str, Any]:
    """Returns the options that the engine was compiled with, by their names in BuildConfig."""
    source, draft = engine.manifest.source, engine.draft()
    return {
        "quantize": source.quantize,
        "kv_dtype": engine.spec.kv_dtype,
        "tp": engine.spec.tp,
        "draft": draft.manifest.source.model if draft else None,
        "text_only": source.text_only,
    }
