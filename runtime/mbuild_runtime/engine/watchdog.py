"""Fails an engine whose step has hung, so that its requests get an error and /health says so."""

import threading
import time
from collections.abc import Callable

from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.utils.log import logger

BLOCKED_SECONDS = 30
STEP_SECONDS = 120
_MIN_PROGRESS_CPU_SECONDS = 0.03  # more than a thread uses if it only polls
_SLOWEST_CPU_FLOPS, _SLOWEST_GPU_FLOPS = 1e9, 1e12
_SLOWEST_DISK_BYTES = 1e7


def seconds_for_work(spec: DecoderSpec, tokens: int, context: int, *, on_gpu: bool) -> float:
    """Returns how long the largest step could take on a machine far slower than any in use."""
    attention = len(spec.layers) * spec.flops_per_key * context
    head = 2 * spec.hidden_size * spec.vocab_size
    flops = tokens * (spec.flops_per_token + attention + head)
    if on_gpu:
        return flops / _SLOWEST_GPU_FLOPS
    # A BF16 weight takes two bytes, and two FLOPs. A large step reads every expert.
    weight_bytes = spec.flops_per_token + head + 2 * spec.idle_parameters
    return flops / _SLOWEST_CPU_FLOPS + weight_bytes / _SLOWEST_DISK_BYTES


class Watchdog:
    """Watches the engine's thread from another, until the loop stops or hangs.

    A CPU step of a large model may take minutes, so the thread's use of the processor counts as
    progress. A thread may also spin for ever, as it does on a hung GPU, so a step has a deadline
    as well: `STEP_SECONDS` more than `work_seconds`.
    """

    def __init__(self, loop: StepLoop, work_seconds: float, on_hang: Callable[[], None]) -> None:
        self._loop, self._on_hang = loop, on_hang
        self._step_seconds = STEP_SECONDS + int(work_seconds)
        assert loop.thread.ident is not None
        self._clock = time.pthread_getcpuclockid(loop.thread.ident)
        self.thread = threading.Thread(target=self._main, name="mbuild-watchdog", daemon=True)
        self.thread.start()

    def _main(self) -> None:
        try:
            cause = self._wait_for_hang()
        except OSError:  # the engine's thread has just ended, and its clock with it
            return
        if cause:
            end = MbuildError(f"the engine has hung: {cause}")
            logger.error("%s", end)
            self._loop.abort(end)
            self._on_hang()

    def _wait_for_hang(self) -> str | None:
        # Seconds are counted and not read from a clock, since the whole process may be suspended.
        step, used, seconds, blocked_seconds = None, 0.0, 0, 0
        while True:
            self._loop.thread.join(1)
            if not self._loop.thread.is_alive():
                return None
            previous, step = step, self._loop.busy_since
            now_used = time.clock_gettime(self._clock)
            is_idle = step is None and self._loop.end is None
            seconds = 0 if is_idle or step != previous else seconds + 1
            blocked_seconds += 1
            if seconds == 0 or now_used - used > _MIN_PROGRESS_CPU_SECONDS:
                used, blocked_seconds = now_used, 0
            if blocked_seconds >= BLOCKED_SECONDS:
                return f"a step has made no progress for {BLOCKED_SECONDS} s"
            if seconds >= self._step_seconds:
                return f"a step has run for {self._step_seconds} s"
