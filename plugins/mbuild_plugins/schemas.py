"""One fixed schema for each plugin op. `reference.py` says what each computes.

Activations are matrices, with a row for each token of a step. The graph types them as float32; a
target may hold them in a narrower type.
"""

from dataclasses import dataclass, field, replace

DOMAIN = "mbuild"
VERSION = 1
TOKENS, SAMPLES = "tokens", "samples"
"""The names of the two row axes. In the encoder they count patches, and cells of merged patches."""
IMAGE_TOKEN = 2**30
"""In a step, this token plus i stands for row i of `image_embeddings`."""


@dataclass(frozen=True)
class Schema:
    """A node's inputs are its activations, then its weights, then its arrays of the step."""

    name: str
    activations: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    step: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ("out",)
    attributes: dict[str, type[int] | type[float]] = field(default_factory=dict)

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.activations, *self.weights, *self.step)


EMBEDDING = Schema("Embedding", weights=("table",), step=("tokens",))
EMBEDDING_WITH_IMAGES = replace(
    EMBEDDING, name="EmbeddingWithImages", activations=("image_embeddings",)
)
ROTARY_TABLE = Schema(
    "RotaryTable", weights=("frequencies",), step=("positions",), attributes={"amplitude": float}
)
RMS_NORM = Schema("RmsNorm", ("x",), ("weight",), attributes={"epsilon": float})
ADD_RMS_NORM = Schema(
    "AddRmsNorm", ("residual", "x"), ("weight",), (), ("out", "sum"), {"epsilon": float}
)
BF16_GEMM = Schema("Bf16Gemm", ("x",), ("weight",))
FP8_GEMM = Schema("Fp8Gemm", ("x",), ("weight", "scale"))
FP8_STATIC_GEMM = Schema("Fp8StaticGemm", ("x",), ("weight", "scale", "input_scale"))
BIAS_ADD = Schema("BiasAdd", ("x",), ("bias",))
SWIGLU = Schema("SwiGlu", ("gate_up",))
GATHER_ROWS = Schema("GatherRows", ("x",), step=("sample_rows",))
PAGED_WINDOW_ATTENTION = Schema(
    "PagedWindowAttention",
    ("qkv", "rotary"),
    # runtime/csrc/step.h defines the arrays. `kv_pool` is the pool's address: the op writes there.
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
PLACE_ATTRIBUTES = ("group", "slot")
"""A layer's place in the KV cache. Layers that differ only in these share their launches."""

ALL_REDUCE = Schema("AllReduce", ("x",))
"""Sums over the ranks, in place. It has no kernel: NCCL or the executor's caller does it."""

GRID_ROTARY_TABLE = Schema("GridRotaryTable", ("coordinates",), ("frequencies",))
IMAGE_ATTENTION = Schema(
    "ImageAttention", ("qkv", "rotary"), step=("image_offsets",), attributes={"heads": int}
)
MERGE_PATCHES = Schema("MergePatches", ("x",), attributes={"patches": int})
RESIDUAL_ADD = Schema("ResidualAdd", ("residual", "x"))
GELU = Schema("ErfGelu", ("x",))

# A GPU with FP8 tensor cores splits each FP8 GEMM in two: the op before it also quantizes, and
# writes a scale for each row. QUANTIZING has that op, by its plain name and whether it is static.
W8A8_GEMM = Schema("W8A8Gemm", ("x", "x_scale"), ("weight", "scale"))
COPY = Schema("Copy", ("x",))
QUANTIZING = {
    (plain.name, static): replace(
        plain,
        name=f"{plain.name}To{'Static' * static}Fp8",
        weights=plain.weights + ("input_scale",) * static,
        outputs=(*plain.outputs, "out_scale"),
    )
    for plain in (RMS_NORM, ADD_RMS_NORM, PAGED_WINDOW_ATTENTION, COPY)
    for static in (False, True)
}
# On a GPU, the GEMM before a SwiGLU also applies it. GATED has that op, by the plain GEMM's name.
GATED = {
    plain.name: replace(plain, name=f"Gated{plain.name}")
    for plain in (BF16_GEMM, FP8_GEMM, W8A8_GEMM)
}
GEMMS = (BF16_GEMM, FP8_GEMM, FP8_STATIC_GEMM, W8A8_GEMM, *GATED.values())
# On several GPUs each computes its share of the logits, and these two put the shares together.
ALL_GATHER = Schema("AllGather", ("x",))
JOIN_SHARDS = Schema("JoinShards", ("x",), attributes={"ranks": int})

SCHEMAS = {
    schema.name: schema
    for schema in (
        EMBEDDING,
        EMBEDDING_WITH_IMAGES,
        ROTARY_TABLE,
        RMS_NORM,
        ADD_RMS_NORM,
        *GEMMS,
        BIAS_ADD,
        SWIGLU,
        GATHER_ROWS,
        PAGED_WINDOW_ATTENTION,
        ALL_REDUCE,
        GRID_ROTARY_TABLE,
        IMAGE_ATTENTION,
        MERGE_PATCHES,
        RESIDUAL_ADD,
        GELU,
        COPY,
        ALL_GATHER,
        JOIN_SHARDS,
        *QUANTIZING.values(),
    )
}
