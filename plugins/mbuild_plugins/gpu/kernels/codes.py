"""Converts packed weight codes to BF16 in registers, two at a time, as Marlin does.

A register holds two halfwords. The same field of both becomes one pair of BF16 values, through a
few logic instructions. All arithmetic is `fma`, since sm80 has no other BF16 instruction.
"""

import triton
import triton.language as tl

INT4_BIAS = tl.constexpr(16.0)
"""An int4 code comes out plus this. From 16 to 32 BF16 counts in eighths, as zero points do."""
INT8_BIAS = tl.constexpr(-128.0)
E2M1_FACTOR = tl.constexpr(2.0**-126)
"""An e2m1 code comes out times this, which is the ratio of the two types' exponent biases."""
BYTE_BIAS = tl.constexpr(2.0**23)
FP8_FACTOR = tl.constexpr(2.0**-8)


def _both(halfword: int) -> str:
    return hex(halfword * 0x10001)


def _ptx(*lines: str) -> tl.constexpr:
    return tl.constexpr(f"{{ .reg .b32 word, a, b, one; {'; '.join(lines)}; }}")


def _int4_field(field: int) -> str:
    """Puts the nibble at the top of the mantissa of 16.0. The lop3 is (a & b) | c."""
    shift = f"shr.b32 a, word, {4 * field - 3}" if field else "shl.b32 a, word, 3"
    return f"{shift}; lop3.b32 ${field}, a, {_both(0x0078)}, {_both(0x4180)}, 0xEA"


def _int8_field(field: int) -> str:
    """BF16 has seven bits of mantissa, so this adds 128 + the low bits to -256 or -128."""
    return (
        f"lop3.b32 a, word, {_both(0x007F)}, {_both(0x4300)}, 0xEA;"
        f"lop3.b32 b, word, {_both(0x0080)}, {_both(0xC380)}, 0x6A;"  # (a & b) ^ c
        f"fma.rn.bf16x2 ${field}, a, one, b"
    )


def _e2m1_field(field: int) -> str:
    """One product copies the nibble to two places: its sign to bit 15, and the rest to bits 6-8."""
    shift = 4 * (field % 2)
    return (
        f"and.b32 a, word, {_both(0xF << shift)}; mul.lo.u32 a, a, {0x1040 >> shift};"
        f"and.b32 ${field}, a, {_both(0x81C0)}"
    )


_NEXT_BYTE, _ONE = "shr.b32 word, word, 8", f"mov.b32 one, {_both(0x3F80)}"
_INT4 = _ptx("mov.b32 word, $4", *map(_int4_field, range(4)))
_INT8 = _ptx("mov.b32 word, $2", _ONE, _int8_field(0), _NEXT_BYTE, _int8_field(1))
_E2M1 = _ptx("mov.b32 word, $4", *map(_e2m1_field, (0, 1)), _NEXT_BYTE, *map(_e2m1_field, (2, 3)))
_ADD = _ptx(_ONE, "fma.rn.bf16x2 $0, $1, one, $2")
_MULTIPLY = _ptx(f"mov.b32 a, {_both(0x8000)}", "fma.rn.bf16x2 $0, $1, $2, a")
_CENTER_INT4 = _ptx(_ONE, f"mov.b32 a, {_both(0xC1C0)}", "fma.rn.bf16x2 $0, $1, one, a")  # -24


@triton.jit
def unpack_codes(halfwords: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """Converts [outputs, n] halfwords to BF16 [outputs, inputs], with the bias or factor above.

    Of each eight halfwords, field j of halfword e is input 8j + e. That gives each thread, in one
    word, the very inputs that a tensor core wants from it.
    """
    OUTPUTS: tl.constexpr = halfwords.shape[0]
    COUNT: tl.constexpr = halfwords.shape[1]
    FIELDS: tl.constexpr = 2 if CODES == "int8" else 4
    if CODES == "int8":
        a, b = tl.inline_asm_elementwise(
            _INT8, "=r,=r,r", [halfwords], (tl.bfloat16, tl.bfloat16), True, 2
        )
        fields = tl.join(a, b)
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            _INT4 if CODES == "int4" else _E2M1,
            "=r,=r,=r,=r,r",
            [halfwords],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            True,
            2,
        )
        fields = tl.join(tl.join(a, c), tl.join(b, d))
    by_field = fields.reshape(OUTPUTS, COUNT // 8, 8, FIELDS).permute(0, 1, 3, 2)
    return by_field.reshape(OUTPUTS, COUNT * FIELDS)


@triton.jit
def add_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_ADD, "=r,r,r", [a, b], tl.bfloat16, True, 2)


@triton.jit
def multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_MULTIPLY, "=r,r,r", [a, b], tl.bfloat16, True, 2)


@triton.jit
def center_int4(values: tl.tensor) -> tl.tensor:
    """Subtracts `INT4_BIAS`, and the zero point of a symmetric format."""
    return tl.inline_asm_elementwise(_CENTER_INT4, "=r,r", [values], tl.bfloat16, True, 2)


@triton.jit
def byte_in_float32(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Returns one byte of each word plus `BYTE_BIAS`, in one instruction."""
    selector = tl.full(words.shape, 0x7440 + INDEX, tl.int32)
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, 0x4B000000, $2;", "=r,r,n", [words, selector], tl.float32, True, 1
    )


@triton.jit
def fp8_in_float16(words: tl.tensor) -> tl.tensor:
    """Turns the FP8 value in the high byte of each halfword into float16, times `FP8_FACTOR`."""
    return (words & -0x7FFF8000) | ((words >> 1) & 0x3F803F80)
