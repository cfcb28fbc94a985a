"""The `mbuild triton` and `tritonserver` commands."""

from pathlib import Path
from typing import Any

import click

from mbuild.cli.engine_options import engine_options, given
from mbuild.cli.server_options import PORT, host_option
from mbuild.utils.progress import note

_PATH = click.Path(path_type=Path)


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
@host_option
@click.option("--http-port", "http", type=PORT, default=8000)
@click.option("--grpc-port", "grpc", type=PORT, default=8001)
@click.option("--metrics-port", "metrics", type=PORT, default=8002)
@click.argument("extra_flags", metavar="[-- FLAGS]", nargs=-1)
def tritonserver_command(
    repository: Path, host: str, extra_flags: tuple[str, ...], **ports: int
) -> None:
    """Start Triton Inference Server on a repository. The first call installs it with pip."""
    from mbuild.triton_server.local import start_server

    start_server(repository, host, ports, extra_flags)
