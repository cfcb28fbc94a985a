"""Builds a GPU target: a step program, its cubins, and a TensorRT plan where one can be built."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx

from mbuild.report import note
from mbuild.targets.cubins import compile_cubins
from mbuild.targets.fit import warn_unless_it_fits
from mbuild.targets.gpu_graph import specialise
from mbuild.targets.lowering import lower
from mbuild.targets.plan import build_plan
from mbuild_plugins.gpu.launch import Arena, Array, Kernel, Launch, Setup
from mbuild_plugins.gpu.launchers.gemm import unpack_panels
from mbuild_plugins.gpu.launchers.sampling import SamplingArrays, fill_in_tokens, sample
from mbuild_runtime.executors.gpu.buckets import LARGEST
from mbuild_runtime.executors.gpu.direct import LaunchList
from mbuild_runtime.executors.gpu.executor import setup_for
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.executors.gpu.weights import place_weights
from mbuild_runtime.folder.cubins import GPU_TARGET_VERSION, PLAN
from mbuild_runtime.folder.program import Program
from mbuild_runtime.folder.spec import DecoderSpec


def build(model: onnx.ModelProto, spec: DecoderSpec, folder: Path) -> dict[str, Any]:
    """`folder` is named for its SKU. Returns the target's entry in the manifest."""
    setup = setup_for(spec, folder.name)
    warn_unless_it_fits(spec, setup.sku)
    model = specialise(model, w8a8=setup.sku.architecture.fp8)
    program = lower(model.graph)
    program.write(folder)
    groups = len(spec.groups.windows)
    kernels, workspace = needed_kernels(setup, program, groups)

    with ThreadPoolExecutor(1) as pool:
        plan = pool.submit(build_plan, model, setup.sku, groups, workspace, folder / PLAN)
        triton = compile_cubins(kernels, setup.sku.architecture, folder)
    if plan.result() is None:
        note(
            f"{folder.name} has cubins for the direct executor, and no TensorRT plan: no TensorRT "
            f"here can build for sm{setup.sku.architecture.sm}"
        )
    return {"version": GPU_TARGET_VERSION, "triton": triton, "plan": plan.result()}


def needed_kernels(setup: Setup, program: Program, groups: int) -> tuple[list[Kernel], int]:
    """Every kernel that any step can launch, and the most workspace that a node takes."""
    weights = place_weights(program, Arena())
    step = StepLayout(Arena(), LARGEST, groups, 1)
    launches, workspace = LaunchList(setup, program, weights, step, LARGEST, Arena()).survey()
    launches += [unpack_panels(setup, 0, array) for array in weights.values() if array.shape[1:]]
    launches += _sampling(setup, program.buffers[program.logits].width)
    return list(dict.fromkeys(launch.kernel for launch in launches)), workspace


def _sampling(setup: Setup, vocabulary: int) -> list[Launch]:
    floats, integers = Array(0, "F32", (1, vocabulary)), Array(0, "I32", (1,))
    arrays = SamplingArrays(
        **dict.fromkeys(("logits", "scores", "changes", "settings", "logprobs"), floats),
        **dict.fromkeys(("masks", "mask_of_row", "indices", "tokens", "offsets", "ids"), integers),
    )
    return [*sample(setup, arrays), fill_in_tokens(setup, integers, integers)]
