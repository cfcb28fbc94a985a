"""`mbuild bench`'s judgements. test_router.py has a whole run."""

import json
import signal
import sys
from dataclasses import asdict

import pytest

from mbuild.bench.results import Results, Row
from mbuild.bench.servers import started
from mbuild_runtime import MbuildError
from support.cli import refusal
from support.servers import get

WORKLOAD = {"input_tokens": 20, "output_tokens": 8, "requests_per_stream": 2}


def figures(rate, first=10.0, tail=20.0):
    return Results(WORKLOAD, [Row("mbuild", 2, rate, first, tail, 5.0, tail)])


def test_what_counts_as_a_regression():
    def found(now):
        return [text.partition(" at ")[0] for text in now.regressions(figures(100), 0.1)]

    assert found(figures(91, first=10.9, tail=99)) == found(figures(200, first=1)) == []
    assert found(figures(89, first=11.1)) == ["tokens/s", "first token, median ms"]


def test_a_baseline_may_lack_the_p95(tmp_path):
    row = asdict(figures(100).rows[0])
    del row["first_token_p95_ms"]
    (path := tmp_path / "results.json").write_text(
        json.dumps({"workload": WORKLOAD, "rows": [row]})
    )
    assert Results.read(path) == figures(100)


@pytest.mark.parametrize("key", ["first_token_p95_ms", "first_token_p99_ms", "inter_token_p99_ms"])
def test_a_baseline_with_a_bad_figure_is_refused(tmp_path, key):
    row = asdict(figures(100).rows[0]) | {key: -1}
    (path := tmp_path / "r.json").write_text(json.dumps({"workload": WORKLOAD, "rows": [row]}))
    with pytest.raises(MbuildError, match="is not a results"):
        Results.read(path)


def test_a_baseline_of_other_work_is_refused_first(tmp_path):
    content = {"model": "a/b", "targets": "cpu", "bench": {"concurrency": 2, **WORKLOAD}}
    (recipe := tmp_path / "r.yaml").write_text(json.dumps(content))
    figures(1).write(tmp_path)
    command = ["bench", recipe, "--baseline", tmp_path / "results.json"]
    assert "the baseline's workload is" in refusal(*command, "--input-tokens", 21)
    assert "the baseline's workload is" in refusal(*command, "--length-spread", 0.5)
    assert "replies of under 2 tokens" in refusal(*command, "--length-spread", 0.8)
    assert "no figures for concurrency 3" in refusal(*command, "--concurrency", 3)
    assert "is not a results.json" in refusal("bench", recipe, "--baseline", recipe)


@pytest.mark.parametrize(
    ("script", "timeout", "message"),
    [("exit('no GPU')", 60, "status 1: no GPU"), ("import time; time.sleep(600)", 1, "within its")],
)
def test_a_server_that_does_not_start(script, timeout, message, tmp_path):
    server = started("it", [sys.executable, "-c", script], {}, timeout, tmp_path / "log")
    with pytest.raises(MbuildError, match=message):
        server.__enter__()


def test_sigterm_stops_the_server_too(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/models").write_text("{}")
    command = [
        sys.executable,
        "-m",
        "http.server",
        "-b",
        "127.0.0.1",
        "-d",
        str(tmp_path),
        "{port}",
    ]
    server = started("files", command, {}, 30, tmp_path / "log")
    with pytest.raises(KeyboardInterrupt), server as url:
        signal.raise_signal(signal.SIGTERM)
    assert not get(f"{url}/v1/models")
