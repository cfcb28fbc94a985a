"""Predicts the time of a step, from steps that were timed and the length of its context."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.speculation.timing import Timings

Seconds = NDArray[np.float64]
_ENDLESS_STEP = 2**32


class StepCost:
    """The cost of one model's steps. `timings` are of steps with next to no context."""

    def __init__(self, folder: EngineFolder, timings: Timings) -> None:
        spec = folder.spec.one_rank()
        self._byte_seconds = timings[1] / folder.step_bytes()
        self.token_seconds = timings[max(timings)] / max(timings)
        """What a token adds to a step that is larger than any that was timed."""
        self._flop_seconds = self.token_seconds / spec.flops_per_token
        self._sizes = np.array([*timings, _ENDLESS_STEP], float)
        self._seconds = np.array([*timings.values(), _ENDLESS_STEP * self.token_seconds])
        self._windows = Counter(layer.window for layer in spec.layers)
        self._key_bytes, self._key_flops = spec.cached_token_bytes, spec.flops_per_key

    def _keys(self, context: int) -> int:
        """Returns how many keys one token attends to, summed over the layers."""
        return sum(min(context, size or context) * layers for size, layers in self._windows.items())

    def seconds(self, tokens: NDArray[np.int_], batch: int, context: int) -> Seconds:
        """Returns the time of a step of `batch` requests, for each number of `tokens` in it.

        A context adds arithmetic to each token. It also adds reads of the KV cache, which a
        request's tokens share.
        """
        keys = self._keys(context)
        reading = batch * keys * self._key_bytes * self._byte_seconds
        arithmetic = keys * self._key_flops * self._flop_seconds
        without_context: Seconds = np.interp(tokens, self._sizes, self._seconds)
        return without_context + tokens * arithmetic + reading


@dataclass(frozen=True)
class Load:
    """The running requests, as the cost of the target model's next step depends on them."""

    batch: int
    context: int
    """The mean length of the requests."""
    seconds: Seconds
    """The time of the step with no draft token, with one, and so on for as many as it can hold."""

    @property
    def room(self) -> int:
        """How many draft tokens the step can hold."""
        return len(self.seconds) - 1

    @property
    def token_seconds(self) -> float:
        """The time that a token takes without speculation."""
        return float(self.seconds[0]) / self.batch

    @property
    def least_chance(self) -> float:
        """The chance of acceptance below which no number of draft tokens is worth verifying."""
        added = (self.seconds[1:] - self.seconds[0]) / np.arange(1, len(self.seconds))
        return float(added.min()) / self.token_seconds


def fastest_count(tokens: float, chances: Sequence[float], seconds: Seconds) -> int:
    """Returns how many of the first draft tokens give a step the most tokens per second.

    The step gives `tokens` without them, and takes `seconds[n]` with n of them.
    """
    expected = np.cumsum([tokens, *chances[: len(seconds) - 1]])
    return int(np.argmax(expected / seconds[: len(expected)]))
