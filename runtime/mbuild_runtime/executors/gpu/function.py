"""One loaded kernel, and how its arguments reach the driver."""

import ctypes
import itertools
import math
import struct
from functools import cache
from typing import Any

from mbuild_plugins.gpu.launch import Kernel, Launch, Symbol, TensorMap, Values
from mbuild_runtime.folder.launches import Cubin

_TENSOR_MAP_BYTES = 128


def parameter_formats(kernel: Kernel) -> list[str]:
    """The `struct` format of each parameter that the cubin takes."""
    formats = []
    for _, kind in kernel.parameters:
        if kind.startswith("tensordesc"):  # the map, then its shape and strides
            rank = kind.count(",") + 1
            formats += [f"{_TENSOR_MAP_BYTES}s", *"i" * rank, *"q" * rank]
        else:
            formats.append("Q" if kind[0] == "*" else "f" if kind == "fp32" else "i")
    return [*formats, "Q", "Q"]  # Triton appends two scratch pointers, which ours never use


class Function:
    def __init__(self, call: Any, module: Any, kernel: Kernel, cubin: Cubin, overlap: bool) -> None:
        self._call, self._cubin, driver = call, cubin, call.driver
        self._handle = call("cuModuleGetFunction", module, cubin.entry.encode())
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", self._handle, shared, cubin.shared_bytes)
        self._tensor_map = cache(self._encode_tensor_map)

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
        arguments, maps = list[Any](), itertools.count()
        for argument in launch.arguments:
            if isinstance(argument, Symbol):
                arguments.append(argument.value(values))
            elif isinstance(argument, TensorMap):
                address = argument.address.value(values)
                arguments += self._tensor_map(next(maps), address, argument.shape)
            else:
                arguments.append(argument)
        self._layout.pack_into(self._arguments, 0, *arguments, 0, 0)
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks(values)
        config.hStream = stream
        self._call("cuLaunchKernelEx", config, self._handle, ctypes.addressof(self._pointers), 0)

    def _encode_tensor_map(self, number: int, address: int, shape: tuple[int, ...]) -> list[Any]:
        driver, facts = self._call.driver, self._cubin.tensor_maps[number]
        item, strides = facts["elem_size"], [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        encoded = self._call(
            "cuTensorMapEncodeTiled",
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item}"),
            len(shape),
            address,
            [driver.cuuint64_t(size) for size in reversed(shape)],
            [driver.cuuint64_t(stride * item) for stride in reversed(strides[:-1])],
            [driver.cuuint32_t(size) for size in reversed(facts["block_size"])],
            [driver.cuuint32_t(1) for _ in shape],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle(facts["swizzle"]),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return [ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES), *shape, *strides]
