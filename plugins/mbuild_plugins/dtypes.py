"""The element types of weights and activations, under their names in the safetensors format."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DType:
    """One element type, with the name or number that each library gives it."""

    bytes: int
    torch: str
    onnx: int
    triton: str
    nccl: int


DTYPES = {
    "F8_E4M3": DType(1, "float8_e4m3fn", 17, "fp8e4nv", 10),
    "I8": DType(1, "int8", 3, "i8", 0),
    "U8": DType(1, "uint8", 2, "u8", 1),
    "BF16": DType(2, "bfloat16", 16, "bf16", 9),
    "F16": DType(2, "float16", 10, "fp16", 6),
    "F32": DType(4, "float32", 1, "fp32", 7),
    "I32": DType(4, "int32", 6, "i32", 2),
    "I64": DType(8, "int64", 7, "i64", 4),
}


def to_torch(name: str) -> "torch.dtype":
    import torch  # imported on demand, because the runtime must start without it

    dtype: torch.dtype = getattr(torch, DTYPES[name].torch)
    return dtype


def from_torch(dtype: "torch.dtype") -> str:
    return next(name for name in DTYPES if to_torch(name) == dtype)


def from_onnx(element_type: int) -> str:
    return next(name for name, dtype in DTYPES.items() if dtype.onnx == element_type)
