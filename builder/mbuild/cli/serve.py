"""The `mbuild serve`, `triton` and `tritonserver` commands."""

import logging
import os
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from mbuild.cli.engine_options import engine_options, given
from mbuild.cli.recipes import engine_for
from mbuild.config.recipe import is_recipe, read_recipe
from mbuild.utils.progress import note
from mbuild_runtime.distributed.torchrun import torchrun_rank
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.utils.log import logger
from mbuild_runtime.utils.units import parse_bytes

_PORT, _PATH = click.IntRange(0, 65535), click.Path(path_type=Path)
_host = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Use 0.0.0.0 to accept other machines.",
)


@click.command("serve", context_settings={"show_default": True})
@click.argument("folder", metavar="DIR|RECIPE")
@_host
@click.option("--port", type=_PORT, default=8000, help="The port. 0 picks a free one.")
@click.option("--served-model-name", help="The model name that requests must use.  [default: any]")
@click.option("--api-key", help="The bearer token that /v1 requires.  [default: $MBUILD_API_KEY]")
@click.option(
    "--max-queue",
    type=click.IntRange(0),
    default=1024,
    help="The maximum number of waiting requests. Further ones get status 429.",
)
@click.option(
    "--max-buffer-bytes",
    type=parse_bytes,
    metavar="SIZE",
    default="1GiB",
    help="The memory that open requests may hold, and the memory that their replies may hold.",
)
@click.option(
    "--drain-seconds",
    type=click.IntRange(0),
    default=120,
    help="How long open requests may run after SIGTERM.",
)
@click.option(
    "--allow-image-host",
    metavar="HOST",
    multiple=True,
    help="A host that image URLs may point to. Repeat the flag for several.",
)
@engine_options
@click.pass_context
def serve_command(context: click.Context, /, folder: str, **flags: Any) -> None:
    """Serve an engine with OpenAI's API. A recipe is compiled first if its engine is missing."""
    recipe = read_recipe(Path(folder)) if is_recipe(folder) else None
    for name, value in recipe.serve.items() if recipe else ():
        if context.get_parameter_source(name) is ParameterSource.DEFAULT:
            flags[name] = value
    _serve(engine_for(recipe) if recipe else Path(folder), **flags)


def _serve(
    folder: Path,
    *,
    host: str,
    port: int,
    served_model_name: str | None,
    api_key: str | None,
    max_queue: int,
    max_buffer_bytes: int,
    drain_seconds: int,
    allow_image_host: tuple[str, ...],
    **options: Any,
) -> None:
    try:
        from mbuild_runtime.server.app import Settings
        from mbuild_runtime.server.fetch import Fetcher
        from mbuild_runtime.server.process import listen, serve
    except ModuleNotFoundError as error:
        raise MbuildError(f"{error}: install mbuild with its `server` extra") from None

    api_key = os.environ.get("MBUILD_API_KEY") if api_key is None else api_key
    for flag, value in (("--api-key", api_key), ("--host", host)):
        # An unset shell variable must not leave the server open to everyone.
        if value is not None and not value.strip():
            raise click.UsageError(f"{flag} is empty")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    settings = Settings(
        model_name=served_model_name,
        api_key=api_key,
        max_queue=max_queue,
        max_buffer_bytes=max_buffer_bytes,
    )
    sources = ImageSources(fetch=Fetcher(allow_image_host))
    if torchrun_rank(Manifest.read(folder).spec.tp):
        Runner(folder, **given(options))  # this rank runs rank 0's steps, and then exits
    with listen(host, port) as listener:
        runner = Runner(folder, sources, **given(options))
        with closing(runner):
            runner.input_processor.warm_up()
            serve(runner, listener, settings, drain_seconds)


@click.command("triton")
@click.argument("folder", metavar="DIR", type=_PATH)
@click.option("-o", "--output", metavar="REPOSITORY", type=_PATH, required=True)
@click.option("--name", help="The model's name.  [default: the engine folder's]")
@engine_options
def triton_command(folder: Path, output: Path, name: str | None, **options: Any) -> None:
    """Write an engine into a model repository for Triton Inference Server."""
    from mbuild.triton_server.repository import write_model

    note(f"wrote {write_model(folder, output, name or folder.resolve().name, given(options))}")


@click.command("tritonserver", context_settings={"show_default": True})
@click.argument("repository", type=_PATH)
@_host
@click.option("--http-port", "http", type=_PORT, default=8000)
@click.option("--grpc-port", "grpc", type=_PORT, default=8001)
@click.option("--metrics-port", "metrics", type=_PORT, default=8002)
@click.argument("extra_flags", metavar="[-- FLAGS]", nargs=-1)
def tritonserver_command(
    repository: Path, host: str, extra_flags: tuple[str, ...], **ports: int
) -> None:
    """Start Triton Inference Server on a repository. The first call installs it with pip."""
    from mbuild.triton_server.local import start_server

    start_server(repository, host, ports, extra_flags)
