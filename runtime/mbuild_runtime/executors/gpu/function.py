"""A loaded CUDA kernel, which packs its arguments and launches through the driver."""

import ctypes
import itertools
import struct
from typing import Any

from mbuild_plugins.gpu.launch import Kernel, Launch, Symbol, Values
from mbuild_runtime.format.launches import Cubin


def parameter_formats(kernel: Kernel) -> list[str]:
    """Returns the `struct` format of each parameter that the cubin takes."""
    kinds = [kind for _, kind in kernel.parameters]
    formats = ["Q" if kind[0] == "*" else "f" if kind == "fp32" else "i" for kind in kinds]
    return [*formats, "Q", "Q"]  # Triton appends two scratch pointers, which are unused


class Function:
    def __init__(self, call: Any, module: Any, kernel: Kernel, cubin: Cubin, overlap: bool) -> None:
        self._call, driver = call, call.driver
        self._handle = call("cuModuleGetFunction", module, cubin.entry.encode())
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", self._handle, shared, cubin.shared_bytes)

        # The driver copies the arguments during the call, so every launch can use one buffer.
        formats = parameter_formats(kernel)
        self._layout = struct.Struct("<" + "".join(formats))
        self._arguments = ctypes.create_string_buffer(self._layout.size)
        first = ctypes.addressof(self._arguments)
        starts = itertools.accumulate(map(struct.calcsize, formats[:-1]), initial=first)
        self._pointers = (ctypes.c_void_p * len(formats))(*starts)

        self._config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = cubin.threads, 1, 1
        config.sharedMemBytes = cubin.shared_bytes
        if overlap and kernel.overlaps:
            early, ids = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            early.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1

    def launch(self, launch: Launch, values: Values, stream: int) -> None:
        arguments = [a.value(values) if isinstance(a, Symbol) else a for a in launch.arguments]
        self._layout.pack_into(self._arguments, 0, *arguments, 0, 0)
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks(values)
        config.hStream = stream
        self._call("cuLaunchKernelEx", config, self._handle, ctypes.addressof(self._pointers), 0)
