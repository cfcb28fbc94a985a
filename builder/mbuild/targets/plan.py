"""Builds the TensorRT plan. It runs in a worker, since TensorRT's parser can abort its process."""

import importlib
import os
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mbuild.targets.worker import in_worker
from mbuild_plugins.gpu.tensorrt_plugins import register_plugins
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.cuda import find_gpu

_RTX_ARCHITECTURES = (80, 86, 89, 120)
Profile = dict[str, list[tuple[int, ...]]]
"""The minimum, optimum and maximum shape of each input that is not a weight."""


def build_plan(
    library: str, model: ir.Model, sm: int, profile: Profile, path: Path
) -> dict[str, Any]:
    """Returns the library, its version, and how many layers of each type the network had."""
    with tempfile.TemporaryDirectory() as links:
        # The parser opens its library by a name that the wheel lacks, and must get the same file.
        if (spec := find_spec(f"{library}_libs")) and spec.origin:
            for versioned in Path(spec.origin).parent.glob("lib*.so.*"):
                Path(links, versioned.name.partition(".so")[0] + ".so").symlink_to(versioned)
        search = os.pathsep.join(filter(None, [links, os.environ.get("LD_LIBRARY_PATH")]))
        arguments = (library, ir.to_proto(model).SerializeToString(), sm, profile, path)
        return in_worker("TensorRT", {"LD_LIBRARY_PATH": search}, _build, *arguments)


def plan_library(sm: int) -> str | None:
    """Returns the TensorRT package that can build for this architecture here, if there is one."""
    try:
        if find_spec("tensorrt") and find_gpu(0).sm == sm:
            return "tensorrt"
    except MbuildError:  # full TensorRT builds only on the GPU that will run the plan
        pass
    return "tensorrt_rtx" if find_spec("tensorrt_rtx") and sm in _RTX_ARCHITECTURES else None


def _build(library: str, graph: bytes, sm: int, shapes: Profile, path: Path) -> dict[str, Any]:
    trt: Any = importlib.import_module(library)
    register_plugins(trt)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        raise SystemExit(f"the graph does not parse: {parser.get_error(0)}")

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, sizes in shapes.items():
        profile.set_shape(name, *sizes)
    config.add_optimization_profile(profile)
    config.max_aux_streams = 0  # plugins write the KV pool, which TensorRT cannot see
    if library == "tensorrt_rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be captured
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), 0)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise SystemExit("the builder gave no plan")
    path.write_bytes(plan)
    layers = Counter(_kind(trt, network.get_layer(i)) for i in range(network.num_layers))
    return {"library": library, "version": trt.__version__, "layers": dict(sorted(layers.items()))}


def _kind(trt: Any, layer: Any) -> str:
    if layer.type != trt.LayerType.PLUGIN_V3:
        return str(layer.type.name)
    layer.__class__ = trt.IPluginV3Layer  # TensorRT's way to reach a layer's own methods
    return f"plugin {layer.plugin.plugin_name}"
