"""Merges a Triton request's parameters and input tensors into one OpenAI-style body."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mbuild_runtime.errors import InputError, require_object
from mbuild_runtime.openai.json_input import parse_json
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.triton.tensors import LIST_INPUTS

_TEXT_FIELDS = {
    "guided_decoding_guide",
    "guided_grammar",
    "guided_regex",
    "reasoning_effort",
    "stop",
}
"""Fields whose strings are taken as they are, and not parsed as JSON."""
_WORD_LISTS = {"bad_words", "embedding_bias_words", "stop_words"}


def request_body(inputs: Mapping[str, Any], parameters: Mapping[str, Any]) -> RequestBody:
    content = {**parameters, **{name: inputs[name] for name in LIST_INPUTS if name in inputs}}
    content |= sampling_parameters(inputs)
    content = {name: _parsed(name, value) for name, value in content.items()}
    if text := inputs.get("tools"):
        content["tools"] = parse_json("tools", text)
    if text := inputs.get("tool_choice"):
        content["tool_choice"] = text if text.isalpha() else parse_json("tool_choice", text)
    if "stream" in inputs:
        content["stream"] = inputs["stream"]
    return RequestBody(content)


def sampling_parameters(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    text = inputs.get("sampling_parameters") or "{}"
    return require_object("sampling_parameters", parse_json("sampling_parameters", text))


def _parsed(name: str, value: object) -> object:
    """A request parameter is a scalar, so clients write numbers, lists and objects as JSON text.

    Text that is not JSON stays text, for the check of its field.
    """
    if name in _WORD_LISTS:
        text = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(text, str) and (text.startswith('["') or text == "[]"):
            with suppress(InputError):
                return parse_json(name, text)
    elif isinstance(value, str) and name not in _TEXT_FIELDS:
        with suppress(InputError):
            return parse_json(name, value)
    return value
