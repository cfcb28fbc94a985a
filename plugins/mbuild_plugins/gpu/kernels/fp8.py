"""FP8 (e4m3) conversions. Before sm89 Triton has no such type, so there the codes are uint8."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels import INTERPRETED

FP8_MAX = tl.constexpr(448.0)


def _dequantizing_ptx(kind: str, shift: int, factor: int) -> tl.constexpr:
    """Returns PTX that moves four FP8 codes into 16-bit floats and corrects their exponent bias."""
    magnitudes = 0x7F007F00 >> shift
    pairs = "".join(
        f"prmt.b32 pair, $2, 0, {selector}; shr.b32 low, pair, {shift};"
        f"and.b32 low, low, {magnitudes}; lop3.b32 pair, pair, 0x80008000, low, 0xEA;"
        f"fma.rn.{kind}x2 ${result}, pair, factor, zero;"
        for result, selector in enumerate((0x1404, 0x3424))
    )
    constants = f"mov.b32 factor, {factor * 0x10001}; mov.b32 zero, 0x80008000;"
    return tl.constexpr(f"{{ .reg .b32 pair, low, factor, zero; {constants} {pairs} }}")


_TO_BF16 = _dequantizing_ptx("bf16", 4, 0x7B80)  # 2^120
_TO_FP16 = _dequantizing_ptx("f16", 1, 0x5C00)  # 2^8


@triton.jit
def quantize(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts float32 to `dtype`, rounding to nearest. FP8 saturates. It applies no scale."""
    if dtype.primitive_bitwidth > 8:
        result = x.to(dtype)
    elif dtype.is_fp8():
        result = tl.minimum(tl.maximum(x, -FP8_MAX), FP8_MAX).to(dtype)
    else:
        magnitude = tl.minimum(tl.abs(x), FP8_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2^14, float32 counts in FP8's subnormal steps of 2^-9.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        result = (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return result


@triton.jit
def dequantize(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts FP8 exactly to BF16 or FP16, and casts any other type. It applies no scale."""
    if x.dtype.primitive_bitwidth > 8 or (x.dtype.is_fp8() and dtype.is_fp16()):
        result = x.to(dtype)
    elif INTERPRETED:
        # Moved into a float16's fields, a code reads as its value / 256, subnormals included.
        codes = x.to(tl.uint8, bitcast=True).to(tl.uint16)
        half = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.float16, bitcast=True)
        result = (half.to(tl.float32) * 256.0).to(dtype)
    else:
        codes = x.to(tl.uint8, bitcast=True)
        if dtype.is_fp16():
            result = tl.inline_asm_elementwise(_TO_FP16, "=r,=r,r", [codes], tl.float16, True, 4)
        else:
            result = tl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    return result


@triton.jit
def row_scale(largest: tl.tensor, input_scale: tl.tensor, SCALES: tl.constexpr) -> tl.tensor:
    """Returns the FP8 scale of a row: the largest static scale, or else one from its own values."""
    if input_scale is None:
        scale = tl.maximum(largest / FP8_MAX, 1e-12)
    else:
        scale = tl.load(input_scale)
        for part in tl.static_range(1, SCALES):
            scale = tl.maximum(scale, tl.load(input_scale + part))
    return scale
