"""Caches ONNX exports. Each takes seconds, and most miniatures have modules in common."""

import copy
import functools
import hashlib
import os

import onnx

from mbuild.graph import trace


def remember_exports(folder):
    """Keeps the exports in `folder`, which the workers of one test run share."""
    export = trace.export_module

    def remembered(module, *positional, **named):
        settings = [
            (name, type(each), {k: v for k, v in vars(each).items() if not k.startswith("_")})
            for name, each in module.named_modules()
        ]
        # A meta tensor prints as its shape and type.
        key = repr((settings, list(module.named_buffers()), positional, named))
        path = folder / hashlib.sha256(key.encode()).hexdigest()
        if not path.exists():
            _build_the_op_registry_once()
            unfinished = path.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(export(module, *positional, **named).SerializeToString())
            unfinished.replace(path)
        return onnx.load_from_string(path.read_bytes())

    trace.export_module = remembered


@functools.cache
def _build_the_op_registry_once():
    """torch builds its table of ONNX translations again for every export, which is slow."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = functools.cache(ONNXRegistry.from_torchlib)

    def from_torchlib(*positional, **named):
        registry = copy.copy(build(*positional, **named))  # an export may add its own translations
        registry.functions = {op: list(each) for op, each in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(from_torchlib)
