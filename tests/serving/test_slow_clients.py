"""Tests that a client that stalls, hangs up or asks for a lot leaves room for the others."""

import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from support.servers import (
    ask,
    events,
    eventually,
    patched,
    send,
    serving,
    stalled_reader,
    unfinished_body,
)
from support.tools import QUESTION

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
WORDY = {"messages": QUESTION, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "seed": 1}
MIB = 2**20
# A `user` of "wait" makes a preparation last until it is cancelled, and "gate" holds a reply's
# encoding until the file named below exists. The token 77 fails a reply, as a grammar may.
HOOKS = """
import os, time
from mbuild_runtime.engine import request_state, stream
from mbuild_runtime.errors import InputError
from mbuild_runtime.openai.responses import OpenAiResponseBuilder as Builder
from mbuild_runtime.server.openai_dialect import OpenAiDialect
from mbuild_runtime.utils.cancellation import raise_if_cancelled

prepare, encode = OpenAiDialect.prepare, Builder.encode_response
advance = request_state.RequestState.advance

def slow_prepare(self, content, *others):
    while content.get("user") == "wait":
        raise_if_cancelled()
        time.sleep(0.01)
    builder = prepare(self, content, *others)
    builder.is_gated = content.get("user") == "gate"
    return builder

def gated_encode(self, results):
    while self.is_gated and not os.path.exists(GATE):
        time.sleep(0.01)
    return encode(self, results)

def failing_advance(self, sample):
    if self.job.prompt == [77]:
        return InputError("the grammar is too complex", field="regex")
    return advance(self, sample)

OpenAiDialect.prepare, Builder.encode_response = slow_prepare, gated_encode
request_state.RequestState.advance = failing_advance
stream.STALLED_SECONDS = 0.2
"""
IMPATIENT = """
from mbuild_runtime.server import connection
connection.CLIENT_TIMEOUT_SECONDS, connection.KEEP_ALIVE_SECONDS = 2, 1
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "open"


@pytest.fixture(scope="module")
def shared_server(folder, gate):
    flags = "--max-num-seqs", 8, "--max-queue", 8, "--max-buffer-bytes", "16MiB"
    with serving(folder, *flags, command=patched(f"GATE = {str(gate)!r}{HOOKS}")) as started:
        yield started
        assert "Traceback" not in started.log.read_text()


@pytest.fixture
def server(shared_server):
    yield shared_server
    eventually(lambda: holds_nothing(shared_server))


def holds_nothing(server):
    held = "request_bytes reply_bytes requests_preparing requests_paused kv_pages_used"
    return not any(map(server.metric, held.split()))


def test_hanging_up_stops_a_preparation(server):
    with closing(send(server, TEXT, SHORT | {"user": "wait"})):
        eventually(lambda: server.metric("requests_preparing") == 1)
        assert ask(server, TEXT, SHORT)[0] == 200
        assert ask(server, TEXT, SHORT | {"n": 16})[0] == 429
    eventually(lambda: server.metric("requests_preparing") == 0)
    assert ask(server, TEXT, SHORT | {"n": 16})[0] == 200


def test_an_input_error_during_a_reply_is_the_clients_fault(server):
    body = {"prompt": [77], "guided_regex": "a+"}
    status, reply = ask(server, TEXT, body)
    assert (status, reply["error"]["param"]) == (400, "guided_regex")
    with closing(send(server, TEXT, body | {"stream": True})) as connection:
        assert events(connection) == [reply]
    assert reply["error"]["type"] == "invalid_request_error"


def test_the_server_answers_while_it_encodes_a_large_reply(server, gate):
    body = WORDY | {"n": 4, "max_tokens": 100}
    with closing(send(server, CHAT, body | {"user": "gate"})) as connection:
        response = connection.getresponse()
        assert ask(server, "/health")[0] == ask(server, TEXT, SHORT)[0] == 200
        gate.touch()
        whole = [choice["logprobs"]["content"] for choice in json.load(response)["choices"]]
    assert whole == streamed_logprobs(send(server, CHAT, body | {"stream": True}))


def streamed_logprobs(connection):
    with closing(connection):
        choices = [event["choices"][0] for event in events(connection)]
    indices = sorted({choice["index"] for choice in choices})
    return [[c["logprobs"]["content"][0] for c in choices if c["index"] == i] for i in indices]


def test_stalled_readers_give_up_their_seats(server):
    endless = {"prompt": "a", "n": 8, "max_tokens": 30000, "ignore_eos": True, "stream": True}
    finished = server.metric("requests_finished_total")
    with stalled_reader(server, TEXT, endless), stalled_reader(server, TEXT, endless):
        eventually(lambda: server.metric("requests_paused") >= 8)
        assert ask(server, TEXT, SHORT)[0] == 200
        assert server.metric("requests_paused") == 16
        assert server.metric("requests_finished_total") == finished + 1


def test_a_reply_past_the_memory_budget_ends_with_an_error(server):
    with stalled_reader(
        server, CHAT, WORDY | {"n": 8, "max_tokens": 30000, "stream": True}
    ) as idle:
        eventually(lambda: server.metric("reply_bytes") > 11 * MIB)
        eventually(lambda: server.metric("requests_running") == 0)
        error = events(idle)[-1]["error"]
    assert (error["code"], "--max-buffer-bytes" in error["message"]) == ("memory_full", True)


def test_unfinished_bodies_fill_only_the_budget_for_large_ones(server):
    large = json.dumps(SHORT).encode().ljust(MIB)
    with unfinished_body(server, TEXT, 12 * MIB):
        eventually(lambda: server.metric("request_bytes") == 12 * MIB - 1)
        status, reply = ask(server, TEXT, large)
        assert (status, reply["error"]["code"]) == (429, "memory_full")
        assert ask(server, TEXT, SHORT)[0] == 200
    eventually(lambda: server.metric("request_bytes") == 0)
    assert ask(server, TEXT, large)[0] == 200


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)


@pytest.mark.parametrize(("size", "status"), [(2**16, b"200"), (2**16 + 1, b"400")])
def test_the_limit_on_headers(server, size, status):
    with connect(server) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(size - 4, b"x") + b"\r\n\r\n")
        assert client.recv(12)[9:] == status


def test_endless_trailers_close_the_connection(server):
    start = f"POST {TEXT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n".encode()
    with connect(server) as client, pytest.raises(ConnectionError):
        client.sendall(start + b"X: y\r\n" * 5_000_000)


@pytest.mark.parametrize("pipelined", [63, 64])
def test_pipelined_requests_are_bounded_and_end_with_their_connection(server, pipelined):
    body = json.dumps({"prompt": "a", "max_tokens": 30000, "ignore_eos": True, "stream": True})
    finished = server.metric("requests_finished_total")
    with connect(server) as client:
        client.sendall(
            f"POST {TEXT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: server.metric("requests_running") == 1)
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n" * pipelined)
        received = client.makefile("rb").read(2**19)
        assert received.endswith(b"Invalid HTTP request received.") == (pipelined == 64)
    eventually(lambda: holds_nothing(server))
    assert server.metric("requests_finished_total") == finished


def test_a_client_that_makes_no_progress_is_dropped_and_a_slow_one_is_not(folder):
    wordy = WORDY | {"n": 4, "max_tokens": 300}

    def read_slowly():
        with stalled_reader(server, CHAT, wordy) as connection:
            response, data = connection.getresponse(), b""
            while piece := response.read(2**16):
                data += piece
                time.sleep(0.12)
        return json.loads(data)["usage"]["completion_tokens"]

    with (
        serving(folder, command=patched(IMPATIENT)) as server,
        ThreadPoolExecutor() as pool,
        ExitStack() as stack,
    ):
        slow = pool.submit(read_slowly)
        silent, half_headers = (stack.enter_context(connect(server)) for _ in range(2))
        half_headers.sendall(b"GET /health HTTP/1.1\r\n")
        half_body = stack.enter_context(unfinished_body(server, TEXT, 100))
        unread = [
            stack.enter_context(stalled_reader(server, CHAT, wordy | {"stream": stream}))
            for stream in (True, False)
        ]
        assert half_body.getresponse().status == 408
        assert silent.recv(1) == half_headers.recv(1) == b""
        assert slow.result() == 1200
        eventually(lambda: holds_nothing(server))
        for connection in unread:
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                connection.getresponse().read()
        assert "Traceback" not in server.log.read_text()
