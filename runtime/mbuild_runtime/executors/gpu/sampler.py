"""Sampling on the GPU. The host keeps each request's history, and only tokens come back."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import SAMPLING_CHUNK, Arena, Array, Launch, ceil_div, power_of_two
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.sampling import SamplingOptions
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.arrays import Mask

_MIN_FLOAT32, _MAX_FLOAT32 = 1.2e-38, 3e38
_BIAS, _REPETITION, _SUBTRACTED = range(3)
"""The columns of a token's row of logit changes."""


@dataclass(frozen=True)
class GpuSample:
    token: int
    logprobs: list[tuple[int, float]]


class SamplingState:
    """One request's random generator and penalties, in the form that the kernels read."""

    def __init__(self, prompt: Sequence[int], params: SamplingParams, vocabulary: int) -> None:
        self._options = options = SamplingOptions.of(params, vocabulary)
        self.num_logprobs = options.logprobs + 1
        """How many log-probabilities each sample reports, the sampled token's included."""
        self.filtered = bool(
            options.temperature and (options.top_k or options.top_p < 1 or options.min_p)
        )
        """Whether top-k, top-p or min-p applies."""
        self._penalizes = bool(
            options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        )
        # A scale of 0 asks the kernels for greedy sampling.
        scale = options.temperature and min(
            max(1 / options.temperature, _MIN_FLOAT32), _MAX_FLOAT32
        )
        self._settings = (scale, options.top_k, options.top_p, options.min_p)
        self._random = random.Random(options.seed)
        self._counts: Counter[int] = Counter()
        self._row_of_token: dict[int, int] = {}
        self._tokens, self._changes = np.empty(0, np.int32), np.empty((0, 3), np.float32)
        for token, bias in options.logit_bias:
            self._changes_of(token)[_BIAS] = bias
        if options.repetition_penalty != 1:
            for token in set(prompt):
                self._changes_of(token)[_REPETITION] = options.repetition_penalty

    def _changes_of(self, token: int) -> NDArray[np.float32]:
        """Returns a writable view of the token's row, and first adds the row if there is none."""
        row = self._row_of_token.get(token)
        if row is None:
            row = self._row_of_token[token] = len(self._row_of_token)
            if row == len(self._tokens):
                self._tokens = np.resize(self._tokens, 2 * row + 16)
                self._changes = np.resize(self._changes, (2 * row + 16, 3))
            self._tokens[row], self._changes[row] = token, (0, 1, 0)
        return self._changes[row]  # type: ignore[no-any-return]

    def changes(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Returns the tokens that have a bias or a penalty, and a row of changes for each."""
        count = len(self._row_of_token)
        return self._tokens[:count], self._changes[:count]

    def next_settings(self) -> tuple[float, ...]:
        """Returns 1 / temperature, top-k, top-p, min-p and a new uniform random number."""
        return *self._settings, self._random.getrandbits(24) / 2**24

    def record(self, token: int) -> None:
        """Updates the penalties with a sampled token."""
        if self._penalizes:
            options, changes = self._options, self._changes_of(token)
            self._counts[token] += 1
            frequency = options.frequency_penalty * self._counts[token]
            changes[_REPETITION] = options.repetition_penalty
            changes[_SUBTRACTED] = options.presence_penalty + frequency


class _StagedBuffer:
    """GPU memory with a pinned host copy. Memory that it outgrows is freed with the device."""

    def __init__(self, device: Device) -> None:
        self._device, self._host, self._address = device, np.empty(0, np.uint8), 0

    def lay_out(self, shapes: dict[str, tuple[str, tuple[int, ...]]]) -> dict[str, Array]:
        measure = Arena()
        for dtype, shape in shapes.values():
            measure.take(dtype, *shape)
        if measure.used > len(self._host):
            size = max(power_of_two(measure.used), 2**16)
            self._host = self._device.pinned(size)
            self._address = self._device.allocate(size, "sampling")
        arena, self._used = Arena(self._address), measure.used
        return {name: arena.take(dtype, *shape) for name, (dtype, shape) in shapes.items()}

    def view(self, array: Array) -> NDArray[Any]:
        raw = self._host[array.address - self._address :][: array.nbytes]
        return raw.view(np.int32 if array.dtype == "I32" else np.float32).reshape(array.shape)

    def upload(self) -> None:
        self._device.upload(self._address, self._host[: self._used])

    def download(self) -> None:
        self._device.download(self._host[: self._used], self._address)


def sampling_scratch(arena: Arena, rows: int, vocabulary: int) -> dict[str, int]:
    """Takes the kernels' workspace from the arena, and returns each array's address."""
    chunks = ceil_div(vocabulary, SAMPLING_CHUNK)
    widths = dict.fromkeys(("logits", "scores", "weights"), chunks * SAMPLING_CHUNK)
    widths |= dict.fromkeys(("peaks", "masses", "counts"), chunks)
    return {name: arena.take("F32", rows, width).address for name, width in widths.items()}


class GpuSampler:
    """Queues the sampling kernels that a batch needs, and reads back their results."""

    def __init__(
        self, device: Device, launches: Mapping[str, Launch], rows: int, vocabulary: int
    ) -> None:
        self._device, self._launches, self._vocabulary = device, launches, vocabulary
        sampling_scratch(measure := Arena(), rows, vocabulary)
        arena = Arena(device.allocate(measure.used, "sampling"))
        self._scratch = sampling_scratch(arena, rows, vocabulary)
        self._inputs, self._outputs = _StagedBuffer(device), _StagedBuffer(device)
        self._states: Sequence[SamplingState] = ()
        self._results: dict[str, Array] = {}
        self._done = device.event()

    def fill_in(self, tokens: int, count: int) -> None:
        """Replaces the placeholders of a step that was planned ahead with the last samples."""
        values = {"tokens": tokens, "count": count, "sampled": self._results["tokens"].address}
        self._device.launch(self._launches["fill_in_tokens"], values)

    def start(
        self,
        logits: int,
        states: Sequence[SamplingState],
        masks: Sequence[Mask],
        rows: Sequence[int] | None = None,
    ) -> None:
        """Queues the sampling of `rows`, or of all rows. The last samples must be collected."""
        self._states = states
        if states:
            inputs = self._upload(states, masks, rows or ())
            count, num_logprobs = len(states), sum(state.num_logprobs for state in states)
            self._results = self._outputs.lay_out(
                {
                    "tokens": ("I32", (count,)),
                    "ids": ("I32", (num_logprobs,)),
                    "logprobs": ("F32", (num_logprobs,)),
                }
            )
            [changes] = inputs["indices"].shape
            altered = bool(changes or inputs["masks"].nbytes)
            values = self._scratch | {n: a.address for n, a in (inputs | self._results).items()}
            values |= {"rows": count, "count": changes, "all_logits" if rows else "logits": logits}
            if not altered:
                values["scores"] = values["logits"]
            for name, needed in (
                ("gather", rows),
                ("mask_logits", altered),
                ("penalize", changes),
                ("summarize", True),
                ("shortlist", any(state.filtered for state in states)),
                ("draw", True),
                ("report", num_logprobs),
            ):
                if needed:
                    self._device.launch(self._launches[name], values)
            self._outputs.download()
        self._device.record(self._done)

    def _upload(
        self, states: Sequence[SamplingState], masks: Sequence[Mask], rows: Sequence[int]
    ) -> dict[str, Array]:
        tokens, changes = zip(*(state.changes() for state in states), strict=True)
        given = [mask for mask in masks if mask is not None]
        masked = np.array([mask is not None for mask in masks])
        values = {
            "picked_rows": np.array(rows, np.int32),
            "masks": np.array(given, np.int32).reshape(-1, ceil_div(self._vocabulary, 32)),
            "mask_of_row": np.where(masked, masked.cumsum() - 1, -1),
            "indices": np.concatenate([t + i * self._vocabulary for i, t in enumerate(tokens)]),
            "changes": np.concatenate(changes),
            "settings": np.array([state.next_settings() for state in states], np.float32),
            "offsets": np.cumsum([0, *(state.num_logprobs for state in states)]),
        }
        arrays = self._inputs.lay_out(
            {name: ("F32" if v.dtype.kind == "f" else "I32", v.shape) for name, v in values.items()}
        )
        for name, array in arrays.items():
            self._inputs.view(array)[...] = values[name]
        self._inputs.upload()
        return arrays

    def collect(self) -> list[GpuSample]:
        self._device.wait_for(self._done)
        if not self._states:
            return []
        tokens, ids, logprobs = (self._outputs.view(a).tolist() for a in self._results.values())
        entries, samples = zip(ids, logprobs, strict=True), []
        for state, token in zip(self._states, tokens, strict=True):
            if token >= 0:
                state.record(token)
            samples.append(GpuSample(token, [next(entries) for _ in range(state.num_logprobs)]))
        return samples
