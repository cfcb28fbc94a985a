"""Virtual environments in the user's cache, for tools whose dependencies clash with mbuild's."""

import hashlib
import subprocess
import sys
import venv
from collections.abc import Callable, Sequence
from pathlib import Path

from mbuild.utils.locks import exclusive_lock
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.utils.host import cache_folder


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def tool_environment(
    name: str, pip_arguments: Sequence[str], finish: Callable[[Path], None] | None = None
) -> Path:
    """Returns the environment's folder. The first use installs the tool and calls `finish`."""
    root = cache_folder() / f"{name}-{digest((sys.prefix, sys.version, pip_arguments))}"
    with exclusive_lock(root.with_suffix(".lock"), root):
        if not (root / "ready").exists():
            note(f"installing {name} in {root}, once")
            venv.create(root, clear=True, symlinks=True, with_pip=True)
            pip = [str(root / "bin/python"), "-m", "pip", "install", "--no-compile", *pip_arguments]
            if (result := subprocess.run(pip, capture_output=True, text=True)).returncode:
                raise MbuildError(f"pip cannot install {name}: {result.stderr.strip()[-500:]}")
            if finish:
                finish(root)
            (root / "ready").touch()
    return root
