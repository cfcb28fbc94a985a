"""The TensorRT forward pass: a plan that takes the weights as inputs."""

import hashlib
import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mbuild_plugins.gpu.launch import Array
from mbuild_plugins.gpu.skus import SKUS
from mbuild_plugins.gpu.tensorrt_plugins import bound_to, register_plugins
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.buckets import Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.program import Instruction, Program
from mbuild_runtime.utils.host import cache_folder


def import_plan_library(folder: EngineFolder, target: str) -> Any:
    """Imports the TensorRT that built the target's plan, as no other kind or version loads it."""
    rebuild = f"`{folder.retarget_command(target)}`"
    if folder.spec.tp > 1:
        raise MbuildError(f"{folder.path} is sharded, and so runs only on the direct executor")
    if not (plan := folder.manifest.targets[target]["plan"]):
        raise MbuildError(
            f"the {target} target of {folder.path} has no TensorRT plan: use the direct executor, "
            f"or pip install '.[nvidia]' on this GPU's machine and run {rebuild}"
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
    if name == "tensorrt_rtx" and SKUS[target].architecture.sm == 80:
        warnings.warn(
            f"TensorRT-RTX built the {target} plan, but NVIDIA does not support it on this GPU. "
            f"For a plan from full TensorRT, pip install '.[nvidia]' here and run {rebuild}",
            stacklevel=2,
        )
    return trt


def input_shapes(program: Program, step: Layout, bucket: Bucket) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a plan's inputs other than weights. An encoder's has no offsets."""
    shapes = {n: array.shape for n, array in step.arrays(bucket).items() if n != "image_offsets"}
    return shapes | {
        name: (bucket.rows, program.buffers[n].width) for name, n in program.inputs.items()
    }


def run_plugin(
    device: Device, target: GpuTarget, op: str, rows: int, values: dict[str, int], stream: int
) -> None:
    """Submits an op's stored launches, on behalf of its plugin's `enqueue`."""
    stored = target.launches.ops[op]
    shape = stored.shape(rows, values["sequences"] if stored.paged else rows)
    for launch in target.tactic(op, shape).launches:
        device.launch(launch, values | {"splits": 1, "partial_sums": 0}, stream)


class TensorRtForward:
    def __init__(
        self,
        trt: Any,
        device: Device,
        target: GpuTarget,
        graph: str,
        program: Program,
        weights: Mapping[str, Array],
        step: Layout,
    ) -> None:
        self._device, self._program, self._step = device, program, step
        self._binding = partial(run_plugin, device, target)
        self._contexts: dict[Bucket | None, Any] = {}

        def allocate(number: int, name: str) -> int:
            buffer, largest = program.buffers[number], step.largest
            rows = largest.sequences if buffer.per_sample else largest.rows
            return device.allocate(4 * rows * buffer.width, f"the {name}")

        self.outputs = {name: allocate(number, name) for name, number in program.outputs.items()}
        self.result = next(iter(self.outputs.values()))
        self.inputs = {name: allocate(number, name) for name, number in program.inputs.items()}
        arrays = {**weights, **step.arrays(step.largest)}
        self._addresses = {name: array.address for name, array in arrays.items()}
        self._addresses |= self.inputs | self.outputs

        register_plugins(trt)
        plan, self._logger = target.files / f"{graph}.plan", trt.Logger(trt.Logger.WARNING)
        self._runtime, image = trt.Runtime(self._logger), plan.read_bytes()
        with bound_to(self._binding):
            self._engine = _require(self._runtime.deserialize_cuda_engine(image), f"load {plan}")
        self._config = self._engine.create_runtime_config()
        self._cache = _RuntimeCache(self._config, image)
        # Steps run one after another, so every context can use the same scratch memory.
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._config.set_execution_context_allocation_strategy(strategy)
        if hasattr(self._config, "dynamic_shapes_kernel_specialization_strategy"):
            # TensorRT-RTX would otherwise compile a shape's kernels after its graph is captured.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
        # The plan's own scratch size is for the largest step of any engine, which is gigabytes.
        size = self._set_shapes(self._context(None), step.largest)
        self._scratch = device.allocate(size, "TensorRT's scratch memory"), size

    def _context(self, key: Bucket | None) -> Any:
        """Returns a bucket's own context, since a captured graph refers to its context's state."""
        if key not in self._contexts:
            with bound_to(self._binding):
                context = self._engine.create_execution_context(self._config)
            _require(context, "make an execution context")
            for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
                _require(context.set_tensor_address(name, self._addresses[name]), f"bind {name}")
            self._contexts[key] = context
        return self._contexts[key]

    def _enqueue(self, context: Any) -> None:
        _require(context.execute_async_v3(self._device.stream), "run a step")

    def _set_shapes(self, context: Any, bucket: Bucket) -> int:
        """Gives the context the bucket's shapes, and returns the scratch memory that they need."""
        for name, shape in input_shapes(self._program, self._step, bucket).items():
            _require(context.set_input_shape(name, shape), f"take the shape of {name}")
        return int(context.update_device_memory_size_for_shapes())

    def _run(self, context: Any, bucket: Bucket) -> None:
        if (size := self._set_shapes(context, bucket)) > self._scratch[1]:
            self._scratch = self._device.allocate(size, "TensorRT's scratch memory"), size
        context.set_device_memory(*self._scratch)
        self._enqueue(context)

    def prepare(self, bucket: Bucket) -> Callable[[], None]:
        """Runs the bucket once, which TensorRT requires before a shape can be captured."""
        self._run(context := self._context(bucket), bucket)
        return partial(self._enqueue, context)

    def in_slices(self, bucket: Bucket) -> Iterator[Sequence[Instruction]]:
        """Runs the plan as one slice, since it cannot be paused."""
        self._run(self._context(None), bucket)
        yield self._program.instructions

    def close(self) -> None:
        self._device.destroy_graphs()
        self._cache.save()
        del self._contexts, self._cache, self._config, self._engine


class _RuntimeCache:
    """TensorRT-RTX finishes compiling a plan on the GPU, and can keep the result."""

    def __init__(self, config: Any, plan: bytes) -> None:
        self._path = cache_folder() / f"{hashlib.sha256(plan).hexdigest()}.cache"
        self._cache = None
        if hasattr(config, "create_runtime_cache"):
            self._cache = config.create_runtime_cache()
            if self._path.is_file():
                self._cache.deserialize(self._path.read_bytes())  # it ignores a stale cache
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
