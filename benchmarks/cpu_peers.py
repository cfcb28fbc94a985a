"""SmolLM2-360M on mbuild, llama.cpp and OpenVINO, in turn, on an otherwise idle machine.

PEERS is a folder with to_gguf.py, llama_speed.py and openvino_speed.py. Each of the last two
prints its tokens per second as JSON.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

from mbuild_runtime import _core

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORKLOADS = ("decode_1", "prefill_512", "decode_16")
BF16_PEERS = ("llama.cpp BF16", "OpenVINO")
MBUILD = (sys.executable, "-m", "mbuild")

Command = list[str | Path]


def output(command: Command) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def contenders(peers: Path, python: str, work: Path) -> dict[str, Command]:
    work.mkdir(parents=True, exist_ok=True)
    for precision in ("BF16", "F16", "Q8_0"):
        if not (path := work / f"{precision}.gguf").exists():
            output([python, peers / "to_gguf.py", MODEL, path, precision])
    output([*MBUILD, "compile", MODEL, "-o", work / "bf16"])
    output([*MBUILD, "compile", MODEL, "-o", work / "fp8", "--quantize", "fp8"])

    workloads: Command = [sys.executable, Path(__file__).with_name("cpu_workloads.py")]
    commands: dict[str, Command] = {
        "llama.cpp BF16": [python, peers / "llama_speed.py", work / "BF16.gguf"],
        "llama.cpp Q8_0": [python, peers / "llama_speed.py", work / "Q8_0.gguf"],
        "OpenVINO": [python, peers / "openvino_speed.py", work / "F16.gguf"],
    }
    for kernels in ("avx512_bf16", "avx2"):
        for weights in ("bf16", "fp8") if kernels in _core.available_kernels() else ():
            name = f"mbuild {weights.upper()}, {kernels}"
            commands[name] = [*workloads, work / weights, "--executor", kernels]
    return commands


def first_token_seconds(engine: Path) -> float:
    start = time.perf_counter()
    command: Command = [*MBUILD, "run", engine, "Why is the sky blue?", "--max-tokens", "4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        assert process.stdout.read(1), "the engine gave no text"
        elapsed = time.perf_counter() - start
        process.communicate()
    return elapsed


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.option("--peer-python", default=sys.executable, help="A Python with the peers installed.")
@click.option("--work", type=Path, default="engines/peers", help="Where the models are written.")
@click.option("--rounds", default=3, show_default=True)
def main(peers: Path, peer_python: str, work: Path, rounds: int) -> None:
    commands = contenders(peers, peer_python, work)
    runs = [
        {name: json.loads(output(command).splitlines()[-1]) for name, command in commands.items()}
        for _ in range(rounds)
    ]
    medians = {
        name: [statistics.median(run[name][workload] for run in runs) for workload in WORKLOADS]
        for name in commands
    }
    best = [max(rates) for rates in zip(*(medians[peer] for peer in BF16_PEERS), strict=True)]
    print(f"| Tokens/s (ratio to the faster BF16 peer) | {' | '.join(WORKLOADS)} |")
    print("|---|---|---|---|")
    for name, rates in medians.items():
        cells = (f"{rate:.1f} ({rate / peer:.2f})" for rate, peer in zip(rates, best, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")
    start_up = statistics.median(first_token_seconds(work / "bf16") for _ in range(rounds))
    print(f"\nFrom the start of `mbuild run` to its first token: {start_up:.2f} s")


if __name__ == "__main__":
    main()
