"""Measures one server with aiperf, at each level of concurrency."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from mbuild.bench.results import Row
from mbuild.config.recipe import Bench
from mbuild.utils.tool_environment import tool_environment
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.utils.json_file import read_json_object


def aiperf() -> Path:
    return tool_environment("aiperf", ["aiperf==0.13.*"]) / "bin/aiperf"


def sweep(server: str, url: str, model: str, bench: Bench, logs: Path) -> Iterator[Row]:
    for concurrency in bench.concurrency:
        folder, requests = logs / str(concurrency), concurrency * bench.requests_per_stream
        flags: dict[str, object] = {
            "url": url,
            "model": model,
            "tokenizer": bench.tokenizer,
            "endpoint-type": "chat",
            "concurrency": concurrency,
            "request-count": requests,
            "warmup-request-count": 1,
            # Every server gets the same prompts, and none twice, so no prefix cache helps.
            "num-dataset-entries": requests + 1,
            "random-seed": concurrency,
            "isl": bench.input_tokens,
            "osl": bench.output_tokens,
            "extra-inputs": '{"ignore_eos": true, "temperature": 0}',
            "artifact-dir": folder,
            "ui-type": "none",
        }
        if bench.length_spread:
            flags["random-range-ratio"] = bench.length_spread
        command = [
            str(aiperf()),
            "profile",
            *(f"--{name}={value}" for name, value in flags.items()),
        ]
        command += ["--streaming", "--use-server-token-count", "--use-legacy-max-tokens"]
        command += ["--no-gpu-telemetry", "--no-server-metrics"]
        folder.mkdir(parents=True, exist_ok=True)
        with (log := folder / "aiperf.log").open("wb") as file:
            if subprocess.run(command, stdout=file, stderr=file).returncode:
                raise MbuildError(f"aiperf failed on {server}: see {log}")

        report = read_json_object(folder / "profile_export_aiperf.json")
        if report["error_summary"] or report["request_count"]["avg"] != requests:
            raise MbuildError(
                f"{server} failed some requests at concurrency {concurrency}: see {log}"
            )
        mismatch = report["osl_mismatch_diff_pct"]
        if percent := max(mismatch["min"], mismatch["max"], key=abs):
            raise MbuildError(
                f"{server} gave a reply that is {percent:+.1f}% off the length that was asked for"
            )
        first, between = report["time_to_first_token"], report["inter_token_latency"]
        yield Row(
            server,
            concurrency,
            report["output_token_throughput"]["avg"],
            first["p50"],
            first["p99"],
            between["p50"],
            between["p99"],
            first["p95"],
        )
