"""Rank 0's executor, which starts the other ranks and has them follow each step."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

from mbuild_runtime import _core
from mbuild_runtime.distributed.channels import PipeChannel
from mbuild_runtime.distributed.group import RankGroup
from mbuild_runtime.distributed.torchrun import torchrun_rank
from mbuild_runtime.errors import MbuildError, require_integer
from mbuild_runtime.executors.choose import choose_gpu, open_executor
from mbuild_runtime.executors.interface import Limits, Sample
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Floats, Mask

_SECONDS_TO_LEAVE = 10
_STDERR = 2


class ShardedExecutor:
    def __init__(
        self,
        folder: EngineFolder,
        limits: Limits,
        *,
        device: str | None,
        executor: str | None,
        threads: int | None,
    ) -> None:
        """Under torchrun, every rank but the first follows here, and then exits."""
        size, rank = folder.spec.tp, torchrun_rank(folder.spec.tp)
        local_ranks = size if rank is None else int(os.environ["LOCAL_WORLD_SIZE"])
        threads = (
            host.usable_threads() if threads is None else require_integer("threads", threads, 1)
        )
        found = choose_gpu(folder, device, executor)

        def options(local_rank: int) -> dict[str, Any]:
            place = f"cuda:{found[0].index + local_rank}" if found else "cpu"
            return {
                "device": place,
                "executor": executor,
                "threads": max(threads // local_ranks, 1),
            }

        self._followers: list[subprocess.Popen[bytes]] = []
        self._reports: list[BinaryIO] = []
        self._pipes: list[Connection] = []
        self._fault: MbuildError | None = None
        self._closing = False
        with ExitStack() as stack:
            meeting = None
            if rank is None:
                meeting = (
                    f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='mbuild-'))}/store"
                )
                stack.callback(self._kill)
                order = {"folder": str(folder.path), "limits": asdict(limits), "meeting": meeting}
                for other in range(1, size):
                    self._start(order | {"rank": other, "options": options(other)})
            own = options(0 if rank is None else int(os.environ["LOCAL_RANK"]))
            self._own = open_executor(folder, limits, rank=rank or 0, **own)
            stack.callback(self._own.close)
            self._await_followers()
            channel = PipeChannel(self._pipes) if self._pipes else None
            self._group = RankGroup(meeting, rank or 0, size, self._own, channel)
            self.pages = self._group.start()
            if rank:
                self._group.follow()
                sys.exit(0)
            self._cleanup = stack.pop_all()
        self.max_batch_tokens, self.memory_bound_tokens = (
            self._own.max_batch_tokens,
            self._own.memory_bound_tokens,
        )
        self.runs_ahead, self.encoder = self._own.runs_ahead, self._own.encoder

    def _start(self, order: dict[str, Any]) -> None:
        # -P keeps the working directory off the import path. In a session of its own, Ctrl-C and a
        # drain reach only rank 0, which dismisses the others. Whatever a rank prints, such as
        # NCCL's log, goes to our stderr.
        command = [sys.executable, "-P", "-m", "mbuild_runtime.distributed.follower"]
        reading, writing = os.pipe()
        self._reports.append(os.fdopen(reading, "rb"))
        steps, sending = multiprocessing.Pipe(duplex=False)
        self._pipes.append(sending)
        with os.fdopen(writing), steps:
            pipes = {"report": writing, "steps": steps.fileno()}
            follower = subprocess.Popen(
                [*command, json.dumps(order | pipes, default=int)],
                stdin=subprocess.PIPE,
                stdout=_STDERR,
                pass_fds=[*pipes.values()],
                start_new_session=True,
            )
        self._followers.append(follower)

    def _await_followers(self) -> None:
        for rank, report in enumerate(self._reports, 1):
            if fault := json.loads(report.read() or '"its process ended"'):
                raise MbuildError(f"rank {rank} did not start: {fault}")

    def watch(self, fail: Callable[[MbuildError], None]) -> None:
        """`fail` is called from another thread when a local rank dies, busy or idle."""

        def wait(rank: int, follower: subprocess.Popen[bytes]) -> None:
            status = follower.wait()
            if not self._closing and self._fault is None:
                self._fault = MbuildError(f"rank {rank} has died, with status {status}")
                fail(self._fault)
                for other in self._followers:
                    other.kill()
                self._group.abort()

        for numbered in enumerate(self._followers, 1):
            threading.Thread(target=wait, args=numbered, name="mbuild-ranks", daemon=True).start()

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> Any:
        return self._own.sampler(prompt, params)

    def forward(self, step: _core.Step, images: Floats | None = None) -> None:
        try:
            self._group.lead(step, images)
        except (RuntimeError, OSError) as error:
            self._fault = self._fault or MbuildError(f"a rank has died: {error}")
            # Or the step before, which may be waiting for that rank, would never end.
            threading.Thread(target=self._group.abort, daemon=True).start()
            raise self._fault from None

    def sample(
        self, samplers: Sequence[Any], masks: Sequence[Mask], rows: Sequence[int] | None = None
    ) -> None:
        self._own.sample(samplers, masks, rows)

    def collect(self) -> Sequence[Sample]:
        samples = self._own.collect()
        if self._fault:  # the step's collectives were aborted, so its tokens mean nothing
            raise self._fault
        return samples

    def close(self) -> None:
        self._closing = True
        with self._cleanup, suppress(RuntimeError, OSError, subprocess.TimeoutExpired):
            if self._fault is None:
                self._group.dismiss()
                for follower in self._followers:
                    follower.wait(_SECONDS_TO_LEAVE)
        del self._group, self.encoder

    def _kill(self) -> None:
        for follower in self._followers:
            with follower:
                follower.kill()
        for report, pipe in zip(self._reports, self._pipes, strict=True):
            report.close()
            pipe.close()
