"""Measures speculative decoding on SmolLM2-1.7B, with SmolLM2-135M as its draft.

Prompts are cached first, so the figures are of decoding alone. Every reply must be the same.
"""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import click

from mbuild_runtime import Engine, Result, SamplingParams

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("off", "ngram", "draft")
CODE = '''
def read_orders(path):
    """Returns each customer's total, from a file of comma-separated orders."""
    totals = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            fields = line.strip().split(",")
            if len(fields) != 3:
                raise ValueError(f"line {number} has {len(fields)} fields")
            customer, quantity, price = fields
            totals[customer] = totals.get(customer, 0) + int(quantity) * float(price)
    return totals
'''
PROSE = "Explain, in a few paragraphs, how the seasons come about."


@dataclass(frozen=True)
class Workload:
    question: str
    temperature: float = 0
    streams: int = 1
    tokens: int = 128


WORKLOADS = {
    "copy and edit": Workload(f"Rename `totals` to `sums`. Reply with the code.\n```{CODE}```"),
    "prose": Workload(PROSE),
    "noise (temperature 4)": Workload(PROSE, temperature=4, tokens=96),
    "4 streams at temperature 1": Workload(PROSE, temperature=1, streams=4, tokens=64),
    "8 streams at temperature 1": Workload(PROSE, temperature=1, streams=8, tokens=48),
    "16 streams at temperature 1": Workload(PROSE, temperature=1, streams=16, tokens=32),
}


def run(engine: Engine, workload: Workload) -> tuple[float, list[Result]]:
    chat = [{"role": "user", "content": workload.question}]
    prompt = engine.chat(chat, SamplingParams(max_tokens=2)).prompt_token_ids
    params = SamplingParams(max_tokens=workload.tokens, temperature=workload.temperature)
    each = [replace(params, seed=stream) for stream in range(workload.streams)]
    start = time.perf_counter()
    results = engine.generate([prompt] * workload.streams, each)
    return sum(len(r.token_ids) for r in results) / (time.perf_counter() - start), results


def compare(engines: dict[str, Engine], workload: Workload, rounds: int) -> list[str]:
    orders = (MODES[n % 3 :] + MODES[: n % 3] for n in range(rounds))
    runs = [{mode: run(engines[mode], workload) for mode in order} for order in orders]
    cells = [f"{statistics.median(each['off'][0] for each in runs):.1f}"]
    for mode in MODES[1:]:
        results, plain = runs[0][mode][1], runs[0]["off"][1]
        assert [r.token_ids for r in results] == [r.token_ids for r in plain], f"{mode} differs"
        ratio = statistics.median(each[mode][0] / each["off"][0] for each in runs)
        kept, drafted = (
            sum(r.accepted_tokens for r in results),
            sum(r.drafted_tokens for r in results),
        )
        cells.append(f"{ratio:.2f}x ({kept} of {drafted})")
    return cells


@click.command(help=__doc__)
@click.option("--engine", "folder", type=Path, default="engines/speculation", show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--only", type=click.Choice(list(WORKLOADS)))
def main(folder: Path, rounds: int, only: str | None) -> None:
    if not folder.exists():
        command = ["-m", "mbuild", "compile", MODEL, "--draft", DRAFT, "-o", str(folder)]
        subprocess.run([sys.executable, *command], check=True)
    print("| | Tokens per second | `ngram` (accepted of drafted) | `draft` (accepted of drafted) |")
    print("|---|---|---|---|")
    with ExitStack() as stack:
        engines = {mode: stack.enter_context(Engine(folder, speculate=mode)) for mode in MODES}
        for name in [only] if only else WORKLOADS:
            cells = compare(engines, WORKLOADS[name], rounds)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
