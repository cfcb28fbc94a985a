"""Runs single ops on the CPU kernels."""

import torch

from mbuild_plugins import panels
from mbuild_plugins.dtypes import to_torch
from mbuild_runtime import _core

VOCABULARY = 50


def as_bytes(tensor):
    stored = panels.pack(tensor) if tensor.ndim == 2 else tensor
    return stored.contiguous().flatten().view(torch.uint8).numpy()


class OneOp:
    """A program that yields for each input, and then runs one op."""

    def __init__(self, kernels, op, inputs, outputs, weights=(), threads=2, cache=(), **attributes):
        cache = {"pages": 256, "kv_heads": 1, "head_dim": 16, "fp8": False, "windows": [0]} | dict(
            cache
        )
        self.core = _core.CpuExecutor(kernels, threads, layers=1, vocabulary=VOCABULARY, **cache)
        self.buffers = range(len(inputs) + len(outputs))
        for number, width in enumerate([*inputs, *outputs]):
            self.core.add_buffer(width, op == "GatherRows" and number == 1)
        for number in range(len(inputs)):
            self.core.append("Yield", [number], [], {})
        self.core.append(op, self.buffers, list(map(as_bytes, weights)), attributes)

    def __call__(self, step, *inputs):
        buffer = self.core.run(step)
        for values in inputs:
            self.core.buffer(buffer)[:] = values
            buffer = self.core.resume()
        return [torch.tensor(self.core.buffer(n)) for n in self.buffers[len(inputs) :]]


def step_of(*lengths):
    scheduler = _core.Scheduler(256, [0], 4096, 16, False)
    for request, length in enumerate(lengths):
        scheduler.add(request, [(7 * i + request) % VOCABULARY for i in range(length)], length + 1)
    return scheduler.plan()


def random_tensors(weight_format, outputs, inputs):
    random, tensors = torch.Generator().manual_seed(outputs + inputs), {}
    for name, declared in weight_format.tensors.items():
        shape = declared.shape([outputs], inputs)
        if declared.dtype == "U8":
            tensors[name] = torch.randint(256, shape, generator=random, dtype=torch.uint8)
        else:  # from subnormal in FP8, to large, with either sign
            values = torch.randn(shape, generator=random) ** 3
            tensors[name] = values.to(to_torch(declared.dtype))
    return tensors


def as_stored(weight_format, tensors):
    layouts = weight_format.gemm.in_panels
    stored = (
        panels.pack(t, layouts[name]) if name in layouts else t for name, t in tensors.items()
    )
    return [each.flatten().view(torch.uint8).numpy() for each in stored]


def multiply(kernels, weight_format, tensors, x, threads=2, **attributes):
    core = _core.CpuExecutor(kernels, threads, 1, 1, 1, 16, False, [0], VOCABULARY)
    out = torch.full((len(x), len(tensors["weight"]) // (1 + ("gated" in attributes))), torch.nan)
    weights, attributes = as_stored(weight_format, tensors), weight_format.attributes | attributes
    core.call(weight_format.op_name, [x.numpy(), out.numpy()], weights, attributes)
    return out
