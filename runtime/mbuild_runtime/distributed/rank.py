"""One rank of a tensor-parallel engine: it connects to the others, and runs its shard of a step.

The ranks have a process group of their own, so the caller's default group is never touched.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mbuild_runtime import _core
from mbuild_runtime.distributed.channels import BroadcastChannel, Channel
from mbuild_runtime.distributed.heartbeat import StoreHeartbeat
from mbuild_runtime.distributed.step_message import decode_step, encode_step
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.cpu.executor import CpuExecutor
from mbuild_runtime.executors.gpu.executor import GpuExecutor
from mbuild_runtime.executors.gpu.nccl import Communicator
from mbuild_runtime.executors.interface import Executor
from mbuild_runtime.utils.arrays import Floats

try:
    import torch
    import torch.distributed
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise MbuildError(
        "tensor parallelism needs torch, which mbuild-runtime leaves out: "
        "`pip install torch` adds it"
    ) from None

dist: Any = torch.distributed
_TIMEOUT = timedelta(minutes=30)  # ranks may be far apart in loading their weights
_IDLE_TIMEOUT = timedelta(days=3650)
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_environment_lock = threading.Lock()


class Rank:
    """Runs the collectives of one rank, with gloo on the CPU and with NCCL on a GPU."""

    def __init__(
        self,
        rendezvous_file: str | None,
        rank: int,
        size: int,
        executor: Executor,
        channel: Channel | None,
    ) -> None:
        """Local ranks share `rendezvous_file`. Without one, torchrun's store is the rendezvous."""
        self._rank, self._size, self._executor = rank, size, executor
        if rendezvous_file:
            store = dist.FileStore(rendezvous_file, size)
            with _loopback_only():
                self._gloo = _connect_gloo(store, rank, size)
        else:
            store, _, _ = next(dist.rendezvous("env://", timeout=_TIMEOUT))
            self._gloo = _connect_gloo(store, rank, size)
        self._store = dist.PrefixStore("mbuild/start", store)
        self.heartbeat = StoreHeartbeat(dist.PrefixStore("mbuild/heartbeat", store))
        self._gpu = executor if isinstance(executor, GpuExecutor) else None
        self._nccl: Communicator | None = None
        self._channel = channel or BroadcastChannel(self._broadcast)

    def start(self) -> int:
        """Connects the GPUs, which then size their KV caches. Returns the smallest, in pages."""
        failure = ""
        try:
            if self._gpu:
                self._nccl = Communicator(
                    self._gpu.device, self._rank, self._size, self._broadcast_bytes
                )
                self._gpu.connect(self._nccl)
        except MbuildError as error:
            failure = f"rank {self._rank} did not start: {error}"
            self._store.set("failure", failure)
        pages = torch.tensor([0 if failure else self._executor.pages])
        self._gloo.allreduce([pages], dist.ReduceOp.MIN).wait()
        if not pages:
            raise MbuildError(failure or self._store.get("failure").decode())
        return int(pages)

    def _broadcast_bytes(self, data: bytes) -> bytes:
        return self._broadcast(np.frombuffer(data, np.uint8).copy()).tobytes()

    def lead(self, step: _core.Step, images: Floats | None) -> None:
        """Sends a step from rank 0 to the other ranks, and runs rank 0's shard of it."""
        # On the CPU, only rank 0 runs the head.
        self._channel.send(encode_step(step, images, with_logits=self._gpu is not None))
        self._run(step, images)

    def shut_down(self) -> None:
        """Tells the other ranks to exit, with an empty message."""
        self._channel.send(np.empty(0, np.int32))
        self._wait_for_all_gpus()

    def follow(self) -> None:
        """Runs the steps that rank 0 sends, until it shuts down."""
        while len(message := self._channel.receive()):
            self._run(*decode_step(message))
        self._wait_for_all_gpus()

    def abort(self) -> None:
        """Ends a NCCL collective that waits for a dead rank. gloo detects a dead rank by itself."""
        if self._nccl:
            self._nccl.abort()

    def close(self) -> None:
        """Destroys the process group, which joins gloo's threads.

        A gloo thread that frees a NumPy array while Python is exiting would abort the process.
        """
        self.heartbeat.close()
        del self._gloo

    def _wait_for_all_gpus(self) -> None:
        # No rank may exit while another GPU is still in the last collective.
        if self._gpu:
            self._gpu.device.wait()
            self._gloo.barrier().wait()

    def _broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, _IDLE_TIMEOUT if self._rank else _TIMEOUT
        self._gloo.broadcast([torch.from_numpy(array)], options).wait()
        return array

    def _run(self, step: _core.Step, images: Floats | None) -> None:
        if self._gpu:
            self._gpu.forward(step, images)  # its graph holds the collectives
        else:
            for part in cast(CpuExecutor, self._executor).forward_in_parts(step, images):
                self._all_reduce_in_rank_order(part)

    def _all_reduce_in_rank_order(self, part: Floats) -> None:
        # A ring all-reduce's order of addition depends on a token's place in the batch, which
        # would break batch invariance.
        parts = torch.empty(self._size, *part.shape)
        self._gloo.allgather([list(parts)], [torch.from_numpy(part)]).wait()
        part[:] = sum(parts.numpy())


def _connect_gloo(store: Any, rank: int, size: int) -> Any:
    return dist.ProcessGroupGloo(dist.PrefixStore("mbuild/gloo", store), rank, size, _TIMEOUT)


@contextmanager
def _loopback_only() -> Iterator[None]:
    """Makes a gloo process group that is created in the block listen on loopback only.

    torch's public API takes the network interface only from the environment.
    """
    with _environment_lock:
        previous = os.environ.get(_INTERFACE_VARIABLE)
        os.environ[_INTERFACE_VARIABLE] = "lo"
        try:
            yield
        finally:
            if previous is None:
                del os.environ[_INTERFACE_VARIABLE]
            else:
                os.environ[_INTERFACE_VARIABLE] = previous
