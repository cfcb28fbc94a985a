"""Builds the TensorRT plan. It runs in a worker, since TensorRT's parser can abort its process."""

import importlib
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from mbuild.targets.lowering import DTYPE_NAMES
from mbuild.targets.worker import in_worker
from mbuild_plugins import schemas
from mbuild_plugins.gpu.skus import Sku
from mbuild_plugins.gpu.tensorrt_plugins import FIELD, Node, register_plugins
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.gpu.cuda import find_gpu

_RTX_ARCHITECTURES = (80, 89, 120)
Profile = dict[str, list[tuple[int, ...]]]
"""The least, usual and largest shape of each input that is not a weight."""


def build_plan(
    model: onnx.ModelProto, sku: Sku, profile: Profile, workspace: int, path: Path
) -> dict[str, str] | None:
    """Returns the library that built it and its version, or None if none here can."""
    library = _library_for(sku.architecture.sm)
    if library is None:
        return None
    with tempfile.TemporaryDirectory() as links:
        # The parser opens its library by a name that the wheel lacks, and must get the same file.
        if (spec := find_spec(f"{library}_libs")) and spec.origin:
            for versioned in Path(spec.origin).parent.glob("lib*.so.*"):
                Path(links, versioned.name.partition(".so")[0] + ".so").symlink_to(versioned)
        search = os.pathsep.join(filter(None, [links, os.environ.get("LD_LIBRARY_PATH")]))
        graph = for_the_parser(model, workspace, sku).SerializeToString()
        arguments = (library, graph, sku.architecture.sm, profile, path)
        version = in_worker("TensorRT", {"LD_LIBRARY_PATH": search}, _build, *arguments)
    return {"library": library, "version": version}


def _library_for(sm: int) -> str | None:
    try:
        if find_spec("tensorrt") and find_gpu(0).sm == sm:
            return "tensorrt"
    except MbuildError:  # full TensorRT builds only on the GPU that will run the plan
        pass
    return "tensorrt_rtx" if find_spec("tensorrt_rtx") and sm in _RTX_ARCHITECTURES else None


def describe_nodes(graph: onnx.GraphProto, workspace: int) -> list[Node]:
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type for value in values}
    return [
        Node(
            {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
            [DTYPE_NAMES[types[name].elem_type] for name in node.input],
            [
                (DTYPE_NAMES[types[name].elem_type], types[name].shape.dim[1].dim_value)
                for name in node.output
            ],
            workspace,
        )
        for node in graph.node
    ]


def for_the_parser(model: onnx.ModelProto, workspace: int, sku: Sku) -> onnx.ModelProto:
    """With the attributes by which TensorRT finds and makes each node's plugin."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for node, described in zip(
        result.graph.node, describe_nodes(model.graph, workspace), strict=True
    ):
        fields = {"plugin_namespace": schemas.DOMAIN, "plugin_version": str(schemas.VERSION)}
        fields[FIELD] = described.to_json()
        node.ClearField("attribute")
        node.attribute.extend(onnx.helper.make_attribute(*field) for field in fields.items())
    # TensorRT refuses the FP8 type before sm89, and only the plugins look inside a weight.
    for value in () if sku.architecture.fp8 else result.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT8E4M3FN:
            value.type.tensor_type.elem_type = onnx.TensorProto.INT8
    return result


def _build(library: str, graph: bytes, sm: int, shapes: Profile, path: Path) -> str:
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
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), 0)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise SystemExit("the builder gave no plan")
    path.write_bytes(plan)
    return str(trt.__version__)
