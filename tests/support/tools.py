"""Tools and conversations, as clients send them."""

import json

import jsonschema


def tool(name, parameters=None, **more):
    function = {"name": name, "description": f"Does {name}.", **more}
    if parameters is not None:
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT_TEXT = {"type": "string", "maxLength": 6}
WEATHER = tool("get_weather", record(city=SHORT_TEXT, unit={"enum": ["°C", "°F", "кельвин"]}))
TOOLS = [
    WEATHER,
    tool("get_time", {"type": "object", "properties": {}}),
    tool("ping"),
    tool(
        "files.write",
        record(
            地址=record(
                street=SHORT_TEXT, number={"type": "integer", "minimum": 1, "maximum": 999}
            ),
            points={"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            note={"enum": ['a "quoted" } brace', "back\\slash", "🦉", None]},
        )
        | {"$defs": {"point": record(x={"type": "boolean"}, label=SHORT_TEXT)}},
    ),
]


def assert_valid(name, arguments, tools=TOOLS):
    [function] = [t["function"] for t in tools if t["function"]["name"] == name]
    schema = function.get("parameters", {})
    jsonschema.validate(
        json.loads(arguments), schema if schema.get("properties") else {"const": {}}
    )


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls):
    return {"role": "assistant", "content": content} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def call(call_id, name="get_weather", arguments='{"city": "Oslo"}'):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content="rain"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


QUESTION = [user("Weather?")]
