"""Reads a request's structured output, in OpenAI's spelling or in either of vLLM's."""

from collections.abc import Mapping
from typing import Any

from mbuild_runtime.errors import InputError, in_field
from mbuild_runtime.openai.fields import StructuredOutputFields, StructuredOutputs
from mbuild_runtime.openai.json_input import parse_json
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.utils.log import warn_unknown

_KINDS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
"""The field of `SamplingParams` for each of vLLM's kinds of structured output."""
_ANY_OBJECT = {"type": "object"}
_JSON_SCHEMA_KEYS = ("name", "description", "schema", "strict")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def structured_output(body: RequestBody) -> dict[str, Any]:
    """Returns the `SamplingParams` argument for the body's structured output, if it has any."""
    fields = body.read(StructuredOutputFields)
    with in_field("structured_outputs"):
        nested = RequestBody(fields.structured_outputs, "structured_outputs")
        options = nested.read(StructuredOutputs)
        nested.check_unread()
    candidates = [(f"guided_{k}", k, getattr(fields, f"guided_{k}")) for k in _KINDS]
    candidates += [("structured_outputs", k, getattr(options, k)) for k in _KINDS]
    candidates.append(("structured_outputs", "json", options.json_object and _ANY_OBJECT))
    candidates.append(("response_format", "json", _response_schema(fields.response_format)))
    requested = [(f, k, v) for f, k, v in candidates if v is not None and v is not False]
    if not requested:
        return {}

    field, kind, value = requested[0]
    with in_field(field):
        if any(other[1:] != (kind, value) for other in requested[1:]):
            raise InputError(f"{field} must be the request's only structured output")
        if kind == "json" and isinstance(value, str):
            value = parse_json(field, value)
        if kind == "json" and options.disable_additional_properties and isinstance(value, dict):
            value = parse_json(field, schema_text(field, value))  # a copy, within the limits
            _forbid_additional_properties(value)
    body.set_spelling(_KINDS[kind], body.spelling(field) or field)
    return {_KINDS[kind]: value}


def _response_schema(response_format: Mapping[str, Any] | None) -> object:
    if not response_format:
        return None
    warn_unknown(
        "response_format", (k for k in response_format if k not in ("type", "json_schema"))
    )
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as wrapper}:
            unknown = (key for key in wrapper if key not in _JSON_SCHEMA_KEYS)
            warn_unknown("response_format.json_schema", unknown)
            return schema
    raise InputError(
        "response_format must be of type text or json_object, or of type json_schema with an "
        "object in json_schema.schema",
        field="response_format",
    )


def _forbid_additional_properties(schema: object) -> None:
    """Closes each subschema that lists properties and does not say whether it allows others."""
    if isinstance(schema, list):
        for item in schema:
            _forbid_additional_properties(item)
    elif isinstance(schema, dict):
        if "properties" in schema or "patternProperties" in schema:
            schema.setdefault("additionalProperties", False)
        for key, value in schema.items():
            if key in _NAMED_SCHEMAS and isinstance(value, dict):
                _forbid_additional_properties(list(value.values()))
            elif key in _SCHEMAS:
                _forbid_additional_properties(value)
