"""Measures speculative decoding on SmolLM2-1.7B, with SmolLM2-135M as its draft.

The machine should be idle. Prompts are cached, and the first token is not timed. Each
workload gets new engines, which have learned no acceptance rate, and which take turns step by step.
Every reply must be the same.
"""

import random
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import click

from cpu_models import HERE, HUB_NAMES, MBUILD, output
from mbuild_runtime import Engine, Result, SamplingParams
from processor import processor_name
from turns import in_turns

DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    params: SamplingParams
    streams: int = 1


def misleading(tokens: int, streams: int) -> Workload:
    """Returns work in which both proposers guess at every step, and are wrong.

    A grammar holds the reply to a list of shuffled words. The prompt has each pair of neighbours
    in that list, followed by a word that is not in it.
    """
    words = dict.fromkeys((HERE / "quality_text.txt").read_text().split())
    short = [word for word in words if word.isalpha() and word.islower() and len(word) < 7]
    generator = random.Random(0)
    reply = generator.sample(short, tokens)
    triples = [f"{first} {second} purple" for first, second in pairwise(reply)]
    generator.shuffle(triples)
    params = SamplingParams(max_tokens=tokens, temperature=0, choice=[" ".join(reply)])
    return Workload(" ".join(triples), params, streams)


WORKLOADS = {
    "copy and edit": Workload(
        f"Rename `totals` to `sums`. Reply with the code.\n```{CODE}```",
        SamplingParams(max_tokens=64, temperature=0),
    ),
    "prose": Workload(PROSE, SamplingParams(max_tokens=48, temperature=0)),
    "no right guess": misleading(tokens=64, streams=1),
    "4 streams": Workload(PROSE, SamplingParams(max_tokens=24, temperature=1), streams=4),
    "16 streams": Workload(PROSE, SamplingParams(max_tokens=24, temperature=1), streams=16),
    "16 streams, no right guess": misleading(tokens=16, streams=16),
}


def run(engines: dict[str, Engine], workload: Workload) -> dict[str, tuple[float, list[Result]]]:
    """Returns each engine's tokens per second, and its results."""
    chat = [{"role": "user", "content": workload.question}]
    for engine in engines.values():
        prompt = engine.chat(chat, replace(workload.params, max_tokens=1)).prompt_token_ids
    each = [replace(workload.params, seed=stream) for stream in range(workload.streams)]
    timed = in_turns(engines, lambda engine: engine.generate([prompt] * workload.streams, each))
    return {
        mode: (sum(len(result.token_ids) - 1 for result in results) / seconds, results)
        for mode, (seconds, results) in timed.items()
    }


def compare(folder: Path, workload: Workload, rounds: int) -> list[str]:
    orders = (MODES[n % 3 :] + MODES[: n % 3] for n in range(rounds))
    with ExitStack() as stack:
        engines = {mode: stack.enter_context(Engine(folder, speculate=mode)) for mode in MODES}
        runs = [run({mode: engines[mode] for mode in order}, workload) for order in orders]
    cells = [f"{statistics.median(each['off'][0] for each in runs):.1f}"]
    plain = [result.token_ids for each in runs for result in each["off"][1]]
    for mode in MODES[1:]:
        results = [result for each in runs for result in each[mode][1]]
        assert [result.token_ids for result in results] == plain, f"{mode} differs"
        ratios = [each[mode][0] / each["off"][0] for each in runs]
        accepted = sum(result.accepted_tokens for result in results)
        drafted = sum(result.drafted_tokens for result in results)
        cells.append(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        cells.append(f"{accepted} of {drafted}")
    return cells


@click.command(help=__doc__)
@click.option(
    "--engine",
    "folder",
    type=Path,
    default="engines/speculation",
    show_default=True,
    help="An engine with a draft. It is compiled if the folder does not exist.",
)
@click.option("--rounds", default=3, show_default=True)
@click.option("--only", type=click.Choice(list(WORKLOADS)), multiple=True, default=list(WORKLOADS))
def main(folder: Path, rounds: int, only: Sequence[str]) -> None:
    if not folder.exists():
        output([*MBUILD, "compile", HUB_NAMES["1.7b"], "--draft", DRAFT, "-o", folder])
    print(f"{processor_name()}\n")
    print("| | Tokens/s without | `ngram` (range) | Accepted | `draft` (range) | Accepted |")
    print("|---" * 6 + "|")
    for name in only:
        print(f"| {name} | {' | '.join(compare(folder, WORKLOADS[name], rounds))} |", flush=True)


if __name__ == "__main__":
    main()
