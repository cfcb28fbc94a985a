"""Reads a checkpoint's sampling defaults from generation_config.json, as vLLM does."""

from collections.abc import Mapping
from pathlib import Path

from mbuild.utils.progress import note
from mbuild_runtime.errors import InputError
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.json_file import read_json_object

GENERATION_CONFIG = "generation_config.json"
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# tokenizer.py reads the end tokens. The other keys say nothing about which token comes next.
_NOT_SAMPLING = (
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "eos_token_id",
    "pad_token_id",
    "transformers_version",
    "use_cache",
)


def read_sampling_defaults(checkpoint: Path) -> dict[str, int | float]:
    """Returns the defaults by their names in `SamplingParams`, and notes each key that is unused.

    vLLM also takes `max_new_tokens`, which would cut replies short without the client's asking.
    """
    path = checkpoint / GENERATION_CONFIG
    content = read_json_object(path) if path.is_file() else {}
    stated = {k: v for k, v in content.items() if v is not None and k not in _NOT_SAMPLING}
    defaults = {}
    for name in filter(stated.__contains__, _SAMPLING_FIELDS):
        value = stated.pop(name)
        if name == "top_k" and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            SamplingParams(**{name: value})
        except InputError as error:
            note(f"{GENERATION_CONFIG}: not using {name}, since {error}")
        else:
            defaults[name] = value
    if stated.pop("do_sample", None) is False and defaults.get("temperature") != 0:
        note(
            f"{GENERATION_CONFIG}: not using do_sample, which vLLM ignores too. "
            "A temperature of 0 makes a reply greedy"
        )
    if unused := [name for name, value in stated.items() if value is not False]:
        note(f"{GENERATION_CONFIG}: not using {', '.join(unused)}")
    return defaults


def describe_defaults(defaults: Mapping[str, int | float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in defaults.items())
