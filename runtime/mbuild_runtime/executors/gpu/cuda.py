"""The CUDA driver: one GPU with one stream. Nothing else in mbuild calls the driver."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import Array, Launch
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.folder.cubins import Cubin
from mbuild_runtime.units import format_bytes

# Triton appends two scratch pointers to every kernel's parameters. Ours never use them.
HIDDEN_POINTERS = 2


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise MbuildError("cuda-bindings is not installed; pip install '.[gpu]' adds it") from None
    return driver


class _Calls:
    """Raises on a driver error, and returns the call's one result or a list of several."""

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


def find_gpu(index: int) -> Gpu:
    call = _Calls()
    try:
        call("cuInit", 0)
    except RuntimeError:  # the bindings found no libcuda
        raise MbuildError("there is no NVIDIA driver") from None
    if index >= (count := call("cuDeviceGetCount")):
        raise MbuildError(f"the driver sees {count}")
    device, attribute = call("cuDeviceGet", index), call.driver.CUdevice_attribute
    major = call(
        "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
    )
    minor = call(
        "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
    )
    name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    return Gpu(index, name, 10 * major + minor)


class Device:
    """Work is queued on the stream and runs in order. close() frees all that was made here."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._call = gpu, _Calls()
        self._driver = driver = self._call.driver
        self._owned: list[tuple[str, Any]] = []
        self._functions: dict[str, tuple[Any, Cubin]] = {}
        handle = self._call("cuDeviceGet", gpu.index)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._own("cuDevicePrimaryCtxRelease", handle)
        self.enter()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.stream = int(self._own("cuStreamDestroy", self._call("cuStreamCreate", flags)))
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._event = self._own("cuEventDestroy", self._call("cuEventCreate", flags))

    def _own(self, release: str, handle: Any) -> Any:
        self._owned.append((release, handle))
        return handle

    def enter(self) -> None:
        """Lets the calling thread use the device."""
        self._call("cuCtxSetCurrent", self._context)

    def close(self) -> None:
        # Errors are passed over: after a fault every call fails, and the rest must still be tried.
        if self._owned:
            self._driver.cuCtxSetCurrent(self._context)
            self._driver.cuStreamSynchronize(self.stream)
        while self._owned:
            release, handle = self._owned.pop()
            getattr(self._driver, release)(handle)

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
        """Host memory that copies to and from the GPU without blocking. Valid until close()."""
        address = self._own("cuMemFreeHost", self._call("cuMemAllocHost", size))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def upload(self, address: int, source: NDArray[Any]) -> None:
        """A pinned source must stay unchanged until the stream has passed this point."""
        self._call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, self.stream)

    def download(self, into: NDArray[Any], address: int) -> None:
        self._call("cuMemcpyDtoHAsync", into.ctypes.data, address, into.nbytes, self.stream)

    def read(self, array: Array) -> NDArray[np.float32]:
        """Waits for all that is queued."""
        self.download(values := np.empty(array.shape, np.float32), array.address)
        self.wait()
        return values

    def mark(self) -> None:
        self._call("cuEventRecord", self._event, self.stream)

    def wait_for_mark(self) -> None:
        self._call("cuEventSynchronize", self._event)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.stream)

    def load(self, cubins: Mapping[str, tuple[Cubin, bytes]]) -> None:
        shared = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for key, (cubin, image) in cubins.items():
            module = self._own("cuModuleUnload", self._call("cuModuleLoadData", image))
            function = self._call("cuModuleGetFunction", module, cubin.entry.encode())
            self._call("cuFuncSetAttribute", function, shared, cubin.shared_bytes)
            self._functions[key] = function, cubin

    def launch(self, launch: Launch, stream: int | None = None) -> None:
        function, cubin = self._functions[launch.kernel.key]
        kinds = (kind for _, kind in launch.kernel.parameters)
        values = [_c_type(kind)(value) for kind, value in zip(kinds, launch.arguments, strict=True)]
        values += [ctypes.c_uint64(0) for _ in range(HIDDEN_POINTERS)]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._call(
            "cuLaunchKernel",
            function,
            *launch.grid,
            *(cubin.threads, 1, 1),
            cubin.shared_bytes,
            self.stream if stream is None else stream,
            ctypes.addressof(pointers),
            0,
        )

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Records what `enqueue` queues, without running it. Returns a function that replays it."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        finally:
            graph = self._own("cuGraphDestroy", self._call("cuStreamEndCapture", self.stream))
        runnable = self._own("cuGraphExecDestroy", self._call("cuGraphInstantiate", graph, 0))

        def replay() -> None:
            self._call("cuGraphLaunch", runnable, self.stream)

        return replay


def _c_type(kind: str) -> Any:
    return (
        ctypes.c_uint64 if kind[0] == "*" else ctypes.c_float if kind == "fp32" else ctypes.c_int32
    )
