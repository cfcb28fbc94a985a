"""Tests what an operator relies on: API keys, the log, request ids, CORS, metrics and the drain."""

import http.client
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from itertools import pairwise
from operator import mul
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mbuild_runtime import _core
from support.cli import refusal
from support.servers import ask, events, eventually, get, patched, send, serving

TEXT = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 2000, "n": 32}
KEY = {"x-api-key": "secret"}
ORIGIN = "https://app.example"
# Preparing a request with a `user` crashes, as a bug would, with that text in its message.
# A request whose prompt is the token 77 fails at its first step.
CRASHING = """
from mbuild_runtime import MbuildError
from mbuild_runtime.engine.request_state import RequestState
from mbuild_runtime.server.openai_dialect import OpenAiDialect

prepare = OpenAiDialect.prepare

def crash(dialect, content, *more):
    if "user" in content:
        raise RuntimeError(content["user"])
    return prepare(dialect, content, *more)

OpenAiDialect.prepare = crash
advance = RequestState.advance
RequestState.advance = lambda state, *more: (
    MbuildError("failed") if state.job.prompt == [77] else advance(state, *more)
)
"""


@pytest.fixture(scope="module")
def server(windowed_engine):
    flags = "--api-key secret --served-model-name mini --max-model-len 2040 --kv-cache-bytes 64MiB"
    origins = (
        "--allowed-origin",
        "HTTPS://App.example:443/",
        "--allowed-origin",
        "http://[::1]:3000",
    )
    with serving(windowed_engine, *flags.split(), *origins, command=patched(CRASHING)) as started:
        yield started


def exchange(server, method, path, body=None, **headers):
    """Returns the response, which has been read to its end."""
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)) as client:
        client.request(method, path, body and json.dumps(body), headers)
        response = client.getresponse()
        response.read()
        return response


def logged(server, request_id):
    """Returns the fields of the request's only line in the log, and its `level`."""
    line = rf"^[\d-]+ [\d:,]+ (\w+) request (id={re.escape(request_id)} .*)\n"
    [(level, pairs)] = server.wait_for(lambda: re.findall(line, server.log.read_text(), re.M))
    return dict(pair.split("=", 1) for pair in pairs.split(" ")) | {"level": level}


def logged_after(server, *request, **headers):
    return logged(server, exchange(server, *request, **headers).headers["X-Request-Id"])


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


def test_anthropic_clients_get_models_and_errors_in_their_own_form(server):
    headers = KEY | {"anthropic-version": "2023-06-01"}
    [listed] = ask(server, "/v1/models", **headers)[1]["data"]
    assert (listed["id"], listed["type"]) == ("mini", "model")
    assert ask(server, "/v1/models/mini", **headers) == (200, listed)
    assert ask(server, "/v1/models/other", **headers)[1]["error"]["type"] == "not_found_error"


def test_the_start_logs_the_device_and_the_sizes(server):
    pairs = re.search("INFO engine (.*)", server.log.read_text())[1].split()
    fields = dict(pair.split("=") for pair in pairs)
    expected = {"device": "cpu", "threads": "1", "context": "2040", "kv_cache": "64.0MiB"}
    assert fields.items() >= expected.items()
    assert fields["executor"] == _core.available_kernels()[0]
    assert int(fields["kv_pages"]) == server.metric("kv_pages")


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_logs_its_tokens_and_times(server, stream):
    body = SHORT | {"prompt": [list(range(5, 45)), [9]], "n": 2}
    ask(server, TEXT, body, **KEY)
    usage = ask(server, TEXT, body, **KEY)[1]["usage"]
    line = logged_after(server, "POST", TEXT, body | {"stream": stream}, **KEY)
    expected = {"level": "INFO", "route": TEXT, "status": "200", "finish": "length"}
    assert (line.items() >= expected.items(), "error" in line) == (True, False)
    assert int(line["prompt_tokens"]) == usage["prompt_tokens"] == 41
    assert int(line["output_tokens"]) == usage["completion_tokens"] == 8
    assert int(line["cached_tokens"]) == usage["prompt_tokens_details"]["cached_tokens"] > 0
    times = [float(line[name].removesuffix("s")) for name in ("queue", "first_token", "total")]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("path", "change", "headers", "expected"),
    [
        (TEXT, {}, {}, "WARNING 401 invalid_api_key"),
        (TEXT, {"temperature": "private"}, KEY, "WARNING 400 bad_request"),
        (TEXT, {"prompt": [5] * 3000}, KEY, "WARNING 400 context_length_exceeded"),
        (TEXT, {"model": "private"}, KEY, "WARNING 404 model_not_found"),
        ("/a%0AERROR%20forged?key=private", {}, KEY, "WARNING 404 not_found"),
        (TEXT, {"user": "private"}, KEY, "ERROR 500 internal_server_error"),
    ],
)
def test_a_refusal_logs_its_kind_and_a_page_can_read_it(server, path, change, headers, expected):
    response = exchange(server, "POST", path, SHORT | change, **headers, Origin=ORIGIN)
    assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    line = logged(server, response.headers["X-Request-Id"])
    assert " ".join(line[name] for name in ("level", "status", "error")) == expected
    assert line["route"] == path.partition("?")[0]
    log = server.whole_log()
    assert not re.search("private|^ERROR", log, re.M)
    crash = rf"ERROR unexpected RuntimeError in request {line['id']}\n +Traceback(?s:.*)in crash"
    assert bool(re.search(crash, log)) == ("user" in change)


@pytest.mark.parametrize(("stream", "status"), [(False, "500"), (True, "200")])
def test_a_failure_during_generation_is_logged_whatever_the_status(server, stream, status):
    line = logged_after(server, "POST", TEXT, SHORT | {"prompt": [77], "stream": stream}, **KEY)
    assert (line["level"], line["status"]) == ("ERROR", status)
    assert line["error"] == "internal_server_error"


@pytest.mark.parametrize(("stream", "status"), [(False, "499"), (True, "200")])
def test_a_cancelled_request_is_logged(server, stream, status):
    before, headers = server.metric("generation_tokens_total"), {"X-Request-Id": f"gone-{stream}"}
    with closing(send(server, TEXT, LONG | {"stream": stream}, **KEY, **headers)):
        eventually(lambda: server.metric("generation_tokens_total") > before)
    line = logged(server, f"gone-{stream}")
    assert (line["status"], line["error"]) == (status, "disconnected")
    assert int(line["output_tokens"]) > 0
    eventually(lambda: server.metric("requests_running") == 0)


def test_a_request_that_is_cut_off_or_is_not_http_is_logged(server):
    head = b"POST /v1/completions HTTP/1.1\r\nx-api-key: secret\r\nX-Request-Id: %b\r\n%b\r\n\r\n"
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(head % (b"cut", b"Content-Length: 9"))
    assert logged(server, "cut")["status"] == "499"
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(head % (b"broken", b"Content-Length: nine"))
        assert re.search(b"(?s)400 .*x-request-id: broken\r\n", client.recv(1000))
    assert logged(server, "broken")["error"] == "invalid_http"


@pytest.mark.parametrize(
    ("given", "echoed", "in_the_log"),
    [
        ("Root=1-5e;Parent=a/b", "Root=1-5e;Parent=a/b", "Root=1-5e;Parent=a/b"),
        ('a "b" status=500', 'a "b" status=500', "a%20%22b%22%20status=500"),
        ("a\tb\x85", "a%09b%85", "a%09b%85"),
        ("x" * 5000, "x" * 256, "x" * 256),
    ],
    ids=["plain", "spaces", "controls", "long"],
)
def test_a_request_id_is_echoed(server, given, echoed, in_the_log):
    response = exchange(server, "GET", "/version", **{"X-Request-Id": given})
    assert response.headers["X-Request-Id"] == response.headers["request-id"] == echoed
    assert logged(server, in_the_log)["status"] == "200"


def test_probes_have_ids_of_their_own_and_are_not_logged(server):
    probes = [exchange(server, "GET", path) for path in ("/health", "/health", "/metrics")]
    assert len({response.headers["X-Request-Id"] for response in probes}) == 3
    logged_after(server, "GET", "/version")
    assert not re.search("/health|/metrics", server.log.read_text())


def test_only_an_allowed_origin_passes_a_preflight_and_it_needs_no_key(server):
    names = "authorization,content-type,x-stainless-os,anthropic-version,x-api-key"
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
    for origin in (ORIGIN, "http://[::1]:3000"):
        response = exchange(server, "OPTIONS", TEXT, Origin=origin, **asking)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, origin)
        assert response.headers["Access-Control-Allow-Headers"] == names
    response = exchange(server, "OPTIONS", TEXT, Origin=f"{ORIGIN}.other", **asking)
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (400, None)


def test_a_page_can_read_a_stream_and_its_id(server):
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        response = exchange(server, "POST", TEXT, SHORT | {"stream": True}, **KEY, Origin=origin)
        assert response.headers.get_all("Access-Control-Allow-Origin", [None]) == [allowed]
    assert "x-request-id" in response.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("origin", ["", "app.example", f"{ORIGIN}/chat", "https://*.example"])
def test_an_origin_that_no_browser_sends_is_rejected(windowed_engine, origin):
    assert "is not an origin" in refusal("serve", windowed_engine, "--allowed-origin", origin)


def test_metrics_have_the_model_and_the_times_of_the_log(server):
    names = {
        "request_queue_time": "queue",
        "time_to_first_token": "first_token",
        "e2e_request_latency": "total",
    }

    def read(suffix):
        return {name: server.metric(f"{name}_seconds_{suffix}") for name in names}

    counts, sums = read("count"), read("sum")
    line = logged_after(server, "POST", TEXT, SHORT | {"max_tokens": 50}, **KEY)
    assert read("count") == {name: count + 1 for name, count in counts.items()}
    queue, first_token, end_to_end = (now - sums[name] for name, now in read("sum").items())
    seconds = {name: float(line[name].removesuffix("s")) for name in names.values()}
    rounding = 0.001
    assert queue == pytest.approx(seconds["queue"], abs=rounding)
    assert first_token == pytest.approx(seconds["first_token"], abs=rounding)
    assert 0 < queue < first_token < end_to_end < seconds["total"] + rounding
    families = list(text_string_to_metric_families(get(f"{server.url}/metrics")))
    assert {sample.labels["model_name"] for f in families for sample in f.samples} == {"mini"}
    for family in (f for f in families if f.type == "histogram"):
        *buckets, count, total = family.samples
        assert [b.value for b in buckets] == sorted(b.value for b in buckets)
        assert (buckets[-1].labels["le"], buckets[-1].value) == ("+Inf", count.value)
        # The least and the most that the observations could add up to, given their buckets.
        bounds = [0, *(float(b.labels["le"]) for b in buckets[:-1])]
        inside = [b - a for a, b in pairwise([0, *(b.value for b in buckets[:-1])])]
        assert sum(map(mul, inside, bounds)) <= total.value <= sum(map(mul, inside, bounds[1:]))


@pytest.mark.parametrize("ending", ["the last request", "Ctrl-C"])
def test_a_drain_refuses_new_work_and_keeps_metrics_up(windowed_engine, ending):
    body = json.dumps(SHORT | {"stream": True}).encode()
    flags = ["--allowed-origin", "*"] if ending == "Ctrl-C" else []
    with (
        serving(windowed_engine, "--log-level", "DEBUG", *flags) as server,
        closing(send(server, TEXT, body[:-1], **{"Content-Length": len(body)})) as open_request,
    ):
        eventually(lambda: server.metric("request_bytes"))
        server.process.terminate()
        server.wait_for(lambda: "INFO draining 1 requests" in server.log.read_text())
        assert ask(server, "/health")[0] == 503
        line = logged_after(server, "GET", "/health")
        assert (line["level"], line["error"]) == ("DEBUG", "shutting_down")
        large = SHORT | {"user": "x" * 2**22}
        refused = exchange(server, "POST", TEXT, large, Origin=ORIGIN)
        assert (refused.status, refused.headers["Connection"]) == (503, "close")
        assert refused.headers["Access-Control-Allow-Origin"] == ("*" if flags else None)
        assert ask(server, TEXT, SHORT)[1]["error"]["code"] == "shutting_down"
        status, reply = ask(server, "/v1/messages", {})
        assert (status, reply["type"]) == (503, "error")
        assert server.metric("requests_refused_total") == 3
        if ending == "Ctrl-C":
            server.process.send_signal(signal.SIGINT)
        else:
            open_request.send(body[-1:])
            assert events(open_request)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0


def test_a_log_that_nobody_reads_blocks_nothing_and_counts_what_it_drops():
    program = """
import sys
from mbuild_runtime.server.log_output import logger, start_logging

start_logging("warning")
logger.info("below the level")
for number in range(15_000):
    logger.warning("line %d", number)
print("not blocked", flush=True)
"""
    command = [sys.executable, "-c", program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, **pipes) as never_read,
        subprocess.Popen(command, **pipes) as late,
    ):
        assert late.stdout.readline() == "not blocked\n"
        *lines, last = late.stderr.read().splitlines()
        assert never_read.wait(60) == 0
    dropped = int(re.search(r"WARNING (\d+) log lines were dropped", last)[1])
    assert len(lines) + dropped == 15_000
