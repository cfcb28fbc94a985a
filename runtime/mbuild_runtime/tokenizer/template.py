"""Renders a chat template. It is untrusted code, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from mbuild_runtime.errors import InputError
from mbuild_runtime.tokenizer.surrogates import without_lone_surrogates
from mbuild_runtime.utils.json_file import read_json_object

if TYPE_CHECKING:
    import jinja2

# transformers has this tag to mark the assistant's text for training. It writes only its body.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


class TemplateRefusalError(InputError):
    """A template called `raise_exception`."""


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str], tool_source: str = "") -> None:
        self.source = source
        self._variables = variables
        self.for_tools: ChatTemplate = ChatTemplate(tool_source, variables) if tool_source else self
        """The template for a conversation with tools, which transformers names "tool_use"."""

    @cached_property
    def compiled(self) -> "jinja2.Template":
        """Raises Jinja's TemplateSyntaxError if the source is not a template."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # These are the settings and functions that transformers gives to templates.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(_GENERATION_TAG.sub(r"\1with", self.source))

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            text = self.compiled.render(
                {**defaults, **self._variables, **variables, "messages": messages}
            )
        except TemplateRefusalError:
            raise
        except Exception as error:
            raise InputError(f"the chat template fails on these messages: {error}") from None
        return without_lone_surrogates(text)


def read_template(path: Path) -> ChatTemplate | None:
    """Reads an engine's template.json. The result is None if it is absent or has no source."""
    content = read_json_object(path) if path.exists() else {}
    if not content.get("source"):
        return None
    return ChatTemplate(content["source"], content["variables"], content.get("tool_source", ""))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateRefusalError(f"the chat template refuses these messages: {message}")
