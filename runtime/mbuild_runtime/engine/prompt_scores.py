"""Computes a prompt's log-probabilities, a few rows of logits at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mbuild_runtime import _core
from mbuild_runtime.engine.job import Job
from mbuild_runtime.executors.interface import Executor
from mbuild_runtime.protocol.logprob_table import LogprobTable, Row
from mbuild_runtime.protocol.sampling_params import SamplingParams


class PromptScores:
    """The log-probabilities of one request's prompt, so far."""

    def __init__(self, job: Job, executor: Executor) -> None:
        self.prompt = job.prompt
        params = SamplingParams(temperature=0, logprobs=job.params.prompt_logprobs)
        self.sampler: Any = executor.sampler([], params)
        self.rows: LogprobTable | list[Row | None] = LogprobTable() if job.compact_logprobs else []
        self.rows.append(None)
        self.is_finite = True

    @property
    def remaining(self) -> tuple[int, int]:
        """The start and the end of the positions whose logits are still needed."""
        return len(self.rows) - 1, len(self.prompt) - 1


def score_prompts(step: _core.Step, scores: Mapping[int, PromptScores], executor: Executor) -> None:
    """Adds the step's scored rows to `scores`. It comes after forward() and before sample().

    Each row is sampled under a mask that allows only the prompt's next token. A sample reports the
    log-probabilities of the raw logits, so every executor can do this, and on its own device.
    """
    owners: list[PromptScores] = []
    tokens: list[int] = []
    rows: list[int] = []
    row = step.sample_offsets[-1]
    for request_id, position, count in step.scored_spans:
        if own := scores.get(request_id):
            owners += [own] * count
            tokens += own.prompt[position + 1 : position + 1 + count]
            rows += range(row, row + count)
        row += count
    executor.sample([own.sampler for own in owners], _masks_of(tokens, executor.vocabulary), rows)
    for own, sample in zip(owners, executor.collect(), strict=True):
        own.is_finite &= sample.token != _core.NO_TOKEN
        own.rows.append(dict(sample.logprobs))


def _masks_of(tokens: Sequence[int], vocabulary: int) -> list[Any]:
    ids = np.array(tokens, np.uint32)
    masks = np.zeros((len(ids), -(-vocabulary // 32)), np.uint32)
    masks[np.arange(len(ids)), ids // 32] = np.uint32(1) << ids % 32
    return list(masks.view(np.int32))
