"""manifest.json, which lists what an engine folder holds, with a checksum for each file."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.utils.json_file import read_json_object

MANIFEST = "manifest.json"
_NEW_MANIFEST = f"{MANIFEST}.new"
DECODER, ENCODER = "decoder", "encoder"
"""The stems of each graph's files: NAME.onnx, and a target's NAME.json and NAME.plan."""
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer"
TARGETS = "targets"
DRAFT = "draft"
"""The subfolder of the draft model, which is an engine folder of its own."""
_ENTRY = re.compile(
    rf"{MANIFEST}|({DECODER}|{ENCODER})\.onnx|weights(\.\d+)?\.safetensors|{TOKENIZER}|{TARGETS}|{DRAFT}"
)

FORMAT = "mbuild-engine"
FORMAT_VERSION = 2
"""The newest version. A folder has the oldest that holds it, so that older releases can open it."""
_VERSION_1_LAYERS = ("bf16", "fp8", "fp8_static")


def rank_weights(rank: int) -> str:
    return f"weights.{rank}.safetensors"


def is_entry(name: str) -> bool:
    """Returns whether an engine folder may hold a file or subfolder of this name."""
    return name == _NEW_MANIFEST or bool(_ENTRY.fullmatch(name))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str
    header_sha256: str | None = None
    """The hash of a weights file's header, since the whole is too large to hash at each start."""


@dataclass(frozen=True)
class LoraSource:
    """The adapter that was merged into the checkpoint's weights."""

    model: str
    """A hub name or an absolute path."""
    revision: str | None
    """The hub's commit that was read, or None for a folder."""
    requested_revision: str | None
    sha256: str
    """The hash of the adapter's weights file."""

    @property
    def pinned_name(self) -> str:
        """The argument of `--lora` that reads the same adapter again."""
        return f"{self.model}@{self.revision}" if self.revision else self.model


@dataclass(frozen=True)
class Source:
    """The engine's checkpoint, for `verify` and for the command that rebuilds a damaged folder."""

    model: str
    revision: str | None
    """The hub's commit that was read, or None for a folder."""
    layout: str
    quantize: str | None
    text_only: bool = False
    requested_revision: str | None = None
    """The branch, tag or commit that `--revision` named."""
    chat_template: str | None = None
    """The absolute path of the file that `--chat-template` named."""
    chat_template_sha256: str | None = None
    lora: LoraSource | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    spec: DecoderSpec
    source: Source
    tools: dict[str, str]
    weights_layout: str | None
    """The layout of the weights, or None if the engine was compiled without them."""
    targets: dict[str, dict[str, Any]]
    files: dict[str, FileRecord]
    has_draft: bool = False
    sampling_defaults: dict[str, int | float] = field(default_factory=dict)
    """The checkpoint's values for the fields of `SamplingParams` that a request leaves out."""

    def write(self, folder: Path) -> None:
        content: dict[str, Any] = {
            "format": FORMAT,
            "format_version": _format_version(self.spec),
            **asdict(self),
        }
        if self.source.lora is None:
            del content["source"]["lora"]
        content["checksum"] = _checksum(content)
        # `mbuild tune` rewrites a live engine's manifest, which must stay whole if that dies.
        new = folder / _NEW_MANIFEST
        with new.open("w") as file:
            print(json.dumps(content, indent=1), file=file, flush=True)
            os.fsync(file)
        new.replace(folder / MANIFEST)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not folder.is_dir():
            raise MbuildError(f"there is no engine folder at {folder}")
        advice = "make one with `mbuild compile MODEL -o DIR`"
        if not (folder / MANIFEST).is_file():
            raise MbuildError(f"{folder} is not an engine, since it has no {MANIFEST}: {advice}")
        try:
            content = read_json_object(folder / MANIFEST)
        except MbuildError as error:
            raise MbuildError(f"{error}. The engine is damaged: {advice}") from None
        if content.get("format") != FORMAT:
            raise MbuildError(f"{folder / MANIFEST} is not an engine's manifest: {advice}")
        if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise MbuildError(
                f"{folder} has engine format {version}, and this mbuild reads formats up to "
                f"{FORMAT_VERSION}: upgrade mbuild, or {advice}"
            )
        if content.pop("checksum", None) != _checksum(content):
            raise MbuildError(f"{folder / MANIFEST} was edited or damaged: {advice}")
        return msgspec.convert(content, cls)


def is_engine(folder: Path) -> bool:
    """Also accepts a damaged engine or another format version, so that those can be replaced."""
    manifest = folder / MANIFEST
    return manifest.is_file() and f'"{FORMAT}"'.encode() in manifest.read_bytes()


def _format_version(spec: DecoderSpec) -> int:
    if spec.experts or spec.latent:
        return 2
    layers = (name for layer in spec.layers for name in layer.weight_formats.values())
    ends_in_bf16 = spec.embedding_format == spec.head_format == "bf16"
    return 1 if ends_in_bf16 and all(name in _VERSION_1_LAYERS for name in layers) else 2


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
