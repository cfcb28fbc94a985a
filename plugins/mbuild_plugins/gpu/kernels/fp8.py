"""FP8 (e4m3) conversions. Before sm89 Triton has no such type, so there the codes are uint8."""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounding to nearest. FP8 saturates."""
    if dtype.primitive_bitwidth > 8:
        narrowed = x.to(dtype)
    elif dtype.is_fp8():
        narrowed = tl.minimum(tl.maximum(x, -FP8_MAX), FP8_MAX).to(dtype)
    else:
        magnitude = tl.minimum(tl.abs(x), FP8_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2^14, float32 counts in FP8's subnormal steps of 2^-9.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        narrowed = (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return narrowed


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """FP8 or BF16 to BF16, exactly."""
    if x.dtype.is_int():
        # Moved into a float16's fields, a code reads as its value / 256, subnormals included.
        codes = x.to(tl.uint16)
        half = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.float16, bitcast=True)
        widened = (half.to(tl.float32) * 256.0).to(tl.bfloat16)
    else:
        widened = x.to(tl.bfloat16)
    return widened
