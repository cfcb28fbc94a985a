"""A recipe: one YAML file with a model's choices for compiling, serving and benchmarking."""

import difflib
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mbuild.config.build import TARGETS, BuildConfig
from mbuild_runtime.errors import (
    InputError,
    MbuildError,
    require_flag,
    require_integer,
    require_object,
    require_text,
)
from mbuild_runtime.speculation.choose import MODES
from mbuild_runtime.utils.units import parse_bytes

Reader = Callable[[str, Any], Any]


@dataclass(frozen=True, kw_only=True)
class Bench:
    concurrency: tuple[int, ...] = (1, 4, 16)
    input_tokens: int = 256
    output_tokens: int = 64
    requests_per_stream: int = 4
    startup_timeout: int = 600
    tokenizer: str | None = None
    peers: Mapping[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    build: BuildConfig
    serve: Mapping[str, Any]
    """By the names of `mbuild serve`'s options."""
    bench: Bench
    engine: Path
    """Where its engine goes, unless a flag says otherwise."""


def is_recipe(model: str) -> bool:
    return model.lower().endswith((".yaml", ".yml")) and not Path(model).is_dir()


def read_recipe(path: Path) -> Recipe:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    def model(name: str, value: Any) -> str:
        """A folder beside the recipe, or else a path or hub name as a flag would give it."""
        beside = path.parent / _word(name, value)
        return str(beside) if beside.is_dir() else str(value)

    try:
        # YAML 1.2, in which `off` is a word and a repeated key is an error.
        content = YAML(typ="safe", pure=True).load(path.read_bytes())
        keys = _block({"model": model, "draft": model, **_BUILD, "serve": _SERVE, "bench": _BENCH})
        read = keys("", require_object("a recipe", content))
        if missing := [key for key in ("model", "targets") if key not in read]:
            raise InputError(f"{missing[0]} is missing")
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise MbuildError(f"{path}: {' '.join(str(error).split())}") from None
    serve, bench = read.pop("serve", {}), Bench(**read.pop("bench", {}))
    return Recipe(BuildConfig(**read), serve, bench, Path("engines", path.stem))


def _block(readers: Mapping[str, Reader]) -> Reader:
    def read(name: str, value: Any) -> dict[str, Any]:
        prefix, found = name and f"{name}.", {}
        for key, entry in require_object(name, value).items():
            if key not in readers:
                raise InputError(f"{prefix}{key} is not a key{_advice(key, list(readers))}")
            if entry is not None:
                found[key] = readers[key](f"{prefix}{key}", entry)
        return found

    return read


def _advice(given: object, known: list[str]) -> str:
    close = difflib.get_close_matches(str(given), known, 1)
    return f": did you mean {close[0]}?" if close else f". There are {', '.join(known)}"


def _one_of(*known: str) -> Reader:
    def read(name: str, value: Any) -> str:
        if (word := str(value).lower()) not in known:
            raise InputError(f"{name} cannot be {value!r}{_advice(word, list(known))}")
        return word

    return read


def _several(each: Reader) -> Reader:
    """One alone needs no brackets."""

    def read(name: str, value: Any) -> tuple[Any, ...]:
        if value == []:
            raise InputError(f"{name} is empty")
        return tuple(each(name, item) for item in (value if isinstance(value, list) else [value]))

    return read


def _from(least: int, most: int = 2**31 - 1) -> Reader:
    return lambda name, value: require_integer(name, value, least, most)


def _word(name: str, value: Any) -> str:
    if not require_text(name, value).strip():
        raise InputError(f"{name} is empty")
    return str(value)


def _size(name: str, value: Any) -> int:
    try:
        return parse_bytes(str(value))
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _commands(name: str, value: Any) -> dict[str, list[str]]:
    commands = {}
    for peer, command in require_object(name, value).items():
        words = (
            command if isinstance(command, list) else shlex.split(_word(f"{name}.{peer}", command))
        )
        commands[str(peer)] = list(map(str, words))
        if peer == "mbuild" or "{port}" not in " ".join(commands[str(peer)]):
            raise InputError(f"{name}.{peer} must be another server's command, with {{port}} in it")
    return commands


_BUILD: dict[str, Reader] = {
    "targets": _several(_one_of(*TARGETS)),
    "quantize": _one_of("fp8"),
    "kv_dtype": _one_of("bf16", "fp8"),
    "tp": _from(1),
    "text_only": require_flag,
}
_SERVE = _block(
    {
        **dict.fromkeys(("host", "served_model_name", "device", "executor"), _word),
        **dict.fromkeys(("max_batch_tokens", "max_model_len", "max_num_seqs", "threads"), _from(1)),
        **dict.fromkeys(("max_queue", "drain_seconds"), _from(0)),
        **dict.fromkeys(("kv_cache_bytes", "image_cache_bytes"), _size),
        "port": _from(0, 65535),
        "prefix_cache": require_flag,
        "speculate": _one_of(*MODES),
        "allow_image_host": _several(_word),
    }
)
_BENCH = _block(
    {
        "concurrency": _several(_from(1)),
        **dict.fromkeys(("input_tokens", "requests_per_stream", "startup_timeout"), _from(1)),
        "output_tokens": _from(2),
        "tokenizer": _word,
        "peers": _commands,
    }
)
