"""Sampling runs after the graph, for the rows that a step really has."""

from dataclasses import dataclass
from typing import Any

from mbuild_plugins.gpu.launch import Array, Launch, Setup, ceil_div, power_of_two

_BLOCK = 1024
_ROW_BLOCK = 4096


@dataclass(frozen=True, kw_only=True)
class SamplingArrays:
    """kernels/sampling.py describes each."""

    logits: Array
    scores: Array
    masks: Array
    mask_of_row: Array
    indices: Array
    changes: Array
    settings: Array
    tokens: Array
    offsets: Array
    ids: Array
    logprobs: Array


def sample(setup: Setup, arrays: SamplingArrays) -> list[Launch]:
    """Leaves out the launches that no row needs."""
    rows, vocabulary = arrays.logits.shape
    changes, launches = arrays.indices.shape[0], []
    scores = arrays.scores if changes or arrays.masks.nbytes else arrays.logits
    block = min(power_of_two(vocabulary), _ROW_BLOCK)
    whole_row: dict[str, Any] = {"warps": 16, "VOCABULARY": vocabulary, "BLOCK": block}
    if scores is arrays.scores:
        launches.append(
            setup.launch(
                "sampling.mask_logits",
                (rows, ceil_div(vocabulary, _BLOCK)),
                logits=arrays.logits,
                masks=arrays.masks,
                mask_of_row=arrays.mask_of_row,
                scores=scores,
                VOCABULARY=vocabulary,
                BLOCK=_BLOCK,
            )
        )
    if changes:
        launches.append(
            setup.launch(
                "sampling.penalize",
                (ceil_div(changes, _BLOCK),),
                scores=scores,
                indices=arrays.indices,
                changes=arrays.changes,
                count=changes,
                BLOCK=_BLOCK,
            )
        )
    launches.append(
        setup.launch(
            "sampling.draw",
            (rows,),
            scores=scores,
            settings=arrays.settings,
            tokens=arrays.tokens,
            **whole_row,
        )
    )
    if arrays.ids.nbytes:
        launches.append(
            setup.launch(
                "sampling.report",
                (rows,),
                logits=arrays.logits,
                tokens=arrays.tokens,
                offsets=arrays.offsets,
                ids=arrays.ids,
                logprobs=arrays.logprobs,
                **whole_row,
            )
        )
    return launches


def pick_rows(setup: Setup, logits: Array, rows: Array, out: Array) -> Launch:
    count, width = out.shape
    grid = (count, ceil_div(width, _BLOCK))
    return setup.launch(
        "rowwise.gather", grid, table=logits, indices=rows, out=out, WIDTH=width, BLOCK=_BLOCK
    )


def fill_in_tokens(setup: Setup, tokens: Array, sampled: Array) -> Launch:
    [rows] = tokens.shape
    grid = (ceil_div(rows, _BLOCK),)
    return setup.launch(
        "sampling.fill_in_tokens", grid, tokens=tokens, sampled=sampled, rows=rows, BLOCK=_BLOCK
    )
