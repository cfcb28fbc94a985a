"""Tensor parallelism as a pass over the plugin graph. Every rank runs the graph that it makes.

Attention and SwiGLU treat each head or channel alone. So the GEMM before one is split by its
outputs and the GEMM after it by its inputs, whose partial results an all-reduce then sums.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from mbuild_plugins import schemas
from mbuild_runtime.errors import InputError
from mbuild_runtime.format.spec import DecoderSpec


@dataclass(frozen=True)
class Split:
    axis: int
    parts: list[tuple[int, int]]
    """What is stacked along it: each part's count of heads or channels, and their size."""

    def ranges(self, rank: int, ranks: int) -> Iterator[range]:
        """Where there are fewer KV heads than ranks, neighbours each keep a copy of one."""
        start = 0
        for count, size in self.parts:
            first = start + rank * count // ranks * size
            yield range(first, first + max(count // ranks, 1) * size)
            start += count * size

    def size(self, ranks: int) -> int:
        return sum(map(len, self.ranges(0, ranks)))


@dataclass(frozen=True)
class _Region:
    before: list[onnx.NodeProto]
    middle: onnx.NodeProto
    after: onnx.NodeProto
    outputs: Split
    inputs: Split


def degrees(spec: DecoderSpec) -> list[int]:
    return [
        n
        for n in range(1, spec.heads + 1)
        if spec.heads % n == spec.mlp_size % n == 0 and 0 in (spec.kv_heads % n, n % spec.kv_heads)
    ]


def check_degree(spec: DecoderSpec) -> None:
    if spec.tp not in degrees(spec):
        raise InputError(
            f"--tp {spec.tp} does not divide this model's {spec.heads} heads, {spec.kv_heads} KV "
            f"heads and {spec.mlp_size} MLP channels. "
            f"These do: {', '.join(map(str, degrees(spec)))}"
        )


def weight_splits(graph: onnx.GraphProto, spec: DecoderSpec) -> dict[str, Split]:
    """Of the graph before or after `shard`. Every rank has the other weights whole."""
    splits = {}
    for region in _regions(graph, spec) if spec.tp > 1 else ():
        splits[region.after.input[1]] = region.inputs
        for node in region.before:
            named = zip(schemas.SCHEMAS[node.op_type].weights, node.input[1:], strict=True)
            splits |= {weight: region.outputs for role, weight in named if role != "input_scale"}
    return splits


def shard(model: onnx.ModelProto, spec: DecoderSpec) -> None:
    graph, ranks = model.graph, spec.tp
    values = {value.name: value for value in (*graph.input, *graph.value_info)}

    def resize(name: str, axis: int, split: Split) -> None:
        values[name].type.tensor_type.shape.dim[axis].dim_value = split.size(ranks)

    for name, split in weight_splits(graph, spec).items():
        resize(name, split.axis, split)
    for region in list(_regions(graph, spec)) if ranks > 1 else ():
        for node in region.before:
            resize(node.output[0], 1, region.outputs)
        resize(region.middle.output[0], 1, region.inputs)
        for attribute in region.middle.attribute:
            if attribute.name in ("heads", "kv_heads"):
                attribute.i = max(attribute.i // ranks, 1)

        [total] = region.after.output
        partial = region.after.output[0] = f"{total}.partial"
        graph.value_info.append(onnx.helper.make_value_info(partial, values[total].type))
        name = f"{region.after.name}.sum"
        reduce = onnx.helper.make_node(
            schemas.ALL_REDUCE.name, [partial], [total], name, domain=schemas.DOMAIN
        )
        graph.node.insert(1 + [node.output[0] for node in graph.node].index(partial), reduce)


def _regions(graph: onnx.GraphProto, spec: DecoderSpec) -> Iterator[_Region]:
    writers = {node.output[0]: node for node in graph.node}
    readers = {node.input[0]: node for node in graph.node}
    queries, keys, channels = (
        (spec.heads, spec.head_dim),
        (spec.kv_heads, spec.head_dim),
        (spec.mlp_size, 1),
    )
    stacks = {
        schemas.PAGED_WINDOW_ATTENTION.name: [queries, keys, keys],
        schemas.SWIGLU.name: [channels, channels],
    }
    for node in graph.node:
        if parts := stacks.get(node.op_type):
            before = [writers[node.input[0]]]
            if before[0].op_type == schemas.BIAS_ADD.name:
                before.append(writers[before[0].input[0]])
            yield _Region(
                before, node, readers[node.output[0]], Split(0, parts), Split(1, parts[:1])
            )
