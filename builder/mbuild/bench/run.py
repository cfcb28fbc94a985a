"""Runs a benchmark, starting and measuring each server in turn."""

import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mbuild.bench.results import OURS, Results
from mbuild.bench.servers import started
from mbuild.bench.sweep import aiperf, sweep
from mbuild.config.recipe import Bench
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder

_WORKLOAD = ("input_tokens", "output_tokens", "requests_per_stream")


def workload(bench: Bench) -> dict[str, Any]:
    """A spread of 0 is left out, so that a baseline without that key still matches."""
    spread = {"length_spread": bench.length_spread} if bench.length_spread else {}
    return {key: getattr(bench, key) for key in _WORKLOAD} | spread


def check(bench: Bench, baseline: Results | None) -> None:
    """Reports problems that would otherwise show only after the measurements."""
    if not find_spec("matplotlib"):
        raise MbuildError("matplotlib is missing: install mbuild with its `bench` extra")
    if not bench.output_tokens * (1 - bench.length_spread) >= 2:
        raise MbuildError(
            f"a length_spread of {bench.length_spread} around {bench.output_tokens} output_tokens "
            "allows replies of under 2 tokens, which have no inter-token latency"
        )
    for peer, command in bench.peers.items():
        if not shutil.which(command[0]):
            raise MbuildError(
                f"{peer}'s command {command[0]} is not installed: --no-peers leaves it out"
            )
    if baseline and baseline.workload != workload(bench):
        raise MbuildError(f"the baseline's workload is {baseline.workload}, not {workload(bench)}")
    if baseline and (missing := set(bench.concurrency) - baseline.ours().keys()):
        raise MbuildError(f"the baseline has no figures for concurrency {min(missing)}")


def run_bench(engine: Path, options: Mapping[str, Any], bench: Bench, output: Path) -> Results:
    """Measures mbuild with the `mbuild serve` options given, and then its peers.

    Results are written after each server, so a peer that fails loses nothing.
    """
    model = EngineFolder(engine).manifest.source.model
    bench = replace(bench, tokenizer=bench.tokenizer or model)
    name = options.get("served_model_name", "model")
    ours = [sys.executable, "-P", "-m", "mbuild", "serve", str(engine.resolve())]
    ours += _flags({**options, "host": "127.0.0.1", "port": "{port}"})
    results = Results(workload(bench), [])
    aiperf()
    for server, command in {OURS: ours, **bench.peers}.items():
        (logs := output / "logs" / re.sub(r"\W", "_", server)).mkdir(parents=True, exist_ok=True)
        note(f"starting {server}")
        values = {"model": model, "name": name}
        with started(server, command, values, bench.startup_timeout, logs / "server.log") as url:
            for row in sweep(server, url, name, bench, logs):
                note(f"{server}, {row.concurrency} at once: {row.tokens_per_second:.1f} tokens/s")
                results.rows.append(row)
        results.write(output)
    return results


def _flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [
                f"--{flag}={each}" for each in (value if isinstance(value, tuple) else [value])
            ]
    return flags
