"""Checks JSON against a vendor's schema, through the types that its SDK generates from that."""

import json
from contextlib import closing
from functools import cache
from typing import get_args

import pydantic

from support.servers import send


def strictly(kind, content, extras=()):
    """Unlike an SDK, this converts no value, and allows no missing field and no unknown one."""
    model = kind.model_validate_json(json.dumps(content), strict=True)
    assert set(_unknown_fields(model)) <= set(extras)
    return model


def _unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or ()
        value = list(vars(value).values())
    if isinstance(value, list):
        for item in value:
            yield from _unknown_fields(item)


@cache
def event_types(union):
    """Returns the type for each event's name, given an SDK's annotated union of its events."""
    kinds = get_args(get_args(union)[0])
    return {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in kinds}


def named_events(server, path, body, **headers):
    """Returns a stream's events, each of which must be sent under the name of its type."""
    with closing(send(server, path, body | {"stream": True}, **headers)) as connection:
        response = connection.getresponse()
        *frames, end = response.read().decode("ascii").split("\n\n")
    assert (response.status, end) == (200, "")
    events = []
    for frame in frames:
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def mutations(value, replacements=(None, 5, "\ud800", [[]], {"type": {}})):
    """Yields copies of a JSON value in which one value is replaced, or one key is missing."""
    yield from replacements
    if isinstance(value, dict):
        for key, member in value.items():
            yield {other: each for other, each in value.items() if other != key}
            yield from (value | {key: changed} for changed in mutations(member))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            yield from ([*value[:i], changed, *value[i + 1 :]] for changed in mutations(item))
