"""The CPU kernels of the grouped weight formats, in each instruction set."""

import pytest
import torch
from torch.nn import functional

from mbuild_plugins import reference
from mbuild_plugins.schemas import IMAGE_TOKEN
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime import _core
from support.cpu_ops import OneOp, as_stored, multiply, random_tensors, step_of
from support.instruction_sets import ALL_SETS, native_or_emulated
from support.tensors import noise

FORMATS = [
    "int4_g32_u8_asym",
    "int8_g32_u8",
    "int4_g16_f32",
    "int4_g128_f16_asym",
    "int4_channel_bf16",
    "int8_g32_f16",
    "int8_g16_f16_asym",
    "int8_g256_bf16_asym",
    "int8_channel_f32",
    "nvfp4",
    "fp8_g128_f32",
    "fp8_g16_bf16",
]
# Every tile height, partial panels and groups, and past one chunk of inputs or one block of rows.
SHAPES = [(rows, 37, 50) for rows in range(1, 9)]
SHAPES += [(1, 1, 1), (1, 130, 1101), (13, 64, 576), (41, 83, 1030), (200, 70, 66)]


@pytest.fixture(params=ALL_SETS)
def kernels(request):
    return native_or_emulated(request, integers_only=True)


def rounded(x, weight_format):
    """Returns the activations that the kernel multiplies by."""
    if weight_format.codes == "fp8":
        return x
    size = 16 if weight_format.group_size == 16 else 32
    blocks = functional.pad(x, (0, -x.shape[1] % size)).view(len(x), -1, size)
    largest = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    codes = (blocks * (torch.tensor(127.0) / largest)).round()
    return (codes * (largest / 127)).flatten(1)[:, : x.shape[1]]


def assert_matches(kernels, weight_format, tensors, x):
    weight = weight_format.dequantize(**tensors)[:, : x.shape[1]].double()
    seen = rounded(x, weight_format).double()
    # Only float32's rounding is left, which is relative to the terms and not to their sum.
    error = (multiply(kernels, weight_format, tensors, x) - seen @ weight.T).abs()
    assert (error <= 2e-6 * (seen.abs() @ weight.abs().T)).all(), (*x.shape, len(weight))


@pytest.mark.parametrize("name", FORMATS)
def test_gemm(kernels, name):
    weight_format = WEIGHT_FORMATS[name]
    for rows, outputs, inputs in SHAPES:
        x = (noise(rows, inputs) ** 3).bfloat16().float()  # exact in any instruction set's operands
        assert_matches(kernels, weight_format, random_tensors(weight_format, outputs, inputs), x)


@pytest.mark.parametrize("name", ["int4_g32_f16", "int8_g32_f16", "nvfp4"])
@pytest.mark.parametrize("code", [0x00, 0x77, 0xFF])
def test_the_largest_sums_do_not_overflow(kernels, name, code):
    tensors = random_tensors(WEIGHT_FORMATS[name], 16, 64)
    tensors["weight"].fill_(code)
    for rows in (2, 8):
        x = torch.tensor([[1.0], [-1.0]]).repeat(rows // 2, 64)
        assert_matches(kernels, WEIGHT_FORMATS[name], tensors, x)


@pytest.mark.parametrize("name", ["int4_g32_u8_asym", "int8_g32_f16", "nvfp4", "fp8_g128_f32"])
def test_a_row_does_not_depend_on_its_batch(kernels, name):
    weight_format, x = WEIGHT_FORMATS[name], noise(43, 1100)
    tensors = random_tensors(weight_format, 70, 1100)
    together = multiply(kernels, weight_format, tensors, x)
    for rows in (1, 2, 4, 5, 16):
        assert torch.equal(
            multiply(kernels, weight_format, tensors, x[-rows:], 1), together[-rows:]
        )


@pytest.mark.parametrize("name", ["bf16", "fp8", "fp8_g128_f32", "int4_g32_u8_asym"])
def test_a_gated_gemm_has_the_bits_of_a_gemm_and_swiglu(kernels, name):
    weight_format = WEIGHT_FORMATS[name]
    tensors = random_tensors(weight_format, 2 * 80, 600)
    for rows in (1, 35):
        x = noise(rows, 600) / 2000
        gate_up = multiply(kernels, weight_format, tensors, x)
        [expected] = OneOp(kernels, "SwiGlu", [160], [80])(step_of(rows), gate_up)
        assert torch.equal(multiply(kernels, weight_format, tensors, x, gated=1), expected)


@pytest.mark.parametrize("name", ["bf16", "int4_g32_u8_asym"])
def test_a_large_gemm_has_the_same_bits_on_any_threads(kernels, name):
    """Rows that outgrow the cache make AMX's tasks wide, and many threads make them short."""
    weight_format, x = WEIGHT_FORMATS[name], noise(130, 4100)
    tensors = random_tensors(weight_format, 150, 4100)
    together = multiply(kernels, weight_format, tensors, x, threads=1)
    assert torch.equal(multiply(kernels, weight_format, tensors, x[-3:]), together[-3:])
    assert torch.equal(multiply(kernels, weight_format, tensors, x[:40], threads=9), together[:40])


def test_zeros_give_zeros_and_nan_is_not_lost(kernels):
    weight_format, x = WEIGHT_FORMATS["int4_g32_f16_asym"], torch.zeros(2, 64)
    x[1, 37] = torch.nan
    out = multiply(kernels, weight_format, random_tensors(weight_format, 16, 64), x)
    assert not out[0].any()
    assert out[1].isnan().all()


@pytest.mark.parametrize(
    "name", ["int8_g32_u8", "int8_g16_f32", "int8_g128_f16", "int8_channel_bf16"]
)
@pytest.mark.parametrize("with_images", [False, True])
def test_int8_embedding(kernels, name, with_images):
    weight_format, width = WEIGHT_FORMATS[name], 150
    tensors, attributes = random_tensors(weight_format, 50, width), weight_format.attributes
    tokens = [49, 0, 17, 15, 16, 17, *[IMAGE_TOKEN, IMAGE_TOKEN + 1] * with_images]
    scheduler = _core.Scheduler(4, [0], 16, 1, False)
    scheduler.add(0, tokens, len(tokens) + 1)

    core = _core.CpuExecutor(kernels, 2, 1, 1, 1, 16, False, [0], 50)
    buffers, images = range(1 + with_images), noise(len(tokens), width)
    for _ in buffers:
        core.add_buffer(width, False)
    core.append("Yield", [0], [], {})
    op = "Int8EmbeddingWithImages" if with_images else "Int8Embedding"
    stored = as_stored(weight_format, tensors)
    core.append(op, buffers, stored, attributes)
    core.buffer(core.run(step := scheduler.plan()))[:] = images
    core.resume()

    inputs = [*[images] * with_images, *tensors.values(), torch.tensor(step.tokens)]
    look_up = reference.int8_embedding_with_images if with_images else reference.int8_embedding
    out = torch.tensor(core.buffer(buffers[-1]))
    torch.testing.assert_close(out, look_up(*inputs, **attributes), rtol=1e-6, atol=0)
    assert torch.equal(look_up(*inputs, **attributes)[0], weight_format.dequantize(**tensors)[49])


def test_a_wrong_group_size_is_refused():
    weight_format = WEIGHT_FORMATS["int4_g32_f16"]
    tensors = random_tensors(WEIGHT_FORMATS["int4_g64_f16"], 16, 128)
    with pytest.raises(ValueError, match="wrong size"):
        multiply("portable", weight_format, tensors, noise(1, 128))
