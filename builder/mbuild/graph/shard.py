"""Tensor parallelism as a pass over the plugin graph. Every rank runs the graph that it makes.

Attention and SwiGLU treat each head or channel alone. So the GEMM before one of them is column
parallel (split by its outputs), and the GEMM after it is row parallel (split by its inputs). An
all-reduce then sums that GEMM's partial results.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from mbuild.graph.nodes import inputs_of, name_of, plugin_node, producer_of, shape_of
from mbuild.models.declared import declared_gemms, declared_weights
from mbuild.models.linear import gemms_of
from mbuild_plugins import schemas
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
    stack: _Stack


def degrees(spec: DecoderSpec) -> list[int]:
    """Returns the values of `--tp` that divide the model."""
    return [
        ranks
        for ranks in range(1, spec.heads + 1)
        if _divides_heads_and_channels(spec, ranks) and _cut_group(spec, ranks) is None
    ]


def _divides_heads_and_channels(spec: DecoderSpec, ranks: int) -> bool:
    whole_kv_heads = spec.kv_heads % ranks == 0 or ranks % spec.kv_heads == 0
    return spec.heads % ranks == 0 and spec.mlp_size % ranks == 0 and whole_kv_heads


def _cut_group(spec: DecoderSpec, ranks: int) -> str | None:
    """Describes the first row-parallel layer in which two ranks would share a group of inputs."""
    row_inputs = {"out": spec.heads * spec.head_dim, "down": spec.mlp_size}
    for n, layer in enumerate(spec.layers if ranks > 1 else ()):
        for name, inputs in row_inputs.items():
            [gemm] = gemms_of(layer.weight_formats[name], projections=1)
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
    raise InputError(
        f"--tp {spec.tp} does not divide this model's {spec.heads} heads, {spec.kv_heads} KV "
        f"heads and {spec.mlp_size} MLP channels. These do: {listed}"
    )


def weight_splits(graph: ir.Graph, spec: DecoderSpec) -> dict[str, Split]:
    """Returns how each split weight is divided. The graph may be from before or after `shard`."""
    gemms = {
        f"{module}.{gemm.tensor_names['weight']}": (module, gemm)
        for module, _, gemm in declared_gemms(spec)
    }
    splits: dict[str, Split] = {}

    def split(node: ir.Node, axis: Axis, stack: _Stack) -> None:
        """Splits each tensor of the GEMM's weight format that has this axis."""
        module, gemm = gemms[name_of(inputs_of(node)[1])]
        for role, tensor in gemm.format.tensors.items():
            if axis in tensor.axes:
                group_size = tensor.group_size if axis == "inputs" else 1
                splits[f"{module}.{gemm.tensor_names[role]}"] = Split(
                    tensor.axes.index(axis), stack[gemm.projections], group_size
                )

    for block in _parallel_blocks(graph, spec):
        for node in block.column_nodes:
            if node.op_type != schemas.CONCAT.name:
                split(node, "outputs", block.stack)
        split(block.row_gemm, "inputs", block.stack)
        if block.bias:
            splits[name_of(inputs_of(block.bias)[1])] = Split(0, block.stack)
    return splits


def shard(graph: ir.Graph, spec: DecoderSpec) -> None:
    """Changes the graph in place into the one that each rank runs."""
    one_rank = spec.one_rank()
    weights = declared_weights(one_rank)
    for value in graph.inputs:
        if value.name in weights:
            value.shape = ir.Shape(weights[value.name].shape)

    for block in _parallel_blocks(graph, spec):
        widths = [max(count // spec.tp, 1) * size for count, size in block.stack]
        for node in block.column_nodes:
            if node.op_type == schemas.CONCAT.name:
                _set_width(node.outputs[0], sum(shape_of(each)[1] for each in inputs_of(node)))
            else:
                _set_width(node.outputs[0], shape_of(inputs_of(node)[1])[0])
        if block.bias:
            _set_width(block.bias.outputs[0], sum(widths))
        _set_width(block.middle.outputs[0], widths[0])
        for name in block.middle.attributes.keys() & {"heads", "kv_heads"}:
            block.middle.attributes[name] = ir.AttrInt64(name, getattr(one_rank, name))
        _add_all_reduce(graph, block.row_gemm)


def _parallel_blocks(graph: ir.Graph, spec: DecoderSpec) -> list[_ParallelBlock]:
    queries, keys = (spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim)
    stacks = {
        schemas.PAGED_WINDOW_ATTENTION.name: [queries, keys, keys],
        schemas.GLUS[spec.activation].name: [(spec.mlp_size, 1)] * 2,
    }
    blocks = []
    for node in graph:
        if spec.tp == 1 or node.op_type not in stacks:
            continue
        last, bias = producer_of(inputs_of(node)[0]), None
        if last.op_type == schemas.BIAS_ADD.name:
            last, bias = producer_of(inputs_of(last)[0]), last
        [row_gemm] = node.outputs[0].consumers()
        blocks.append(
            _ParallelBlock(_with_joined(last), bias, node, row_gemm, stacks[node.op_type])
        )
    return blocks


def _with_joined(node: ir.Node) -> list[ir.Node]:
    """Returns a GEMM alone, or a Concat after all of the nodes whose results it joins."""
    joined = inputs_of(node) if node.op_type == schemas.CONCAT.name else []
    return [*(each for value in joined for each in _with_joined(producer_of(value))), node]


def _set_width(activation: ir.Value, width: int) -> None:
    activation.shape = ir.Shape([shape_of(activation)[0], width])


def _add_all_reduce(graph: ir.Graph, gemm: ir.Node) -> None:
    [partial] = gemm.outputs
    total = ir.val(partial.name, partial.dtype, partial.shape)
    partial.name = f"{total.name}.partial"
    partial.replace_all_uses_with(total)
    graph.insert_after(
        gemm, plugin_node(schemas.ALL_REDUCE, [partial], [total], f"{gemm.name}.sum")
    )
