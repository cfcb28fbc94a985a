"""Tests that a hung step fails /health, and that SIGTERM always ends a server."""

import socket
import threading
from contextlib import closing

import pytest

from mbuild_runtime import Engine, MbuildError, SamplingParams
from mbuild_runtime.engine import watchdog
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

TEXT = "/v1/completions"
SHORT = {"prompt": [5], "max_tokens": 1}
LONG = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}
# A step with the token 77 never returns, and nor does the preparation for a `user`.
HANGING = """
import threading
from mbuild_runtime.engine import watchdog
from mbuild_runtime.executors.cpu.executor import CpuExecutor
from mbuild_runtime.server import process
from mbuild_runtime.server.openai_dialect import OpenAiDialect

forward, prepare, hang = CpuExecutor.forward, OpenAiDialect.prepare, threading.Event().wait
CpuExecutor.forward = lambda cpu, step, _: hang() if 77 in step.tokens else forward(cpu, step)
OpenAiDialect.prepare = lambda *given: hang() if "user" in given[1] else prepare(*given)
process._SECONDS_TO_CLOSE = process._SECONDS_TO_SEND_ERRORS = 0.5
"""


def assert_ends_cleanly(server):
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()


def test_a_hung_step_fails_health_and_its_requests(windowed_engine):
    with serving(
        windowed_engine, command=patched(f"{HANGING}watchdog.BLOCKED_SECONDS = 1")
    ) as server:
        status, reply = ask(server, TEXT, {"prompt": [77]})
        assert (status, "has made no progress" in reply["error"]["message"]) == (500, True)
        assert ask(server, "/health")[0] == ask(server, TEXT, SHORT)[0] == 503
        assert_ends_cleanly(server)


def test_sigterm_ends_a_server_whatever_is_stuck(windowed_engine):
    flood = LONG | {"n": 8, "logprobs": 20, "stream": True, "logit_bias": {"77": -100}}
    with (
        serving(windowed_engine, "--drain-seconds", 0, command=patched(HANGING)) as server,
        stalled_reader(server, TEXT, flood),
        unfinished_body(server, TEXT, 100),
        closing(send(server, TEXT, SHORT | {"user": "x"})) as preparing,
    ):
        eventually(lambda: server.metric("generation_tokens_total") > 2000)
        with closing(send(server, TEXT, {"prompt": [77], "stream": True})) as hung:
            assert hung.sock.recv(1, socket.MSG_PEEK)
            assert_ends_cleanly(server)
            assert "shutting down" in events(hung)[-1]["error"]["message"]
        assert preparing.getresponse().status == 503


def test_a_step_that_computes_is_slow_until_its_deadline(windowed_engine, monkeypatch):
    monkeypatch.setattr(watchdog, "BLOCKED_SECONDS", 1)
    monkeypatch.setattr(watchdog, "STEP_SECONDS", 2)
    released = threading.Event()

    def spin(*_):
        while not released.is_set():
            pass
        raise MbuildError("released")

    with Engine(windowed_engine, max_batch_tokens=8) as engine:
        engine._runner.loop._executor.forward = spin
        try:
            with pytest.raises(MbuildError, match="has hung: a step has run for 2 s"):
                engine.generate([5], SamplingParams(max_tokens=1))
        finally:
            released.set()
