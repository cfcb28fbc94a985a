"""Adds a test-only dialect to the server, with one class and one entry in the route table."""

import json
from contextlib import closing

import pytest
from starlette.testclient import TestClient

from mbuild_runtime import InputError, SamplingParams
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.protocol.requests import CompletionRequest
from mbuild_runtime.server import app
from mbuild_runtime.server.api_error import ApiError
from support.tekken import TEKKEN_VOCABULARY

GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
ALL_BANNED = SamplingParams(logit_bias=dict.fromkeys(range(TEKKEN_VOCABULARY), float("-inf")))


class TokenBuilder:
    def __init__(self, jobs, stream):
        self.jobs, self.stream = jobs, stream

    def spelling(self, field):
        return field

    def encode_response(self, results):
        yield json.dumps({"tokens": results[0].token_ids}).encode()

    def events(self, index, delta):
        return [{"token": token} for token in delta.token_ids]

    def final_events(self, results):
        return [{"count": len(results[0].token_ids)}, {"reason": results[0].finish_reason}]


class TokenDialect:
    end_of_stream = b"end"

    def prepare(self, content, processor, model, user_agent, check_choices):
        params = ALL_BANNED if "ban_all" in content else GREEDY
        try:
            jobs = processor.process(CompletionRequest(content["input"], params))
        except InputError as error:
            raise ApiError.bad_request(error, {"prompt": "input"}[error.field]) from None
        return TokenBuilder(jobs, content.get("stream", False))

    def frame(self, event):
        return json.dumps(event).encode(), b"|"

    def error_body(self, error):
        return {"failed": error.status, "at": error.field}


@pytest.fixture
def client(folder, monkeypatch):
    monkeypatch.setitem(app.DIALECTS, "/tokens", TokenDialect())
    runner = Runner(folder, threads=1)
    settings = app.Settings(model_name="mini", api_key=None, max_queue=1)
    with closing(runner.loop), TestClient(app.create_app(runner, settings)) as opened:
        yield opened


def test_a_dialect_builds_its_own_responses_and_frames_its_own_stream(client, engine):
    tokens = engine.generate("a", GREEDY)[0].token_ids
    assert client.post("/tokens", json={"input": "a"}).json() == {"tokens": tokens}
    *events, end = client.post("/tokens", json={"input": "a", "stream": True}).text.split("|")
    expected = [*({"token": token} for token in tokens), {"count": 3}, {"reason": "length"}]
    assert ([json.loads(event) for event in events], end) == (expected, "end")


def test_every_error_on_a_route_has_the_body_of_its_dialect(client):
    assert client.post("/tokens", json={"input": []}).json() == {"failed": 400, "at": "input"}
    assert client.post("/tokens", json={"model": "x"}).json() == {"failed": 404, "at": "model"}
    assert client.get("/tokens").json() == {"failed": 405, "at": None}
    assert client.post("/v1/completions", json={"prompt": []}).json()["error"]["param"] == "prompt"


@pytest.mark.parametrize(("stream", "ending"), [(False, ""), (True, "|end")])
def test_a_failure_during_generation_has_the_body_of_its_dialect(client, stream, ending):
    response = client.post("/tokens", json={"input": "a", "ban_all": True, "stream": stream})
    assert response.text == json.dumps({"failed": 500, "at": None}) + ending
