"""Tensor parallelism as a pass over the plugin graph. Every rank runs the graph that it makes.

Attention and SwiGLU treat each head or channel alone. So the GEMM before one of them is column
parallel (split by its outputs), and the GEMM after it is row parallel (split by its inputs). An
all-reduce then sums that GEMM's partial results. Each expert is split as a dense MLP is.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from mbuild.graph.nodes import inputs_of, plugin_node, producer_of, shape_of
from mbuild.models.declared import declared_modules, declared_weights
from mbuild.models.linear import LatentUp, Linear, gemms_of
from mbuild_plugins import panels, schemas
from mbuild_plugins.weight_formats.base import Axis
from mbuild_runtime.errors import InputError
from mbuild_runtime.format.spec import DecoderSpec

_Stack = list[tuple[int, int]]
"""For each stacked projection, its number of heads or channels, and the size of one."""


@dataclass(frozen=True)
class Split:
    """How one weight tensor is divided among the ranks."""

    axis: int
    stack: _Stack
    group_size: int = 1
    """How many of the layer's inputs share one element along the axis."""

    def ranges(self, rank: int, ranks: int) -> Iterator[range]:
        """With fewer KV heads than ranks, neighbouring ranks each keep a copy of one."""
        start = 0
        for count, size in self.stack:
            first = start + rank * count // ranks * size
            end = first + max(count // ranks, 1) * size
            yield range(first // self.group_size, end // self.group_size)
            start += count * size


@dataclass(frozen=True)
class _ParallelBlock:
    """An attention or a SwiGLU, with the nodes around it that are split with it."""

    column_nodes: list[ir.Node]
    """The GEMMs of its projections, and any Concats that join them, in the order that they run."""
    bias: ir.Node | None
    middle: ir.Node
    row_gemm: ir.Node


def degrees(spec: DecoderSpec) -> list[int]:
    """Returns the values of `--tp` that divide the model."""
    return [
        ranks
        for ranks in range(1, spec.heads + 1)
        if _divides_heads_and_channels(spec, ranks) and _cut_group(spec, ranks) is None
    ]


def _row_inputs(spec: DecoderSpec) -> dict[str, int]:
    """Returns the number of inputs of each row-parallel layer that the model has."""
    sizes = {"out": spec.heads * spec.value_dim, "down": spec.mlp_size}
    if experts := spec.experts:
        sizes |= {"experts_down": experts.size, "shared_down": experts.shared_size}
    present = {name for layer in set(spec.layers) for name in layer.weight_formats}
    return {name: size for name, size in sizes.items() if name in present}


def _divides_heads_and_channels(spec: DecoderSpec, ranks: int) -> bool:
    whole_kv_heads = spec.kv_heads % ranks == 0 or ranks % spec.kv_heads == 0
    whole_panels = spec.experts is None or spec.experts.size % (ranks * panels.WIDTH) == 0
    sizes = spec.heads, *_row_inputs(spec).values()
    return whole_kv_heads and whole_panels and all(size % ranks == 0 for size in sizes)


def _cut_group(spec: DecoderSpec, ranks: int) -> str | None:
    """Describes the first row-parallel layer in which two ranks would share a group of inputs."""
    row_inputs = _row_inputs(spec)
    for n, layer in enumerate(spec.layers if ranks > 1 else ()):
        for name, inputs in row_inputs.items():
            [gemm] = gemms_of(layer.weight_formats.get(name, "bf16"), projections=1)
            if inputs // ranks % (group := gemm.format.input_multiple):
                return (
                    f"each rank would take {inputs // ranks:,} of the {inputs:,} inputs of "
                    f"layers.{n}.{name}, which {gemm.format_name} stores in groups of {group}"
                )
    return None


def check_degree(spec: DecoderSpec) -> None:
    if spec.tp in (working := degrees(spec)):
        return
    listed = ", ".join(map(str, working))
    if spec.tp > 0 and _divides_heads_and_channels(spec, spec.tp):
        raise InputError(
            f"--tp {spec.tp} would cut a group of quantized weights in two: "
            f"{_cut_group(spec, spec.tp)}. These values work: {listed}"
        )
    parts = [f"{spec.heads} heads", *([] if spec.latent else [f"{spec.kv_heads} KV heads"])]
    parts += [f"{spec.mlp_size} MLP channels"] if "down" in _row_inputs(spec) else []
    if spec.experts:
        parts.append(f"{spec.experts.size} channels of an expert, in multiples of {panels.WIDTH}")
    raise InputError(
        f"--tp {spec.tp} does not divide this model's {', '.join(parts[:-1])} and {parts[-1]}. "
        f"These do: {listed}"
    )


def weight_splits(spec: DecoderSpec) -> dict[str, Split]:
    """Returns how each split weight is divided."""
    splits: dict[str, Split] = {}
    for module, linear in declared_modules(spec).items() if spec.tp > 1 else ():
        if not module.startswith("layers.") or not isinstance(linear, Linear):
            continue
        if isinstance(linear, LatentUp):
            for name, weight in linear.named_buffers():
                splits[f"{module}.{name}"] = Split(0, [(spec.heads, len(weight) // spec.heads)])
        elif divided := _division(spec, module.rpartition(".")[2], linear):
            splits |= {f"{module}.{name}": each for name, each in _splits(linear, *divided)}
    return splits


def _division(spec: DecoderSpec, name: str, linear: Linear) -> tuple[Axis, _Stack] | None:
    """Returns the axis along which a layer's module is split, and what lies along that axis."""
    queries, keys = (spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim)
    match name:
        case "qkv":
            return "outputs", [queries, keys, keys]
        case "q_up":
            return "outputs", [queries]
        case "gate_up" | "shared_gate_up" | "experts_gate_up":
            return "outputs", [(channels, 1) for channels in linear.outputs]
        case "out" | "down" | "shared_down" | "experts_down":
            return "inputs", [(linear.inputs, 1)]
    return None


def _splits(linear: Linear, axis: Axis, stack: _Stack) -> Iterator[tuple[str, Split]]:
    """Yields each tensor that has this axis, by its name in the layer."""
    for gemm in linear.gemms:
        for role, tensor in gemm.format.tensors.items():
            if axis in tensor.axes:
                group_size = tensor.group_size if axis == "inputs" else 1
                split = Split(tensor.axes.index(axis), stack[gemm.projections], group_size)
                yield gemm.tensor_names[role], split
    if linear.bias is not None:
        yield "bias", Split(0, stack)


def shard(graph: ir.Graph, spec: DecoderSpec) -> None:
    """Changes the graph in place into the one that each rank runs."""
    if spec.tp == 1:
        return
    one_rank = spec.one_rank()
    weights = declared_weights(one_rank)
    for value in graph.inputs:
        if value.name in weights:
            value.shape = ir.Shape(weights[value.name].shape)

    partial_results = []
    for block in _parallel_blocks(graph, spec):
        for node in block.column_nodes:
            if node.op_type == schemas.CONCAT.name:
                _set_width(node.outputs[0], sum(shape_of(each)[1] for each in inputs_of(node)))
            else:
                _set_width(node.outputs[0], shape_of(inputs_of(node)[1])[0])
        if block.bias:
            _set_width(block.bias.outputs[0], shape_of(inputs_of(block.bias)[0])[1])
        _set_width(block.middle.outputs[0], shape_of(block.middle.outputs[0])[1] // spec.tp)
        for name in block.middle.attributes.keys() & {"heads", "kv_heads"}:
            block.middle.attributes[name] = ir.AttrInt64(name, getattr(one_rank, name))
        partial_results.append(block.row_gemm)
    for node in graph:
        if one_rank.experts and node.op_type in schemas.EXPERTS:
            node.attributes["expert_size"] = ir.AttrInt64("expert_size", one_rank.experts.size)
            partial_results.append(node)
    for node in dict.fromkeys(map(_with_shared_expert, partial_results)):
        _add_all_reduce(graph, node)


def _parallel_blocks(graph: ir.Graph, spec: DecoderSpec) -> list[_ParallelBlock]:
    blocks = []
    for node in graph:
        if node.op_type not in (*schemas.PAGED_ATTENTIONS, schemas.GLUS[spec.activation].name):
            continue
        last, bias = producer_of(inputs_of(node)[0]), None
        if last.op_type == schemas.BIAS_ADD.name:
            last, bias = producer_of(inputs_of(last)[0]), last
        [row_gemm] = node.outputs[0].consumers()
        blocks.append(_ParallelBlock(_with_joined(last), bias, node, row_gemm))
    return blocks


def _with_shared_expert(node: ir.Node) -> ir.Node:
    """The routed and the shared experts are added first, so that one all-reduce sums both."""
    [reader] = node.outputs[0].consumers()
    return reader if reader.op_type == schemas.RESIDUAL_ADD.name else node


def _with_joined(node: ir.Node) -> list[ir.Node]:
    """Returns a GEMM alone, or a Concat after all of the nodes whose results it joins."""
    joined = inputs_of(node) if node.op_type == schemas.CONCAT.name else []
    return [*(each for value in joined for each in _with_joined(producer_of(value))), node]


def _set_width(activation: ir.Value, width: int) -> None:
    activation.shape = ir.Shape([shape_of(activation)[0], width])


def _add_all_reduce(graph: ir.Graph, node: ir.Node) -> None:
    [partial] = node.outputs
    total = ir.val(partial.name, partial.dtype, partial.shape)
    partial.name = f"{total.name}.partial"
    partial.replace_all_uses_with(total)
    graph.insert_after(
        node, plugin_node(schemas.ALL_REDUCE, [partial], [total], f"{node.name}.sum")
    )
