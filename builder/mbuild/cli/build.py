"""The `mbuild compile`, `tune`, `inspect` and `verify` commands."""

import time
from pathlib import Path
from typing import Any

import click

from mbuild import api
from mbuild.cli.build_options import build_options, quantize_option
from mbuild.cli.engine_options import given
from mbuild.config.build import TARGETS
from mbuild.utils.install import require_builder
from mbuild_runtime.errors import InputError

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
@build_options
@click.option("--no-weights", is_flag=True, help="Build from the config alone.")
@click.option(
    "--prebuilt",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Attach MODEL's weights to this engine, without tracing or building.",
)
def compile_command(model: str, output: Path | None, **flags: Any) -> None:
    """Compile MODEL into an engine folder.

    MODEL is a hub name, a checkpoint folder, a LoRA adapter or a recipe. Flags override a recipe's
    settings. If MODEL is an engine folder, its targets are rebuilt, which needs no checkpoint.
    """
    start = time.monotonic()
    try:
        destination = api.compile(model, output, **given(flags))
    except InputError as error:
        if error.field in ("model", "output"):
            raise click.UsageError(str(error)) from None
        raise
    click.echo(f"wrote {destination} in {time.monotonic() - start:.1f} s", err=True)


@click.command("tune")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--device", default="cuda", show_default=True, help="The GPU: cuda or cuda:N.")
def tune_command(folder: Path, device: str) -> None:
    """Check and time each of an engine's tactics on this GPU, and store the fastest."""
    require_builder("`mbuild tune`")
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
@quantize_option
def inspect_command(model: str, target: str | None, tp: int | None, quantize: str | None) -> None:
    """Show a model's layers, windows, plugins and bytes, and how much context fits."""
    require_builder("`mbuild inspect`")
    from mbuild.compiler.inspection import describe

    click.echo(describe(model, target, tp, quantize))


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
@click.option("--lora", metavar="ADAPTER", help="Where the merged adapter is, if it has moved.")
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
    lora: str | None,
    tokens: int | None,
    executor: str | None,
) -> None:
    """Check an engine's files, and its log-probabilities against its checkpoint's."""
    require_builder("`mbuild verify`")
    from mbuild.verify.compare import verify

    for line in verify(
        folder,
        against=against,
        model=checkpoint,
        length=tokens,
        executor=executor,
        draft_model=draft,
        lora=lora,
    ):
        click.echo(line)
