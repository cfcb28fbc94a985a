"""Wraps the CUDA driver as one GPU with one stream. Every call to the driver goes through here."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import MAX_MULTIPROCESSORS, Array, Kernel, Launch, Values
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.function import Function
from mbuild_runtime.format.launches import Cubin
from mbuild_runtime.utils.units import format_bytes


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise MbuildError("cuda-bindings is not installed; pip install '.[gpu]' adds it") from None
    return driver


class _CheckedDriver:
    """Calls the driver by function name, raises on an error, and returns the call's results."""

    def __init__(self) -> None:
        self.driver = _driver()

    def __call__(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self.driver, name)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise MbuildError(f"{name} failed with {status.name}")
        return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    sm: int
    multiprocessors: int
    memory: int
    cuda_version: tuple[int, int]
    """The newest CUDA version that the driver supports."""


def find_gpu(index: int) -> Gpu:
    call = _CheckedDriver()
    try:
        call("cuInit", 0)
    except RuntimeError:  # the bindings found no libcuda
        raise MbuildError("there is no NVIDIA driver") from None
    count = call("cuDeviceGetCount")
    if count == 0:
        raise MbuildError("no CUDA device was found")
    if index >= count:
        raise MbuildError(f"the last CUDA device is cuda:{count - 1}")
    device = call("cuDeviceGet", index)

    def attribute(name: str) -> int:
        key = getattr(call.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, device))

    sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    multiprocessors = attribute("MULTIPROCESSOR_COUNT")
    name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    memory, version = call("cuDeviceTotalMem", device), call("cuDriverGetVersion")
    return Gpu(index, name, sm, multiprocessors, memory, divmod(version // 10, 100))


class Device:
    """A GPU and its stream, on which work runs in order. close() frees all that it has created."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._call = gpu, _CheckedDriver()
        self._driver = driver = self._call.driver
        self._owned: list[tuple[str, Any]] = []
        self._functions: dict[str, Function] = {}
        self._values = {"multiprocessors": min(gpu.multiprocessors, MAX_MULTIPROCESSORS)}
        handle = self._call("cuDeviceGet", gpu.index)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._own("cuDevicePrimaryCtxRelease", handle)
        self.enter()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.stream = int(self._own("cuStreamDestroy", self._call("cuStreamCreate", flags)))

    def _own(self, release: str, handle: Any) -> Any:
        self._owned.append((release, handle))
        return handle

    def enter(self) -> None:
        """Makes the device's context current on the calling thread."""
        self._call("cuCtxSetCurrent", self._context)

    def close(self) -> None:
        # Errors are ignored: after a GPU error every call fails, but each release is still tried.
        if self._owned:
            self._driver.cuCtxSetCurrent(self._context)
            self._driver.cuStreamSynchronize(self.stream)
        self._release(0)

    def destroy_graphs(self) -> None:
        self._driver.cuCtxSetCurrent(self._context)
        self._driver.cuStreamSynchronize(self.stream)
        self._owned.sort(key=lambda owned: "Graph" in owned[0])
        self._release(sum("Graph" not in release for release, _ in self._owned))

    def _release(self, kept: int) -> None:
        while len(self._owned) > kept:
            release, handle = self._owned.pop()
            getattr(self._driver, release)(handle)

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """Frees the memory and graphs that are made inside the block."""
        kept = len(self._owned)
        yield
        self.wait()
        self._release(kept)

    def free_bytes(self) -> int:
        return int(self._call("cuMemGetInfo")[0])

    def allocate(self, size: int, purpose: str) -> int:
        if size > (free := self.free_bytes()):
            raise MbuildError(
                f"{self.gpu.name} has {format_bytes(free)} free, "
                f"and needs {format_bytes(size)} for {purpose}"
            )
        return int(self._own("cuMemFree", self._call("cuMemAlloc", max(size, 1))))

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Allocates pinned host memory, for asynchronous copies. It is valid until close()."""
        address = self._own("cuMemFreeHost", self._call("cuMemAllocHost", size))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def upload(self, address: int, source: NDArray[Any]) -> None:
        """Queues a copy to the GPU. A pinned source must not change until the copy has run."""
        self._call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, self.stream)

    def download(self, into: NDArray[Any], address: int) -> None:
        self._call("cuMemcpyDtoHAsync", into.ctypes.data, address, into.nbytes, self.stream)

    def read(self, array: Array) -> NDArray[np.float32]:
        """Waits for all queued work, and returns a copy of the array."""
        values = np.empty(array.shape, np.float32)
        self.download(values, array.address)
        self.wait()
        return values

    def event(self, *, timed: bool = False) -> Any:
        flags = getattr(
            self._driver.CUevent_flags, "CU_EVENT_DEFAULT" if timed else "CU_EVENT_DISABLE_TIMING"
        )
        return self._own("cuEventDestroy", self._call("cuEventCreate", flags))

    def record(self, event: Any) -> None:
        self._call("cuEventRecord", event, self.stream)

    def wait_for(self, event: Any) -> None:
        self._call("cuEventSynchronize", event)

    def seconds(self, enqueue: Callable[[], None]) -> float:
        """Returns the GPU time of the second of two runs. The first hides the launch latency."""
        with self.temporarily():
            start, end = self.event(timed=True), self.event(timed=True)
            for event in (start, end):
                enqueue()
                self.record(event)
            self.wait_for(end)
            return float(self._call("cuEventElapsedTime", start, end)) / 1000

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.stream)

    def load(self, cubins: Mapping[Kernel, Cubin], folder: Path, *, overlap: bool = True) -> None:
        """Loads the kernels. `overlap` lets a kernel start before the previous one has ended."""
        for kernel, cubin in cubins.items():
            image = (folder / f"{kernel.key}.cubin").read_bytes()
            module = self._own("cuModuleUnload", self._call("cuModuleLoadData", image))
            self._functions[kernel.key] = Function(self._call, module, kernel, cubin, overlap)

    def launch(self, launch: Launch, values: Values, stream: int | None = None) -> None:
        function = self._functions[launch.kernel.key]
        function.launch(launch, {**values, **self._values}, stream or self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Records what `enqueue` queues, without running it. Returns a function that replays it."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        finally:
            graph = self._own("cuGraphDestroy", self._call("cuStreamEndCapture", self.stream))
        runnable = self._own("cuGraphExecDestroy", self._call("cuGraphInstantiate", graph, 0))
        self._call("cuGraphUpload", runnable, self.stream)

        def replay() -> None:
            self._call("cuGraphLaunch", runnable, self.stream)

        return replay
