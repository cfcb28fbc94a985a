"""`mbuild.compile`, the Python form of the `mbuild compile` command."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from mbuild.config.blocks import read_block
from mbuild.config.build import QUANTIZATIONS, TARGETS, BuildConfig
from mbuild.config.gguf import refuse_gguf
from mbuild.config.recipe import is_recipe, read_recipe
from mbuild.utils.install import require_builder
from mbuild_runtime.errors import InputError, require_integer
from mbuild_runtime.format.manifest import is_engine

_Path = str | os.PathLike[str]


class _Options(Struct):
    targets: tuple[Literal[TARGETS], ...] | None = None  # type: ignore[valid-type]
    quantize: Literal[QUANTIZATIONS] | None = None  # type: ignore[valid-type]
    kv_dtype: Literal["bf16", "fp8"] | None = None
    revision: str | None = None
    text_only: bool | None = None


def compile(
    model: _Path,
    output: _Path | None = None,
    *,
    targets: str | Sequence[str] | None = None,
    quantize: str | None = None,
    kv_dtype: str | None = None,
    revision: str | None = None,
    chat_template: _Path | None = None,
    no_weights: bool = False,
    text_only: bool | None = None,
    tp: int | None = None,
    draft: _Path | None = None,
    prebuilt: _Path | None = None,
    lora: _Path | None = None,
) -> Path:
    """Compiles `model` into the engine folder `output`, and returns that folder.

    `model` is a hub name, a checkpoint folder, a LoRA adapter or a recipe. The keyword arguments
    are the flags of `mbuild compile`, and override a recipe's settings. If `model` is an engine
    folder, its targets are rebuilt. Only a recipe or an engine folder may leave `output` out.

    An expected failure raises `MbuildError`, and leaves an earlier engine at `output` whole.
    """
    require_builder("compiling")
    checked = {
        "targets": list(targets) if isinstance(targets, tuple) else targets,
        "quantize": quantize,
        "kv_dtype": kv_dtype,
        "revision": revision,
        "text_only": text_only,
    }
    options: dict[str, Any] = read_block(_Options, checked)
    if tp is not None:
        options["tp"] = require_integer("tp", tp, 1)
    for name, other_model in (("draft", draft), ("lora", lora)):
        if other_model is not None:
            options[name] = os.fspath(other_model)
    for name, path in (("chat_template", chat_template), ("prebuilt", prebuilt)):
        if path is not None:
            options[name] = Path(path)
    if no_weights:
        options["weights"] = False

    model, destination = os.fspath(model), None if output is None else Path(output)
    if is_engine(Path(model)):
        return _rebuild(Path(model), destination or Path(model), options)
    refuse_gguf(model)  # before torch's slow import
    build = BuildConfig(model=model)
    if is_recipe(model):
        recipe = read_recipe(Path(model))
        build, destination = recipe.build, destination or recipe.engine
    if destination is None:
        raise InputError(
            "the output folder is missing: give -o DIR, or `output` in Python", field="output"
        )
    if prebuilt is not None:
        build = replace(build, targets=None)  # the prebuilt engine may have fewer targets
    from mbuild.compiler.compile import compile_checkpoint

    compile_checkpoint(replace(build, **options), destination)
    return destination


def _rebuild(engine: Path, destination: Path, options: dict[str, Any]) -> Path:
    if options.keys() - {"targets"}:
        raise InputError(
            f"{engine} is an engine: to change more than its targets, compile its checkpoint",
            field="model",
        )
    from mbuild.compiler.compile import rebuild_targets

    rebuild_targets(engine, destination, options.get("targets", ()))
    return destination
