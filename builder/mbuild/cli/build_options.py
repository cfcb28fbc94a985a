"""The flags that say how a model is compiled, which `compile`, `serve` and `run` share."""

from pathlib import Path
from typing import Any

import click

from mbuild.cli.engine_options import Command, given
from mbuild.config.build import QUANTIZATIONS

_FLAGS: dict[str, dict[str, Any]] = {
    "quantize": {
        "type": click.Choice(QUANTIZATIONS),
        "help": "Quantize the decoder's weights. No data set is needed.",
    },
    "kv_dtype": {
        "type": click.Choice(["bf16", "fp8"]),
        "help": "The data type of the KV cache.  [default: bf16]",
    },
    "lora": {
        "metavar": "ADAPTER",
        "help": "A LoRA adapter from PEFT or mistral-finetune, to merge into the weights.",
    },
    "revision": {"metavar": "REV", "help": "The branch, tag or commit of a model on the hub."},
    "chat_template": {
        "metavar": "FILE",
        "type": click.Path(path_type=Path),
        "help": "A Jinja chat template to write prompts with, in place of the checkpoint's format.",
    },
    "text_only": {"is_flag": True, "default": None, "help": "Leave the image encoder out."},
    "tp": {"type": click.IntRange(1), "help": "Split each layer over this many ranks."},
    "draft": {"metavar": "MODEL", "help": "A draft model for speculative decoding."},
}
quantize_option = click.option("--quantize", **_FLAGS["quantize"])


def build_options(command: Command) -> Command:
    for name, settings in reversed(_FLAGS.items()):
        command = click.option(flag_of(name), **settings)(command)
    return command


def pop_build_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes these flags from a command's, and returns the ones that the user gave."""
    return given({name: flags.pop(name) for name in _FLAGS})


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
