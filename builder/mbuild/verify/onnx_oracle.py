"""Runs the standard graph under ONNX Runtime in float32, with one part's weights at a time.

The graph takes dequantized weights, so it shares no GEMM with the engine. It rounds activations to
FP8 or int8 where the engine's kernels do. A layer's experts run apart from it, one at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.graph.functions import add_function_bodies
from mbuild.graph.nodes import inputs_of, name_of, remove_unused_inputs, shape_of
from mbuild.graph.trace import Part, trace_expert, trace_parts
from mbuild.models.declared import declared_modules
from mbuild.models.linear import IN_STANDARD_OPS, LatentUp, Linear, holds_experts
from mbuild.verify.dequantize import dequantize, dequantize_expert, read_module
from mbuild.verify.engine_run import Activations
from mbuild.verify.routing import Routing
from mbuild_plugins import reference
from mbuild_plugins.schemas import EXPERTS
from mbuild_runtime.utils.arrays import Floats

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


class OnnxOracle:
    def __init__(self, checkpoint: Checkpoint, run: Activations) -> None:
        """Of the engine's run, it uses only how the activations were rounded."""
        self._checkpoint, self._int8_blocks = checkpoint, run.int8_blocks
        self._modules = declared_modules(checkpoint.spec)
        self._sessions: dict[object, Any] = {}
        self._experts: dict[str, Part] = {}

        def traced_format(module: str) -> str:
            stored = checkpoint.spec.format_of(module)
            return stored if run.w8a8 and stored in IN_STANDARD_OPS else "bf16"

        self._spec = checkpoint.spec.with_formats(traced_format)

    def decoder_parts(self) -> list[Part]:
        return trace_parts(self._spec, retyping=False)

    def load(
        self, part: Part, step: dict[str, Any], expert: int | None = None
    ) -> Callable[..., list[Floats]]:
        """Returns the part as a function of those of its inputs that are not in `step`.

        A layer with experts leaves them out, and also returns their input and its router's logits.
        """
        session = self._session(part)
        fixed = {v.name: step[v.name] for v in part.model.graph.input if v.name in step}
        wanted = {part.names[v.name]: v.name for v in part.model.graph.input if v.name not in step}
        for module in dict.fromkeys(map(_module_of, wanted)):
            if expert is not None or not holds_experts(module):
                weights = self._weights(module, expert)
                fixed |= {wanted[name]: _ort_value(each) for name, each in weights.items()}
        return lambda **inputs: list(session.run(None, fixed | inputs))

    def add_experts(self, layer: int, routing: Routing, *runs: list[Floats]) -> list[Floats]:
        """Completes a layer's run on the engine's input, and another on the oracle's own.

        Only the first is judged. The second has drifted, and takes all of the engine's choices.
        """
        experts = self._spec.experts
        assert experts is not None
        hidden, x, logits = (
            torch.from_numpy(np.concatenate(each)) for each in zip(*runs, strict=True)
        )
        choices = routing.follow(layer, logits.chunk(2)[0]), routing.engines_choices[layer]
        if (stored := self._spec.layers[layer].experts_down) not in self._experts:
            self._experts[stored] = trace_expert(self._spec.hidden_size, experts.size, stored)
        part = self._experts[stored]
        part = replace(part, names={name: f"layers.{layer}.{name}" for name in part.names})

        def run(expert: int, rows: torch.Tensor) -> torch.Tensor:
            [output] = self.load(part, {"x": rows.numpy()}, expert)()
            return torch.from_numpy(output)

        hidden += reference.mix(x, logits, torch.cat(choices), run) * experts.routed_scale
        return [each.numpy() for each in hidden.chunk(2)]

    def _weights(self, module: str, expert: int | None) -> dict[str, torch.Tensor]:
        linear = self._modules.get(module)
        if not isinstance(linear, Linear) or self._spec.format_of(module) != "bf16":
            return read_module(self._checkpoint, module, expert)
        if expert is not None:
            return {f"{module}.weight": dequantize_expert(self._checkpoint, module, linear, expert)}
        tensors = read_module(self._checkpoint, module)
        if isinstance(linear, LatentUp):
            return {name: each.float() for name, each in tensors.items()}
        bias = {name: each for name, each in tensors.items() if name.endswith(".bias")}
        return {f"{module}.weight": dequantize(module, linear, tensors)} | bias

    def _session(self, part: Part) -> Any:
        blocks = {
            own: size
            for own, name in part.names.items()
            if own.endswith(".weight") and (size := self._int8_blocks.get(_module_of(name)))
        }
        if (key := (id(part.model), *blocks.items())) not in self._sessions:
            model = ir.serde.deserialize_model(part.model)
            _cut_out_experts(model.graph)
            for weight in model.graph.inputs:
                if size := blocks.get(name_of(weight)):
                    _round_inputs_of(weight, size)
                if weight.dtype == ir.DataType.BFLOAT16:
                    _widen(weight)
            add_function_bodies(model)
            self._sessions[key] = _open_session(model)
        return self._sessions[key]


def _module_of(weight: str) -> str:
    return weight if weight.endswith("frequencies") else weight.rpartition(".")[0]


def _cut_out_experts(graph: ir.Graph) -> None:
    """Puts zeros in the place of the experts' sum, and makes their two activations outputs."""
    for node in [node for node in graph if node.op_type in EXPERTS]:
        x, router_logits, *_ = inputs_of(node)
        zeros = ir.node("Sub", [x, x])
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [zeros], node.outputs, zeros.outputs
        )
        graph.outputs.extend([x, router_logits])
        remove_unused_inputs(graph)


def _widen(value: ir.Value) -> None:
    """Makes a BF16 value float32, and also those that are gathered from it."""
    value.dtype = ir.DataType.FLOAT
    for node in value.consumers():
        if node.outputs[0].dtype == ir.DataType.BFLOAT16:
            _widen(node.outputs[0])


def _round_inputs_of(weight: ir.Value, block: int) -> None:
    """Rounds what a BF16 weight multiplies to int8, in blocks along each row."""
    [cast] = weight.consumers()
    if cast.op_type != "Cast":  # an embedding multiplies nothing
        return
    [gemm] = cast.outputs[0].consumers()
    width, tape = shape_of(weight)[1], ir.tape.Tape()

    def constant(value: float | list[int]) -> ir.Value:
        kind = "value_ints" if isinstance(value, list) else "value_float"
        return tape.op("Constant", [], {kind: value})

    padded = tape.op("Pad", [inputs_of(gemm)[0], constant([0, 0, 0, -width % block])])
    blocks = tape.op("Reshape", [padded, constant([0, -1, block])])
    largest = tape.op("ReduceMax", [tape.op("Abs", [blocks]), constant([2])])
    scale = tape.op("Div", [tape.op("Max", [largest, constant(1e-30)]), constant(127.0)])
    rounded = tape.op("Mul", [tape.op("Round", [tape.op("Div", [blocks, scale])]), scale])
    rows = tape.op("Reshape", [rounded, constant([0, -1])])
    x = tape.op("Slice", [rows, constant([0]), constant([width]), constant([1])])
    gemm.prepend(tape.nodes)
    gemm.replace_input_with(0, x)


def _open_session(model: ir.Model) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.enable_cpu_mem_arena = False  # an arena would keep the head's weights to the end
    providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
    serialized = ir.serde.serialize_model(model).SerializeToString()
    return onnxruntime.InferenceSession(serialized, options, providers=providers)


def _ort_value(weight: torch.Tensor) -> Any:
    if weight.dtype == torch.float32:
        return weight.numpy()
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        weight.view(torch.uint8).numpy(), int(ir.DataType.FLOAT8E4M3FN)
    )
