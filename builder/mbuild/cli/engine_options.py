"""`Engine`'s options as flags, under the same names."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from mbuild_runtime.utils.units import parse_bytes

Command = TypeVar("Command", bound=Callable[..., None])


_OPTIONS: dict[str, dict[str, Any]] = {
    "--max-batch-tokens": {"type": int, "help": "The most tokens in one step.  [default: 512]"},
    "--max-model-len": {"type": int, "help": "The context.  [default: the model's]"},
    "--max-num-seqs": {"type": int, "help": "The most requests in a batch.  [default: 256]"},
    "--kv-cache-bytes": {"type": parse_bytes, "metavar": "SIZE", "help": "Such as 8GiB."},
    "--image-cache-bytes": {"type": parse_bytes, "metavar": "SIZE", "help": "For embeddings."},
    "--prefix-cache/--no-prefix-cache": {"help": "Reuse prompts' pages.  [default: on]"},
    "--speculate": {"help": "off, ngram or draft.  [default: draft, if the engine has one]"},
    "--threads": {"type": int, "help": "[default: the cores that this process may use]"},
    "--device": {"help": "cpu, cuda or cuda:N.  [default: the GPU, if the engine is built for it]"},
    "--executor": {"help": "CPU: avx512_bf16, avx512, avx2 or portable. GPU: direct or tensorrt."},
}


def engine_options(command: Command) -> Command:
    for flag, settings in reversed(_OPTIONS.items()):
        command = click.option(flag, default=None, **settings)(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}
