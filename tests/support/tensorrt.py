"""Stands in for TensorRT's runtime, which needs a GPU, on the simulated driver.

It runs the graph that a plan is built from: the standard ops in ONNX Runtime, and each plugin node
through the real plugin, made and restored as a plan does it.
"""

import ctypes
import itertools
import math
from functools import partial

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import tensorrt_rtx as trt
from onnx import TensorProto, helper

from mbuild.targets.gpu import layout
from mbuild.targets.plan_graph import plan_graph
from mbuild.targets.stored_launches import LaunchCollector, target_config
from mbuild_plugins.gpu.tensorrt_plugins import FIELD, node_fields, register_plugins
from mbuild_plugins.schemas import DOMAIN
from mbuild_runtime.format.engine_folder import EngineFolder

_DTYPES = {
    TensorProto.FLOAT: np.float32,
    TensorProto.BFLOAT16: ml_dtypes.bfloat16,
    TensorProto.INT32: np.int32,
}


def simulate_plans(monkeypatch, driver, folder, target):
    """Replaces TensorRT's runtime. Returns a list that collects each execution context."""
    spec, engines, contexts = EngineFolder(folder).spec, {}, []
    config = target_config(spec, target)
    collector = LaunchCollector(config, spec.vocab_size)
    w8a8 = config.sku.architecture.fp8 and not spec.weight_only
    for path in folder.glob("*.onnx"):
        step = layout(spec, path.stem)
        graph = ir.to_proto(plan_graph(ir.load(path), collector, step, w8a8=w8a8))
        plan = (folder / "targets" / target / f"{path.stem}.plan").read_bytes()
        engines[plan] = partial(_Engine, graph, driver, contexts)

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, plan):
            return engines[plan]()

    for ours, theirs in (
        (_Engine, trt.ICudaEngine),
        (_Context, trt.IExecutionContext),
        (_Config, trt.IRuntimeConfig),
    ):
        assert {name for name in vars(ours) if name[0] != "_"} <= set(dir(theirs))
    monkeypatch.setattr(trt, "Runtime", Runtime)
    return contexts


class _Config:
    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy


class _Engine:
    def __init__(self, model, driver, contexts):
        graph, self.driver, self._contexts = model.graph, driver, contexts
        values = (*graph.input, *graph.value_info, *graph.output)
        self.types = {value.name: value.type.tensor_type for value in values}
        self._names = [value.name for value in (*graph.input, *graph.output)]
        self.parts = []
        for is_plugin, run in itertools.groupby(graph.node, lambda node: node.domain == DOMAIN):
            nodes = list(run)
            self.parts += map(_plugin, nodes) if is_plugin else [_session(model, nodes, self.types)]

    @property
    def num_io_tensors(self):
        return len(self._names)

    def get_tensor_name(self, index):
        return self._names[index]

    def create_runtime_config(self):
        return _Config()

    def create_execution_context(self, config):
        assert config.strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._contexts.append(_Context(self))
        return self._contexts[-1]


def _plugin(node):
    [text] = [attribute.s.decode() for attribute in node.attribute if attribute.name == FIELD]
    creator = register_plugins(trt)[node.op_type]
    saved = creator.create_plugin("", node_fields(trt, text), trt.TensorRTPhase.BUILD)
    fields = saved.get_fields_to_serialize()
    return (
        creator.create_plugin("", fields, trt.TensorRTPhase.RUNTIME).clone(),
        node.input,
        node.output,
    )


def _session(model, nodes, types):
    """ONNX Runtime has no BF16 arithmetic, so a BF16 value is rounded and then held in float32."""
    widened = []
    for node in nodes:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.BFLOAT16:
            rounded = [f"{node.output[0]}.rounded"]
            widened.append(helper.make_node("Cast", node.input, rounded, to=TensorProto.BFLOAT16))
            node = helper.make_node("Cast", rounded, node.output, to=TensorProto.FLOAT)
        widened.append(node)
    outputs = [name for node in widened for name in node.output if name in types]
    inputs = sorted({name for node in widened for name in node.input if name in types} - {*outputs})

    def typed(name):
        dtype = types[name].elem_type
        shape = [dim.dim_param or dim.dim_value for dim in types[name].shape.dim]
        return helper.make_tensor_value_info(
            name, dtype if dtype == TensorProto.INT32 else TensorProto.FLOAT, shape
        )

    graph = helper.make_graph(widened, "part", list(map(typed, inputs)), list(map(typed, outputs)))
    part = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return onnxruntime.InferenceSession(part.SerializeToString()), inputs, outputs


class _Context:
    def __init__(self, engine):
        self._engine, self._addresses, self._axes = engine, {}, {}
        self.captured_shapes = []

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_input_shape(self, name, shape):
        axis = self._engine.types[name].shape.dim[0].dim_param
        assert not self.captured_shapes, "a captured graph still refers to this context's shapes"
        self._axes[axis] = shape[0]
        return True

    def _shape(self, name):
        dims = self._engine.types[name].shape.dim
        # Until the encoder has run, its cells are known only to be no more than its patches.
        return [
            self._axes.get(d.dim_param, self._axes["tokens"]) if d.dim_param else d.dim_value
            for d in dims
        ]

    def _scratch_offsets(self):
        inner = [name for name in self._engine.types if name not in self._addresses]
        sizes = [-(-math.prod(self._shape(name)) // 64) * 256 for name in inner]
        return dict(zip([*inner, "workspace"], itertools.accumulate(sizes, initial=0), strict=True))

    def update_device_memory_size_for_shapes(self):
        plugins = [part for part, *_ in self._engine.parts if hasattr(part, "enqueue")]
        workspace = max((plugin.get_workspace_size([], []) for plugin in plugins), default=0)
        return self._scratch_offsets()["workspace"] + workspace

    def set_device_memory(self, address, size):
        assert size >= self.update_device_memory_size_for_shapes()
        self._scratch = address

    def execute_async_v3(self, stream):
        if self._engine.driver.capturing:
            self.captured_shapes.append(dict(self._axes))
        places = {
            n: self._scratch + at for n, at in self._scratch_offsets().items()
        } | self._addresses
        for part, inputs, outputs in self._engine.parts:
            if not hasattr(part, "enqueue"):
                views = {name: self._view(name, places[name]) for name in inputs}
                self._engine.driver.enqueue(partial(self._run, part, views, outputs, places))
                continue
            described = [[trt.PluginTensorDesc() for _ in names] for names in (inputs, outputs)]
            for each, name in zip(itertools.chain(*described), [*inputs, *outputs], strict=True):
                each.dims = trt.Dims(self._shape(name))
            addresses = ([places[name] for name in names] for names in (inputs, outputs))
            part.enqueue(*described, *addresses, places["workspace"], stream)
        return True

    def _view(self, name, address):
        dtype, shape = np.dtype(_DTYPES[self._engine.types[name].elem_type]), self._shape(name)
        memory = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.frombuffer(memory, dtype).reshape(shape)

    def _run(self, session, views, outputs, places):
        feed = {n: v if v.dtype == np.int32 else v.astype(np.float32) for n, v in views.items()}
        for name, result in zip(outputs, session.run(outputs, feed), strict=True):
            stored = result.astype(_DTYPES[self._engine.types[name].elem_type])
            ctypes.memmove(places[name], stored.tobytes(), stored.nbytes)
