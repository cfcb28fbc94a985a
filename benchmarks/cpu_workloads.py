"""Prints one engine's tokens per second on the three CPU workloads, as a line of JSON.

Each figure is the time of whole `Engine.generate` calls, so it includes scheduling and sampling.
"""

import json
import random
import statistics
import time

import click

from mbuild_runtime import Engine, SamplingParams

PREFILL_TOKENS, CONTEXT_TOKENS, DECODE_STEPS, REPEATS = 512, 80, 96, 3


def seconds(engine: Engine, sequences: int, prompt: int, new: int) -> float:
    prompts = [random.choices(range(100, 40000), k=prompt) for _ in range(sequences)]
    start = time.perf_counter()
    engine.generate(prompts, SamplingParams(max_tokens=new, temperature=0, ignore_eos=True))
    return time.perf_counter() - start


def decode_rate(engine: Engine, sequences: int, context: int = CONTEXT_TOKENS) -> float:
    """The prompts are cached first, so that only their last token is computed again."""
    prompts = [random.choices(range(100, 40000), k=context + 1) for _ in range(sequences)]
    engine.generate(prompts, SamplingParams(max_tokens=1))
    params = SamplingParams(max_tokens=DECODE_STEPS, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    engine.generate(prompts, params)
    return sequences * DECODE_STEPS / (time.perf_counter() - start)


@click.command(help=__doc__)
@click.argument("folder")
@click.option("--executor")
@click.option("--context", type=int, help="Measure only decode_1, after this many tokens.")
def main(folder: str, executor: str | None, context: int | None) -> None:
    with Engine(folder, executor=executor) as engine:
        if context:
            print(json.dumps({f"decode_1_at_{context}": decode_rate(engine, 1, context)}))
            return
        seconds(engine, 1, PREFILL_TOKENS, 2)
        prefill = statistics.median(seconds(engine, 1, PREFILL_TOKENS, 1) for _ in range(REPEATS))
        figures = {
            "decode_1": decode_rate(engine, 1),
            "prefill_512": PREFILL_TOKENS / prefill,
            "decode_16": decode_rate(engine, 16),
        }
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
