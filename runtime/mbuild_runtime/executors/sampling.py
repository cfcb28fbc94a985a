"""Turns a request's SamplingParams into the plain numbers that every executor's sampler takes."""

import secrets
from dataclasses import dataclass
from typing import Self

from mbuild_runtime.protocol.sampling_params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The fields are also the keyword arguments of `_core.Sampler`, beside its prompt."""

    temperature: float
    top_k: int
    """0 keeps every token. Any other value is less than the vocabulary size."""
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: list[tuple[int, float]]
    seed: int
    """An unsigned 64-bit seed, which is random if the request gave none."""
    logprobs: int
    """How many of the most likely tokens to report. -1 reports not even the sampled token."""

    @classmethod
    def of(cls, params: SamplingParams, vocab_size: int) -> Self:
        return cls(
            temperature=params.temperature,
            top_k=int(params.top_k) if 0 < params.top_k < vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=list(params.logit_bias.items()),
            seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
            logprobs=-1 if params.logprobs is None else int(params.logprobs),
        )
