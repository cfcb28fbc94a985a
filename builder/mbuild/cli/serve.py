"""The `mbuild serve` command."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from mbuild.cli.engine_options import engine_options
from mbuild.cli.recipes import engine_for
from mbuild.cli.server_options import server_options, start_server
from mbuild.config.recipe import is_recipe, read_recipe


@click.command("serve", context_settings={"show_default": True})
@click.argument("folder", metavar="DIR|RECIPE")
@server_options
@engine_options
@click.pass_context
def serve_command(context: click.Context, /, folder: str, **flags: Any) -> None:
    """Serve an engine with OpenAI's API. A recipe is compiled first if its engine is missing."""
    recipe = read_recipe(Path(folder)) if is_recipe(folder) else None
    for name, value in recipe.serve.items() if recipe else ():
        if context.get_parameter_source(name) is ParameterSource.DEFAULT:
            flags[name] = value
    start_server(lambda: engine_for(recipe) if recipe else Path(folder), **flags)
