"""Type annotations of the C++ extension. The headers in runtime/csrc document its classes."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
MAX_HEAD_DIM: int
MAX_KEY_DIM: int
NO_TOKEN: int
IMAGE_TOKEN: int

def pages_needed(windows: Sequence[int], tokens: int, /) -> int: ...
def available_kernels() -> list[str]: ...

class Step:
    requests: list[int]
    sequence_offsets: list[int]
    tokens: list[int]
    positions: list[int]
    image_rows: int
    table_offsets: list[int]
    page_table: NDArray[np.int32]
    sample_rows: list[int]
    sample_offsets: list[int]
    draft_counts: list[int]
    scored_spans: list[tuple[int, int, int]]

    def __init__(self, *arrays: Sequence[int], **named_arrays: Sequence[int]) -> None:
        """Takes each array of STEP_INPUTS that comes from the scheduler."""
    def sample_spans(self) -> dict[int, tuple[int, int]]:
        """Returns the start and end of each request's rows of the logits, if it has any."""

class Scheduler:
    def __init__(
        self,
        pages: int,
        windows: Sequence[int],
        max_batch_tokens: int,
        max_sequences: int,
        prefix_cache: bool,
    ) -> None: ...
    def add(
        self,
        request: int,
        prompt: Sequence[int],
        max_length: int,
        scored: tuple[int, int] = (0, 0),
        salt: Sequence[int] | None = None,
    ) -> None: ...
    def limit_logit_rows(self, rows: int, /) -> None: ...
    def remove(self, request: int, /) -> None: ...
    def propose(self, request: int, draft: Sequence[int], /) -> None: ...
    def set_paused(self, request: int, paused: bool, /) -> None: ...
    def running(self) -> list[int]: ...
    def confirm(self, request: int, tokens: Sequence[int], /) -> None: ...
    def draft_next(self, request: int, /) -> None: ...
    def plan(self) -> Step: ...
    def commit(self, tokens: list[list[int]], /) -> None: ...
    def cached_tokens(self, request: int, /) -> int: ...
    def audit(self) -> str: ...
    def stats(self) -> dict[str, int]: ...

class Sample:
    token: int
    logprobs: list[tuple[int, float]]

class Sampler:
    def __init__(
        self,
        prompt: Sequence[int],
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        presence_penalty: float,
        frequency_penalty: float,
        repetition_penalty: float,
        logit_bias: Sequence[tuple[int, float]],
        seed: int,
        logprobs: int,
    ) -> None: ...

class CpuExecutor:
    def __init__(
        self,
        kernels: str,
        threads: int,
        pages: int,
        layers: int,
        kv_heads: int,
        head_dim: int,
        fp8: bool,
        windows: Sequence[int],
        vocabulary: int,
        latent: bool = False,
    ) -> None: ...
    def take_most_tasks(self) -> int: ...
    def add_buffer(self, width: int, per_sample: bool, /) -> None: ...
    def append(
        self,
        op: str,
        buffers: Sequence[int],
        weights: Sequence[NDArray[np.uint8]],
        attributes: Mapping[str, float],
        /,
    ) -> None: ...
    def call(
        self,
        op: str,
        arrays: Sequence[NDArray[np.float32]],
        weights: Sequence[NDArray[np.uint8]],
        attributes: Mapping[str, float],
        /,
    ) -> None: ...
    def run(self, step: Step, /) -> int | None: ...
    def resume(self) -> int | None: ...
    def sample(
        self,
        logits: int,
        samplers: Sequence[Sampler],
        masks: Sequence[NDArray[np.int32] | None],
        rows: Sequence[int] | None = None,
    ) -> list[Sample]: ...
    def buffer(self, number: int, /) -> NDArray[np.float32]: ...
