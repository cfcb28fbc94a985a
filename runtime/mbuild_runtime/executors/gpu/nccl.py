"""Calls NCCL on the engine's own stream, so that a step's CUDA graph holds its collectives."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Array
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.cuda import Device

_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_uint8 * 128),)


@cache
def _library() -> Any:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    except DynamicLibNotFoundError:
        raise MbuildError(
            "tensor parallelism on GPUs needs NCCL, which a CUDA build of torch brings with it"
        ) from None
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise MbuildError(f"{name} failed: {_library().ncclGetErrorString(status).decode()}")


class Communicator:
    def __init__(
        self, device: Device, rank: int, size: int, share: Callable[[bytes], bytes]
    ) -> None:
        """Connects this rank to the others. `share` must broadcast rank 0's bytes to every rank."""
        self._stream, self._handle = ctypes.c_void_p(device.stream), ctypes.c_void_p()
        identity = _UniqueId()
        if rank == 0:
            _call("ncclGetUniqueId", ctypes.byref(identity))
        identity = _UniqueId.from_buffer_copy(share(bytes(identity)))
        device.enter()
        _call("ncclCommInitRank", ctypes.byref(self._handle), size, identity, rank)

    def all_reduce(self, array: Array) -> None:
        self._queue("ncclAllReduce", array, array, _SUM)

    def all_gather(self, part: Array, parts: Array) -> None:
        self._queue("ncclAllGather", part, parts)

    def broadcast(self, array: Array) -> None:
        """Copies rank 0's array to every rank."""
        self._queue("ncclBroadcast", array, array, 0)

    def _queue(self, name: str, source: Array, result: Array, *rest: int) -> None:
        pointers = ctypes.c_void_p(source.address), ctypes.c_void_p(result.address)
        count = ctypes.c_size_t(math.prod(source.shape))
        _call(name, *pointers, count, DTYPES[source.dtype].nccl, *rest, self._handle, self._stream)

    def abort(self) -> None:
        """Ends any waiting collective. It blocks until the graphs that use NCCL are destroyed."""
        handle, self._handle = self._handle, ctypes.c_void_p()
        if handle:
            _library().ncclCommAbort(handle)
