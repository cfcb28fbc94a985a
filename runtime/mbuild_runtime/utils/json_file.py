"""Reads JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from mbuild_runtime.errors import MbuildError


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise MbuildError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull` there")


def read_json_object(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    refuse_lfs_pointer(path, content)
    try:
        value = json.loads(content)
    except ValueError as error:
        raise MbuildError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise MbuildError(f"{path} must hold a JSON object")
    return value
