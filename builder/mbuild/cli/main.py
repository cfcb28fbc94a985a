"""The `mbuild` command group, and its reporting of errors."""

import sys
import warnings
from typing import Any

import click

from mbuild.cli.bench import bench_command
from mbuild.cli.build import compile_command, inspect_command, tune_command, verify_command
from mbuild.cli.run import run_command
from mbuild.cli.serve import serve_command
from mbuild.cli.triton import triton_command, tritonserver_command
from mbuild.utils.install import installed_wheel, warn_if_both_are_installed
from mbuild_runtime import MbuildError


class _Commands(click.Group):
    """A command group that prints each expected failure as one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        warn_if_both_are_installed()
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits quietly
        except (MbuildError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("there is not enough memory") from None


@click.group(
    cls=_Commands,
    commands=[
        bench_command,
        compile_command,
        inspect_command,
        run_command,
        serve_command,
        triton_command,
        tritonserver_command,
        tune_command,
        verify_command,
    ],
)
@click.version_option(package_name=installed_wheel())
def main() -> None:
    """Compile Mistral-family checkpoints into engines, and run them."""
