"""Makes the launches of single layers, with no model around them, and checks their kernels."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from gpu_check.kernels import covering_shapes
from mbuild.targets.cubins import compile_cubins
from mbuild.targets.stored_launches import LaunchCollector
from mbuild.tune import bench
from mbuild.tune.cases import Case
from mbuild_plugins.gpu.launch import Arena
from mbuild_plugins.gpu.launchers.call import TargetConfig
from mbuild_plugins.gpu.skus import Sku
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.executors.gpu.cuda import Device, Gpu
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.format.launches import Op, StoredLaunches
from mbuild_runtime.format.program import Buffer, Instruction, Program
from mbuild_runtime.format.tensor_file import TensorType


def weight_types(weight_format: WeightFormat, outputs: int, inputs: int) -> list[TensorType]:
    tensors = weight_format.tensors.values()
    return [TensorType(each.dtype, each.shape([outputs], inputs)) for each in tensors]


class LooseLayers:
    """A program whose instructions share no buffer and no weight."""

    def __init__(self) -> None:
        self._program = Program([], {}, [], {}, {})

    def add(
        self,
        op: str,
        buffers: list[Buffer],
        weights: list[TensorType],
        attributes: Mapping[str, float],
    ) -> None:
        """`buffers` and `weights` are in the order of the op's schema."""
        program = self._program
        numbers = [len(program.buffers) + n for n in range(len(buffers))]
        names = [str(len(program.weights) + n) for n in range(len(weights))]
        program.buffers.extend(buffers)
        program.weights.update(zip(names, weights, strict=True))
        program.instructions.append(Instruction(op, numbers, names, {**attributes}, ["out"]))

    def launches(self, config: TargetConfig, largest: Bucket) -> StoredLaunches:
        """Returns what a target would store for the layers."""
        collector = LaunchCollector(config, vocabulary=1)
        collector.launches.helpers.clear()  # nothing is sampled
        collector.add_graph("layers", self._program, StepLayout(Arena(), largest, 1, 1))
        return collector.launches


def checked_trials(
    gpu: Gpu,
    sku: Sku,
    launches: StoredLaunches,
    make_case: Callable[[Op, str], Case],
    timed: Callable[[Op], set[str]],
    report: dict[str, Any],
) -> Iterator[tuple[str, Op, str, bench.Trial]]:
    """Compiles the kernels, reports each op's worst error, and yields the trials to be timed.

    The launches will not overlap, as torch's cannot.
    """
    errors = report.setdefault("worst error", {})
    with tempfile.TemporaryDirectory() as work, closing(Device(gpu)) as device:
        cubins = compile_cubins(launches.kernels(), sku.architecture, Path(work))
        device.load(cubins, Path(work), overlap=False)
        for name, op in launches.ops.items():
            shapes = timed(op) | covering_shapes(op, largest_too=True).keys()
            for shape in filter(shapes.__contains__, op.tactics):
                with device.temporarily(), bench.torch_device(gpu):
                    trial = bench.Trial(device, launches.helpers, op, shape, make_case(op, shape))
                    errors[name] = max(errors.get(name, 0), *map(trial.error, op.tactics[shape]))
                    if shape in timed(op):
                        yield name, op, shape, trial
