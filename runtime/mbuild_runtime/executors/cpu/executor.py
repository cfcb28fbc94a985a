"""The CPU executor, which runs a program on the C++ kernels over memory-mapped weights."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.schemas import ALL_REDUCE
from mbuild_runtime import _core
from mbuild_runtime.errors import InputError
from mbuild_runtime.executors.cpu.encoder import CpuEncoder
from mbuild_runtime.executors.cpu.fusion import fuse_swiglu
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.executors.sampling import SamplingOptions
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import ENCODER
from mbuild_runtime.format.program import Program
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Floats, Mask
from mbuild_runtime.utils.units import format_bytes

TARGET = "cpu"
TARGET_VERSION = 1
"""Increase this when a program of the previous version would no longer run."""
_USEFUL_CONTEXT = 256


def choose_kernels(name: str | None) -> str:
    available = _core.available_kernels()
    if name is not None and name not in available:
        raise InputError(f"executor must be one of {available} on this processor, not {name!r}")
    return name or available[0]


def open_cpu_executor(
    folder: EngineFolder, limits: Limits, kernels: str, threads: int, rank: int
) -> "CpuExecutor":
    files = folder.target(TARGET, TARGET_VERSION)
    weights, geometry = folder.weights(rank), KvGeometry(folder.spec)
    free = _memory_left_by_weights(
        sum(weight.nbytes for weight in weights.values()), folder.spec.tp, limits
    )
    free = max(free - limits.later_bytes, free // 8)  # weights that do not fit are read from disk
    # The pool takes a quarter of the free memory, or up to 80% if one whole context needs it. In
    # time the prefix cache fills whatever it is given, and a host has other tenants.
    spare = min(max(geometry.bytes_for(limits.context), free // 4), free * 4 // 5)
    pages = geometry.pages(limits, spare)
    if limits.kv_cache_bytes is None and not limits.later_bytes:
        _warn_of_a_small_pool(geometry.tokens_that_fit(pages, limits.context), limits, free)
    return CpuExecutor(
        folder.spec,
        Program.read(files),
        weights,
        encoder=Program.read(files, ENCODER) if folder.spec.vision and rank == 0 else None,
        kernels=kernels,
        threads=threads,
        pages=pages,
        max_batch_tokens=limits.max_batch_tokens,
    )


def _warn_of_a_small_pool(tokens: int, limits: Limits, free: int) -> None:
    if tokens < min(limits.context, _USEFUL_CONTEXT):
        warnings.warn(
            f"the weights leave {format_bytes(free)} of memory, so the KV cache holds only "
            f"{tokens:,} tokens: free more, or compile with --quantize int4 or --kv-dtype fp8",
            stacklevel=2,
        )


def _memory_left_by_weights(weights: int, ranks: int, limits: Limits) -> int:
    memory = host.available_memory()
    # The prefix cache would fill such a pool in time, and the system would then kill the process.
    if (asked := limits.kv_cache_bytes or 0) * ranks > memory:
        each = f" for each of {ranks} ranks" if ranks > 1 else ""
        raise InputError(
            f"kv_cache_bytes is {format_bytes(asked)}{each}, "
            f"and {format_bytes(memory)} of memory is free"
        )
    if weights < (share := memory // ranks):
        return share - weights
    warnings.warn(
        f"the weights take {format_bytes(weights)}, and {format_bytes(share)} of memory is free, "
        "so every step will read them from disk: free more, or compile with --quantize int4",
        stacklevel=2,
    )
    return share


class CpuExecutor:
    runs_ahead = False
    max_logit_rows = 2**31 - 1  # its buffers grow as steps need

    def __init__(
        self,
        spec: DecoderSpec,
        program: Program,
        weights: Mapping[str, NDArray[np.uint8]],
        *,
        encoder: Program | None = None,
        kernels: str,
        threads: int,
        pages: int,
        max_batch_tokens: int,
    ) -> None:
        groups = spec.groups
        self.pages, self.max_batch_tokens = pages, max_batch_tokens
        self._samples: list[_core.Sample] = []
        self._outputs, self._logits = program.outputs, program.result
        self.vocabulary = spec.vocab_size
        self.core = _core.CpuExecutor(
            kernels=kernels,
            threads=threads,
            pages=pages,
            layers=groups.layers_per_group,
            kv_heads=spec.one_rank().kv_heads,
            head_dim=spec.cached_key_dim,
            latent=spec.latent is not None,
            fp8=spec.kv_dtype == "fp8",
            windows=groups.windows,
            vocabulary=spec.vocab_size,
        )
        for buffer in program.buffers:
            self.core.add_buffer(buffer.width, buffer.per_sample)
        self._images = program.inputs.get("image_embeddings")
        if self._images is not None:
            self.core.append("Yield", [self._images], [], {})  # so that forward() can fill it
        self.encoder = None
        if encoder and spec.vision:
            self.encoder = CpuEncoder(self.core, encoder, weights, spec.vision.cell_patches)
        for instruction in fuse_swiglu(program).instructions:
            arrays = [weights[name] for name in instruction.weights]
            op = "Yield" if instruction.op == ALL_REDUCE.name else instruction.op
            self.core.append(op, instruction.buffers, arrays, instruction.attributes)

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> _core.Sampler:
        return _core.Sampler(prompt=prompt, **vars(SamplingOptions.of(params, self.vocabulary)))

    def forward(self, step: _core.Step, images: Floats | None = None) -> None:
        """Runs all of the layers in one C++ call, with the GIL released."""
        next(self.forward_in_parts(step, images), None)

    def forward_in_parts(self, step: _core.Step, images: Floats | None) -> Iterator[Floats]:
        """Runs the step, and yields the buffer of each all-reduce for the caller to sum."""
        paused = self.core.run(step)
        if self._images is not None:
            if images is not None:
                self.core.buffer(self._images)[: len(images)] = images
            paused = self.core.resume()
        while paused is not None:
            yield self.core.buffer(paused)
            paused = self.core.resume()

    def output(self, name: str) -> Floats:
        """Returns one of the last step's outputs, which stays valid until the next step."""
        return self.core.buffer(self._outputs[name])

    def sample(
        self,
        samplers: Sequence[_core.Sampler],
        masks: Sequence[Mask],
        rows: Sequence[int] | None = None,
    ) -> None:
        self._samples = self.core.sample(self._logits, samplers, masks, rows)

    def collect(self) -> list[_core.Sample]:
        return self._samples

    def close(self) -> None:
        del self.core, self.encoder  # frees the pool and unmaps the weights
