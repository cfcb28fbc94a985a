"""The nightly job's choice of a baseline. The benchmark's measurements are given, not timed."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest

from mbuild.bench.results import Results, Row
from mbuild.bench.run import workload
from support.cli import invoke

NIGHTLY = runpy.run_path(str(Path(__file__).parents[2] / ".ci/nightly.py"))


@pytest.fixture
def night(tmp_path, monkeypatch):
    """Runs the job on a night when mbuild has this throughput, and returns whether it passed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "call", lambda command: invoke(*command[3:]).exit_code)
    monkeypatch.setattr("mbuild.cli.bench.engine_for", lambda recipe: recipe.engine)
    monkeypatch.setattr(Results, "_plot", lambda *_: None)

    def run(rate, **changes):
        def measured(engine, options, bench, output):
            rows = [Row("mbuild", level, rate, 1, 1, 1, 1, 1) for level in bench.concurrency]
            output.mkdir(exist_ok=True)
            (results := Results(workload(bench), rows)).write(output)
            return results

        monkeypatch.setattr("mbuild.bench.run.run_bench", measured)
        Path("r.yaml").write_text(json.dumps({"model": "a/b", "targets": "cpu"} | changes))
        return NIGHTLY["run"](Path("r.yaml"), Path("baselines")) == 0

    return run


def test_small_slowdowns_add_up(night):
    assert [night(rate) for rate in (100, 94, 88, 88, 99)] == [True, True, False, False, True]
    assert not night(88, serve={"max_batch_tokens": 64})


@pytest.mark.parametrize(
    "changes",
    [{"bench": {"input_tokens": 9}}, {"bench": {"concurrency": [1, 3]}}, {"model": "c/d"}],
    ids=str,
)
def test_a_new_workload_gets_a_baseline_of_its_own(night, changes):
    assert night(100)
    assert night(50, **changes)
    assert not night(40, **changes)
    assert not night(50)
