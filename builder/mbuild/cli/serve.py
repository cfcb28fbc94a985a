"""The `mbuild serve` command."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from mbuild.cli.build_options import build_options, pop_build_flags
from mbuild.cli.engine_options import engine_options
from mbuild.cli.engines import find_engine
from mbuild.cli.server_options import server_options, start_server
from mbuild.config.recipe import is_recipe, read_recipe


@click.command("serve", context_settings={"show_default": True})
@click.argument("model")
@server_options
@engine_options
@build_options
@click.pass_context
def serve_command(context: click.Context, /, model: str, **flags: Any) -> None:
    """Serve MODEL over HTTP.

    MODEL is an engine folder, a hub name, a checkpoint folder or a recipe. A hub name or a
    checkpoint is compiled once into a cache, and a recipe is compiled if its engine is missing.
    """
    build_flags = pop_build_flags(flags)
    for name, value in read_recipe(Path(model)).serve.items() if is_recipe(model) else ():
        if context.get_parameter_source(name) is ParameterSource.DEFAULT:
            flags[name] = value
    start_server(lambda: find_engine(model, build_flags, flags), **flags)
