"""Runs the standard graph under ONNX Runtime in float32, with one part's weights at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.graph.functions import add_function_bodies
from mbuild.graph.nodes import inputs_of, producer_of
from mbuild.graph.trace import Part
from mbuild_runtime.utils.arrays import Floats

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


class OnnxOracle:
    def __init__(self, checkpoint: Checkpoint, *, w8a8: bool) -> None:
        self._checkpoint, self._w8a8 = checkpoint, w8a8
        self._sessions: dict[int, Any] = {}

    def load(self, part: Part, step: dict[str, Any]) -> Callable[..., list[Floats]]:
        """Returns the part as a function of those of its inputs that are not in `step`."""
        if id(part.model) not in self._sessions:
            model = part.model if self._w8a8 else _weight_only_fp8(part.model)
            add_function_bodies(with_bodies := ir.serde.deserialize_model(model))
            self._sessions[id(part.model)] = _session(ir.serde.serialize_model(with_bodies))
        session = self._sessions[id(part.model)]

        fixed = {v.name: step[v.name] for v in part.model.graph.input if v.name in step}
        wanted = {part.names[v.name]: v for v in part.model.graph.input if v.name not in step}
        for name, weight in self._weights(list(wanted)).items():
            fixed[wanted[name].name] = _ort_value(weight, wanted[name].type.tensor_type.elem_type)
        return lambda **inputs: list(session.run(None, fixed | inputs))

    def _weights(self, names: list[str]) -> dict[str, torch.Tensor]:
        slabs = defaultdict(list)
        for module in dict.fromkeys(_module_of(name) for name in names):
            for name, rows in self._checkpoint.stream(module):
                slabs[name].append(rows)
        return {name: torch.cat(slabs.pop(name)) for name in list(slabs)}


def _module_of(weight: str) -> str:
    return weight if weight.endswith("frequencies") else weight.rpartition(".")[0]


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.enable_cpu_mem_arena = False  # an arena would keep the head's weights to the end
    providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)


def _ort_value(weight: torch.Tensor, element_type: int) -> Any:
    bits = {1: torch.uint8, 2: torch.uint16, 4: torch.float32}[weight.element_size()]
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        weight.view(bits).numpy(), element_type
    )


def _weight_only_fp8(traced: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the graph without the quantization of activations, as a W8A16 target runs it."""
    model = ir.serde.deserialize_model(traced)
    for node in model.graph:
        if node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT8E4M3FN:
            unclipped = inputs_of(producer_of(inputs_of(node)[0]))[0]
            node.outputs[0].replace_all_uses_with(unclipped)
    RemoveUnusedNodesPass()(model)
    return ir.serde.serialize_model(model)
