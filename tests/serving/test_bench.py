"""`mbuild bench`, with real servers and aiperf. No figure is compared with a clock."""

import json
import shlex
import sys

import pytest

from mbuild.bench.results import Results, Row
from mbuild.bench.servers import started
from mbuild_runtime import MbuildError
from support.cli import invoke, refusal
from support.servers import MBUILD

WORKLOAD = {"input_tokens": 20, "output_tokens": 8, "requests_per_stream": 2}


def figures(rate, first=10.0, tail=20.0):
    return Results(WORKLOAD, [Row("mbuild", 2, rate, first, tail, 5.0, tail)])


@pytest.fixture
def recipe(folder, tmp_path):
    peer = [*MBUILD, "serve", str(folder), "--port", "{port}", "--served-model-name", "{name}"]
    bench = {"concurrency": 2, "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", **WORKLOAD}
    content = {"model": "a/b", "targets": "cpu", "serve": {"prefix_cache": False, "threads": 1}}
    content["bench"] = bench | {"peers": {"other": shlex.join(peer)}}
    (tmp_path / "r.yaml").write_text(json.dumps(content))
    return tmp_path / "r.yaml"


def test_a_run_beside_a_peer_fails_an_unreachable_baseline(recipe, folder, tmp_path):
    figures(1e12).write(tmp_path)
    flags = ["--engine", folder, "-o", tmp_path / "out", "--baseline", tmp_path / "results.json"]
    run = invoke("bench", recipe, *flags)
    assert run.exit_code == 1
    assert "tokens/s at concurrency 2 went from" in run.stderr
    assert [line.split()[:2] for line in run.stdout.splitlines()[1:]] == [
        ["mbuild", "2"],
        ["other", "2"],
    ]
    assert (tmp_path / "out/results.png").read_bytes().startswith(b"\x89PNG")
    for row in Results.read(tmp_path / "out/results.json").rows:
        assert 0 < row.first_token_median_ms <= row.first_token_p99_ms

    def prompts(server):
        sent = json.loads((tmp_path / "out/logs" / server / "2/inputs.json").read_text())
        return [entry["payloads"] for entry in sent["data"]]

    assert prompts("mbuild") == prompts("other") != []


def test_what_counts_as_a_regression():
    def found(now):
        return [text.partition(" at ")[0] for text in now.regressions(figures(100), 0.1)]

    assert found(figures(91, first=10.9, tail=99)) == found(figures(200, first=1)) == []
    assert found(figures(89, first=11.1)) == ["tokens/s", "first token, median ms"]


def test_a_baseline_of_other_work_is_refused_first(recipe, tmp_path):
    figures(1).write(tmp_path)
    command = ["bench", recipe, "--baseline", tmp_path / "results.json"]
    assert "the baseline's workload is" in refusal(*command, "--input-tokens", 21)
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
