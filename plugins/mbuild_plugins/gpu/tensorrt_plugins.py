"""Wraps each op as a TensorRT IPluginV3, whose `enqueue` submits the op's stored launches.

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

from mbuild_plugins.schema import Schema
from mbuild_plugins.schemas import DOMAIN, EXPERTS, SCHEMAS, VERSION

FIELD = "node"


@dataclass(frozen=True)
class PluginConfig:
    """All that a plugin knows of its node. It is the plugin's one field, as JSON."""

    op: str
    """The op's name among the target's stored launches."""
    cache_slot: dict[str, int]
    """The layer's group and slot in the KV cache, if the op uses that."""
    width: int
    """The width of the op's output."""
    float32: bool
    """Whether the output is float32, as logits and embeddings are. Otherwise it is BF16."""
    workspace: int

    def to_json(self) -> str:
        return json.dumps(asdict(self))


Binding = Callable[[str, int, dict[str, int], int], None]
"""Runs an op in the plugin's engine, given its name, its rows, its symbols' values and a stream."""
_binding: ContextVar[Binding | None] = ContextVar("binding", default=None)


@contextmanager
def bound_to(binding: Binding) -> Iterator[None]:
    """Binds the plugins that are made inside the block to one engine, as creators are global."""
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
            config = PluginConfig(**json.loads(text.rstrip(b"\0")))
            return plugin(SCHEMAS[self.name], config, _binding.get())

    creators = {op: Creator(op) for op in SCHEMAS}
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
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, schema: Schema, config: PluginConfig, binding: Binding | None) -> None:
            for base in bases:
                base.__init__(self)
            self.schema, self.config, self.binding = schema, config, binding
            # The output has a row for each token of an embedding, or each row of the first input.
            self.rows_input = schema.inputs.index("tokens") if "tokens" in schema.step else 0
            self.plugin_name, self.plugin_namespace = schema.name, DOMAIN
            self.plugin_version, self.num_outputs = str(VERSION), len(schema.outputs)

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.schema, self.config, self.binding)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            self.fields = node_fields(trt, self.config.to_json())  # TensorRT only borrows them
            return self.fields

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [trt.DataType.FLOAT if self.config.float32 else trt.DataType.BF16]

        def get_output_shapes(self, inputs: list[Any], _: list[Any], builder: Any) -> list[Any]:
            shape = trt.DimsExprs(2)
            shape[0], shape[1] = inputs[self.rows_input][0], builder.constant(self.config.width)
            return [shape]

        def supports_format_combination(self, position: int, tensors: list[Any], _: int) -> bool:
            # The network is strongly typed, so only the layout is open.
            return bool(tensors[position].desc.format == trt.TensorFormat.LINEAR)

        def get_workspace_size(self, inputs: list[Any], outputs: list[Any]) -> int:
            return self.config.workspace

        def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Launches are looked up by the shapes that `enqueue` is given."""

        on_shape_change = configure_plugin

        def set_tactic(self, tactic: int) -> None:
            """The engine chooses the tactic, so TensorRT sees just one."""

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
            # In a plan, experts also get the offsets, by which they tell tokens from padding.
            offsets = ["sequence_offsets"] if self.schema.name in EXPERTS else []
            names = (*self.schema.inputs, *offsets, *self.schema.outputs)
            values = dict(zip(names, [*inputs, *outputs], strict=True))
            values |= self.config.cache_slot | {"workspace": workspace}
            if "sequence_offsets" in names:
                values["sequences"] = input_desc[names.index("sequence_offsets")].dims[0] - 1
            self.binding(self.config.op, input_desc[self.rows_input].dims[0], values, stream)

    return Plugin
