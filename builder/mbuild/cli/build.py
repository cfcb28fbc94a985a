"""The `mbuild compile`, `tune`, `inspect` and `verify` commands."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from mbuild.cli.engine_options import given
from mbuild.config.build import QUANTIZATIONS, TARGETS, BuildConfig
from mbuild.config.recipe import is_recipe, read_recipe
from mbuild_runtime.format.manifest import is_engine

_TARGET = click.Choice(TARGETS, case_sensitive=False)


@click.command("compile")
@click.argument("model")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The engine folder to write.")
@click.option(
    "--target",
    "targets",
    multiple=True,
    type=_TARGET,
    help="The hardware to build for. Repeat the flag for several.  [default: cpu]",
)
@click.option(
    "--quantize", type=click.Choice(QUANTIZATIONS), help="Quantize the decoder layers' weights."
)
@click.option(
    "--kv-dtype",
    type=click.Choice(["bf16", "fp8"]),
    help="The data type of the KV cache.  [default: bf16]",
)
@click.option("--revision", metavar="REV", help="The branch, tag or commit of a model on the hub.")
@click.option(
    "--chat-template",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="A Jinja chat template to write prompts with, in place of the checkpoint's format.",
)
@click.option("--no-weights", is_flag=True, help="Build from the config alone.")
@click.option("--text-only", is_flag=True, default=None, help="Leave the image encoder out.")
@click.option("--tp", type=click.IntRange(1), help="Split each layer over this many ranks.")
@click.option("--draft", metavar="MODEL", help="A draft model for speculative decoding.")
@click.option(
    "--prebuilt",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Attach MODEL's weights to this engine, without tracing or building.",
)
def compile_command(model: str, output: Path | None, no_weights: bool, **flags: Any) -> None:
    """Compile MODEL into an engine folder.

    MODEL is a hub name, a checkpoint folder or a recipe. Flags override a recipe's settings. If
    MODEL is an engine folder, its targets are rebuilt, which needs no checkpoint.
    """
    start, flags = time.monotonic(), given(flags)
    if is_engine(Path(model)):
        if no_weights or flags.keys() - {"targets"}:
            raise click.UsageError(
                f"{model} is an engine: to change more than its targets, compile its checkpoint"
            )
        from mbuild.compiler.compile import rebuild_targets

        destination = output or Path(model)
        rebuild_targets(Path(model), destination, flags.get("targets", ()))
    else:
        recipe = read_recipe(Path(model)) if is_recipe(model) else None
        if output:
            destination = output
        elif recipe:
            destination = recipe.engine
        else:
            raise click.UsageError("the output folder is missing: give -o DIR")
        build = recipe.build if recipe else BuildConfig(model=model)
        if "prebuilt" in flags:
            build = replace(build, targets=None)  # the prebuilt engine may have fewer targets
        from mbuild.compiler.compile import compile_checkpoint

        compile_checkpoint(replace(build, **flags, weights=not no_weights), destination)
    click.echo(f"wrote {destination} in {time.monotonic() - start:.1f} s", err=True)


@click.command("tune")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--device", default="cuda", show_default=True, help="The GPU: cuda or cuda:N.")
def tune_command(folder: Path, device: str) -> None:
    """Check and time each of an engine's tactics on this GPU, and store the fastest."""
    from mbuild.tune.tuner import tune

    for line in tune(folder, device):
        click.echo(line)


@click.command("inspect")
@click.argument("model", metavar="DIR|MODEL")
@click.option(
    "--target",
    type=_TARGET,
    help="The hardware to fit the model on.  [default: the engine's targets, or cpu]",
)
@click.option("--tp", type=click.IntRange(1), help="Split a checkpoint over this many ranks.")
def inspect_command(model: str, target: str | None, tp: int | None) -> None:
    """Show a model's layers, windows, plugins and bytes, and how much context fits."""
    from mbuild.compiler.inspection import describe

    click.echo(describe(model, target, tp))


@click.command("verify")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--against",
    type=click.Choice(["onnxruntime", "transformers"]),
    default="onnxruntime",
    show_default=True,
    help="The reference. transformers also checks the loader, but holds all weights in memory.",
)
@click.option("--checkpoint", metavar="MODEL", help="Where the checkpoint is, if it has moved.")
@click.option("--draft", metavar="MODEL", help="Where the draft's checkpoint is, if it has moved.")
@click.option(
    "--tokens",
    type=click.IntRange(min=1),
    help="The length of the test prompt.  [default: 256, or the context if that is shorter]",
)
@click.option(
    "--executor", help="A CPU instruction set, or direct for a GPU.  [default: the fastest]"
)
def verify_command(
    folder: Path,
    against: str,
    checkpoint: str | None,
    draft: str | None,
    tokens: int | None,
    executor: str | None,
) -> None:
    """Check an engine's files, and its log-probabilities against its checkpoint's."""
    from mbuild.verify.compare import verify

    for line in verify(
        folder,
        against=against,
        model=checkpoint,
        length=tokens,
        executor=executor,
        draft_model=draft,
    ):
        click.echo(line)
