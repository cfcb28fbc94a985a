"""The command-line flags for the engine's options, derived from `EngineOptions`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from mbuild_runtime.engine.options import describe_options
from mbuild_runtime.utils.units import parse_bytes

Command = TypeVar("Command", bound=Callable[..., None])

_CLICK_SETTINGS: dict[str, dict[str, Any]] = {
    "integer": {"type": int},
    "size": {"type": parse_bytes, "metavar": "SIZE"},
}


def engine_options(command: Command) -> Command:
    """Adds a flag for each option. A flag that is not given is None, so a recipe can set it."""
    for name, option in reversed(describe_options().items()):
        flag = name.replace("_", "-")
        add_flag = click.option(
            f"--{flag}/--no-{flag}" if option.kind == "flag" else f"--{flag}",
            default=None,
            help=f"{option.help}  [default: {option.default}]",
            **_CLICK_SETTINGS.get(option.kind, {}),
        )
        command = add_flag(command)
    return command


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns only the flags that the user gave."""
    return {name: value for name, value in flags.items() if value not in (None, ())}
