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
from mbuild.targets.plan import Profile, build_plan
from mbuild_plugins.gpu.launch import Arena, Array, Kernel, Launch, Setup
from mbuild_plugins.gpu.launchers.gemm import unpack_panels
from mbuild_plugins.gpu.launchers.sampling import SamplingArrays, fill_in_tokens, pick_rows, sample
from mbuild_runtime.executors.gpu.buckets import LARGEST, Bucket, Layout
from mbuild_runtime.executors.gpu.direct import LaunchList
from mbuild_runtime.executors.gpu.encoder import ImageLayout
from mbuild_runtime.executors.gpu.executor import setup_for
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.executors.gpu.tensorrt import input_shapes
from mbuild_runtime.executors.gpu.weights import place_weights
from mbuild_runtime.folder.cubins import GPU_TARGET_VERSION
from mbuild_runtime.folder.manifest import DECODER
from mbuild_runtime.folder.program import Program
from mbuild_runtime.folder.spec import DecoderSpec

_MAX_LISTED_PAGES = 2**31 - 1


def build(graphs: dict[str, onnx.ModelProto], spec: DecoderSpec, folder: Path) -> dict[str, Any]:
    """`folder` is named for its SKU. Returns the target's entry in the manifest."""
    setup = setup_for(spec, folder.name)
    architecture = setup.sku.architecture
    warn_unless_it_fits(spec, setup.sku)
    kernels, plans = [], []
    with ThreadPoolExecutor(1) as pool:
        for name, graph in graphs.items():
            model = specialise(graph, w8a8=architecture.fp8)
            (program := lower(model.graph)).write(folder, name)
            own, workspace = needed_kernels(setup, spec, name, program)
            kernels += own
            profile, path = _profile(spec, name, program), folder / f"{name}.plan"
            if spec.tp == 1:
                plans.append(pool.submit(build_plan, model, setup.sku, profile, workspace, path))
        triton = compile_cubins(list(dict.fromkeys(kernels)), architecture, folder)
    plan, *_ = [future.result() for future in plans] or [None]
    if plan is None:
        why = f"no TensorRT here can build for sm{architecture.sm}" if plans else "it is sharded"
        note(f"{folder.name} has cubins for the direct executor, and no TensorRT plan: {why}")
    return {"version": GPU_TARGET_VERSION, "triton": triton, "plan": plan}


def needed_kernels(
    setup: Setup, spec: DecoderSpec, graph: str, program: Program
) -> tuple[list[Kernel], int]:
    """Every kernel that the program can launch, and the most workspace that a node takes."""
    weights = place_weights(program, Arena())
    launches, workspace = LaunchList(
        setup, program, weights, _layout(spec, graph, 1), Arena()
    ).survey()
    launches += [unpack_panels(setup, 0, array) for array in weights.values() if array.shape[1:]]
    launches += _sampling(setup, spec.vocab_size) if graph == DECODER else []
    return list(dict.fromkeys(launch.kernel for launch in launches)), workspace


def _layout(spec: DecoderSpec, graph: str, listed_pages: int) -> Layout:
    if spec.vision and graph != DECODER:
        return ImageLayout(0, spec.vision)
    return StepLayout(Arena(), LARGEST, len(spec.groups.windows), listed_pages)


def _profile(spec: DecoderSpec, graph: str, program: Program) -> Profile:
    largest = _layout(spec, graph, 1)
    buckets = [next(largest.buckets()), Bucket(512, 64), largest.largest]
    if graph != DECODER:
        buckets[1] = largest.largest
    shapes = [
        input_shapes(program, _layout(spec, graph, listed_pages), bucket)
        for bucket, listed_pages in zip(buckets, (1, 2**16, _MAX_LISTED_PAGES), strict=True)
    ]
    return {name: [sizes[name] for sizes in shapes] for name in shapes[0]}


def _sampling(setup: Setup, vocabulary: int) -> list[Launch]:
    floats, integers = Array(0, "F32", (1, vocabulary)), Array(0, "I32", (1,))
    arrays = SamplingArrays(
        **dict.fromkeys(("logits", "scores", "changes", "settings", "logprobs"), floats),
        **dict.fromkeys(("masks", "mask_of_row", "indices", "tokens", "offsets", "ids"), integers),
    )
    return [
        *sample(setup, arrays),
        fill_in_tokens(setup, integers, integers),
        pick_rows(setup, floats, integers, floats),
    ]
