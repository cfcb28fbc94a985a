"""Describes the grammar that a request needs. A grammar worker writes and compiles it."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from mbuild_runtime.errors import InputError
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.protocol.tools import Tool, ToolUse
from mbuild_runtime.tokenizer.call_tags import CallTags
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat


class Answer(msgspec.Struct, frozen=True):
    """Structured output. `source` is a list of strings for a choice, and one text otherwise."""

    field: Literal["json_schema", "regex", "choice", "grammar"]
    source: tuple[str, ...]


class Function(msgspec.Struct, frozen=True):
    label: str
    """How a message refers to the function's schema."""
    name: str
    """The name that the model sees."""
    schema: str
    strict: bool


class Calls(msgspec.Struct, frozen=True):
    functions: tuple[Function, ...]
    call_format: ToolCallFormat | None
    tags: CallTags | None
    """If this is set, the calls are in <tool_call> tags, and `call_format` is not used."""
    parallel: bool


class GrammarRequest(msgspec.Struct, frozen=True):
    """If it has both an answer and calls, the reply may be either."""

    answer: Answer | None
    calls: Calls | None = None

    @property
    def field(self) -> str:
        """The request's field that an error names."""
        return self.answer.field if self.answer and not self.calls else "tools"


def describe_answer(params: SamplingParams) -> Answer | None:
    if params.json_schema is not None:
        return Answer("json_schema", (schema_text("json_schema", params.json_schema),))
    if params.choice is not None:
        return Answer("choice", tuple(params.choice))
    if params.regex is not None:
        return Answer("regex", (params.regex,))
    return None if params.grammar is None else Answer("grammar", (params.grammar,))


def describe_calls(use: ToolUse, names: Mapping[str, str], tokenizer: Tokenizer) -> Calls:
    functions = tuple(_function(tool, names[tool.name]) for tool in use.callable)
    return Calls(functions, tokenizer.call_format, tokenizer.call_tags, use.parallel)


def _function(tool: Tool, name: str) -> Function:
    schema = dict(tool.parameters)
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise InputError(f"{tool.field}.parameters must describe an object, not {kinds!r:.100}")
    # Clients send an empty schema to mean "no arguments". Read literally, it would allow any.
    is_empty = not schema or schema.get("properties") == {}
    if is_empty and not any(schema[key] for key in schema.keys() - {"type", "title", "$schema"}):
        schema["additionalProperties"] = False
    label = f"{tool.field}.parameters ({tool.name!r:.100})"
    return Function(label, name, schema_text(label, schema | {"type": "object"}), tool.strict)
