"""Tests that bad requests, slow clients and a failing engine do not harm other requests."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.cli import refusal
from support.servers import ask, events, eventually, send, serving
from support.tools import QUESTION, record, tool, user

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
LONG = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True}
UNIQUE = {"type": "array", "uniqueItems": True}
FAILING = """
from mbuild.cli import main
from mbuild_runtime.executors.cpu.executor import CpuExecutor

forward = CpuExecutor.forward
CpuExecutor.forward = lambda cpu, step, _: 1 / 0 if len(step.tokens) > 50 else forward(cpu, step)
main()
"""


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-num-seqs", 2, "--max-queue", 1) as started:
        yield started
        assert "Traceback" not in started.log.read_text()


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"messages": None}, "messages", "list"),
        ({"messages": [{"role": "robot"}]}, "messages", "messages[0].role"),
        ({"messages": [user("\ud800")]}, "messages", "Unicode"),
        ({"messages": [user("a " * 40000)]}, "messages", "context is 32768"),
        ({"messages": [user("a " * 5_000_000)]}, "messages", "more than"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"temperature": float("nan")}, "temperature", "number"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "at least 1"),
        ({"random_seed": "one"}, "random_seed", "integer"),
        ({"seed": 1, "random_seed": 2}, "seed", "disagree"),
        ({"messages": [{"role": "\ud800"}]}, "messages", "Unicode"),
        ({"tools": [{"function": {"name": 5}}]}, "tools", "tools[0].function.name"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs", "at least one"),
        ({"best_of": 2}, "best_of", "the same as n"),
        ({"n": 0}, "n", "1 to 128"),
        ({"n": 4}, "n", "limit is 3"),
        ({"stream": "yes"}, "stream", "true or false"),
        ({"stop": [3]}, "stop", "stop[0]"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "9999"),
        ({"logit_bias": {"x": 1}}, "logit_bias", "'x'"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "0 to 20"),
        ({"skip_special_tokens": "maybe"}, "skip_special_tokens", "true"),
        ({"tool_choice": "required"}, "tool_choice", "with tools"),
        ({"tools": [tool("f", record(a=UNIQUE), strict=True)]}, "tools", "uniqueItems"),
        ({"tools": [tool("f", record(size={"enum": []}))]}, "tools", "cannot be enforced"),
        (schema(UNIQUE), "response_format", "uniqueItems"),
        (schema({"title": "x" * 2**18}), "response_format", "larger than"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_object"),
        ({"guided_regex": "("}, "guided_regex", "cannot be enforced"),
    ],
)
def test_a_bad_chat_names_its_field(server, change, field, words):
    status, reply = ask(server, CHAT, {"messages": QUESTION} | change)
    error = reply["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert field in error["message"]
    assert words in error["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"prompt": ', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must be an object"),
        ({}, "prompt"),
        ({"prompt": [1, 2048]}, "prompt holds the token id 2048"),
        ({"prompt": [1] * 32770}, "32770 tokens, and the context is 32768"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_rejected_and_the_next_is_served(server, body, words):
    status, reply = ask(server, TEXT, body)
    assert (status, words in reply["error"]["message"]) == (400, True)
    assert ask(server, TEXT, SHORT)[0] == 200


def test_no_value_in_any_field_is_a_server_error(server):
    fields = "model messages prompt n seed stop stop_token_ids logit_bias logprobs top_logprobs"
    fields += " tools tool_choice response_format structured_outputs guided_json guided_choice"
    fields += " guided_grammar stream_options echo best_of top_k continue_final_message other"
    values = [True, -1, 1e30, 2**70, "", "\udc00", [], [[]], [None], [{}], {}, {"type": []}]
    for path, base in ((CHAT, {"messages": QUESTION}), (TEXT, {"prompt": "a"})):
        for change in ({field: value} for field in fields.split() for value in values):
            assert ask(server, path, base | {"max_tokens": 1} | change)[0] in (200, 400), change


def test_a_large_body_is_refused_unread(server):
    assert ask(server, TEXT, b"", **{"Content-Length": str(2**25 + 1)})[0] == 413
    assert ask(server, TEXT, iter([b" " * 2**20] * 33))[0] == 413


def test_an_unknown_route_gets_an_openai_error_body(server):
    status, reply = ask(server, "/v1/embeddings", {})
    assert (status, "/v1/embeddings" in reply["error"]["message"]) == (404, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_hanging_up_frees_it(server, stream):
    finished = server.metric("requests_finished_total")
    with closing(send(server, TEXT, LONG | {"n": 3, "stream": stream})):
        eventually(lambda: server.metric("requests_waiting") == 1)
        status, reply = ask(server, TEXT, SHORT)
        assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
    eventually(lambda: server.metric("kv_pages_used") + server.metric("requests_waiting") == 0)
    assert server.metric("requests_finished_total") == finished
    assert ask(server, TEXT, SHORT)[0] == 200


def test_a_client_that_stops_reading_blocks_no_other_request(server):
    finished = server.metric("requests_finished_total")
    # About 10 MB, which is more than the sockets hold.
    flood = {"messages": QUESTION, "logprobs": True, "top_logprobs": 20, "max_tokens": 6000}
    with closing(send(server, CHAT, flood | {"ignore_eos": True, "stream": True})) as idle:
        eventually(lambda: server.metric("requests_finished_total") > finished)
        assert ask(server, TEXT, SHORT)[0] == 200
        assert len(events(idle)) == 6000


def test_when_the_engine_dies_nothing_hangs(folder):
    with serving(folder, command=[sys.executable, "-c", FAILING]) as server:
        stream, whole = send(server, TEXT, LONG | {"stream": True}), send(server, TEXT, LONG)
        eventually(lambda: server.metric("requests_running") == 2)
        assert ask(server, "/health")[0] == 200
        assert ask(server, TEXT, {"prompt": [7] * 60})[0] == 500
        assert "ZeroDivisionError" in events(stream)[-1]["error"]["message"]
        assert whole.getresponse().status == 500
        assert ask(server, "/health")[0] == ask(server, TEXT, SHORT)[0] == 503


@pytest.mark.parametrize("seconds", [120, 0])
def test_sigterm_drains_open_requests(folder, seconds):
    body = LONG | {"stream": True} | ({"max_tokens": 4000} if seconds else {})
    with serving(folder, "--drain-seconds", seconds) as server, ThreadPoolExecutor() as pool:
        reading = pool.submit(events, send(server, TEXT, body))
        eventually(lambda: server.metric("requests_running") == 1)
        server.process.terminate()
        last = reading.result()[-1]
        assert last["choices"][0]["finish_reason"] == "length" if seconds else last["error"]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_a_taken_port_and_an_empty_api_key_are_rejected(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal("serve", folder, "--port", taken.getsockname()[1])
    assert "--api-key is empty" in refusal("serve", folder, "--api-key", "")
