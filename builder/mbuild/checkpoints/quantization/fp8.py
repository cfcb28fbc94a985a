"""Reads the settings of Mistral's, transformers' and FBGEMM's FP8."""

from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.quantization.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    HEAD,
    Modules,
    Quantization,
    Scheme,
    checked_group_size,
    read_blocks,
)

DYNAMIC, STATIC = Scheme("fp8"), Scheme("fp8", static=True)


def read_mistral(block: Fields) -> Quantization:
    block.choice("qformat_weight", "fp8_e4m3")
    activations = block.choice("qscheme_act", None, "NO_SCALES", "TENSOR", "BLOCK")
    rows, columns = block.count("block_size_out", 128), block.get("block_size_in", 128)
    if block.choice("qscheme_weight", "TENSOR", "BLOCK") == "BLOCK":
        columns = checked_group_size(block, "block_size_in", columns)
        schemes = [Scheme("block_fp8", "fp8", columns, rows)]
    elif activations is None:  # vLLM then expects static scales, and the tensors show if so
        schemes = [STATIC, DYNAMIC]
    else:
        schemes = [STATIC if activations == "TENSOR" else DYNAMIC]
    # Scales that are powers of two are read like any others.
    block.ignore("qdynamic_act", "use_ue8m0_for_qscales")
    return _all_but(block, Modules(), *schemes)


def read_fp8(block: Fields) -> Quantization:
    scheme = (
        STATIC if block.choice("activation_scheme", "dynamic", "static") == "static" else DYNAMIC
    )
    if block.get("weight_block_size"):
        scheme = read_blocks(block, "weight_block_size")
    block.choice("fmt", "e4m3")
    block.choice("scale_fmt", "float", "ue8m0")
    # The stored tensors show what was converted, and to which type.
    block.ignore("dequantize", "expert_dtype", "modules_to_convert")
    block.ignore("kv_cache_scheme", "kv_cache_quant_algo")
    excluded = Modules.listed(block, "modules_to_not_convert", "ignored_layers")
    return _all_but(block, excluded, scheme)


def read_fbgemm_fp8(block: Fields) -> Quantization:
    block.ignore("activation_scale_ub")  # without it, a token's largest activations are not clipped
    return _all_but(block, Modules.listed(block, "modules_to_not_convert"), DYNAMIC)


def _all_but(block: Fields, excluded: Modules, *schemes: Scheme) -> Quantization:
    block.finish()
    unquantized = ((modules, None) for modules in (EMBEDDING, HEAD, excluded))
    return Quantization((*unquantized, *((EVERY_MODULE, scheme) for scheme in schemes)))
