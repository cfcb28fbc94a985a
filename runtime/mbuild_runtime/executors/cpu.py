"""The CPU target: a step program, run by the C++ kernels over memory-mapped weights."""

import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mbuild_runtime import _core
from mbuild_runtime.errors import InputError
from mbuild_runtime.folder.program import Program
from mbuild_runtime.folder.spec import DecoderSpec
from mbuild_runtime.sampling import SamplingParams

TARGET = "cpu"
TARGET_VERSION = 1
"""Raised when a step program of the previous version would no longer run."""


def choose_kernels(name: str | None) -> str:
    available = _core.available_kernels()
    if name is not None and name not in available:
        raise InputError(f"executor must be one of {available} on this processor, not {name!r}")
    return name or available[0]


class CpuExecutor:
    def __init__(
        self,
        spec: DecoderSpec,
        program: Program,
        weights: Mapping[str, NDArray[np.uint8]],
        *,
        kernels: str,
        threads: int,
        pages: int,
    ) -> None:
        groups = spec.groups
        self._logits = program.logits
        self._vocab_size = spec.vocab_size
        self.core = _core.CpuExecutor(
            kernels=kernels,
            threads=threads,
            pages=pages,
            layers=groups.layers_per_group,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            windows=groups.windows,
            vocabulary=spec.vocab_size,
        )
        for buffer in program.buffers:
            self.core.add_buffer(buffer.width, buffer.per_sample)
        for instruction in program.instructions:
            arrays = [weights[name] for name in instruction.weights]
            self.core.append(instruction.op, instruction.buffers, arrays, instruction.attributes)

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> _core.Sampler:
        return _core.Sampler(
            prompt=prompt,
            temperature=params.temperature,
            top_k=min(max(params.top_k, 0), self._vocab_size),
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=list(params.logit_bias.items()),
            seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
            logprobs=-1 if params.logprobs is None else params.logprobs,
        )

    def run(self, step: _core.Step, samplers: Sequence[_core.Sampler]) -> list[_core.Sample]:
        """The forward pass, then a token for each sampled row. Both release the GIL."""
        self.core.run(step)
        return self.core.sample(self._logits, samplers)
