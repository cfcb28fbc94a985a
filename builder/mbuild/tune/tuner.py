"""Tries every tactic of an engine's GPU target, and stores the results in its manifest."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mbuild.tune.bench import ERROR_LIMIT, Bench, median_seconds
from mbuild.utils.progress import progress
from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.executors.choose import choose_gpu
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import Manifest

_MIN_SPEEDUP = 1.01
"""A tactic must beat the default by this factor, which is about the noise of a measurement."""


def tune(path: Path, device: str) -> Iterator[str]:
    """Tunes the engine and its draft, if it has one. Yields the lines of a report."""
    folder = EngineFolder(path)
    if not (found := choose_gpu(folder, device, None)):
        raise InputError(
            "only a GPU target has tactics to tune, so --device must be cuda or cuda:N"
        )
    gpu, name = found
    with closing(Bench(GpuTarget(folder, name, gpu))) as bench:
        tuner = _Tuner(bench)
        yield from tuner.run()
    if Manifest.read(path) != folder.manifest:
        raise MbuildError(f"{path} changed while it was being tuned, so nothing was stored")
    tuned = {"gpu": gpu.name, "winners": dict(tuner.winners), "wrong": dict(tuner.wrong)}
    targets = folder.manifest.targets
    replace(folder.manifest, targets=targets | {name: targets[name] | {"tuned": tuned}}).write(path)
    yield f"stored the winners for {gpu.name} in {path}"
    if draft := folder.draft():
        yield from tune(draft.path, device)


class _Tuner:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._ops = bench, bench.target.launches.ops
        self.winners: dict[str, dict[str, str]] = defaultdict(dict)
        self.wrong: dict[str, dict[str, list[str]]] = defaultdict(dict)

    def shapes(self, name: str) -> list[str]:
        return [shape for shape, tactics in self._ops[name].tactics.items() if len(tactics) > 1]

    def run(self) -> Iterator[str]:
        lines: list[str] = []
        with progress(
            "tuning", sum(len(self.shapes(name)) for name in self._ops), unit="shape"
        ) as bar:
            for name in self._ops:
                gains = []
                for shape in self.shapes(name):
                    gains.append(self._tune(name, shape, lines))
                    bar.update()
                if gains:
                    changed = sum(gain > 1 for gain in gains)
                    mean = statistics.geometric_mean(gains)
                    lines.append(
                        f"{name}: {changed} of {len(gains)} shapes changed, {mean:.2f}x as fast"
                    )
        yield from lines

    def _tune(self, name: str, shape: str, lines: list[str]) -> float:
        """Returns how many times as fast the winner is as the tactic that was in use."""
        op, correct = self._ops[name], []
        with self._bench.trial(op, shape) as trial:
            for tactic in op.tactics[shape]:
                if (error := trial.error(tactic)) <= ERROR_LIMIT:
                    correct.append(tactic)
                    continue
                self.wrong[name].setdefault(shape, []).append(tactic.name)
                lines.append(
                    f"wrong, and never to be chosen: {tactic.name} for {name} at {shape} rows, "
                    f"with a relative error of {error:.2g}"
                )
            if not correct:
                raise MbuildError(
                    f"every tactic for {name} at {shape} rows gives a wrong result on this GPU, so "
                    "this engine should not be served on it. Nothing was stored"
                )
            times = median_seconds([trial.timer(tactic) for tactic in correct])
        seconds = {tactic.name: time for tactic, time in zip(correct, times, strict=True)}
        winner = min(seconds, key=seconds.__getitem__)
        current = self._bench.target.tactic(name, shape).name
        if current in seconds and seconds[current] < seconds[winner] * _MIN_SPEEDUP:
            winner = current
        self.winners[name][shape] = winner
        return seconds.get(current, seconds[winner]) / seconds[winner]
