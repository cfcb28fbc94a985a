"""Reads the settings of GPTQ and AWQ, and of auto-round, which stores its weights as they do.

These tools also record how they calibrated, under names that change with each release. So a key
that is not known here gets a note, and is not refused.
"""

import re
from dataclasses import replace

from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.quantization.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    HEAD,
    LAYERS,
    Modules,
    Packing,
    Quantization,
    Rule,
    Scheme,
    integer_codes,
    read_group_size,
    refuse,
)

_MARLIN = "weights that were serialized for Marlin"
_OTHER_MATHS = {
    "is_marlin_format": _MARLIN,
    "rotation": "rotated weights",
    "rotation_config": "rotated weights",
    "adapter": "a quantized model with an EoRA adapter",
}
_HARMLESS = re.compile(
    r"act_\w+|amp|autoround_version|backend|batch_size|block_name_to_quantize|cache_block_outputs"
    r"|damp_\w+|dataset|desc_act|(disable|use)_(exllama|cuda)\w*|do_fuse|enable_\w+|exllama_config"
    r"|fuse_max_seq_len|gradient_accumulate_steps|iters|low_[cg]pu_mem_usage|(minmax_)?lr"
    r"|max_input_length|meta|method|model_\w+|module_name_preceding_first_block|modules_to_fuse"
    r"|nsamples|pad_token_id|provider|scale_dtype|seqlen|static_groups|sym|to_quant_block_names"
    r"|tokenizer|true_sequential|data_type|version"
)


def read_gptq(block: Fields) -> Quantization:
    storage = _storage(block, "checkpoint_format", "format", known=("gptq", "gptq_v2"))
    default = Scheme("gptq" if storage == "gptq" else "gptq_v2", "int4", 128, scale_dtype="F16")
    scheme = _overridden(default, block, block)
    rules: list[Rule] = [(EMBEDDING, None)]
    if not (with_head := block.flag("lm_head")):
        rules.append((HEAD, None))
    if dynamic := block.block("dynamic"):
        for key in dynamic.keys():  # noqa: SIM118
            modules = Modules.matching(dynamic, key, re.sub(r"^[+-]:", "", key))
            changes = None if key.startswith("-:") else dynamic.block(key)
            rules.append((modules, _overridden(scheme, changes, block) if changes else None))
    if with_head:
        rules.append((HEAD, scheme))
    rules.append((Modules.listed(block, "modules_to_not_convert"), None))
    rules.append((Modules.listed(block, "modules_in_block_to_quantize") or EVERY_MODULE, scheme))
    return _finish(block, rules)


def read_awq(block: Fields) -> Quantization:
    _storage(block, "version", "checkpoint_format", "format", known=("gemm",))
    if block.get("backend") == "llm-awq":
        refuse(block, "backend", "llm-awq's packing")
    # quant_config.json has other names for these two.
    bits, group_size = ("w_bit", "q_group_size") if "w_bit" in block else ("bits", "group_size")
    block.ignore("bits", "group_size")
    if block.count(bits, 4) != 4:
        refuse(block, bits, "AWQ in any other width than 4 bits")
    scheme = Scheme(
        "awq",
        "int4",
        read_group_size(block, group_size, 128),
        scale_dtype="F16",
        asymmetric=block.flag("zero_point", True),
    )
    return _finish(
        block,
        [
            (Modules.listed(block, "modules_to_not_convert"), None),
            (EMBEDDING, None),
            (HEAD, scheme if block.flag("lm_head") else None),
            (EVERY_MODULE, scheme),
        ],
    )


def read_auto_round(block: Fields) -> Quantization:
    if block.get("act_bits", 16) != 16:
        refuse(block, "act_bits", "auto-round's formats with quantized activations")
    default = Scheme(_auto_round_packing(block), "int4", 128, scale_dtype="F16")
    scheme = _overridden(default, block, block)
    named: list[Rule] = []
    matched: list[Rule] = []
    if extra := block.block("extra_config"):
        for key in extra.keys():  # noqa: SIM118
            changes = extra.block(key) or extra.fail(key, "is empty")
            own = _overridden(scheme, changes, block)
            if re.fullmatch(r"[\w.]+", key):
                named.append((Modules.named(key), own))
            else:
                matched.append((Modules.matching(extra, key, f".*(?:{key})"), own))
    blocks = block.get("block_name_to_quantize")
    if isinstance(blocks, str):
        quantized = Modules.named(*blocks.split(","))
    else:
        quantized = Modules.listed(block, "block_name_to_quantize")
    return _finish(block, [(EMBEDDING, None), *named, *matched, (quantized or LAYERS, scheme)])


def _auto_round_packing(block: Fields) -> Packing:
    # Early releases named the packing in `backend`.
    early = not block.states("packing_format") and block.get("backend", "auto") != "auto"
    key = "backend" if early else "packing_format"
    name = str(block.get(key, "auto_round:auto_gptq"))
    if "awq" in name:
        return "awq"
    if "gptq" in name:
        return "gptq_v2" if "gptqmodel" in name else "gptq"
    if not re.fullmatch(r"auto_round(:(exllamav2|triton\w*))?", name):
        refuse(block, key, "any of auto-round's packings but those of GPTQ and AWQ")
    return "gptq_v2"


def _storage(block: Fields, *keys: str, known: tuple[str, ...]) -> str:
    """Returns the packing that the first of the stated keys names."""
    stated = {key: str(block.get(key)).lower() for key in keys if block.states(key)}
    for key, name in stated.items():
        if name not in known:
            others = f"any other packing of this method than {' or '.join(known)}"
            refuse(block, key, _MARLIN if "marlin" in name else others)
    return next(iter(stated.values()), known[0])


def _overridden(scheme: Scheme | None, changes: Fields, settings: Fields) -> Scheme | None:
    """Applies the keys in `changes`. `settings` has those that every module shares."""
    if scheme is None or changes.get("bits") in (16, 32):
        return None
    if not str(changes.get("data_type", "int")).startswith("int"):
        refuse(changes, "data_type", "auto-round's floating-point formats")
    codes = integer_codes(changes, "bits", scheme.bits)
    if scheme.packing == "awq" and codes != "int4":
        refuse(changes, "bits", "AWQ in any other width than 4 bits")
    group_size = read_group_size(changes, "group_size", scheme.group_size)
    # With static groups, or one group, GPTQ's order of columns leaves no trace in the file.
    reordered = changes.flag("desc_act", settings.flag("desc_act"))
    reordered &= group_size > 0 and not settings.flag("static_groups")
    return replace(
        scheme,
        codes=codes,
        group_size=group_size,
        asymmetric=not changes.flag("sym", not scheme.asymmetric),
        act_order="desc_act is true" if reordered else None,
    )


def _finish(block: Fields, rules: list[Rule]) -> Quantization:
    for key, what in _OTHER_MATHS.items():
        if block.get(key):
            refuse(block, key, what)
    block.choice("pack_dtype", "int32", "torch.int32")
    block.ignore(*filter(_HARMLESS.fullmatch, block.keys()))
    block.finish(strict=False)
    return Quantization(tuple(rules))
