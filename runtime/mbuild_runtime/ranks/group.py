"""The ranks' own process groups. The caller's default group is never touched."""

import os
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import Array
from mbuild_runtime import _core
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.interface import Floats, LocalExecutor

dist: Any = torch.distributed
_TIMEOUT = timedelta(minutes=30)  # ranks may be far apart in loading their weights
_IDLE_TIMEOUT = timedelta(days=3650)
_STEP_FIELDS = ("sequence_offsets", "tokens", "positions", "table_offsets", "page_table")


class Group:
    """gloo carries the steps, and the CPU's sums. NCCL carries a GPU's."""

    def __init__(self, file: str | None, rank: int, size: int, executor: LocalExecutor) -> None:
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
        self._nccl = None
        if (device := executor.device) is not None:
            if not torch.cuda.is_available():
                raise MbuildError(
                    "tensor parallelism on GPUs needs a CUDA build of torch, for NCCL"
                )
            self._stream = torch.cuda.ExternalStream(device.stream, device.gpu.index)  # type: ignore[no-untyped-call]
            self._nccl = dist.ProcessGroupNCCL(dist.PrefixStore("mbuild/nccl", store), rank, size)

    def fewest_pages(self) -> int:
        pages = torch.tensor([self._executor.pages])
        self._gloo.allreduce([pages], dist.ReduceOp.MIN).wait()
        return int(pages)

    def lead(self, step: _core.Step, images: Floats | None) -> None:
        arrays = [np.asarray(getattr(step, name), np.int32) for name in _STEP_FIELDS]
        arrays.append(np.empty(0, np.int32) if images is None else images.view(np.int32).ravel())
        self._broadcast(np.array([*map(len, arrays), step.image_rows]))
        self._broadcast(np.concatenate(arrays))
        self._run(step, images)

    def dismiss(self) -> None:
        self._broadcast(np.zeros(len(_STEP_FIELDS) + 2, np.int64))

    def follow(self) -> None:
        """Until rank 0 dismisses it. Its steps sample no row, so it never runs the head."""
        while (header := self._broadcast(np.empty(len(_STEP_FIELDS) + 2, np.int64))).any():
            *lengths, image_rows = header.tolist()
            flat = self._broadcast(np.empty(sum(lengths), np.int32))
            *arrays, images = np.split(flat, np.cumsum(lengths)[:-1])
            step = _core.Step(*(array.tolist() for array in arrays))
            self._run(step, images.view(np.float32).reshape(image_rows, -1) if image_rows else None)
            if self._executor.device:
                self._executor.device.wait()  # its staging buffers are about to be reused

    def abort(self) -> None:
        """Frees a rank from a sum that a dead one will never join. gloo notices by itself."""
        if self._nccl:
            self._nccl.abort()

    def _broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, _IDLE_TIMEOUT if self._rank else _TIMEOUT
        self._gloo.broadcast([torch.from_numpy(array)], options).wait()
        return array

    def _run(self, step: _core.Step, images: Floats | None) -> None:
        for part in self._executor.forward_in_parts(step, images):
            if isinstance(part, Array):
                self._sum_on_gpus(part)
            else:
                self._sum_in_order(part)

    def _sum_in_order(self, part: Floats) -> None:
        """A ring's order of addition depends on a row's place, which would end batch invariance."""
        parts = torch.empty(self._size, *part.shape)
        self._gloo.allgather([list(parts)], [torch.from_numpy(part)]).wait()
        part[:] = sum(parts.numpy())

    def _sum_on_gpus(self, part: Array) -> None:
        assert self._nccl is not None
        # The interface has no BF16, so the memory goes in as int16.
        memory = {
            "shape": part.shape,
            "typestr": "<i2",
            "data": (part.address, False),
            "version": 2,
        }
        with torch.cuda.stream(self._stream):
            tensor = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=memory), device=self._stream.device
            )
            self._nccl.allreduce([tensor.view(torch.bfloat16)]).wait()


def _torchrun_device() -> Any:
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo.create_device(interface=interface)
    return dist.ProcessGroupGloo.create_default_device()
