"""An IPluginV3 for each plugin op. Each one's `enqueue` submits what the op's launcher returns.

Full TensorRT and TensorRT-RTX share an API but no classes, so these are made for a given module.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import numpy as np

from mbuild_plugins.gpu.launch import Arena, Array, Call, Launch, Setup
from mbuild_plugins.gpu.launchers import LAUNCHERS
from mbuild_plugins.schemas import DOMAIN, SCHEMAS, VERSION, Schema

FIELD = "node"
_ONE_A_ROW = ("tokens", "positions", "sample_rows")
"""Step arrays with an entry for each row that their op writes."""
_DTYPES = {"F8_E4M3": "FP8", "BF16": "BF16", "F32": "FLOAT"}


@dataclass(frozen=True)
class Node:
    """All that a plugin knows of its node. It is the plugin's one field, as JSON."""

    attributes: dict[str, float]
    inputs: list[str]
    """Their dtypes."""
    outputs: list[tuple[str, int]]
    """Their dtypes and widths."""
    workspace: int

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Binding:
    """The engine that a plugin runs in. `submit` takes a launch and a stream."""

    setup: Setup
    submit: Callable[[Launch, int], None]


_binding: ContextVar[Binding | None] = ContextVar("binding", default=None)


@contextmanager
def bound_to(binding: Binding) -> Iterator[None]:
    """For the plugins made inside the block. Creators are global, and engines are not."""
    token = _binding.set(binding)
    try:
        yield
    finally:
        _binding.reset(token)


@cache
def register_plugins(trt: Any) -> dict[str, Any]:
    """Returns each op's creator. The registry does not keep them alive, so the cache does."""
    plugin = _plugin_class(trt)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, op: str) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = op, DOMAIN, str(VERSION)
            self.field_names = node_fields(trt, "")

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            [text] = [field.data.tobytes() for field in fields if field.name == FIELD]
            node = Node(**json.loads(text.rstrip(b"\0")))
            return plugin(SCHEMAS[self.name], node, _binding.get())

    creators = {op: Creator(op) for op in LAUNCHERS}
    for creator in creators.values():
        trt.get_plugin_registry().register_creator(creator, DOMAIN)
    return creators


def node_fields(trt: Any, text: str) -> Any:
    return trt.PluginFieldCollection([_lasting_field(trt, text)[0]])


@cache
def _lasting_field(trt: Any, text: str) -> tuple[Any, Any]:
    """A collection only borrows its field, and a field its data, so the cache keeps both."""
    data = np.frombuffer(text.encode(), np.int8)
    return trt.PluginField(FIELD, data, trt.PluginFieldType.CHAR), data


def _plugin_class(trt: Any) -> Any:
    def trt_type(dtype: str) -> Any:
        return getattr(trt.DataType, _DTYPES[dtype])

    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, schema: Schema, node: Node, binding: Binding | None) -> None:
            for base in bases:
                base.__init__(self)
            self.schema, self.node, self.binding = schema, node, binding
            self.dtypes = [*node.inputs, *(dtype for dtype, _ in node.outputs)]
            self.plugin_name, self.plugin_namespace = schema.name, DOMAIN
            self.plugin_version, self.num_outputs = str(VERSION), len(schema.outputs)

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.schema, self.node, self.binding)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            self.fields = node_fields(trt, self.node.to_json())  # TensorRT only borrows them
            return self.fields

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [trt_type(dtype) for dtype, _ in self.node.outputs]

        def get_output_shapes(self, inputs: list[Any], _: list[Any], builder: Any) -> list[Any]:
            names = self.schema.inputs
            rows = inputs[next((i for i, name in enumerate(names) if name in _ONE_A_ROW), 0)][0]
            if patches := self.node.attributes.get("patches"):
                divisor = builder.constant(int(patches))
                rows = builder.operation(trt.DimensionOperation.FLOOR_DIV, rows, divisor)
            shapes = [trt.DimsExprs(2) for _ in self.node.outputs]
            for shape, (_dtype, width) in zip(shapes, self.node.outputs, strict=True):
                shape[0], shape[1] = rows, builder.constant(width)
            return shapes

        def supports_format_combination(self, position: int, tensors: list[Any], _: int) -> bool:
            # The network is strongly typed, so only the layout is open.
            return bool(tensors[position].desc.format == trt.TensorFormat.LINEAR)

        def get_workspace_size(self, inputs: list[Any], outputs: list[Any]) -> int:
            return self.node.workspace

        def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Launches are made from the shapes that `enqueue` is given."""

        on_shape_change = configure_plugin

        def set_tactic(self, tactic: int) -> None:
            """The SKU's tiles are fixed, so there is one tactic."""

        def enqueue(
            self,
            input_desc: list[Any],
            output_desc: list[Any],
            inputs: list[int],
            outputs: list[int],
            workspace: int,
            stream: int,
        ) -> None:
            assert self.binding is not None, "the plan was loaded outside an engine"
            names = (*self.schema.inputs, *self.schema.outputs)
            tensors = zip(
                [*inputs, *outputs], self.dtypes, [*input_desc, *output_desc], strict=True
            )
            arrays = [Array(address, dtype, tuple(desc.dims)) for address, dtype, desc in tensors]
            named = dict(zip(names, arrays, strict=True))
            call = Call(self.binding.setup, named, self.node.attributes, Arena(workspace))
            for launch in LAUNCHERS[self.schema.name](call):
                self.binding.submit(launch, stream)

    return Plugin
