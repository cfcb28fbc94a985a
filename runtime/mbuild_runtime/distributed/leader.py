"""Rank 0's executor, which starts the other ranks and sends each step to them."""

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
from mbuild_runtime.distributed.heartbeat import silence, wait_for_silence
from mbuild_runtime.distributed.rank import Rank
from mbuild_runtime.distributed.torchrun import torchrun_rank
from mbuild_runtime.errors import MbuildError, require_integer
from mbuild_runtime.executors.choose import choose_gpu, open_executor
from mbuild_runtime.executors.interface import Limits, Sample
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Floats, Mask
from mbuild_runtime.utils.log import logger

_SHUTDOWN_SECONDS = 5
_STDERR = 2


class ShardedExecutor:
    """Presents all the ranks of a tensor-parallel engine to the step loop as one executor."""

    def __init__(
        self,
        folder: EngineFolder,
        limits: Limits,
        *,
        device: str | None,
        executor: str | None,
        threads: int | None,
    ) -> None:
        """Under torchrun, this returns only on rank 0. The others run steps here, and then exit."""
        size, rank = folder.spec.tp, torchrun_rank(folder.spec.tp)
        local_ranks = size if rank is None else int(os.environ["LOCAL_WORLD_SIZE"])
        threads = (
            host.usable_threads() if threads is None else require_integer("threads", threads, 1)
        )
        gpu_and_target = choose_gpu(folder, device, executor)
        first_gpu = gpu_and_target[0].index if gpu_and_target else None

        def options(local_rank: int) -> dict[str, Any]:
            return {
                "device": "cpu" if first_gpu is None else f"cuda:{first_gpu + local_rank}",
                "executor": executor,
                "threads": max(threads // local_ranks, 1),
            }

        self._followers: list[subprocess.Popen[bytes]] = []
        self._reports: list[BinaryIO] = []
        self._pipes: list[Connection] = []
        self._heartbeats: list[Connection] = []
        self._failure: MbuildError | None = None
        self._size, self._closing = size, False
        with ExitStack() as stack:
            rendezvous_file = None
            if rank is None:
                temporary = stack.enter_context(tempfile.TemporaryDirectory(prefix="mbuild-"))
                rendezvous_file = f"{temporary}/store"
                stack.callback(self._kill_followers)
                config = {
                    "folder": str(folder.path),
                    "limits": asdict(limits),
                    "rendezvous_file": rendezvous_file,
                }
                for other in range(1, size):
                    self._start_follower(config | {"rank": other, "options": options(other)})
            own_options = options(0 if rank is None else int(os.environ["LOCAL_RANK"]))
            self._executor = open_executor(folder, limits, rank=rank or 0, **own_options)
            stack.callback(self._executor.close)
            self._await_followers()
            channel = PipeChannel(self._pipes) if self._pipes else None
            self._rank = Rank(rendezvous_file, rank or 0, size, self._executor, channel)
            stack.callback(self._rank.close)
            self.pages = self._rank.start()
            if rank:
                self._rank.heartbeat.beat(rank)
                self._rank.follow()
                sys.exit(0)
            self._cleanup = stack.pop_all()
        self.max_batch_tokens = self._executor.max_batch_tokens
        self.max_logit_rows = self._executor.max_logit_rows
        self.vocabulary = self._executor.vocabulary
        self.runs_ahead, self.encoder = self._executor.runs_ahead, self._executor.encoder

    def _start_follower(self, config: dict[str, Any]) -> None:
        # -P keeps the working directory off the import path. The follower gets its own session, so
        # that Ctrl-C and SIGTERM reach only rank 0, which then shuts the others down. Whatever a
        # follower prints, such as NCCL's log, goes to our stderr.
        command = [sys.executable, "-P", "-m", "mbuild_runtime.distributed.follower"]
        reading, writing = os.pipe()
        self._reports.append(os.fdopen(reading, "rb"))
        steps, sending = multiprocessing.Pipe(duplex=False)
        self._pipes.append(sending)
        listening, beating = multiprocessing.Pipe()
        self._heartbeats.append(listening)
        with os.fdopen(writing), steps, beating:
            pipes = {"report": writing, "steps": steps.fileno(), "heartbeat": beating.fileno()}
            follower = subprocess.Popen(
                [*command, json.dumps(config | pipes, default=int)],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[*pipes.values()],
                start_new_session=True,
            )
        self._followers.append(follower)

    def _await_followers(self) -> None:
        for rank, report in enumerate(self._reports, 1):
            if failure := json.loads(report.read() or '"its process ended"'):
                raise MbuildError(f"rank {rank} did not start: {failure}")

    def watch(self, abort: Callable[[MbuildError], None]) -> None:
        """Calls `abort` from another thread if a rank dies or stops, even between steps."""

        def fail(cause: str) -> None:
            if not self._closing and self._failure is None:
                self._failure = MbuildError(cause)
                logger.error("the engine has failed: %s", cause)
                abort(MbuildError(f"the engine has failed: {cause}"))
                self.abort()

        def wait(rank: int, follower: subprocess.Popen[bytes], heartbeat: Connection) -> None:
            with heartbeat:
                if wait_for_silence(heartbeat):
                    fail(silence(rank))
                else:
                    fail(f"rank {rank} has died, with status {follower.wait()}")

        if not self._followers:
            self._rank.heartbeat.watch(self._size, fail)
        for rank, follower in enumerate(self._followers, 1):
            arguments = rank, follower, self._heartbeats.pop(0)
            threading.Thread(target=wait, args=arguments, name="mbuild-ranks", daemon=True).start()

    def abort(self) -> None:
        """Kills the local ranks, from any thread. That ends a step that is waiting for them."""
        self._failure = self._failure or MbuildError("the ranks were ended during a step")
        for follower in self._followers:
            follower.kill()
        if rank := getattr(self, "_rank", None):  # the engine's thread may have closed it
            rank.abort()

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> Any:
        return self._executor.sampler(prompt, params)

    def forward(self, step: _core.Step, images: Floats | None = None) -> None:
        try:
            self._rank.lead(step, images)
        except (RuntimeError, OSError) as error:
            self._failure = self._failure or MbuildError(f"a rank has died: {error}")
            # The previous step may be waiting for that rank, and would otherwise never end.
            threading.Thread(target=self._rank.abort, daemon=True).start()
            raise self._failure from None

    def sample(
        self, samplers: Sequence[Any], masks: Sequence[Mask], rows: Sequence[int] | None = None
    ) -> None:
        self._executor.sample(samplers, masks, rows)

    def collect(self) -> Sequence[Sample]:
        samples = self._executor.collect()
        if self._failure:  # the step's collectives were aborted, so its tokens are invalid
            raise self._failure
        return samples

    def close(self) -> None:
        self._closing = True
        with self._cleanup, suppress(RuntimeError, OSError, subprocess.TimeoutExpired):
            if self._failure is None:
                self._rank.shut_down()
                for follower in self._followers:
                    follower.wait(_SHUTDOWN_SECONDS)
        del self._rank, self.encoder

    def _kill_followers(self) -> None:
        for follower in self._followers:
            with follower:
                follower.kill()
        for report, pipe in zip(self._reports, self._pipes, strict=True):
            report.close()
            pipe.close()
        for heartbeat in self._heartbeats:
            heartbeat.close()
