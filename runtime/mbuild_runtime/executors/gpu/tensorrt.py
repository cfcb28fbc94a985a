"""The TensorRT forward pass: a plan whose weights are inputs and whose layers are our plugins."""

import hashlib
import importlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mbuild_plugins.gpu.launch import Array, Setup
from mbuild_plugins.gpu.tensorrt_plugins import Binding, bound_to, register_plugins
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Program


def import_plan_library(folder: EngineFolder, target: str) -> Any:
    """The TensorRT that built the target's plan. No other kind or version can load it."""
    rebuild = f"`{folder.retarget_command(target)}`"
    if not (plan := folder.manifest.targets[target]["plan"]):
        raise MbuildError(
            f"the {target} target of {folder.path} has no TensorRT plan: use the direct executor, "
            f"or install tensorrt on this GPU's machine and run {rebuild}"
        )
    name = "tensorrt_rtx" if plan["library"] == "tensorrt_rtx" else "tensorrt"
    try:
        trt = importlib.import_module(name)
    except ImportError:
        trt = None
    if trt is None or trt.__version__ != plan["version"]:
        raise MbuildError(
            f"the {target} plan of {folder.path} was built by {name} {plan['version']}, and this "
            f"machine has {trt.__version__ if trt else 'none'}: rebuild it with {rebuild}"
        )
    return trt


class TensorRtForward:
    warms_up = True

    def __init__(
        self,
        trt: Any,
        plan: Path,
        device: Device,
        setup: Setup,
        program: Program,
        weights: Mapping[str, Array],
        step: StepLayout,
        largest: Bucket,
    ) -> None:
        self._device, self._step = device, step
        vocabulary = program.buffers[program.logits].width
        self.logits = device.allocate(4 * largest.sequences * vocabulary, "the logits")
        register_plugins(trt)
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime, image = trt.Runtime(self._logger), plan.read_bytes()
        with bound_to(Binding(setup, device.launch)):
            self._engine = _require(self._runtime.deserialize_cuda_engine(image), f"load {plan}")
            self._config = self._engine.create_runtime_config()
            self._cache = _RuntimeCache(self._config, image)
            self._context = _require(
                self._engine.create_execution_context(self._config), "make an execution context"
            )
        addresses = {name: array.address for name, array in {**weights, **step.whole}.items()}
        for name, address in (addresses | {"logits": self.logits}).items():
            _require(self._context.set_tensor_address(name, address), f"bind {name}")

    def enqueue(self, bucket: Bucket) -> None:
        for name, array in self._step.arrays(bucket).items():
            _require(self._context.set_input_shape(name, array.shape), f"take the shape of {name}")
        _require(self._context.execute_async_v3(self._device.stream), "run a step")

    def close(self) -> None:
        self._cache.save()
        del self._context, self._cache, self._config, self._engine


class _RuntimeCache:
    """TensorRT-RTX finishes compiling a plan on the GPU, and can keep the result."""

    def __init__(self, config: Any, plan: bytes) -> None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._path = root / "mbuild" / f"{hashlib.sha256(plan).hexdigest()}.cache"
        self._cache = None
        if hasattr(config, "create_runtime_cache"):
            self._cache = config.create_runtime_cache()
            if self._path.is_file():
                self._cache.deserialize(self._path.read_bytes())  # it passes over a stale one
            config.set_runtime_cache(self._cache)

    def save(self) -> None:
        if self._cache is not None:
            with suppress(OSError):  # a read-only home costs only start-up time
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(self._cache.serialize())


def _require(result: Any, action: str) -> Any:
    if result is None or result is False:
        raise MbuildError(f"TensorRT could not {action}; its log above says why")
    return result
