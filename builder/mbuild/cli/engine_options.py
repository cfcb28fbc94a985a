"""`Engine`'s options as flags, under the same names."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from mbuild_runtime import Engine

Command = TypeVar("Command", bound=Callable[..., None])


def _byte_count(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b?)?", text.lower())):
        raise ValueError(f"{text!r} is not a size like 1048576, 512MiB or 8GB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


_OPTIONS: dict[str, dict[str, Any]] = {
    "--max-batch-tokens": {"type": int, "help": "The most tokens in one step.  [default: 512]"},
    "--max-model-len": {"type": int, "help": "The context.  [default: the model's]"},
    "--max-num-seqs": {"type": int, "help": "The most requests in a batch.  [default: 256]"},
    "--kv-cache-bytes": {"type": _byte_count, "metavar": "SIZE", "help": "Such as 8GiB."},
    "--prefix-cache/--no-prefix-cache": {"help": "Reuse prompts' pages.  [default: on]"},
    "--speculate": {"help": "Only 'off'."},
    "--threads": {"type": int, "help": "[default: the cores that this process may use]"},
    "--device": {"help": "cpu, cuda or cuda:N.  [default: the GPU, if the engine is built for it]"},
    "--executor": {"help": "CPU: avx512_bf16, avx2 or portable. GPU: direct or tensorrt."},
}


def engine_options(command: Command) -> Command:
    for flag, settings in reversed(_OPTIONS.items()):
        command = click.option(flag, default=None, **settings)(command)
    return command


def open_engine(folder: str, options: dict[str, Any]) -> Engine:
    return Engine(folder, **{name: value for name, value in options.items() if value is not None})
