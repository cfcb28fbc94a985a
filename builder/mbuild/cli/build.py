"""The commands that read checkpoints."""

import time
from pathlib import Path

import click

from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime.folder.manifest import is_engine

_TARGET = click.Choice(["cpu", *SKUS], case_sensitive=False)


@click.command("compile")
@click.argument("model")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The engine folder to write.")
@click.option(
    "--target",
    "targets",
    multiple=True,
    type=_TARGET,
    help="The hardware to build for; give it again for more.  [default: cpu]",
)
@click.option("--quantize", type=click.Choice(["fp8"]), help="Store the layers' weights in FP8.")
@click.option("--kv-dtype", type=click.Choice(["bf16", "fp8"]), help="[default: bf16]")
@click.option("--no-weights", is_flag=True, help="Build from the config alone.")
@click.option("--text-only", is_flag=True, help="Leave the image encoder out.")
def compile_command(
    model: str,
    output: Path | None,
    targets: tuple[str, ...],
    quantize: str | None,
    kv_dtype: str | None,
    no_weights: bool,
    text_only: bool,
) -> None:
    """Compile MODEL into an engine folder.

    MODEL is a hub name or a checkpoint folder. Given an engine folder, it builds that engine's
    targets again, with no checkpoint.
    """
    start = time.monotonic()
    rebuilding = is_engine(Path(model))
    if rebuilding and (quantize or kv_dtype or no_weights or text_only):
        raise click.UsageError(
            f"{model} is an engine: to change its weights or cache, compile its checkpoint"
        )
    if output is None and not rebuilding:
        raise click.UsageError("say where the engine goes, with -o DIR")
    destination = output or Path(model)

    from mbuild.compile import compile_checkpoint, rebuild_targets

    if rebuilding:
        rebuild_targets(Path(model), destination, targets)
    else:
        compile_checkpoint(
            model,
            destination,
            targets=targets or ["cpu"],
            quantize=quantize,
            fp8_cache=kv_dtype == "fp8",
            weights=not no_weights,
            text_only=text_only,
        )
    click.echo(f"wrote {destination} in {time.monotonic() - start:.1f} s", err=True)


@click.command("inspect")
@click.argument("model", metavar="DIR|MODEL")
@click.option(
    "--target", type=_TARGET, help="Where it must fit.  [default: the engine's targets, or cpu]"
)
def inspect_command(model: str, target: str | None) -> None:
    """Show a model's layers, windows, plugins and bytes, and how much context fits."""
    from mbuild.inspection import describe

    click.echo(describe(model, target))


@click.command("verify")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--against",
    type=click.Choice(["onnxruntime", "transformers"]),
    default="onnxruntime",
    show_default=True,
    help="transformers also checks how the checkpoint was read, and holds all of it in memory.",
)
@click.option("--checkpoint", metavar="MODEL", help="Where the checkpoint is, if it has moved.")
@click.option(
    "--tokens",
    type=click.IntRange(min=1),
    help="The length of the test prompt.  [default: 256, or the context if that is shorter]",
)
@click.option("--executor", help="A CPU kernel version, or direct.  [default: the fastest]")
def verify_command(
    folder: Path, against: str, checkpoint: str | None, tokens: int | None, executor: str | None
) -> None:
    """Check an engine's files, and its log-probabilities against its checkpoint's."""
    from mbuild.verify.compare import verify

    for line in verify(folder, against=against, model=checkpoint, length=tokens, executor=executor):
        click.echo(line)
