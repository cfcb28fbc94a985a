"""What the step loop asks of an executor."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mbuild_runtime import _core
from mbuild_runtime.images.patches import Patches
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.arrays import Floats, Mask

Tap = Callable[[str, Floats], None]
"""Is given the next rows of a value, under its name in the graph. They last only for the call."""
MAX_PACKED_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The serve-time choices that size an executor's memory."""

    context: int
    sequences: int
    max_batch_tokens: int
    kv_cache_bytes: int | None
    """The user's choice, for each rank. None sizes the pool by the free memory."""
    max_cache_bytes: int | None = None
    """Caps a pool that is sized by the free memory."""
    later_bytes: int = 0
    cache_share: float = 1.0
    """A draft's pool takes this share of the memory that the model's weights will leave."""


class Encoder(Protocol):
    def encode(self, patches: Patches, tap: Tap | None = None) -> Generator[int, None, Floats]:
        """Yields each slice's FLOPs, and steps may run there. Returns a row for each cell."""


class Sample(Protocol):
    @property
    def token(self) -> int:
        """NO_TOKEN if the logits were not finite."""

    @property
    def logprobs(self) -> list[tuple[int, float]]:
        """Of the raw logits: the most likely tokens, best first, then the chosen one."""


class Executor(Protocol):
    """Each step is a forward(), a sample() and a collect(), all called from one thread."""

    pages: int
    max_batch_tokens: int
    memory_bound_tokens: int
    """About where a step's arithmetic takes as long as reading its weights."""
    runs_ahead: bool
    """A step's forward() may come before the collect() of the step before."""

    @property
    def encoder(self) -> Encoder | None: ...

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> Any:
        """One request's sampling state."""

    def forward(self, step: _core.Step, images: Floats | None = None) -> None:
        """`images` has an embedding for each of the step's image rows."""

    def sample(
        self, samplers: Sequence[Any], masks: Sequence[Mask], rows: Sequence[int] | None = None
    ) -> None:
        """Takes one of each for these sampled rows of the last forward(), or for all."""

    def collect(self) -> Sequence[Sample]:
        """Waits for the last sample()."""

    def close(self) -> None: ...
