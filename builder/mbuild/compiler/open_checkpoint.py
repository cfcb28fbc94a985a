"""The first step of both `mbuild compile` and `mbuild inspect`."""

from dataclasses import replace
from typing import Any

from mbuild.checkpoints import hub
from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.generation_config import GENERATION_CONFIG, read_sampling_defaults
from mbuild.checkpoints.locate import AdapterAsModelError, locate
from mbuild.config.build import BuildConfig, holds_adapter
from mbuild.graph.shard import check_degree
from mbuild.lora.adapter import Adapter, open_adapter
from mbuild.lora.merged_checkpoint import MergedCheckpoint
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec


def open_checkpoint(
    build: BuildConfig, *, is_draft: bool = False
) -> tuple[Checkpoint, DecoderSpec]:
    """Returns the build's checkpoint, and the spec of the engine that the build would make.

    If the model is an adapter, the checkpoint is its base with that adapter merged.
    """
    # An adapter is small, so it is checked before the base is downloaded.
    adapter = None if build.lora is None else open_adapter(build.lora)
    try:
        checkpoint = _open(build, adapter)
    except AdapterAsModelError:
        if adapter or is_draft:
            raise
        checkpoint = _open_with_its_base(build)
    spec = replace(checkpoint.spec, tp=build.tp or 1)
    check_degree(spec)
    return checkpoint, spec


def sampling_defaults_of(checkpoint: Checkpoint) -> dict[str, int | float]:
    """An adapter's generation config takes the place of its base's."""
    folder = checkpoint.location.folder
    if (
        isinstance(checkpoint, MergedCheckpoint)
        and (checkpoint.adapter.folder / GENERATION_CONFIG).is_file()
    ):
        folder = checkpoint.adapter.folder
    return read_sampling_defaults(folder)


def _open(build: BuildConfig, adapter: Adapter | None) -> Checkpoint:
    location = locate(build.model, weights=build.weights, revision=build.revision)
    kv_dtype: Any = build.kv_dtype or "bf16"
    options = build.quantize, bool(build.text_only), kv_dtype
    if adapter:
        checkpoint: Checkpoint = MergedCheckpoint(location, adapter, *options)
    else:
        checkpoint = Checkpoint(location, *options)
        if holds_adapter(location.folder):
            note(
                f"{build.model} also holds a LoRA adapter, which is not merged. If its weights "
                f"are still the base's, add --lora {build.model}"
            )
    checkpoint.source = replace(checkpoint.source, requested_revision=build.revision)
    return checkpoint


def _open_with_its_base(build: BuildConfig) -> Checkpoint:
    name = f"{build.model}@{build.revision}" if build.revision else build.model
    adapter = open_adapter(name)
    advice = f"Give the checkpoint that it was trained on: `mbuild compile BASE --lora {name}`"
    if (base := adapter.settings.base) is None:
        raise MbuildError(f"{build.model} is a LoRA adapter that does not name its base. {advice}")
    note(f"{build.model} is a LoRA adapter, and its base is {base}")
    revision = adapter.settings.base_revision if hub.is_hub_name(base) else None
    try:
        return _open(replace(build, model=base, revision=revision), adapter)
    except MbuildError as error:
        raise MbuildError(
            f"{build.model} is a LoRA adapter, and cannot be merged into the base that it names, "
            f"{base}: {str(error).rstrip('.?')}. {advice}"
        ) from None
