"""Runs launches on tensors, on a real GPU or on the simulated one."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from mbuild.targets.cubins import compile_cubins
from mbuild_plugins import panels
from mbuild_plugins.dtypes import DTYPES, from_torch, to_torch
from mbuild_plugins.gpu.launch import Array
from mbuild_plugins.gpu.launchers import LAUNCHERS
from mbuild_plugins.gpu.launchers.call import OpCall, TargetConfig, Tensor
from mbuild_plugins.gpu.launchers.unpack import unpack
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime.executors.gpu import cuda
from mbuild_runtime.executors.gpu.weights import device_bytes, upload_panels
from mbuild_runtime.format.launches import Cubin
from mbuild_runtime.format.tensor_file import TensorType


def skip_compiling(kernels, architecture, folder):
    """Takes the place of `compile_cubins` where only the simulated driver will load the result.

    That driver interprets a kernel's source. test_gpu_targets.py and test_gpu_check.py compile.
    """
    for kernel in kernels:
        (folder / f"{kernel.key}.cubin").write_bytes(b"interpreted")
        (folder / f"{kernel.key}.ptx").write_text(".version 8.0")
    return {k: Cubin(k.function.split(".")[1], 32 * k.warps, 0) for k in kernels}


class LoadingDevice(cuda.Device):
    """Loads each kernel when it is first launched. `driver` is None on a real GPU."""

    def __init__(self, sku, driver):
        super().__init__(cuda.find_gpu(0))
        self.sku, self.driver, self.loaded = sku, driver, set()

    def launch(self, launch, values, stream=None):
        if (kernel := launch.kernel) not in self.loaded:
            with tempfile.TemporaryDirectory() as work:
                build = skip_compiling if self.driver else compile_cubins
                cubins = build([kernel], self.sku.architecture, Path(work))
                self.load(cubins, Path(work))
            self.loaded.add(kernel)
        super().launch(launch, values, stream)


class Rig:
    def __init__(self, target, driver):
        self.config, self.driver = TargetConfig(SKUS[target], "BF16", 1), driver
        self.device = LoadingDevice(self.config.sku, driver)
        self.workspace = self.device.allocate(2**27, "the workspace")

    def empty(self, dtype, *shape):
        size = math.prod(shape) * DTYPES[dtype].bytes
        return Array(self.device.allocate(size, "a test"), dtype, shape)

    def put(self, tensor):
        array = self.empty(from_torch(tensor.dtype), *tensor.shape)
        self.write(array.address, tensor)
        return array

    def put_weight(self, weight_format, tensors):
        """Uploads the tensors as an engine does: packed in panels, and then unpacked on the GPU."""
        arrays = {}
        for role, tensor in tensors.items():
            if not (layout := weight_format.tensors[role].layout):
                arrays[role] = self.put(tensor)
                continue
            kind = TensorType(from_torch(tensor.dtype), tuple(tensor.shape))
            stored = panels.pack(tensor, layout).flatten().view(torch.uint8).numpy()
            staging, out = (
                self.empty("U8", stored.size),
                self.empty("U8", device_bytes(kind, layout)),
            )
            unpacker = unpack(self.config, layout, kind.dtype, kind.shape[1])
            upload_panels(self.device, unpacker, staging.address, stored, kind, layout, out.address)
            arrays[role] = Array(out.address, kind.dtype, kind.shape)
        return arrays

    def write(self, address, tensor):
        self.device.upload(address, tensor.contiguous().flatten().view(torch.uint8).numpy())

    def get(self, array):
        self.device.download(raw := np.empty(array.nbytes, np.uint8), array.address)
        self.device.wait()
        return torch.from_numpy(raw).view(to_torch(array.dtype)).view(array.shape)

    def tactics(self, op, arrays, attributes=None, config=None, decoding=False):
        tensors = {name: Tensor.named(name, a.dtype, *a.shape) for name, a in arrays.items()}
        return LAUNCHERS[op](OpCall(config or self.config, tensors, attributes or {}, decoding))

    def run(self, launches, arrays, *outputs, **counts):
        """Runs the launches twice, the second time with reversed grids, to expose any race."""
        values = {"workspace": self.workspace, "partial_sums": 0, "splits": 1}
        values |= {name: array.address for name, array in arrays.items()} | counts
        results = []
        for reverse in (False, True):
            if self.driver:
                self.driver.reverse = reverse
            for array in outputs:
                self.device.upload(array.address, np.full(array.nbytes, 0xFF, np.uint8))
            for launch in launches:
                self.device.launch(launch, values)
            results.append([self.get(array) for array in outputs])
        for first, second in zip(*results, strict=True):
            assert torch.equal(first.view(torch.uint8), second.view(torch.uint8))
        return results[0]

    def op(self, op, inputs, outputs, counts=None, **attributes):
        """Runs an op's first tactic. `inputs` has tensors, and `outputs` has (dtype, *shape)."""
        written = {name: self.empty(*kind) for name, kind in outputs.items()}
        arrays = {name: self.put(tensor) for name, tensor in inputs.items()} | written
        tactic, *_ = self.tactics(op, arrays, attributes)
        return self.run(tactic.launches, arrays, *written.values(), **counts or {})
