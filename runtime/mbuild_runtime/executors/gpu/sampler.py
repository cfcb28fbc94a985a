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
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.arrays import Mask

_SMALLEST, _LARGEST = 1.2e-38, 3e38


@dataclass(frozen=True)
class GpuSample:
    token: int
    logprobs: list[tuple[int, float]]


class SamplingState:
    """One request's sampling state."""

    def __init__(self, prompt: Sequence[int], params: SamplingParams, vocabulary: int) -> None:
        self._params, self._vocabulary = params, vocabulary
        self.reported = 0 if params.logprobs is None else params.logprobs + 1
        self.filtered = bool(
            params.temperature and (params.top_k > 0 or params.top_p < 1 or params.min_p)
        )
        self._random = random.Random(None if params.seed is None else int(params.seed) % 2**64)
        self._counts: Counter[int] = Counter()
        self._entries: dict[int, int] = {}
        self._tokens, self._changes = np.empty(0, np.int32), np.empty((0, 3), np.float32)
        for token, bias in params.logit_bias.items():
            self._entry(token)[0] = bias
        for token in set(prompt) if params.repetition_penalty != 1 else ():
            self._entry(token)[1] = params.repetition_penalty

    def _entry(self, token: int) -> NDArray[np.float32]:
        if (index := self._entries.get(token)) is None:
            index = self._entries[token] = len(self._entries)
            if index == len(self._tokens):
                self._tokens = np.resize(self._tokens, 2 * index + 16)
                self._changes = np.resize(self._changes, (2 * index + 16, 3))
            self._tokens[index], self._changes[index] = token, (0, 1, 0)
        return self._changes[index]  # type: ignore[no-any-return]

    def changes(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        return self._tokens[: len(self._entries)], self._changes[: len(self._entries)]

    def next_settings(self) -> tuple[float, ...]:
        params = self._params
        scale = params.temperature and min(max(1 / params.temperature, _SMALLEST), _LARGEST)
        top_k = params.top_k if 0 < params.top_k < self._vocabulary else 0
        return scale, top_k, params.top_p, params.min_p, self._random.getrandbits(24) / 2**24

    def record(self, token: int) -> None:
        params = self._params
        if params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1:
            self._counts[token] += 1
            amount = params.presence_penalty + params.frequency_penalty * self._counts[token]
            self._entry(token)[1:] = params.repetition_penalty, amount


class _Mirror:
    """GPU memory with a pinned twin. One that is outgrown stays until the device closes."""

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
    chunks = ceil_div(vocabulary, SAMPLING_CHUNK)
    widths = dict.fromkeys(("logits", "scores", "weights"), chunks * SAMPLING_CHUNK)
    widths |= dict.fromkeys(("peaks", "masses", "counts"), chunks)
    return {name: arena.take("F32", rows, width).address for name, width in widths.items()}


class GpuSampler:
    def __init__(
        self, device: Device, launches: Mapping[str, Launch], rows: int, vocabulary: int
    ) -> None:
        self._device, self._launches, self._vocabulary = device, launches, vocabulary
        sampling_scratch(measure := Arena(), rows, vocabulary)
        arena = Arena(device.allocate(measure.used, "sampling"))
        self._scratch = sampling_scratch(arena, rows, vocabulary)
        self._inputs, self._outputs = _Mirror(device), _Mirror(device)
        self._histories: Sequence[SamplingState] = ()
        self._results: dict[str, Array] = {}
        self._done = device.event()

    def fill_in(self, tokens: int, count: int) -> None:
        """Gives a step that was planned ahead the tokens that were sampled last."""
        values = {"tokens": tokens, "count": count, "sampled": self._results["tokens"].address}
        self._device.launch(self._launches["fill_in_tokens"], values)

    def start(
        self,
        logits: int,
        histories: Sequence[SamplingState],
        masks: Sequence[Mask],
        rows: Sequence[int] | None = None,
    ) -> None:
        """The step before must have been collected."""
        self._histories = histories
        if histories:
            inputs = self._upload(histories, masks, rows or ())
            count, reported = len(histories), sum(history.reported for history in histories)
            self._results = self._outputs.lay_out(
                {
                    "tokens": ("I32", (count,)),
                    "ids": ("I32", (reported,)),
                    "logprobs": ("F32", (reported,)),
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
                ("shortlist", any(history.filtered for history in histories)),
                ("draw", True),
                ("report", reported),
            ):
                if needed:
                    self._device.launch(self._launches[name], values)
            self._outputs.download()
        self._device.record(self._done)

    def _upload(
        self, histories: Sequence[SamplingState], masks: Sequence[Mask], rows: Sequence[int]
    ) -> dict[str, Array]:
        tokens, changes = zip(*(history.changes() for history in histories), strict=True)
        given = [mask for mask in masks if mask is not None]
        masked = np.array([mask is not None for mask in masks])
        values = {
            "picked_rows": np.array(rows, np.int32),
            "masks": np.array(given, np.int32).reshape(-1, ceil_div(self._vocabulary, 32)),
            "mask_of_row": np.where(masked, masked.cumsum() - 1, -1),
            "indices": np.concatenate([t + i * self._vocabulary for i, t in enumerate(tokens)]),
            "changes": np.concatenate(changes),
            "settings": np.array([history.next_settings() for history in histories], np.float32),
            "offsets": np.cumsum([0, *(history.reported for history in histories)]),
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
        if not self._histories:
            return []
        tokens, ids, logprobs = (self._outputs.view(a).tolist() for a in self._results.values())
        entries, drawn = zip(ids, logprobs, strict=True), []
        for history, token in zip(self._histories, tokens, strict=True):
            if token >= 0:
                history.record(token)
            drawn.append(GpuSample(token, [next(entries) for _ in range(history.reported)]))
        return drawn
