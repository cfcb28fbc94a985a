"""The flags of `mbuild serve` that set up the HTTP server, and the start of that server."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from mbuild.cli.engine_options import Command, given
from mbuild_runtime.distributed.torchrun import torchrun_rank
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.utils.log import LOG_LEVELS
from mbuild_runtime.utils.units import parse_bytes

PORT = click.IntRange(0, 65535)
host_option = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Use 0.0.0.0 to accept other machines.",
)
_OPTIONS = [
    host_option,
    click.option("--port", type=PORT, default=8000, help="The port. 0 picks a free one."),
    click.option(
        "--served-model-name", help="The model name that requests must use.  [default: any]"
    ),
    click.option("--api-key", help="The key that clients must send.  [default: $MBUILD_API_KEY]"),
    click.option(
        "--max-queue",
        type=click.IntRange(0),
        default=1024,
        help="The maximum number of waiting requests. Further ones get status 429.",
    ),
    click.option(
        "--max-buffer-bytes",
        type=parse_bytes,
        metavar="SIZE",
        default="1GiB",
        help="The memory that open requests may hold, and the memory that their replies may hold.",
    ),
    click.option(
        "--drain-seconds",
        type=click.IntRange(0),
        default=120,
        help="How long open requests may run after SIGTERM.",
    ),
    click.option(
        "--allow-image-host",
        metavar="HOST",
        multiple=True,
        help="A host that image URLs may point to. Repeat the flag for several.",
    ),
    click.option(
        "--allowed-origin",
        metavar="ORIGIN",
        multiple=True,
        help="An origin whose web pages may call the server, or * for any. "
        "Repeat the flag for several.",
    ),
    click.option(
        "--log-level",
        type=click.Choice(LOG_LEVELS, case_sensitive=False),
        default="info",
        help="The least severe messages that are logged. Every request is logged at info.",
    ),
]


def server_options(command: Command) -> Command:
    for add_flag in reversed(_OPTIONS):
        command = add_flag(command)
    return command


def start_server(
    find_engine: Callable[[], Path],
    *,
    host: str,
    port: int,
    served_model_name: str | None,
    api_key: str | None,
    max_queue: int,
    max_buffer_bytes: int,
    drain_seconds: int,
    allow_image_host: tuple[str, ...],
    allowed_origin: tuple[str, ...],
    log_level: str,
    **options: Any,
) -> None:
    """Checks the flags before it calls `find_engine`, which may compile for minutes."""
    try:
        from mbuild_runtime.server.app import Settings
        from mbuild_runtime.server.cors import read_origin
        from mbuild_runtime.server.fetch import Fetcher
        from mbuild_runtime.server.log_output import start_logging
        from mbuild_runtime.server.process import listen, serve
    except ModuleNotFoundError as error:
        raise MbuildError(f"{error}: install mbuild with its `server` extra") from None

    api_key = os.environ.get("MBUILD_API_KEY") if api_key is None else api_key
    for flag, value in (("--api-key", api_key), ("--host", host)):
        # An unset shell variable must not leave the server open to everyone.
        if value is not None and not value.strip():
            raise click.UsageError(f"{flag} is empty")
    settings = Settings(
        model_name=served_model_name,
        api_key=api_key,
        max_queue=max_queue,
        max_buffer_bytes=max_buffer_bytes,
        allowed_origins=list(map(read_origin, allowed_origin)),
    )
    start_logging(log_level)
    sources = ImageSources(fetch=Fetcher(allow_image_host))
    folder = find_engine()
    if torchrun_rank(Manifest.read(folder).spec.tp):
        Runner(folder, **given(options))  # this rank runs rank 0's steps, and then exits
    with listen(host, port) as listener:
        runner = Runner(folder, sources, **given(options))
        with closing(runner):
            runner.input_processor.warm_up()
            serve(runner, listener, settings, drain_seconds)
