"""Picks the target and the executor for an engine folder on this machine."""

import re
import warnings
from typing import TYPE_CHECKING

from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime.errors import InputError, MbuildError, require_integer
from mbuild_runtime.executors.cpu import executor as cpu
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.utils import host

if TYPE_CHECKING:
    from mbuild_runtime.executors.gpu.cuda import Gpu

GPU_EXECUTORS = ("direct", "tensorrt")
_MAX_THREADS = 1024


def open_executor(
    folder: EngineFolder,
    limits: Limits,
    *,
    device: str | None = None,
    executor: str | None = None,
    threads: int | None = None,
    rank: int = 0,
) -> Executor:
    threads = host.usable_threads() if threads is None else threads
    threads = require_integer("threads", threads, 1, _MAX_THREADS)
    if found := choose_gpu(folder, device, executor):
        gpu, name = found
        from mbuild_runtime.executors.gpu.executor import GpuExecutor
        from mbuild_runtime.executors.gpu.target import GpuTarget

        target, weights = GpuTarget(folder, name, gpu), folder.weights(rank)
        return GpuExecutor(target, weights, limits, tensorrt=executor == "tensorrt", rank=rank)
    return cpu.open_cpu_executor(folder, limits, cpu.choose_kernels(executor), threads, rank)


def choose_gpu(
    folder: EngineFolder, device: str | None, executor: str | None
) -> "tuple[Gpu, str] | None":
    """Returns the GPU and the name of the target that runs on it, or None for the CPU."""
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d{1,4})?", str(device)):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    # Each option that is given asks for a GPU (True) or for the CPU (False).
    wants_gpu = {
        name in GPU_EXECUTORS or name.startswith("cuda") for name in (device, executor) if name
    }
    if len(wants_gpu) > 1:
        raise InputError(f"executor {executor!r} does not run on device {device!r}")
    built = [target for target in folder.manifest.targets if target in SKUS]
    if wants_gpu == {False} or not (wants_gpu or built):
        return None
    try:
        return _matching_gpu(folder, built, int((device or "").partition(":")[2] or 0))
    except MbuildError as error:
        if wants_gpu or cpu.TARGET not in folder.manifest.targets:
            raise
        warnings.warn(f"running on the CPU: {error.args[0].partition(': ')[0]}", stacklevel=4)
        return None


def skus_for(gpu: "Gpu") -> list[str]:
    """Returns the SKUs with the GPU's architecture, which all run on it, most similar first."""

    def difference(name: str) -> tuple[int, int]:
        sku = SKUS[name]
        memory = abs(sku.memory_gib * 2**30 - gpu.memory)
        return abs(sku.multiprocessors - gpu.multiprocessors), memory

    return sorted((name for name in SKUS if SKUS[name].architecture.sm == gpu.sm), key=difference)


def _matching_gpu(folder: EngineFolder, built: list[str], index: int) -> "tuple[Gpu, str]":
    from mbuild_runtime.executors.gpu.cuda import find_gpu

    names = (
        f"{t} (sm{SKUS[t].architecture.sm})" if t in SKUS else t for t in folder.manifest.targets
    )
    subject = f"{folder.path} was built for {', '.join(names)}"
    on_cpu = f"add the CPU target with `{folder.retarget_command(cpu.TARGET)}`"
    if cpu.TARGET in folder.manifest.targets:
        on_cpu = "run it with device 'cpu'"
    try:
        gpu = find_gpu(index)
    except MbuildError as error:
        raise MbuildError(
            f"{subject}, and this machine has no GPU {index} ({error}): {on_cpu}"
        ) from None

    fitting = skus_for(gpu)
    if usable := [name for name in fitting if name in built]:
        return gpu, usable[0]
    advice = f"mbuild has no target for that GPU, so {on_cpu}"
    if fitting:
        advice = f"add that with `{folder.retarget_command(fitting[0])}`"
    raise MbuildError(f"{subject}, and this machine's GPU is {gpu.name} (sm{gpu.sm}): {advice}")
