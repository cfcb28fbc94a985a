"""An engine folder that has been opened and checked."""

import shlex
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.manifest import (
    DRAFT,
    MANIFEST,
    TARGETS,
    WEIGHTS,
    FileRecord,
    Manifest,
    file_sha256,
    rank_weights,
)
from mbuild_runtime.format.tensor_file import TensorFile


class EngineFolder:
    """Opening checks the durable files. A target's own files are checked when it is asked for."""

    def __init__(self, path: Path, parent: Path | None = None) -> None:
        """`parent` is the engine folder that holds this one as its draft."""
        self.path, self._parent = path, parent
        self.manifest = Manifest.read(path)
        self.spec = self.manifest.spec
        for name in self.durable_files():
            self.check(name)

    def durable_files(self) -> list[str]:
        """Returns the files outside targets/, which every later release must be able to open."""
        return [name for name in self.manifest.files if not name.startswith(f"{TARGETS}/")]

    def target_files(self, target: str) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(f"{TARGETS}/{target}/")]

    def target(self, target: str, version: int) -> Path:
        """Returns a target's folder, after checking its files and that they are of `version`."""
        if target not in self.manifest.targets:
            raise MbuildError(
                f"{self.path} was built for {', '.join(self.manifest.targets)}, not for {target}: "
                f"add that with `{self.retarget_command(target)}`"
            )
        if (built := self.manifest.targets[target]["version"]) != version:
            raise MbuildError(
                f"the {target} files of {self.path} are version {built}, and this mbuild runs "
                f"version {version}: rebuild them with `{self.retarget_command(target)}`"
            )
        for name in self.target_files(target):
            self.check(name)
        return self.path / TARGETS / target

    def draft(self) -> "EngineFolder | None":
        return EngineFolder(self.path / DRAFT, self.path) if self.manifest.has_draft else None

    def all_files(self) -> list[str]:
        inner = draft.all_files() if (draft := self.draft()) else []
        return [MANIFEST, *self.manifest.files, *(f"{DRAFT}/{name}" for name in inner)]

    def step_bytes(self) -> int:
        """Returns about how many bytes of weights one rank reads in a step."""
        return sum(weight.nbytes for weight in self.weights().values())

    def weights(self, rank: int = 0) -> dict[str, NDArray[np.uint8]]:
        """Maps the weights that all ranks share, and this rank's part of the others."""
        if self.manifest.weights_layout is None:
            raise MbuildError(
                f"{self.path} was compiled with --no-weights, so it cannot run: "
                f"build it whole with `{self.compile_command()}`"
            )
        own = TensorFile(self.path / rank_weights(rank)).map() if self.spec.tp > 1 else {}
        return TensorFile(self.path / WEIGHTS).map() | own

    def check(self, name: str, *, thorough: bool = False) -> None:
        """Raises if a file is damaged. Only a thorough check reads weights past their header."""
        if damage := _damage(self.path / name, self.manifest.files[name], thorough):
            match name.split("/"):
                case ["targets", target, *_]:
                    command = self.retarget_command(target)
                case _:
                    command = self.compile_command()
            raise MbuildError(f"{self.path / name} {damage}: rebuild it with `{command}`")

    def compile_command(self) -> str:
        """Returns the command that would compile this engine again from its checkpoint."""
        source = self.manifest.source
        flags = ["--revision", source.revision] if source.revision else []
        flags += ["--lora", source.lora.pinned_name] if source.lora else []
        flags += ["--chat-template", source.chat_template] if source.chat_template else []
        flags += ["--quantize", source.quantize] if source.quantize else []
        flags += ["--kv-dtype", "fp8"] if self.spec.kv_dtype == "fp8" else []
        flags += ["--tp", str(self.spec.tp)] if self.spec.tp > 1 else []
        with suppress(MbuildError):  # the draft may be damaged too
            flags += ["--draft", Manifest.read(self.path / DRAFT).source.model]
        flags += ["--text-only"] if source.text_only else []
        if list(self.manifest.targets) != ["cpu"]:
            flags += [word for target in self.manifest.targets for word in ("--target", target)]
        return shlex.join(["mbuild", "compile", source.model, "-o", str(self.path), *flags])

    def retarget_command(self, target: str) -> str:
        """Returns the command that builds a target, for a model and its draft together."""
        folder = self._parent or self.path
        return shlex.join(["mbuild", "compile", str(folder), "--target", target])


def _damage(path: Path, record: FileRecord, thorough: bool) -> str | None:
    if not path.is_file():
        return "is missing"
    if (size := path.stat().st_size) != record.size:
        return f"has {size:,} bytes where {record.size:,} were written"
    if record.header_sha256 is None or thorough:
        return None if file_sha256(path) == record.sha256 else "does not match its checksum"
    try:
        intact = TensorFile(path).header_sha256 == record.header_sha256
    except MbuildError:
        intact = False
    return None if intact else "has a damaged header"
