"""Chooses the target that this machine would run."""

from importlib.util import find_spec
from pathlib import Path

from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.choose import GPU_EXECUTORS, skus_for
from mbuild_runtime.executors.cpu.executor import TARGET as CPU_TARGET

_NVIDIA_DEVICE = Path("/dev/nvidiactl")


def host_target(device: str | None, executor: str | None) -> str:
    """Returns the target of the GPU, unless there is none or the options ask for the CPU."""
    asked = [name for name in (device, executor) if name]
    if not all(name in GPU_EXECUTORS or name.startswith("cuda") for name in asked):
        return CPU_TARGET
    index = (device or "").partition(":")[2]
    try:
        return _gpu_target(int(index) if index.isdecimal() else 0)
    except MbuildError as error:
        if asked:
            raise MbuildError(
                f"{asked[0]!r} needs a GPU that mbuild can build for: {error}"
            ) from None
        if _NVIDIA_DEVICE.exists():
            note(f"using the CPU, and not this machine's GPU: {error}")
        return CPU_TARGET


def _gpu_target(index: int) -> str:
    from mbuild_runtime.executors.gpu.cuda import find_gpu

    gpu = find_gpu(index)
    if not (skus := skus_for(gpu)):
        raise MbuildError(f"mbuild has no target for {gpu.name} (sm{gpu.sm})")
    if not find_spec("triton"):
        raise MbuildError("a GPU target needs Triton: pip install '.[gpu]' adds it")
    return skus[0]
