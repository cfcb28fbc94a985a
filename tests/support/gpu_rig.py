"""Runs launches on tensors, on a real GPU or on the simulated one."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from mbuild.targets.cubins import compile_cubins
from mbuild.targets.gpu import needed_kernels
from mbuild_plugins.gpu.launch import ITEM_BYTES, Arena, Array, Call, Setup
from mbuild_plugins.gpu.launchers import LAUNCHERS
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime.executors.gpu import cuda
from mbuild_runtime.executors.gpu.executor import setup_for
from mbuild_runtime.folder.cubins import Cubin, read_cubins
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Program

DTYPES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
}


def kernels_of(folder, target):
    spec = EngineFolder(folder).spec
    setup, files = setup_for(spec, target), folder / "targets" / target
    return {
        kernel
        for graph in (path.stem for path in folder.glob("*.onnx"))
        for kernel in needed_kernels(setup, spec, graph, Program.read(files, graph))[0]
    }


def teach(driver, folder, target):
    """Tells a simulated driver which source each of an engine's cubins was compiled from."""
    for kernel in kernels_of(folder, target) if driver else ():
        driver.kernels[(folder / "targets" / target / f"{kernel.key}.cubin").read_bytes()] = kernel


class LoadingDevice(cuda.Device):
    """Loads each kernel when it is first launched. `driver` is None on a real GPU."""

    def __init__(self, sku, driver):
        super().__init__(cuda.find_gpu(0))
        self.sku, self.driver, self.loaded = sku, driver, set()

    def launch(self, launch, stream=None):
        kernel = launch.kernel
        if kernel not in self.loaded and self.driver:
            self.driver.kernels[kernel.key.encode()] = kernel
            cubin = Cubin(kernel.function.split(".")[1], 32 * kernel.warps, 0)
            self.load({kernel.key: (cubin, kernel.key.encode())})
        elif kernel not in self.loaded:
            with tempfile.TemporaryDirectory() as folder:
                compile_cubins([kernel], self.sku.architecture, Path(folder))
                self.load(read_cubins(Path(folder)))
        self.loaded.add(kernel)
        super().launch(launch, stream)


class Rig:
    def __init__(self, target, driver):
        self.setup, self.driver = Setup(SKUS[target], "BF16", 1), driver
        self.device = LoadingDevice(self.setup.sku, driver)
        self.workspace = self.device.allocate(2**24, "the workspace")

    def empty(self, dtype, *shape):
        size = math.prod(shape) * ITEM_BYTES[dtype]
        return Array(self.device.allocate(size, "a test"), dtype, shape)

    def put(self, tensor):
        [dtype] = [name for name, kind in DTYPES.items() if kind == tensor.dtype]
        array = self.empty(dtype, *tensor.shape)
        self.write(array.address, tensor)
        return array

    def write(self, address, tensor):
        self.device.upload(address, tensor.contiguous().flatten().view(torch.uint8).numpy())

    def get(self, array):
        self.device.download(raw := np.empty(array.nbytes, np.uint8), array.address)
        self.device.wait()
        return torch.from_numpy(raw).view(DTYPES[array.dtype]).view(array.shape)

    def launches(self, op, arrays, attributes=None, setup=None):
        call = Call(setup or self.setup, arrays, attributes or {}, Arena(self.workspace))
        return LAUNCHERS[op](call)

    def run(self, launches, *outputs):
        """Twice, the second time with each grid in reverse. A race would change the bits."""
        results = []
        for reverse in (False, True):
            if self.driver:
                self.driver.reverse = reverse
            for array in outputs:
                self.device.upload(array.address, np.full(array.nbytes, 0xFF, np.uint8))
            for launch in launches:
                self.device.launch(launch)
            results.append([self.get(array) for array in outputs])
        for first, second in zip(*results, strict=True):
            assert torch.equal(first.view(torch.uint8), second.view(torch.uint8))
        return results[0]

    def op(self, op, inputs, outputs, **attributes):
        """`inputs` are tensors, and `outputs` a dtype and a shape, by their names in the schema."""
        written = {name: self.empty(*kind) for name, kind in outputs.items()}
        arrays = {name: self.put(tensor) for name, tensor in inputs.items()} | written
        return self.run(self.launches(op, arrays, attributes), *written.values())
