"""At Small 3.1's shapes, every op has enough tasks for a host of 64 cores."""

import numpy as np
import pytest

from mbuild_plugins import panels
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime import _core

THREADS = 64
HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 5120, 32768, 32, 8, 128, 131072
QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM
PAGES = 257


@pytest.fixture
def core():
    """Tasks are cut by code that all instruction sets share, so the fastest stands for them."""
    kernels = _core.available_kernels()[0]
    return _core.CpuExecutor(kernels, THREADS, PAGES, 1, KV_HEADS, HEAD_DIM, False, [0], VOCABULARY)


def zeros(weight_format, outputs, inputs):
    """Returns a weight's stored tensors, whose untouched pages take no memory."""

    def stored(tensor):
        shape = tensor.shape([outputs], inputs)
        shape = panels.packed_shape(*shape, tensor.layout) if tensor.layout else shape
        return np.zeros(np.prod(shape) * to_torch(tensor.dtype).itemsize, np.uint8)

    return [stored(tensor) for tensor in weight_format.tensors.values()]


def tasks_of(core, op, rows, widths, weights=(), /, **attributes):
    core.call(op, [np.zeros((rows, width), np.float32) for width in widths], weights, attributes)
    return core.take_most_tasks()


@pytest.mark.parametrize("name", ["bf16", "int4_g32_u8_asym"])
def test_gemms(core, name):
    """The number of inputs changes a task's size, but never gives fewer tasks than one row has."""
    weight_format = WEIGHT_FORMATS[name]

    def tasks(rows, outputs, inputs, **attributes):
        weights = zeros(weight_format, outputs * (1 + len(attributes)), inputs)
        attributes |= weight_format.attributes
        # Short rows, so that rounding them is not what gives the most tasks.
        assert rows * inputs < 8192 * THREADS
        return tasks_of(core, weight_format.op_name, rows, [inputs, outputs], weights, **attributes)

    for rows, inputs in ((1, 64), (16, 64), (512, 896)):
        assert tasks(rows, QKV, inputs) >= THREADS
        assert tasks(rows, HIDDEN, inputs) >= THREADS
    assert tasks(1, MLP, 64, gated=1) >= THREADS
    assert tasks(1, VOCABULARY, 64) >= THREADS
    assert tasks(512, 1024, 896) >= THREADS  # the image encoder's narrowest


def test_row_ops_in_prefill(core):
    """In decode, such an op is a few microseconds of work, which one thread should keep."""
    norm, epsilon = [np.zeros(4 * HIDDEN, np.uint8)], {"epsilon": 1e-5}
    assert tasks_of(core, "RmsNorm", 512, [HIDDEN] * 2, norm, **epsilon) >= THREADS
    assert tasks_of(core, "AddRmsNorm", 512, [HIDDEN] * 4, norm, **epsilon) >= THREADS
    assert tasks_of(core, "ResidualAdd", 512, [1024] * 3) >= THREADS
    assert tasks_of(core, "GeGlu", 512, [8192, 4096]) >= THREADS


def test_image_attention(core):
    part = {"heads": 1, "head": 0, "first_row": 0, "rows": 1008}
    # 1,008 patches make 63 pages, so that laying out the keys is not what gives the most tasks.
    assert tasks_of(core, "ImageAttention", 1008, [3 * 64, 64, 64], **part) >= THREADS


@pytest.mark.parametrize(("behind", "rows"), [(4096, 1), (0, 128)])
def test_attention_of_a_lone_stream(core, behind, rows):
    for width in (QKV, HEAD_DIM, HEADS * HEAD_DIM):
        core.add_buffer(width, False)
    shape = {"heads": HEADS, "kv_heads": KV_HEADS, "window": 0, "group": 0, "slot": 0}
    scaling = {"query_scale_beta": 0, "query_scale_length": 1}
    core.append("PagedWindowAttention", [0, 1, 2], [], shape | scaling)
    scheduler = _core.Scheduler(PAGES, [0], 4096, 1, False)
    scheduler.add(0, [0] * (behind + rows), behind + rows + 1)
    if behind:
        scheduler.plan()
        scheduler.commit([[]])
    step = scheduler.plan()
    assert len(step.tokens) == rows
    core.run(step)
    assert core.take_most_tasks() >= THREADS
