"""Times several engines on the same work a step at a time, so that they meet the same machine.

A shared machine's speed can halve between two replies. Here only the engine with the fewest tokens
for its first request runs, and each is charged for its own turns.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from mbuild_runtime import Delta, Engine, Result
from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.request_state import Event

_SPIN_SECONDS = 0.003
"""How long the threads of the last engine keep their cores."""


class _Turns:
    def __init__(self, names: Sequence[str]) -> None:
        self.seconds = dict.fromkeys(names, 0.0)
        self._tokens = dict.fromkeys(names, 0)
        self._changed, self._since = threading.Condition(), 0.0

    def begin(self, name: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: min(self._tokens, key=self._tokens.__getitem__) == name)
        time.sleep(_SPIN_SECONDS)
        self._since = time.perf_counter()

    def end(self, name: str, tokens: int) -> None:
        if self._tokens[name]:
            self.seconds[name] += time.perf_counter() - self._since
        with self._changed:
            self._tokens[name] += tokens
            self._changed.notify_all()


def in_turns(
    engines: Mapping[str, Engine], work: Callable[[Engine], list[Result]]
) -> dict[str, tuple[float, list[Result]]]:
    """Returns each engine's seconds after its first token, and its results."""
    turns = _Turns(list(engines))

    def run(name: str) -> list[Result]:
        runner = engines[name]._runner
        submit = runner.submit

        def submit_in_turns(jobs: Sequence[Job], listener: Callable[[int, Event], None]) -> object:
            def between_steps(index: int, event: Event) -> None:
                if index == 0 and isinstance(event, Delta) and event.result is None:
                    turns.end(name, len(event.token_ids))
                    turns.begin(name)
                listener(index, event)

            return submit(jobs, between_steps)

        turns.begin(name)
        try:
            with patch.object(runner, "submit", submit_in_turns):
                return work(engines[name])
        finally:
            turns.end(name, 2**31)

    with ThreadPoolExecutor(len(engines)) as pool:
        results = dict(zip(engines, pool.map(run, engines), strict=True))
    return {name: (turns.seconds[name], results[name]) for name in engines}
