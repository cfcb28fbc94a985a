"""Builds a GPU target: its programs, launches and cubins, and often a TensorRT plan."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mbuild.graph.lowering import lower
from mbuild.targets.cubins import compile_cubins, min_cuda_version, triton_version
from mbuild.targets.fit import warn_unless_it_fits
from mbuild.targets.gpu_graph import specialize
from mbuild.targets.plan import Profile, build_plan, plan_library
from mbuild.targets.plan_graph import plan_graph
from mbuild.targets.stored_launches import LaunchCollector, target_config
from mbuild.utils.progress import note
from mbuild_plugins.gpu.launch import Arena
from mbuild_plugins.gpu.skus import Sku
from mbuild_runtime.executors.gpu.buckets import LARGEST, Bucket, Layout
from mbuild_runtime.executors.gpu.encoder import ImageLayout
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.executors.gpu.tensorrt import input_shapes
from mbuild_runtime.format.launches import GPU_TARGET_VERSION, kernel_fingerprint
from mbuild_runtime.format.manifest import DECODER
from mbuild_runtime.format.program import Program
from mbuild_runtime.format.spec import DecoderSpec

_MAX_LISTED_PAGES = 2**31 - 1


def build(graphs: dict[str, ir.Model], spec: DecoderSpec, folder: Path) -> dict[str, Any]:
    """Writes the target that `folder` is named for, and returns its entry in the manifest."""
    config = target_config(spec, folder.name)
    architecture, triton = config.sku.architecture, triton_version()
    warn_unless_it_fits(spec, config.sku)
    library = plan_library(architecture.sm) if spec.tp == 1 else None
    w8a8 = architecture.fp8 and not spec.weight_only
    collector, plans = LaunchCollector(config, spec.vocab_size), {}
    # Each plan is built in the background, while the kernels compile.
    with ThreadPoolExecutor(1) as pool:
        for name, graph in graphs.items():
            model = specialize(graph, w8a8=w8a8, head_shards=spec.tp if name == DECODER else 1)
            program = lower(model.graph)
            program.write(folder, name)
            step = layout(spec, name)
            collector.add_graph(name, program, step)
            if library:
                planned = plan_graph(graph, collector, step, w8a8=w8a8)
                arguments = planned, architecture.sm, _profile(spec, name, program)
                plans[name] = pool.submit(build_plan, library, *arguments, folder / f"{name}.plan")
        launches = collector.launches
        launches.cubins.update(compile_cubins(launches.kernels(), architecture, folder))
        launches.write(folder)
    plan = None
    if library:
        layers = {name: future.result()["layers"] for name, future in plans.items()}
        plan = plans[DECODER].result() | {"layers": layers}
    else:
        _explain_missing_plan(spec, config.sku)
    return {
        "version": GPU_TARGET_VERSION,
        "kernels": kernel_fingerprint(),
        "min_cuda_version": min_cuda_version(folder),
        "triton": triton,
        "plan": plan,
    }


def _explain_missing_plan(spec: DecoderSpec, sku: Sku) -> None:
    reason = f"no TensorRT here can build for sm{sku.architecture.sm}"
    if spec.tp > 1:
        reason = "it is sharded"
    note(f"{sku.name} has cubins for the direct executor, and no TensorRT plan: {reason}")


def layout(spec: DecoderSpec, graph: str, listed_pages: int = 1) -> Layout:
    """Returns a layout that has every bucket that an engine could be opened with."""
    if spec.vision and graph != DECODER:
        return ImageLayout(0, spec.vision)
    return StepLayout(Arena(), LARGEST, len(spec.groups.windows), listed_pages)


def _profile(spec: DecoderSpec, graph: str, program: Program) -> Profile:
    """Returns the minimum, optimum and maximum shapes that TensorRT builds the plan for."""
    largest = layout(spec, graph).largest
    buckets = [Bucket(1, 1), Bucket(512, 64), largest]
    if graph != DECODER:
        buckets[:2] = Bucket(largest.rows // largest.sequences, 1), largest
    shapes = [
        input_shapes(program, layout(spec, graph, listed_pages), bucket)
        for bucket, listed_pages in zip(buckets, (1, 2**16, _MAX_LISTED_PAGES), strict=True)
    ]
    return {name: [sizes[name] for sizes in shapes] for name in shapes[0]}
