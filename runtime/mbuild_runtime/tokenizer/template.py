"""Renders a checkpoint's chat template. It is untrusted code, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from mbuild_runtime.errors import InputError
from mbuild_runtime.utils.json_file import read_json_object

if TYPE_CHECKING:
    import jinja2


class ChatTemplate:
    def __init__(self, path: Path) -> None:
        content = read_json_object(path)
        self.source: str | None = content["source"]
        self._variables: dict[str, str] = content["variables"]

    @cached_property
    def _template(self) -> "jinja2.Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # These are the settings and functions that transformers gives to templates.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self.source or "")

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if self.source is None:
            raise InputError("this model has no chat template, so it takes only plain prompts")
        try:
            return self._template.render(
                {"tools": None, **self._variables, **variables, "messages": messages}
            )
        except Exception as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
