"""Reads the ways in which a config declares quantized weights. Either layout may hold any."""

from collections.abc import Callable

from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.quantization.compressed_tensors import read_compressed_tensors
from mbuild.checkpoints.quantization.fp8 import read_fbgemm_fp8, read_fp8, read_mistral
from mbuild.checkpoints.quantization.gptq_awq import read_auto_round, read_awq, read_gptq
from mbuild.checkpoints.quantization.modelopt import read_modelopt
from mbuild.checkpoints.quantization.scheme import ALTERNATIVES, Quantization, refuse

# `quantization` is Mistral's key, and `compression_config` is compressed-tensors' old one.
_KEYS = ("quantization", "quantization_config", "compression_config")
SEPARATE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
    "hf_quant_config.json": "modelopt",
}
"""The files in which tools keep their settings beside config.json, each with its usual method."""

_DTYPES = {"float16": "F16", "float32": "F32"}
_READERS: dict[str, Callable[[Fields], Quantization]] = {
    "fp8": read_fp8,
    "fbgemm_fp8": read_fbgemm_fp8,
    "mistral": read_mistral,
    "gptq": read_gptq,
    "awq": read_awq,
    "auto-round": read_auto_round,
    "modelopt": read_modelopt,
}
_OTHER_NAMES = {
    "compressed_tensors": "compressed-tensors",
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
_REFUSED = {
    "bitsandbytes": "bitsandbytes checkpoints",
    "exl2": "EXL2 checkpoints",
    "exl3": "EXL3 checkpoints",
    "marlin": "weights that were serialized for Marlin",
}
_METHOD_BY_KEY = {
    "qformat_weight": "mistral",
    "quant_algo": "modelopt",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
}


def read_quantization(*configs: Fields, separate_files: bool) -> Quantization | None:
    """`configs` are a config's outer object and then its decoder's, if that is another."""
    stated = [(config, key) for config in configs for key in _KEYS if config.get(key)]
    beside = _read_separate_files(configs[0]) if separate_files else {}
    if stated:
        config, key = stated[0]
        block = config.block(key) or config.fail(key, "is empty")
        if key == "quantization" and "bits" in block and not block.states("quant_method"):
            config.fail(key, f"is MLX's, and mbuild does not read MLX checkpoints. {ALTERNATIVES}")
        method = _method(block, "mistral" if key == "quantization" else next(iter(beside), None))
        if method in beside:  # transformers copies only the settings that it knows
            block = block.completed_by(beside[method])
    elif beside:
        method, block = next(iter(beside.items()))
    else:
        return None

    if method == "compressed-tensors":
        return read_compressed_tensors(block, _model_dtype(configs))
    if method not in _READERS:
        what = _REFUSED.get(method, "such checkpoints")
        if block.states("quant_method"):
            refuse(block, "quant_method", what)
        block.fail("quant_method", f"is {method}, and mbuild does not read {what}. {ALTERNATIVES}")
    block.ignore("quant_method")
    return _READERS[method](block)


def _read_separate_files(config: Fields) -> dict[str, Fields]:
    """Returns the settings in each separate file, by their method."""
    found = {}
    for name, usual in SEPARATE_FILES.items():
        if (path := config.path.with_name(name)).is_file():
            fields = Fields.read(path)
            block = fields.block("quantization") or fields  # ModelOpt nests its settings
            found[_method(block, usual)] = block
    return found


def _method(block: Fields, default: str | None) -> str:
    if block.states("quant_method"):
        method = str(block.get("quant_method")).lower()
        return _OTHER_NAMES.get(method, method)
    implied = (method for key, method in _METHOD_BY_KEY.items() if key in block)
    return next(implied, default) or block.fail("quant_method", "is missing")


def _model_dtype(configs: tuple[Fields, ...]) -> str:
    keys = ("dtype", "torch_dtype")
    stated = (config.get(key) for config in configs for key in keys if config.states(key))
    return _DTYPES.get(str(next(stated, None)), "BF16")
