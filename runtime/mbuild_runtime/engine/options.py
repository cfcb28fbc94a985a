"""The engine's options, declared once.

`Runner` checks its keyword arguments against this struct. The command-line flags, a recipe's
`serve` block and the Triton model's parameters are derived from it.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, inspect

from mbuild_runtime.speculation.choose import MODES
from mbuild_runtime.utils.structs import field_types

MAX_POSITIONS = 2**24  # RoPE computes its angles in float32, which holds no odd number past this
MAX_INT32 = 2**31 - 1


def _help(text: str, *, default: str | None = None, size: bool = False) -> Meta:
    """`default` says what None means. A `size` may be written with a unit, as in 8GiB."""
    return Meta(extra={"help": text, "default": default, "size": size})


_Positive = Annotated[int, Meta(ge=1)]


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True):
    max_batch_tokens: Annotated[_Positive, _help("The maximum number of tokens in a step.")] = 512
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=MAX_POSITIONS)] | None,
        _help("The context length, in tokens.", default="the model's"),
    ] = None
    max_num_seqs: Annotated[
        int, Meta(ge=1, le=MAX_INT32), _help("The maximum number of requests in a batch.")
    ] = 256
    kv_cache_bytes: Annotated[
        _Positive | None,
        _help("The size of the KV cache, such as 8GiB.", default="set by free memory", size=True),
    ] = None
    image_cache_bytes: Annotated[
        _Positive | None,
        _help("The size of the image embedding cache.", default="enough for a request", size=True),
    ] = None
    prefix_cache: Annotated[bool, _help("Reuse the KV cache of earlier prompts.")] = True
    speculate: Annotated[
        Literal[MODES] | None,  # type: ignore[valid-type]
        _help("Speculative decoding: off, ngram or draft.", default="draft, if the engine has one"),
    ] = None
    threads: Annotated[
        _Positive | None,
        _help("The number of CPU threads.", default="the cores that this process may use"),
    ] = None
    device: Annotated[
        str | None,
        _help("cpu, cuda or cuda:N.", default="the GPU, if the engine is built for it"),
    ] = None
    executor: Annotated[
        str | None,
        _help(
            "On the CPU, amx, avx512_bf16, avx512_vnni, avx512, avx2_vnni, avx2, neon_bf16, "
            "neon_dotprod, neon or portable. On a GPU, direct or tensorrt.",
            default="the fastest on the CPU, and direct on a GPU",
        ),
    ] = None


@dataclass(frozen=True)
class Option:
    """One field of `EngineOptions`, as a front end that parses text needs it."""

    kind: Literal["integer", "size", "flag", "text"]
    help: str
    default: str
    """The default, in words."""


def describe_options() -> dict[str, Option]:
    options = {}
    defaults = EngineOptions()
    for name, info in field_types(EngineOptions).items():
        assert isinstance(info, inspect.Metadata)
        assert info.extra is not None
        text, default = info.extra["help"], getattr(defaults, name)
        in_words = info.extra["default"] or str(default)
        if isinstance(info.type, inspect.BoolType):
            options[name] = Option("flag", text, "on" if default else "off")
        elif isinstance(info.type, inspect.IntType):
            options[name] = Option("size" if info.extra["size"] else "integer", text, in_words)
        else:
            options[name] = Option("text", text, in_words)
    return options
