"""The table of plugin ops, each with one fixed schema.

Activations are matrices with a row for each token of a step. The graph types them as float32, and a
target may hold them in a smaller type.
"""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mbuild_plugins.panels import PAIRS
from mbuild_plugins.schema import Schema
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.fp8 import FP8_STATIC
from mbuild_plugins.weight_formats.grouped import GROUPED_FORMATS, grouped_format

DOMAIN = "mbuild"
VERSION = 1
TOKENS, SAMPLES = "tokens", "samples"
"""The names of the two row axes. In the encoder they count patches, and cells of merged patches."""
IMAGE_TOKEN = 2**30
"""In a step, this token plus i stands for row i of `image_embeddings`."""


def _reference(name: str) -> Callable[..., Any]:
    """Returns a function of reference.py that is imported when it is called, as it needs torch."""

    def call(*inputs: Any, **attributes: Any) -> Any:
        module = importlib.import_module("mbuild_plugins.reference")
        return getattr(module, name)(*inputs, **attributes)

    return call


EMBEDDING = Schema(
    "Embedding",
    weights=("table",),
    step=("tokens",),
    in_panels={"table": PAIRS},
    reference=_reference("embedding"),
)
EMBEDDING_WITH_IMAGES = replace(
    EMBEDDING,
    name="EmbeddingWithImages",
    activations=("image_embeddings",),
    reference=_reference("embedding_with_images"),
)
_INT8_GEMM = grouped_format("int8", 0, "F32").gemm
INT8_EMBEDDING = Schema(
    "Int8Embedding",
    weights=("table", "scale", "output_scale"),
    step=("tokens",),
    attributes=_INT8_GEMM.attributes,
    # A tied head multiplies by the same tensors.
    in_panels={"table": _INT8_GEMM.in_panels["weight"], "scale": _INT8_GEMM.in_panels["scale"]},
    reference=_reference("int8_embedding"),
)
INT8_EMBEDDING_WITH_IMAGES = replace(
    INT8_EMBEDDING,
    name="Int8EmbeddingWithImages",
    activations=("image_embeddings",),
    reference=_reference("int8_embedding_with_images"),
)
EMBEDDING_FORMATS = frozenset(
    ["bf16", *(each.name for each in GROUPED_FORMATS.values() if each.op_name == _INT8_GEMM.name)]
)
"""The names of the weight formats that an embedding may have: BF16, and symmetric int8."""
ROTARY_TABLE = Schema(
    "RotaryTable",
    weights=("frequencies",),
    step=("positions",),
    attributes={"amplitude": float},
    reference=_reference("rotary_table"),
)
RMS_NORM = Schema(
    "RmsNorm", ("x",), ("weight",), attributes={"epsilon": float}, reference=_reference("rms_norm")
)
ADD_RMS_NORM = Schema(
    "AddRmsNorm",
    ("residual", "x"),
    ("weight",),
    outputs=("out", "sum"),
    attributes={"epsilon": float},
    reference=_reference("add_rms_norm"),
)
BF16_GEMM = WEIGHT_FORMATS["bf16"].gemm
FP8_GEMM = WEIGHT_FORMATS["fp8"].gemm
FP8_STATIC_GEMM = WEIGHT_FORMATS["fp8_static"].gemm
BIAS_ADD = Schema("BiasAdd", ("x",), ("bias",), reference=_reference("bias_add"))
CONCAT = Schema("Concat", ("left", "right"), reference=_reference("concat"))
"""Puts side by side the results of stacked projections that differ in format."""
SWIGLU = Schema("SwiGlu", ("gate_up",), reference=_reference("swiglu"))
GLUS = {
    "silu": SWIGLU,
    "gelu": Schema("GeGlu", ("gate_up",), reference=_reference("geglu")),
    "gelu_tanh": Schema("TanhGeGlu", ("gate_up",), reference=_reference("tanh_geglu")),
}
"""The gated linear units, by their gate's activation. `gelu_tanh` is GELU's tanh approximation."""
GATHER_ROWS = Schema(
    "GatherRows", ("x",), step=("sample_rows",), reference=_reference("gather_rows")
)
PAGED_WINDOW_ATTENTION = Schema(
    "PagedWindowAttention",
    ("qkv", "rotary"),
    # `kv_pool` holds the address of the KV cache, to which the op writes.
    step=("positions", "sequence_offsets", "table_offsets", "page_table", "kv_pool"),
    attributes={
        "heads": int,
        "kv_heads": int,
        "window": int,
        "query_scale_beta": float,
        "query_scale_length": int,
        "group": int,
        "slot": int,
    },
)
LATENT_ATTENTION = Schema(
    "LatentAttention",
    ("q", "kv", "rotary"),
    ("kv_norm", "key_up", "value_up"),
    step=("positions",),
    attributes={
        "heads": int,
        "interleaved": int,
        "epsilon": float,
        "softmax_scale": float,
        "query_scale_beta": float,
        "query_scale_length": int,
    },
    in_panels={"key_up": PAIRS, "value_up": PAIRS},
    reference=_reference("latent_attention"),
)
"""One sequence with no cache. It is found only in the standard graph, and has no kernel."""
PAGED_LATENT_ATTENTION = replace(
    LATENT_ATTENTION,
    name="PagedLatentAttention",
    step=PAGED_WINDOW_ATTENTION.step,
    attributes=LATENT_ATTENTION.attributes | {"group": int, "slot": int},
    reference=None,
)
PAGED_ATTENTIONS = (PAGED_WINDOW_ATTENTION.name, PAGED_LATENT_ATTENTION.name)
"""The names of the ops that use the KV cache. Each layer has one."""
PLACE_ATTRIBUTES = ("group", "slot")
"""The attributes that place a layer in the KV cache. They do not affect its launches."""
EXPERTS = {
    each.experts.name: each.experts for each in WEIGHT_FORMATS.values() if each is not FP8_STATIC
}
"""The mixtures of experts, by name. Static FP8 experts are stored as `fp8`."""
RESIDUAL_ADD = Schema("ResidualAdd", ("residual", "x"), reference=lambda residual, x: residual + x)

ALL_REDUCE = Schema("AllReduce", ("x",))
"""Sums over the ranks, in place. It has no kernel: NCCL or the executor's caller does the sum."""

# These ops are found only in the image encoder.
GRID_ROTARY_TABLE = Schema(
    "GridRotaryTable", ("coordinates",), ("frequencies",), reference=_reference("grid_rotary_table")
)
IMAGE_ATTENTION = Schema(
    "ImageAttention", ("qkv", "rotary"), step=("image_offsets",), attributes={"heads": int}
)
MERGE_PATCHES = Schema(
    "MergePatches", ("x",), attributes={"patches": int}, reference=_reference("merge_patches")
)
ACTIVATIONS = {
    "silu": Schema("Silu", ("x",), reference=_reference("silu")),
    "gelu": Schema("ErfGelu", ("x",), reference=_reference("gelu")),
    "gelu_tanh": Schema("TanhGelu", ("x",), reference=_reference("tanh_gelu")),
}

# The remaining ops are found only in GPU targets.
W8A8_GEMM = Schema("W8A8Gemm", ("x", "x_scale"), ("weight", "scale"), in_panels={"weight": PAIRS})
BLOCK_FP8_GEMM = grouped_format("fp8", 128, "F32").gemm
BLOCK_W8A8_GEMM = replace(
    BLOCK_FP8_GEMM, name="BlockW8A8Gemm", activations=W8A8_GEMM.activations, reference=None
)
COPY = Schema("Copy", ("x",), reference=lambda x: x)
QUANTIZING = {
    (plain.name, static): replace(
        plain,
        name=f"{plain.name}ToStaticFp8" if static else f"{plain.name}ToFp8",
        weights=(*plain.weights, "input_scale") if static else plain.weights,
        outputs=(*plain.outputs, "out_scale"),
        reference=None,
    )
    for plain in (RMS_NORM, ADD_RMS_NORM, PAGED_WINDOW_ATTENTION, COPY)
    for static in (False, True)
}
"""The variants of ops that write FP8 and a scale for each row, for a W8A8 GEMM to read.

The key is the plain op's name, and whether the scale is static.
"""
_PLAIN_GEMMS = (BF16_GEMM, FP8_GEMM, W8A8_GEMM)
_GROUPED = {each.op_name: each for each in GROUPED_FORMATS.values()}.values()
GATED = {
    plain.name: replace(plain, name=f"Gated{plain.name}", reference=None)
    for plain in (*_PLAIN_GEMMS, BLOCK_W8A8_GEMM, *(each.gemm for each in _GROUPED))
}
"""The variants of GEMMs that also apply SwiGLU, by the plain GEMM's name."""
GEMMS = (*_PLAIN_GEMMS, FP8_STATIC_GEMM, *(GATED[each.name] for each in _PLAIN_GEMMS))
"""The ops that the GPU's BF16 and FP8 GEMM kernel runs."""
QUANTIZED_GEMMS = {each.op_name: each.codes for each in _GROUPED} | {BLOCK_W8A8_GEMM.name: "fp8"}
"""The ops that its kernel for grouped formats runs, each with its weight's key in `CODES`."""
QUANTIZED_GEMMS |= {GATED[name].name: codes for name, codes in QUANTIZED_GEMMS.items()}
QUANTIZED_EXPERTS = {each.experts.name: each.codes for each in _GROUPED}
"""The mixtures of experts that use that kernel."""
# Under tensor parallelism each GPU computes a share of the logits, and these two join the shares.
ALL_GATHER = Schema("AllGather", ("x",))
JOIN_SHARDS = Schema(
    "JoinShards", ("x",), attributes={"ranks": int}, reference=_reference("join_shards")
)

SCHEMAS = {
    schema.name: schema
    for schema in (
        ADD_RMS_NORM,
        ALL_GATHER,
        ALL_REDUCE,
        BIAS_ADD,
        BLOCK_W8A8_GEMM,
        CONCAT,
        COPY,
        EMBEDDING,
        EMBEDDING_WITH_IMAGES,
        GATHER_ROWS,
        GRID_ROTARY_TABLE,
        IMAGE_ATTENTION,
        INT8_EMBEDDING,
        INT8_EMBEDDING_WITH_IMAGES,
        JOIN_SHARDS,
        LATENT_ATTENTION,
        MERGE_PATCHES,
        PAGED_LATENT_ATTENTION,
        PAGED_WINDOW_ATTENTION,
        RESIDUAL_ADD,
        RMS_NORM,
        ROTARY_TABLE,
        W8A8_GEMM,
        *ACTIVATIONS.values(),
        *EXPERTS.values(),
        *GATED.values(),
        *GLUS.values(),
        *QUANTIZING.values(),
        *(weight_format.gemm for weight_format in WEIGHT_FORMATS.values()),
    )
}
