"""The TensorRT forward pass: a plan whose weights are inputs and whose layers are our plugins."""

import hashlib
import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mbuild_plugins.gpu.launch import Array, Setup
from mbuild_plugins.gpu.tensorrt_plugins import Binding, bound_to, register_plugins
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.buckets import Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Instruction, Program
from mbuild_runtime.host import cache_folder


def import_plan_library(folder: EngineFolder, target: str) -> Any:
    """The TensorRT that built the target's plan. No other kind or version can load it."""
    rebuild = f"`{folder.retarget_command(target)}`"
    if folder.spec.tp > 1:
        raise MbuildError(f"{folder.path} is sharded, and so runs only on the direct executor")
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


def input_shapes(program: Program, step: Layout, bucket: Bucket) -> dict[str, tuple[int, ...]]:
    shapes = {name: array.shape for name, array in step.arrays(bucket).items()}
    return shapes | {
        name: (bucket.rows, program.buffers[n].width) for name, n in program.inputs.items()
    }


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
        step: Layout,
    ) -> None:
        self._device, self._program, self._step = device, program, step

        def allocate(number: int, name: str) -> int:
            buffer, largest = program.buffers[number], step.largest
            rows = largest.sequences if buffer.per_sample else largest.rows
            return device.allocate(4 * rows * buffer.width, f"the {name}")

        [output] = program.instructions[-1].outputs
        self.result = allocate(program.result, output)
        self.inputs = {name: allocate(number, name) for name, number in program.inputs.items()}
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
        addresses = {
            name: a.address for name, a in {**weights, **step.arrays(step.largest)}.items()
        }
        for name, address in (addresses | self.inputs | {output: self.result}).items():
            _require(self._context.set_tensor_address(name, address), f"bind {name}")

    def enqueue(self, bucket: Bucket) -> None:
        for name, shape in input_shapes(self._program, self._step, bucket).items():
            _require(self._context.set_input_shape(name, shape), f"take the shape of {name}")
        _require(self._context.execute_async_v3(self._device.stream), "run a step")

    def in_slices(self, bucket: Bucket) -> Iterator[Sequence[Instruction]]:
        """A plan runs whole."""
        self.enqueue(bucket)
        yield self._program.instructions

    def close(self) -> None:
        self._cache.save()
        del self._context, self._cache, self._config, self._engine


class _RuntimeCache:
    """TensorRT-RTX finishes compiling a plan on the GPU, and can keep the result."""

    def __init__(self, config: Any, plan: bytes) -> None:
        self._path = cache_folder() / f"{hashlib.sha256(plan).hexdigest()}.cache"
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
