"""The first step of both `mbuild compile` and `mbuild inspect`."""

from dataclasses import replace
from typing import Any

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.locate import locate
from mbuild.config.build import BuildConfig
from mbuild.graph.shard import check_degree
from mbuild_runtime.format.spec import DecoderSpec


def open_checkpoint(build: BuildConfig) -> tuple[Checkpoint, DecoderSpec]:
    """Returns the build's checkpoint, and the spec of the engine that the build would make."""
    location = locate(build.model, weights=build.weights, revision=build.revision)
    kv_dtype: Any = build.kv_dtype or "bf16"
    checkpoint = Checkpoint(location, build.quantize, bool(build.text_only), kv_dtype)
    spec = replace(checkpoint.spec, tp=build.tp or 1)
    check_degree(spec)
    return checkpoint, spec
