"""Measures one model on mbuild and on its peers in turn. The machine should be idle.

PEERS is a folder with to_gguf.py, quantize_gguf.py, llama_speed.py and openvino_speed.py. Each of
the last two prints its tokens per second as JSON.
"""

import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from cpu_models import HERE, MBUILD, MODELS, Command, ModelFiles, output
from processor import processor_name

RIVALS = {
    "bf16": ("llama.cpp BF16", "OpenVINO"),
    "fp8": ("llama.cpp Q8_0",),
    "int8": ("llama.cpp Q8_0",),
    "int4": ("llama.cpp Q4_0", "llama.cpp Q4_K_M"),
}
"""For each of mbuild's weight formats, the peers' settings of the same size."""
LONG_CONTEXT = "4096"


def contenders(
    files: ModelFiles, formats: Sequence[str], long: bool
) -> Iterator[tuple[str, Command]]:
    for name in dict.fromkeys(name for each in formats for name in RIVALS[each]):
        if name == "OpenVINO":
            if files.model == "granite":  # its GGUF reader has no experts
                continue
            yield name, [*files.peer_script("openvino_speed.py"), files.gguf("F16")]
            continue
        gguf = files.gguf(name.split()[1])
        yield name, [*files.peer_script("llama_speed.py"), gguf]
        if long:
            yield name, [*files.llama_extras, "long", gguf, LONG_CONTEXT]
    for each in formats:
        ours: Command = [sys.executable, HERE / "cpu_workloads.py", files.engine(each)]
        yield f"mbuild {each}", ours
        if long:
            yield f"mbuild {each}", [*ours, "--context", LONG_CONTEXT]


def median_rates(commands: list[tuple[str, Command]], rounds: int) -> dict[str, dict[str, float]]:
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, command in commands * rounds:
        figures = json.loads(output(command).splitlines()[-1])
        click.echo(f"{name}: {figures}", err=True)
        for workload, rate in figures.items():
            rates[name][workload].append(rate)
    return {
        name: {workload: statistics.median(runs) for workload, runs in own.items()}
        for name, own in rates.items()
    }


def print_table(medians: dict[str, dict[str, float]]) -> None:
    def cell(name: str, workload: str) -> str:
        if (rate := medians[name].get(workload)) is None:
            return ""
        rivals = RIVALS.get(name.removeprefix("mbuild "), ())
        best = max((medians.get(rival, {}).get(workload, 0) for rival in rivals), default=0)
        return f"{rate:.1f} ({rate / best:.2f}x)" if best else f"{rate:.1f}"

    workloads = list(next(reversed(medians.values())))
    print(f"| Tokens/s (ratio to the fastest peer of that size) | {' | '.join(workloads)} |")
    print("|---" * (len(workloads) + 1) + "|")
    for name in medians:
        print(f"| {name} | {' | '.join(cell(name, each) for each in workloads)} |")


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
@click.option("--model", type=click.Choice(MODELS), default="360m", show_default=True)
@click.option(
    "--format", "formats", type=click.Choice(list(RIVALS)), multiple=True, default=list(RIVALS)
)
@click.option("--long", is_flag=True, help=f"Also decode after {LONG_CONTEXT} tokens.")
@click.option("--rounds", default=3, show_default=True)
def main(
    peers: Path,
    peer_python: str,
    work: Path,
    model: str,
    formats: Sequence[str],
    long: bool,
    rounds: int,
) -> None:
    files = ModelFiles(model, work / model, peers, peer_python)
    medians = median_rates(list(contenders(files, formats, long)), rounds)
    print(f"{processor_name()}\n")
    print_table(medians)
    start_up = statistics.median(first_token_seconds(files.engine(formats[0])) for _ in range(3))
    print(f"\nFrom the start of `mbuild run` to its first token: {start_up:.2f} s")


if __name__ == "__main__":
    main()
