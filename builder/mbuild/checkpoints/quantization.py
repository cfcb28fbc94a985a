"""Reads the ways in which a config declares FP8. Either layout may hold any of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mbuild.checkpoints.fields import Fields

_Patterns = tuple[re.Pattern[str], ...]
_EVERY_MODULE: _Patterns = (re.compile(""),)
_PREFIXES = ("", "model.", "language_model.model.", "model.language_model.")
_FP8_STORAGE = ("float-quantized", "naive-quantized", "mixed-precision", "dense")


@dataclass(frozen=True)
class Quantization:
    """What a config says about its weights."""

    groups: tuple[tuple[_Patterns, str], ...]
    """Each item is some modules, with the name of their weight format. The first match applies."""
    excluded: _Patterns = ()
    weight_only: bool = False
    fp8_kv_scales: bool = True
    """Whether any stored key and value scales were made for an FP8 cache."""

    @property
    def format_names(self) -> set[str]:
        return {name for _, name in self.groups}

    def format_of(self, module: str) -> str:
        """Returns the weight format that the config gives a module such as `layers.0.mlp.up_proj`.

        Exclusion lists are often stale, so the stored tensors overrule this where there are any.
        """
        for patterns, name in ((self.excluded, "bf16"), *self.groups):
            if any(each.match(prefix + module) for each in patterns for prefix in _PREFIXES):
                return name
        return "bf16"


def read_quantization(config: Fields) -> Quantization | None:
    """`quantization` is Mistral's key, and `compression_config` is compressed-tensors' old one."""
    keys = ("quantization", "quantization_config", "compression_config")
    stated = [key for key in keys if config.get(key)]
    if not stated or (block := config.block(stated[0])) is None:
        return None
    if stated[0] == "quantization" and not block.states("quant_method"):
        quantization = _mistral(block)
    elif not block.states("quant_method"):
        block.fail("quant_method", "is missing")
    else:
        quantization = _READERS[block.choice("quant_method", *_READERS)](block)
    block.finish()
    return quantization


def _mistral(block: Fields) -> Quantization:
    block.choice("qformat_weight", "fp8_e4m3")
    if block.states("qscheme_act"):
        return _uniform(static=block.choice("qscheme_act", "NO_SCALES", "TENSOR") == "TENSOR")
    # vLLM then expects static scales. The stored tensors show whether there are any.
    return Quantization(((_EVERY_MODULE, _fp8_format(True)), (_EVERY_MODULE, _fp8_format(False))))


def _transformers_fp8(block: Fields) -> Quantization:
    static = block.choice("activation_scheme", "dynamic", "static") == "static"
    block.choice("weight_block_size", None)
    block.choice("fmt", "e4m3")
    block.choice("scale_fmt", "float")
    # The stored tensors show what was converted, and a model with experts is refused elsewhere.
    block.ignore("dequantize", "expert_dtype", "modules_to_convert")
    block.ignore("kv_cache_scheme", "kv_cache_quant_algo")
    return _uniform(_patterns(block, "modules_to_not_convert", "ignored_layers"), static=static)


def _fbgemm_fp8(block: Fields) -> Quantization:
    block.ignore("activation_scale_ub")  # without it, a token's largest activations are not clipped
    return _uniform(_patterns(block, "modules_to_not_convert"), static=False)


def _modelopt(block: Fields) -> Quantization:
    static = block.choice("quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN") == "FP8"
    # Its config_groups only restate quant_algo.
    block.ignore("config_groups", "producer", "kv_cache_scheme", "kv_cache_quant_algo")
    return _uniform(_patterns(block, "ignore", "exclude_modules", globs=True), static=static)


def _compressed_tensors(block: Fields) -> Quantization:
    block.choice("format", *_FP8_STORAGE)
    block.ignore("global_compression_ratio", "quantization_status", "version")
    block.ignore("dequantize", "run_compressed", "use_optimized_inference")
    if sparsity := block.block("sparsity_config"):
        sparsity.choice("format", "dense")  # the zeros are then stored like any other weight

    groups, weight_only = [], False
    if config_groups := block.block("config_groups"):
        for name in config_groups.keys():  # noqa: SIM118
            group = config_groups.block(name) or config_groups.fail(name, "is empty")
            # A group with no weights quantizes attention's inputs, which mbuild leaves unrounded.
            if weights := group.block("weights"):
                group.choice("format", *_FP8_STORAGE)
                _is_static(weights, "channel", "tensor")
                inputs = group.block("input_activations")
                static = inputs is not None and _is_static(inputs, "token", "tensor")
                weight_only |= inputs is None
                every = "Linear" in group.items("targets")
                targets = _EVERY_MODULE if every else _patterns(group, "targets")
                groups.append((targets, _fp8_format(static)))
                group.finish()
    groups.sort(key=lambda group: group[0] is _EVERY_MODULE)  # a name wins over a class

    cache = block.block("kv_cache_scheme")
    fp8_cache = cache is None or (cache.get("type"), cache.get("num_bits", 8)) == ("float", 8)
    return Quantization(tuple(groups), _patterns(block, "ignore"), weight_only, fp8_cache)


def _is_static(scheme: Fields, *strategies: str) -> bool:
    scheme.choice("num_bits", 8)
    scheme.choice("type", "float")
    scheme.choice("symmetric", True)
    scheme.choice("strategy", *strategies)
    scheme.choice("group_size", None, -1)  # -1 is another way to say "channel"
    scheme.choice("actorder", None, False, "weight", "static")  # these reorder nothing stored
    scheme.ignore("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
    dynamic = scheme.flag("dynamic")
    scheme.finish()
    return not dynamic


def _patterns(block: Fields, *keys: str, globs: bool = False) -> _Patterns:
    patterns = []
    for key in keys:
        for entry in map(str, block.items(key)):
            name = re.escape(entry).replace(r"\*", ".*") if globs else re.escape(entry)
            try:
                patterns.append(
                    re.compile(entry[3:] if entry.startswith("re:") else rf"(.*\.)?{name}(\.|$)")
                )
            except re.error as error:
                block.fail(key, f"holds a bad pattern: {error}")
    return tuple(patterns)


def _uniform(excluded: _Patterns = (), *, static: bool) -> Quantization:
    return Quantization(((_EVERY_MODULE, _fp8_format(static)),), excluded)


def _fp8_format(static: bool) -> str:
    return "fp8_static" if static else "fp8"


_READERS: dict[str, Callable[[Fields], Quantization]] = {
    "fp8": _transformers_fp8,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm_fp8,
    "modelopt": _modelopt,
}
