"""Opens a GPU target, checks it against this mbuild and this GPU, and chooses its tactics."""

from mbuild_plugins.gpu.launch import Tactic
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.cuda import Gpu
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.launches import GPU_TARGET_VERSION, StoredLaunches, kernel_fingerprint


class GpuTarget:
    def __init__(self, folder: EngineFolder, name: str, gpu: Gpu) -> None:
        self.folder, self.sku, self.gpu = folder, SKUS[name], gpu
        self.files = folder.target(name, GPU_TARGET_VERSION)
        entry, subject = folder.manifest.targets[name], f"the {name} files of {folder.path}"
        if entry["kernels"] != kernel_fingerprint():
            raise MbuildError(
                f"{subject} were built from other kernels than this mbuild's: "
                f"rebuild them with `{folder.retarget_command(name)}`"
            )
        if gpu.cuda_version < tuple(entry["min_cuda_version"]):
            needed, installed = (
                ".".join(map(str, v)) for v in (entry["min_cuda_version"], gpu.cuda_version)
            )
            raise MbuildError(
                f"{subject} need an NVIDIA driver for CUDA {needed} or later, "
                f"and this machine's is for CUDA {installed}: update the driver"
            )
        self.launches = StoredLaunches.read(self.files)
        tuned = entry.get("tuned", {})
        self._wrong = tuned.get("wrong", {})
        self._winners = tuned["winners"] if tuned.get("gpu") == gpu.name else {}

    def tactic(self, op_name: str, shape: str) -> Tactic:
        """Returns the best tactic for an op and a shape.

        It prefers the winner of `mbuild tune`, then the tactic that was measured on this SKU, and
        then the one that the wave model estimates to be fastest.
        """
        op, multiprocessors = self.launches.ops[op_name], self.gpu.multiprocessors
        wrong = self._wrong.get(op_name, {}).get(shape, ())
        usable = {tactic.name: tactic for tactic in op.tactics[shape] if tactic.name not in wrong}
        measured = op.measured if multiprocessors == self.sku.multiprocessors else {}
        for choices in (self._winners.get(op_name, {}), measured):
            if (name := choices.get(shape)) in usable:
                return usable[name]
        return min(usable.values(), key=lambda tactic: tactic.estimate(multiprocessors))
