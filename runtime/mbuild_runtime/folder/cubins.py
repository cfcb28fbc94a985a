"""A GPU target's compiled kernels, each under its `Kernel.key`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

INDEX = "cubins.json"
GPU_TARGET_VERSION = 1
"""Raised when a launcher or kernel changes, since a folder's cubins would then not match."""


@dataclass(frozen=True)
class Cubin:
    entry: str
    threads: int
    shared_bytes: int


def write_index(folder: Path, cubins: Mapping[str, Cubin]) -> None:
    index = {key: asdict(cubins[key]) for key in sorted(cubins)}
    (folder / INDEX).write_text(json.dumps(index, indent=1))


def read_cubins(folder: Path) -> dict[str, tuple[Cubin, bytes]]:
    return {
        key: (Cubin(**fields), (folder / f"{key}.cubin").read_bytes())
        for key, fields in json.loads((folder / INDEX).read_bytes()).items()
    }
