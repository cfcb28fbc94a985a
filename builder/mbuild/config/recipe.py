"""Recipes: YAML files with the settings for compiling, serving and benchmarking one model."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mbuild.config.blocks import read_block, require_word
from mbuild.config.build import QUANTIZATIONS, TARGETS, BuildConfig
from mbuild_runtime.engine.options import MAX_INT32, EngineOptions
from mbuild_runtime.errors import InputError, MbuildError, require_object
from mbuild_runtime.utils.log import LOG_LEVELS

_Positive = Annotated[int, Meta(ge=1, le=MAX_INT32)]
_NonNegative = Annotated[int, Meta(ge=0, le=MAX_INT32)]


@dataclass(frozen=True, kw_only=True)
class Bench:
    """The settings of `mbuild bench`."""

    concurrency: tuple[int, ...] = (1, 4, 16)
    input_tokens: int = 256
    output_tokens: int = 64
    length_spread: float = 0
    """The fraction by which a prompt or a reply may be shorter or longer than the lengths above."""
    requests_per_stream: int = 4
    startup_timeout: int = 600
    tokenizer: str | None = None
    peers: Mapping[str, list[str]] = field(default_factory=dict)
    """The command that starts each of the other servers, by the server's name."""


@dataclass(frozen=True)
class Recipe:
    build: BuildConfig
    serve: Mapping[str, Any]
    """The options of `mbuild serve` that the recipe sets, by name."""
    bench: Bench
    engine: Path
    """The folder that the engine is written to, unless a flag names another."""


# These three structs declare a recipe's keys. The command that uses a key has its default.


class _ServeKeys(EngineOptions, frozen=True, kw_only=True):
    host: str | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    served_model_name: str | None = None
    max_queue: _NonNegative | None = None
    drain_seconds: _NonNegative | None = None
    max_buffer_bytes: Annotated[int, Meta(ge=1, extra={"size": True})] | None = None
    allow_image_host: tuple[str, ...] | None = None
    allowed_origin: tuple[str, ...] | None = None
    log_level: Literal[LOG_LEVELS] | None = None  # type: ignore[valid-type]


class _BenchKeys(Struct):
    concurrency: tuple[_Positive, ...] | None = None
    input_tokens: _Positive | None = None
    output_tokens: Annotated[int, Meta(ge=2, le=MAX_INT32)] | None = None
    length_spread: Annotated[float, Meta(ge=0, lt=1)] | None = None
    requests_per_stream: _Positive | None = None
    startup_timeout: _Positive | None = None
    tokenizer: str | None = None
    peers: dict[Any, Any] | None = None


class _RecipeKeys(Struct):
    model: str
    targets: tuple[Literal[TARGETS], ...]  # type: ignore[valid-type]
    revision: str | None = None
    chat_template: str | None = None
    draft: str | None = None
    lora: str | None = None
    quantize: Literal[QUANTIZATIONS] | None = None  # type: ignore[valid-type]
    kv_dtype: Literal["bf16", "fp8"] | None = None
    tp: _Positive | None = None
    text_only: bool | None = None
    serve: _ServeKeys | None = None
    bench: _BenchKeys | None = None


def is_recipe(model: str) -> bool:
    return model.lower().endswith((".yaml", ".yml")) and not Path(model).is_dir()


def read_recipe(path: Path) -> Recipe:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        # This is YAML 1.2, in which `off` is a string and a repeated key is an error.
        content = YAML(typ="safe", pure=True).load(path.read_bytes())
        build = read_block(_RecipeKeys, require_object("a recipe", content))
        serve, bench = build.pop("serve", {}), build.pop("bench", {})
        peers = bench.pop("peers", {})
        commands = {str(name): _peer_command(name, command) for name, command in peers.items()}
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise MbuildError(f"{path}: {' '.join(str(error).split())}") from None
    for key in build.keys() & {"model", "draft", "lora"}:
        beside_recipe = path.parent / build[key]
        if beside_recipe.exists():  # otherwise it is a path or a hub name, as in a flag
            build[key] = str(beside_recipe)
    if "chat_template" in build:
        build["chat_template"] = path.parent / Path(build["chat_template"]).expanduser()
    engine = Path("engines", path.stem)
    return Recipe(BuildConfig(**build), serve, Bench(**bench, peers=commands), engine)


def _peer_command(peer: object, command: object) -> list[str]:
    """Reads a command that is either a list of arguments or a shell-style string."""
    key = f"bench.peers.{peer}"
    arguments = command if isinstance(command, list) else shlex.split(require_word(key, command))
    words = [str(argument) for argument in arguments]
    if peer == "mbuild" or "{port}" not in " ".join(words):
        raise InputError(f"{key} must be another server's command, with {{port}} in it")
    return words
