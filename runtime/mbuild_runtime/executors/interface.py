"""The interface between the step loop and an executor."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mbuild_runtime import _core
from mbuild_runtime.images.patches import Patches
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.arrays import Floats, Mask

Tap = Callable[[str, Floats], None]
"""A callback that takes a graph value's name and next rows, which are valid only in the call."""
MAX_PACKED_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The serve-time choices that size an executor's memory."""

    context: int
    sequences: int
    max_batch_tokens: int
    kv_cache_bytes: int | None
    """The KV cache size that the user chose for each rank. None sizes it by the free memory."""
    max_cache_bytes: int | None = None
    """The maximum size of a KV cache that is sized by the free memory."""
    later_bytes: int = 0
    """The memory to leave free for the target model, which opens after its draft model."""
    cache_share: float = 1.0
    """The fraction of the spare memory that the KV cache takes. A draft model's is below 1."""


class Encoder(Protocol):
    def encode(self, patches: Patches, tap: Tap | None = None) -> Generator[int, None, Floats]:
        """Encodes images in slices, and returns one embedding for each cell.

        It yields each slice's FLOPs, and the caller may run steps between slices.
        """


class Sample(Protocol):
    @property
    def token(self) -> int:
        """The sampled token, or NO_TOKEN if the logits were not finite."""

    @property
    def logprobs(self) -> list[tuple[int, float]]:
        """The most likely tokens, best first, and then the sampled one, from the raw logits."""


class Executor(Protocol):
    """Runs each step as forward(), sample() and collect(), all called from one thread."""

    vocabulary: int
    pages: int
    max_batch_tokens: int
    max_logit_rows: int
    """The most rows of logits that a step may have."""
    runs_ahead: bool
    """Whether a step's forward() may be called before the previous step's collect()."""

    @property
    def encoder(self) -> Encoder | None: ...

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> Any:
        """Creates one request's sampling state, which the caller passes to sample()."""

    def forward(self, step: _core.Step, images: Floats | None = None) -> None:
        """Starts the forward pass. `images` has an embedding for each image token of the step."""

    def sample(
        self, samplers: Sequence[Any], masks: Sequence[Mask], rows: Sequence[int] | None = None
    ) -> None:
        """Starts sampling `rows` of the last forward()'s logits, or all of its rows.

        Each of those rows needs a sampler and a mask.
        """

    def collect(self) -> Sequence[Sample]:
        """Waits for the last sample(), and returns its results."""

    def close(self) -> None: ...
