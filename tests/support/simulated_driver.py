"""Stands in for the CUDA driver where there is no GPU. A launch runs under Triton's interpreter.

It is as unforgiving as it can be: new memory holds NaN, an access outside an allocation fails, and
queued work runs as late as the real driver may run it.
"""

import bisect
import ctypes
import mmap
import re
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from functools import cache, partial

from cuda.bindings import driver as real

from mbuild_runtime.executors.gpu import cuda, nccl
from mbuild_runtime.executors.gpu.function import Function
from support.interpreter import interpret
from support.overlap_check import OverlapCheck
from support.simulated_nccl import SimulatedNccl

_POISONED_BYTES = 2**26


@cache
def _has_a_real_driver():
    try:
        return bool(real.cuDriverGetVersion())
    except RuntimeError:
        return False


class SimulatedDriver:
    def __init__(self, name, sm, multiprocessors=6, memory=8 * 2**30):
        """The default has few SMs, since a kernel that fills the GPU is slow to interpret."""
        self.name, self.sm, self.multiprocessors, self.memory = name, sm, multiprocessors, memory
        self.version, self.devices, self.nccl = 13000, 1, None
        self.launched = []
        """The kernel of each launch, recorded when it is queued or captured."""
        self.reverse = False
        self.allocations, self.pinned, self.handles = {}, {}, {}
        self.graphs_captured = self.max_steps_queued = 0
        self._queue, self._capture, self._starts = deque(), None, []
        self._running, self._overlap = threading.Lock(), OverlapCheck()

    def install(self, patch, rendezvous=None):
        """Replaces the driver, using setattr or monkeypatch's. Ranks need a `rendezvous` folder."""
        if rendezvous:
            self.devices, self.nccl = 8, SimulatedNccl(self, rendezvous)
            patch(nccl, "_library", lambda: self.nccl)

        def noting_the_source(call, module, kernel, *rest):
            self.handles[module]["kernel"] = kernel
            return Function(call, module, kernel, *rest)

        patch(cuda, "_driver", lambda: self)
        patch(cuda, "Function", noting_the_source)
        return self

    def __getattr__(self, name):
        if not re.match("cu[A-Z]", name):
            return getattr(real, name)
        simulate = getattr(self, f"_{name}", None) or self._simple(name)

        def call(*arguments):
            # The real binding checks the arguments' types before it looks for the driver.
            if not _has_a_real_driver():
                with suppress(RuntimeError):
                    getattr(real, name)(*arguments)
            results = simulate(*arguments)
            results = () if results is None else results if type(results) is tuple else (results,)
            return real.CUresult.CUDA_SUCCESS, *results

        return call

    def _simple(self, name):
        if name.endswith(("Create", "Retain")):
            return lambda *_: self._handle(None)
        if name.endswith(("Destroy", "Unload")):
            return self.handles.__delitem__
        assert name in (
            "cuInit",
            "cuCtxSetCurrent",
            "cuDevicePrimaryCtxRelease",
            "cuGraphUpload",
        ), name
        return lambda *_: None

    def _handle(self, value):
        self.handles[handle := max(self.handles, default=0) + 1] = value
        return handle

    def _cuDeviceGetCount(self):
        return self.devices

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceTotalMem(self, device):
        return self.memory

    def _cuDeviceGet(self, index):
        return index

    def _cuDeviceGetName(self, size, device):
        return self.name.encode().ljust(size, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        facts = {"MAJOR": self.sm // 10, "MINOR": self.sm % 10, "COUNT": self.multiprocessors}
        return facts[attribute.name.rpartition("_")[2]]

    @property
    def capturing(self):
        return self._capture is not None

    def free_memory(self):
        return self.memory - sum(map(len, self.allocations.values()))

    def _cuMemGetInfo(self):
        return self.free_memory(), self.memory

    def _cuMemAlloc(self, size):
        address = _map(self.allocations, size)
        self._starts = sorted(self.allocations)
        return address

    def _cuMemAllocHost(self, size):
        return _map(self.pinned, size)

    def _cuMemFree(self, address):
        del self.allocations[address]
        self._starts = sorted(self.allocations)

    def _cuMemFreeHost(self, address):
        del self.pinned[address]

    def _check(self, first, end):
        start = self._starts[bisect.bisect_right(self._starts, first) - 1]
        assert start <= first < end <= start + len(self.allocations[start]), "illegal address"

    def enqueue(self, work):
        (self._queue if self._capture is None else self._capture).append(work)

    def _cuMemcpyHtoDAsync(self, address, host, size, stream):
        self._check(address, address + size)
        pinned = any(start <= host < start + len(block) for start, block in self.pinned.items())
        source = host if pinned else ctypes.string_at(host, size)
        self.enqueue(partial(ctypes.memmove, address, source, size))

    def _cuMemcpyDtoHAsync(self, host, address, size, stream):
        self._check(address, address + size)
        self.enqueue(partial(ctypes.memmove, host, address, size))

    def _cuEventRecord(self, event, stream):
        self._queue.append(event)

    def _cuEventElapsedTime(self, start, end):
        return 1000 * (self.handles[end] - self.handles[start])

    def _cuEventSynchronize(self, event):
        steps = sum(isinstance(work, _Graph) for work in list(self._queue))
        self.max_steps_queued = max(self.max_steps_queued, steps)
        with self._running:
            while event in list(self._queue):
                self._run_next()

    def _cuStreamSynchronize(self, stream):
        with self._running:
            while self._queue:
                self._run_next()
            self._overlap.finish_launches()

    def _run_next(self):
        if callable(work := self._queue.popleft()):
            try:
                work()
            except BaseException:
                self._queue.clear()
                raise
        else:
            self.handles[work] = time.perf_counter()

    def _cuModuleLoadData(self, image):
        return self._handle({"shared": 48 * 1024})

    def _cuModuleGetFunction(self, module, name):
        assert self.handles[module]["kernel"].function.endswith(f".{name.decode()}")
        return module

    def _cuFuncSetAttribute(self, function, attribute, value):
        self.handles[function]["shared"] = value

    def _cuLaunchKernelEx(self, config, function, parameters, _):
        kernel = self.handles[function]["kernel"]
        x, y, z = config.gridDimX, config.gridDimY, config.gridDimZ
        assert config.blockDimX == 32 * kernel.warps
        assert config.sharedMemBytes <= self.handles[function]["shared"]
        assert 0 < x < 2**31
        assert y * z > 0
        assert max(y, z) < 2**16
        assert config.numAttrs <= kernel.overlaps
        self.launched.append(kernel)
        arguments = list(_arguments(kernel, parameters))
        options = {"reverse": self.reverse, "check_access": self._check, "overlap": self._overlap}
        self.enqueue(partial(interpret, kernel, (x, y, z), arguments, **options))

    def _cuStreamBeginCapture(self, stream, mode):
        self._capture = _Graph()

    def _cuStreamEndCapture(self, stream):
        graph, self._capture = self._capture, None
        self.graphs_captured += 1
        return self._handle(graph)

    def _cuGraphInstantiate(self, graph, flags):
        return self._handle(self.handles[graph])

    def _cuGraphLaunch(self, graph, stream):
        self._queue.append(self.handles[graph])
        if self.nccl and self.nccl.rank:  # a follower never waits for a step, but rank 0 does
            threading.Thread(target=self._cuStreamSynchronize, args=[stream], daemon=True).start()


def _arguments(kernel, parameters):
    pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(parameters)
    for pointer, (_, kind) in zip(pointers, kernel.parameters, strict=True):
        layout = {"*": "Q", "f": "f", "i": "i"}[kind[0]]
        yield struct.unpack(layout, ctypes.string_at(pointer, struct.calcsize(layout)))[0]


class _Graph(list):
    def __call__(self):
        for work in self:
            work()


def _map(blocks, size):
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    ctypes.memset(address, 0xFF, min(size, _POISONED_BYTES))
    blocks[address] = block
    return address
