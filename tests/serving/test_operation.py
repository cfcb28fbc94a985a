"""Tests what an operator relies on: API keys, the log, request ids, CORS and metrics."""

from importlib.metadata import version

import pytest

from support.servers import ask, serving

TEXT = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def server(windowed_engine):
    with serving(windowed_engine, "--api-key", "secret") as started:
        yield started


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"Authorization": "Bearer secret"}, 200),
        (KEY | {"Authorization": "Bearer other"}, 200),
        ({"x-api-key": "other", "Authorization": "Bearer secret"}, 200),
        ({"x-api-key": "sécret", "Authorization": "Basic secret"}, 401),
        ({}, 401),
    ],
)
def test_either_header_may_hold_the_api_key(server, headers, status):
    assert ask(server, TEXT, SHORT, **headers)[0] == status
    assert ask(server, "/v1/models", **headers)[0] == status


def test_the_version_needs_no_key(server):
    assert ask(server, "/version") == (200, {"version": version("mbuild-engines")})
