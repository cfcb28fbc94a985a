"""Prints how fully each heavy op of a GPU target uses its waves of thread blocks, with no GPU.

A GEMM's figure comes from its stored grid. Attention's kernels share out their keys on the GPU, so
this repeats their arithmetic for each kind of step, up to 128k tokens of context. The figure of
experts is a mean over steps whose tokens choose at random.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import Launch, Tactic, ceil_div
from mbuild_plugins.gpu.skus import SKUS
from mbuild_plugins.schemas import EXPERTS
from mbuild_plugins.weight_formats.base import EXPERT_STACKS
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.format.launches import Op, StoredLaunches

Span = tuple[int, int]
"""One sequence of a step, as its numbers of cached tokens and of new tokens."""
CONTEXTS = (2048, 8192, 32768, 131072)
_FILLING_FLOPS, _FILLING_BYTES = 2**32, 2**24
_FILLING_KEYS = 512
"""A step has enough work if it has this many keys for each block that the GPU holds at once."""
_ROUTED_STEPS = 32


@dataclass(frozen=True)
class Row:
    op: str
    step: str
    tactic: str
    use: float
    has_enough_work: bool


def steps(context: int) -> Iterator[tuple[str, list[Span]]]:
    for batch in (2**n for n in range(11)):
        yield f"{batch} decodes", [(context - 1, 1)] * batch
        yield f"1 decode beside {batch - 1} of 500", [(context - 1, 1)] + [(500, 1)] * (batch - 1)
    for batch in (17, 100):
        yield f"{batch} decodes", [(context - 1, 1)] * batch
    for batch in (1, 3, 16):
        for rows in (2, 4, 8, 12):
            yield f"{batch} x {rows} speculative rows", [(context - rows, rows)] * batch
    for rows in (
        17,
        33,
        64,
        100,
        256,
        384,
        512,
        544,
        768,
        1024,
        1536,
        2048,
        3072,
        4096,
        6144,
        8192,
    ):
        if rows <= context:
            yield f"a chunk of {rows}", [(context - rows, rows)]
        if rows <= 512:
            yield f"a chunk of {rows} and 100 decodes", [(500, 1)] * 100 + [(context - rows, rows)]


def _facts(launch: Launch) -> dict[str, Any]:
    names = (name for name, _ in launch.kernel.parameters)
    return dict(launch.kernel.constants) | dict(zip(names, launch.arguments, strict=True))


def keys_of_programs(launch: Launch, multiprocessors: int, spans: Sequence[Span]) -> list[int]:
    """Returns how many keys each program of an attention launch reads."""
    facts = _facts(launch)
    x, y, _ = launch.blocks({"multiprocessors": multiprocessors})
    if launch.kernel.function.endswith("decodes"):
        return _decode_shares(facts, y, [s for s in spans if s[1] <= facts["DECODE_ROWS"]]) * x
    return _chunk_tasks(facts, x, [s for s in spans if s[1] > facts["DECODE_ROWS"]])


def _visible(cached: int, rows: int, window: int) -> int:
    return min(cached, window - 1) + rows


def _decode_shares(facts: dict[str, Any], programs: int, spans: list[Span]) -> list[int]:
    block, blocks = facts["BLOCK_KEYS"], []
    for span in spans:
        whole, rest = divmod(_visible(*span, facts["window"]), block)
        blocks += [block] * whole + [rest] * (rest > 0) + [0]
    share = max(ceil_div(len(blocks), programs), 128 // block)
    return [sum(blocks[n * share : (n + 1) * share]) for n in range(programs)]


def _chunk_tasks(facts: dict[str, Any], programs: int, spans: list[Span]) -> list[int]:
    size, block = facts["BLOCK_QUERIES"] // facts["GQA_GROUP"], facts["BLOCK_KEYS"]
    heads, window = facts["KV_HEADS"], facts["window"]
    tiles = [
        _visible(cached + first, min(size, rows - first), window)
        for cached, rows in spans
        for first in range(0, rows, size)
    ]
    longest = max((_visible(*span, window) for span in spans), default=0)
    middle = max((_visible(*span, window) - span[1] // 2 for span in spans), default=0)
    splits = min(
        (n for n in range(1, 129) if len(tiles) * (n - 1) <= facts["max_extra_tiles"]),
        key=lambda n: max(
            ceil_div(len(tiles) * n * heads, programs) * (middle // n + 128), longest // n + 128
        ),
    )
    tasks = []
    for keys in tiles:
        share = ceil_div(keys, splits * block) * block
        tasks += [min(max(keys - n * share, 0), share) for n in range(splits) for _ in range(heads)]
    totals = [0] * programs
    for number, keys in enumerate(reversed(tasks)):
        wave, place = divmod(number, programs)
        totals[-1 - place if wave % 2 else place] += keys
    return totals


def _launches_of(tactic: Tactic, kernels: str) -> list[Launch]:
    return [launch for launch in tactic.launches if kernels in launch.kernel.function]


def _attention_rows(name: str, op: Op, multiprocessors: int) -> Iterator[Row]:
    for context in CONTEXTS:
        for step, spans in steps(context):
            bucket = Bucket.of(sum(rows for _, rows in spans), len(spans), len(spans))
            for tactic in op.tactics[op.shape(bucket.rows, bucket.sequences)]:
                for launch in _launches_of(tactic, "attention."):
                    places = multiprocessors * (launch.kernel.blocks_per_sm or 1)
                    if any(keys := keys_of_programs(launch, multiprocessors, spans)):
                        use, enough = (
                            sum(keys) / (places * max(keys)),
                            sum(keys) >= places * _FILLING_KEYS,
                        )
                        yield Row(name, f"{step} at {context}", tactic.name, use, enough)


def _gemm_row(name: str, op: Op, rows: int, tactic: Tactic, multiprocessors: int) -> Row:
    weight = op.weights["weight"]
    flops = 2 * rows * weight.shape[0] * op.buffers["x"].width
    enough = flops >= _FILLING_FLOPS or weight.nbytes >= _FILLING_BYTES
    return Row(name, f"{rows} rows", tactic.name, tactic.wave_use(multiprocessors), enough)


@cache
def _tokens_of_experts(tokens: int, chosen: int, experts: int) -> NDArray[np.int64]:
    """Returns [steps, experts] for some steps in which each token chooses at random."""
    draw = np.random.default_rng(0).multivariate_hypergeometric
    return np.stack(
        [draw([1] * experts, chosen, tokens, "count").sum(0) for _ in range(_ROUTED_STEPS)]
    )


def _expert_rows(name: str, op: Op, tokens: int, multiprocessors: int) -> Iterator[Row]:
    chosen = int(op.attributes["chosen"])
    counts = _tokens_of_experts(tokens, chosen, op.buffers["router_logits"].width)
    for tactic in op.tactics[str(tokens)]:
        for stack, launch in zip(EXPERT_STACKS, _launches_of(tactic, "gemm.gemm"), strict=True):
            facts, (_, splits, _) = _facts(launch), launch.blocks({})
            tiles = np.ceil(counts / facts["BLOCK_ROWS"]).sum(1)
            tiles *= ceil_div(facts["outputs"], facts["BLOCK_OUTPUTS"]) * splits
            wave = multiprocessors * (launch.kernel.blocks_per_sm or 1)
            use = tiles.sum() / (np.ceil(tiles / wave).sum() * wave)
            flops = 2 * tokens * chosen * facts["outputs"] * facts["inputs"]
            read = op.weights[f"{stack}_weight"].nbytes * (counts > 0).mean()
            enough = flops >= _FILLING_FLOPS or read >= _FILLING_BYTES
            yield Row(name, f"{stack} for {tokens} tokens", tactic.name, use, enough)


def table(launches: StoredLaunches, multiprocessors: int) -> Iterator[Row]:
    """Lists every tactic, whether or not it is the default."""
    for name, op in launches.ops.items():
        if op.paged:
            yield from _attention_rows(name, op, multiprocessors)
        elif op.kind in EXPERTS:
            for tokens in op.tactics:
                yield from _expert_rows(name, op, int(tokens), multiprocessors)
        elif op.kind.endswith("Gemm"):
            for rows, tactics in op.tactics.items():
                yield from (_gemm_row(name, op, int(rows), t, multiprocessors) for t in tactics)


@click.command(help=__doc__)
@click.argument("target", type=Path, metavar="DIR/targets/SKU")
def main(target: Path) -> None:
    print("| Op | Step | Tactic | Use of its waves |\n|---|---|---|---|")
    for row in table(StoredLaunches.read(target), SKUS[target.name].multiprocessors):
        note = "" if row.has_enough_work else ", with too little work to fill the GPU"
        print(f"| {row.op} | {row.step} | {row.tactic} | {row.use:.0%}{note} |")


if __name__ == "__main__":
    main()
