"""Reads the settings of compressed-tensors, which llm-compressor writes."""

from dataclasses import replace

from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.quantization.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    NVFP4,
    Modules,
    Quantization,
    Rule,
    Scheme,
    checked_group_size,
    integer_codes,
    read_blocks,
    refuse,
)

_STORAGE = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
    "dense",
    "fakequant",  # the default of a config that no compressor has filled in
)
_SPARSE = "weights that are stored sparse"
_REFUSED_STORAGE = {"marlin": "weights that were serialized for Marlin", "sparse": _SPARSE}


def read_compressed_tensors(block: Fields, model_dtype: str) -> Quantization:
    """Scales are stored in `model_dtype`, the type of the model that was quantized."""
    _check_storage(block)
    block.ignore("quant_method", "global_compression_ratio", "quantization_status", "version")
    block.ignore("dequantize", "run_compressed", "use_optimized_inference")
    # In the dense format, a sparse model's zeros are stored like any other weight.
    if (sparsity := block.block("sparsity_config")) and sparsity.get("format", "dense") != "dense":
        refuse(sparsity, "format", _SPARSE)

    groups, weight_only = [], False
    if config_groups := block.block("config_groups"):
        for name in config_groups.keys():  # noqa: SIM118
            group = config_groups.block(name) or config_groups.fail(name, "is empty")
            # A group with no weights quantizes attention's inputs, which mbuild leaves unrounded.
            if weights := group.block("weights"):
                _check_storage(group)
                scheme = _read_weights(weights, model_dtype)
                inputs = group.block("input_activations")
                if scheme.codes == "fp8" and not (inputs and _is_fp8(inputs)):
                    weight_only = True
                elif scheme.packing == "fp8" and inputs:
                    inputs.choice("symmetric", True)
                    scheme = replace(scheme, static=not inputs.get("dynamic"))
                groups.append((Modules.listed(group, "targets"), scheme))
                group.ignore("output_activations")
                group.finish()

    cache = block.block("kv_cache_scheme")
    rules = ((Modules.listed(block, "ignore"), None), *_by_priority(groups))
    block.finish()
    return Quantization(rules, weight_only, cache is None or _is_fp8(cache))


def _by_priority(groups: list[tuple[Modules, Scheme]]) -> list[Rule]:
    """A name wins over a pattern, and a pattern over a class."""
    return [
        *((Modules(names=targets.names), scheme) for targets, scheme in groups),
        *((Modules(patterns=targets.patterns), scheme) for targets, scheme in groups),
        *((EMBEDDING, scheme) for targets, scheme in groups if "Embedding" in targets.names),
        (EMBEDDING, None),
        *((EVERY_MODULE, scheme) for targets, scheme in groups if "Linear" in targets.names),
    ]


def _check_storage(block: Fields) -> None:
    if (storage := block.get("format", "dense")) not in _STORAGE:
        kinds = (what for word, what in _REFUSED_STORAGE.items() if word in str(storage))
        refuse(block, "format", next(kinds, "weights in that format"))


def _is_fp8(values: Fields) -> bool:
    return (values.get("type"), values.get("num_bits", 8)) == ("float", 8)


def _read_weights(weights: Fields, scale_dtype: str) -> Scheme:
    if weights.choice("type", "int", "float") == "int":
        weights.choice("strategy", "group", "channel", "tensor")
        scheme = Scheme(
            "compressed_integers",
            integer_codes(weights, "num_bits", 8),
            _group_size(weights),
            scale_dtype=scale_dtype,
            asymmetric=not weights.flag("symmetric", True),
        )
    else:
        weights.choice("symmetric", True)
        scheme = _read_floats(weights, scale_dtype)
    # "weight" and "static" change the order of calibration, and nothing that is stored.
    order = weights.choice("actorder", None, False, "weight", "static", True, "group", "dynamic")
    if order in (True, "group", "dynamic") and scheme.group_size:
        scheme = replace(scheme, act_order=f'actorder is "{order}"')
    weights.ignore("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "dynamic")
    weights.finish()
    return scheme


def _read_floats(weights: Fields, scale_dtype: str) -> Scheme:
    if (bits := weights.count("num_bits", 8)) == 4:
        if weights.get("group_size") != NVFP4.group_size:
            refuse(weights, "group_size", "MXFP4, or any 4-bit floats but NVFP4")
        weights.choice("strategy", "tensor_group")
        return NVFP4
    if bits != 8:
        refuse(weights, "num_bits", f"{bits}-bit weights")
    if weights.get("scale_dtype") == "torch.uint8":
        refuse(weights, "scale_dtype", "MXFP8")
    if weights.choice("strategy", "channel", "tensor", "group", "block") == "block":
        return read_blocks(weights, "block_structure", scale_dtype)
    if group_size := _group_size(weights):
        return Scheme("block_fp8", "fp8", group_size, scale_dtype=scale_dtype)
    return Scheme("fp8")


def _group_size(weights: Fields) -> int:
    size = weights.get("group_size", -1)  # -1 is another way to say "channel"
    if size == -1 or weights.get("strategy", "group") != "group":
        return 0
    return checked_group_size(weights, "group_size", size)
