"""What a config says about its quantized weights, whichever tool wrote it."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

from mbuild.checkpoints.fields import Fields
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.fp8 import FP8, FP8_STATIC
from mbuild_plugins.weight_formats.grouped import GROUP_SIZES, grouped_format

Packing = Literal["fp8", "block_fp8", "compressed_integers", "gptq", "gptq_v2", "awq", "nvfp4"]
ALTERNATIVES = (
    "Compile the unquantized model with --quantize int4 or int8, or use a copy in 4-bit or 8-bit "
    "compressed-tensors, AWQ or GPTQ"
)
_PREFIXES = ("", "model.", "language_model.", "language_model.model.", "model.language_model.")


@dataclass(frozen=True)
class Scheme:
    """How one linear layer is quantized and stored."""

    packing: Packing
    codes: Literal["fp8", "int4", "int8", "e2m1"] = "fp8"
    group_size: int = 0
    """How many inputs share a scale. 0 is the whole row."""
    block_rows: int = 1
    """How many outputs share a scale."""
    scale_dtype: str = "F32"
    """The type in which this writer stores scales. Few configs state it."""
    asymmetric: bool = False
    static: bool = False
    """Whether the checkpoint has a scale for FP8 activations."""
    act_order: str | None = None
    """The setting, if any, by which a group's inputs may not be adjacent."""

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "e2m1") else 8

    @property
    def format(self) -> WeightFormat:
        """The engine's format. Where it has smaller groups, each stored scale is repeated."""
        if self.packing == "fp8":
            return FP8_STATIC if self.static else FP8
        group_size = self.group_size and _engine_group_size(self.group_size)
        return grouped_format(self.codes, group_size, self.scale_dtype, self.asymmetric)


NVFP4 = Scheme("nvfp4", "e2m1", 16, scale_dtype="F8_E4M3")


@dataclass(frozen=True)
class Modules:
    """Some modules. A name also selects everything inside the module that it names."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def named(cls, *names: str) -> "Modules":
        return cls(frozenset(name.strip(". ") for name in names))

    @classmethod
    def matching(cls, block: Fields, key: str, pattern: str) -> "Modules":
        try:
            return cls(patterns=(re.compile(pattern),))
        except re.error as error:
            block.fail(key, f"holds a bad pattern: {error}")

    @classmethod
    def listed(cls, block: Fields, *keys: str) -> "Modules":
        """Reads lists of names, of globs, and of patterns that start with `re:`."""
        names, patterns = [], list[re.Pattern[str]]()
        for key in keys:
            for entry in _flattened(block.items(key)):
                if entry.startswith("re:"):
                    patterns += cls.matching(block, key, entry[3:]).patterns
                elif "*" in entry:
                    glob = re.escape(entry).replace(r"\*", ".*")
                    patterns.append(re.compile(rf"(.*\.)?{glob}(\.|$)"))
                else:
                    names.append(entry)
        return replace(cls.named(*names), patterns=tuple(patterns))

    def __bool__(self) -> bool:
        return bool(self.names or self.patterns)


EMBEDDING = Modules.named("embed_tokens", "tok_embeddings")
HEAD = Modules.named("lm_head", "output")
LAYERS = Modules.named("layers")
EVERY_MODULE = Modules(patterns=(re.compile(""),))
Rule = tuple[Modules, Scheme | None]
"""Some modules with their scheme. None leaves them unquantized."""


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...] = ()
    """The first rule that matches a module applies."""
    weight_only: bool = False
    """Whether FP8 weights meet unquantized activations."""
    fp8_kv_scales: bool = True
    """Whether any stored key and value scales were made for an FP8 cache."""

    def scheme_of(self, *names: str) -> Scheme | None:
        """Returns the scheme of a module, given its names, such as `layers.0.mlp.up_proj`."""
        whole = [prefix + name for name in names for prefix in _PREFIXES]
        parts = {run for name in whole for run in _runs_of_parts(name)}
        for modules, scheme in self.rules:
            if not parts.isdisjoint(modules.names) or any(
                pattern.match(name) for pattern in modules.patterns for name in whole
            ):
                return scheme
        return None

    def candidates(self, *names: str) -> list[Scheme]:
        """Returns the module's scheme and then the others, since a config's lists may be stale."""
        schemes = (self.scheme_of(*names), *(scheme for _, scheme in self.rules))
        return list(dict.fromkeys(filter(None, schemes)))


def refuse(block: Fields, key: str, what: str) -> NoReturn:
    """Refuses a kind of checkpoint that mbuild does not read, and says what to use instead."""
    value = json.dumps(block.get(key))
    block.fail(key, f"is {value}, and mbuild does not read {what}. {ALTERNATIVES}")


def integer_codes(block: Fields, key: str, default: int) -> Literal["int4", "int8"]:
    if (bits := block.count(key, default)) not in (4, 8):
        refuse(block, key, f"{bits}-bit weights")
    return "int4" if bits == 4 else "int8"


def read_group_size(block: Fields, key: str, default: int) -> int:
    """Returns 0 for a group of -1, which is the whole row."""
    size = block.get(key, default)
    return 0 if size in (-1, 0) else checked_group_size(block, key, size)


def checked_group_size(block: Fields, key: str, value: object) -> int:
    if not _engine_group_size(size := block.as_count(key, value)):
        smallest = min(filter(None, GROUP_SIZES))
        refuse(block, key, f"groups of inputs whose size is not a multiple of {smallest}")
    return size


def read_blocks(block: Fields, key: str, scale_dtype: str = "F32") -> Scheme:
    """Reads FP8 blocks from a pair of sizes."""
    if len(sizes := block.items(key)) != 2:
        block.fail(key, f"must be a block's outputs and inputs, not {json.dumps(block.get(key))}")
    rows, columns = block.as_count(key, sizes[0]), checked_group_size(block, key, sizes[1])
    return Scheme("block_fp8", "fp8", columns, rows, scale_dtype)


def _engine_group_size(stored: int) -> int:
    return max((size for size in GROUP_SIZES if size and stored % size == 0), default=0)


def _flattened(entries: Iterable[object]) -> Iterable[str]:
    for entry in entries:
        yield from _flattened(entry) if isinstance(entry, list) else [str(entry)]


def _runs_of_parts(name: str) -> Iterable[str]:
    parts = name.split(".")
    return (".".join(parts[first:end]) for end in range(len(parts) + 1) for first in range(end))
