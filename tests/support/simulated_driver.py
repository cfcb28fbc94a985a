"""Stands in for the CUDA driver where there is no GPU. A launch runs under Triton's interpreter.

It is as unforgiving as it can be: new memory holds NaN, an access outside an allocation fails, and
queued work runs as late as the real driver may run it.
"""

import bisect
import ctypes
import mmap
from collections import deque
from contextlib import suppress
from functools import partial

from cuda.bindings import driver as real

from support.interpreter import interpret

_POISONED_BYTES = 2**26


class SimulatedDriver:
    def __init__(self, name, sm, memory=3 * 2**30):
        self.name, self.sm, self.memory = name, sm, memory
        self.kernels = {}
        """By cubin image."""
        self.reverse = False
        self.allocations, self.pinned, self.handles = {}, {}, {}
        self.graphs_captured = self.most_steps_queued = 0
        self._queue, self._capture, self._starts = deque(), None, []

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)
        simulate = getattr(self, f"_{name}", None) or self._simple(name)

        def call(*arguments):
            # The real binding checks the arguments' types before it looks for the driver.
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
        assert name in ("cuInit", "cuCtxSetCurrent", "cuDevicePrimaryCtxRelease"), name
        return lambda *_: None

    def _handle(self, value):
        self.handles[handle := max(self.handles, default=0) + 1] = value
        return handle

    def _cuDeviceGetCount(self):
        return 1

    def _cuDeviceGet(self, index):
        return index

    def _cuDeviceGetName(self, size, device):
        return self.name.encode().ljust(size, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.sm // 10 if attribute.name.endswith("MAJOR") else self.sm % 10

    def _cuMemGetInfo(self):
        return self.memory - sum(map(len, self.allocations.values())), self.memory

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

    def _check_access(self, addresses, size):
        if addresses.size:
            self._check(int(addresses.min()), int(addresses.max()) + size)

    def _enqueue(self, work):
        (self._queue if self._capture is None else self._capture).append(work)

    def _cuMemcpyHtoDAsync(self, address, host, size, stream):
        self._check(address, address + size)
        pinned = any(start <= host < start + len(block) for start, block in self.pinned.items())
        source = host if pinned else ctypes.string_at(host, size)
        self._enqueue(partial(ctypes.memmove, address, source, size))

    def _cuMemcpyDtoHAsync(self, host, address, size, stream):
        self._check(address, address + size)
        self._enqueue(partial(ctypes.memmove, host, address, size))

    def _cuEventRecord(self, event, stream):
        self._queue.append(event)

    def _cuEventSynchronize(self, event):
        steps = sum(isinstance(work, _Replay) for work in self._queue)
        self.most_steps_queued = max(self.most_steps_queued, steps)
        while event in self._queue:
            self._run_next()

    def _cuStreamSynchronize(self, stream):
        while self._queue:
            self._run_next()

    def _run_next(self):
        if callable(work := self._queue.popleft()):
            try:
                work()
            except BaseException:
                self._queue.clear()
                raise

    def _cuModuleLoadData(self, image):
        return self._handle({"kernel": self.kernels[image], "shared": 48 * 1024})

    def _cuModuleGetFunction(self, module, name):
        assert self.handles[module]["kernel"].function.endswith(f".{name.decode()}")
        return module

    def _cuFuncSetAttribute(self, function, attribute, value):
        self.handles[function]["shared"] = value

    def _cuLaunchKernel(self, function, x, y, z, threads, _y, _z, shared, stream, parameters, _):
        kernel = self.handles[function]["kernel"]
        assert threads == 32 * kernel.warps
        assert shared <= self.handles[function]["shared"]
        assert 0 < x < 2**31
        assert y * z > 0
        assert max(y, z) < 2**16
        types = {"*": ctypes.c_uint64, "f": ctypes.c_float, "i": ctypes.c_int32}
        pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(parameters)
        arguments = [
            types[kind[0]].from_address(pointer).value
            for (_, kind), pointer in zip(kernel.parameters, pointers, strict=True)
        ]
        options = {"reverse": self.reverse, "check_access": self._check_access}
        self._enqueue(partial(interpret, kernel, (x, y, z), arguments, **options))

    def _cuStreamBeginCapture(self, stream, mode):
        self._capture = _Replay()

    def _cuStreamEndCapture(self, stream):
        graph, self._capture = self._capture, None
        self.graphs_captured += 1
        return self._handle(graph)

    def _cuGraphInstantiate(self, graph, flags):
        return self._handle(self.handles[graph])

    def _cuGraphLaunch(self, graph, stream):
        self._queue.append(self.handles[graph])


class _Replay(list):
    def __call__(self):
        for work in self:
            work()


def _map(blocks, size):
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    ctypes.memset(address, 0xFF, min(size, _POISONED_BYTES))
    blocks[address] = block
    return address
