"""The ranks' own process groups. The caller's default group is never touched."""

import itertools
import os
from datetime import timedelta
from typing import Any, cast

import numpy as np
import torch
import torch.distributed
from numpy.typing import NDArray

from mbuild_runtime import _core
from mbuild_runtime.distributed.channels import BroadcastChannel, Channel
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.cpu.executor import CpuExecutor
from mbuild_runtime.executors.gpu.executor import GpuExecutor
from mbuild_runtime.executors.gpu.nccl import Communicator
from mbuild_runtime.executors.interface import Executor
from mbuild_runtime.utils.arrays import Floats

dist: Any = torch.distributed
_TIMEOUT = timedelta(minutes=30)  # ranks may be far apart in loading their weights
_IDLE_TIMEOUT = timedelta(days=3650)
_STEP_FIELDS = (
    "sequence_offsets",
    "tokens",
    "positions",
    "table_offsets",
    "page_table",
    "sample_rows",
)
_HEADER = len(_STEP_FIELDS) + 2
"""A message starts with the length of each field and of the images, and the images' rows."""


class RankGroup:
    """gloo carries the CPU's sums, and NCCL a GPU's."""

    def __init__(
        self, file: str | None, rank: int, size: int, executor: Executor, channel: Channel | None
    ) -> None:
        """Local ranks meet in `file`, and listen on loopback. Others use torchrun's store."""
        self._rank, self._size, self._executor = rank, size, executor
        options = dist.ProcessGroupGloo._Options()
        options._timeout = _TIMEOUT
        if file:
            store = dist.FileStore(file, size)
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        else:
            store, _, _ = next(dist.rendezvous("env://", timeout=_TIMEOUT))
            options._devices = [_torchrun_device()]
        self._gloo = dist.ProcessGroupGloo(
            dist.PrefixStore("mbuild/gloo", store), rank, size, options
        )
        self._store = dist.PrefixStore("mbuild/start", store)
        self._gpu = executor if isinstance(executor, GpuExecutor) else None
        self._nccl: Communicator | None = None
        self._channel = channel or BroadcastChannel(self._broadcast)

    def start(self) -> int:
        """Connects the GPUs, which then size their pools. Returns the fewest pages of any rank."""
        fault = ""
        try:
            if self._gpu:
                self._nccl = Communicator(self._gpu.device, self._rank, self._size, self._share)
                self._gpu.connect(self._nccl)
        except MbuildError as error:
            fault = f"rank {self._rank} did not start: {error}"
            self._store.set("fault", fault)
        pages = torch.tensor([0 if fault else self._executor.pages])
        self._gloo.allreduce([pages], dist.ReduceOp.MIN).wait()
        if not pages:
            raise MbuildError(fault or self._store.get("fault").decode())
        return int(pages)

    def _share(self, data: bytes) -> bytes:
        return self._broadcast(np.frombuffer(data, np.uint8).copy()).tobytes()

    def lead(self, step: _core.Step, images: Floats | None) -> None:
        arrays = [np.asarray(getattr(step, name), np.int32) for name in _STEP_FIELDS]
        if not self._gpu:
            arrays[-1] = arrays[-1][:0]  # on the CPU, only rank 0 runs the head
        arrays.append(np.empty(0, np.int32) if images is None else images.view(np.int32).ravel())
        self._channel.send(
            np.concatenate([[*map(len, arrays), step.image_rows], *arrays], dtype=np.int32)
        )
        self._run(step, images)

    def dismiss(self) -> None:
        self._channel.send(np.zeros(_HEADER, np.int32))
        self._finish()

    def follow(self) -> None:
        """Until rank 0 dismisses it."""
        while (message := self._channel.receive())[0]:
            *lengths, image_rows = message[:_HEADER].tolist()
            bounds = itertools.pairwise(itertools.accumulate(lengths, initial=_HEADER))
            *arrays, images = (message[start:end] for start, end in bounds)
            step = _core.Step(*(array.tolist() for array in arrays))
            self._run(step, images.view(np.float32).reshape(image_rows, -1) if image_rows else None)
        self._finish()

    def abort(self) -> None:
        """Frees a rank from a sum that a dead one will never join. gloo notices by itself."""
        if self._nccl:
            self._nccl.abort()

    def _finish(self) -> None:
        """No GPU may leave while another is still in their last collective."""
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
                self._sum_in_order(part)

    def _sum_in_order(self, part: Floats) -> None:
        """A ring's order of addition depends on a row's place, which would end batch invariance."""
        parts = torch.empty(self._size, *part.shape)
        self._gloo.allgather([list(parts)], [torch.from_numpy(part)]).wait()
        part[:] = sum(parts.numpy())


def _torchrun_device() -> Any:
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo.create_device(interface=interface)
    return dist.ProcessGroupGloo.create_default_device()
