"""Starts the real `tritonserver` from NVIDIA's `nvidia-pytriton` wheel, with no container.

Its Python backend needs NumPy 1, so it gets a small environment that borrows everything else from
this one.
"""

import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from mbuild.utils.tool_environment import digest, tool_environment
from mbuild_runtime.errors import MbuildError

_REQUIREMENTS = ["nvidia-pytriton==0.7.0", "numpy==1.26.4"]
_PYTHON = sysconfig.get_python_version()
_PACKAGES = f"lib/python{_PYTHON}/site-packages"
_SERVER = f"{_PACKAGES}/pytriton/tritonserver"


def start_server(
    repository: Path, host: str, ports: dict[str, int], extra_flags: Sequence[str]
) -> NoReturn:
    """Replaces this process with tritonserver."""
    if not any(repository.glob("*/config.pbtxt")):
        raise MbuildError(f"{repository} holds no model: write one with `mbuild triton DIR -o …`")
    if sys.version_info >= (3, 13):
        raise MbuildError("this tritonserver needs NumPy 1, and so Python 3.11 or 3.12")
    root = tool_environment("tritonserver", ["--no-deps", *_REQUIREMENTS], _finish_install)
    # The backend puts a model's path into a shell command unquoted, so it gets a safe link.
    link = root / f"repository-{digest(str(repository.resolve()))}"
    with suppress(FileExistsError):
        link.symlink_to(repository.resolve())
    command = [
        str(root / _SERVER / "bin/tritonserver"),
        f"--model-repository={link}",
        f"--backend-directory={root / _SERVER / 'backends'}",
        *(f"--{service}-address={host}" for service in ports),
        *(f"--{service}-port={port}" for service, port in ports.items()),
        *extra_flags,
    ]
    # The backend takes its Python from PATH, and its libpython from the library path.
    prepended = {"PATH": root / "bin", "LD_LIBRARY_PATH": Path(sys.base_prefix, "lib")}
    paths = {
        name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
        for name, path in prepended.items()
    }
    os.execve(command[0], command, os.environ | paths)


def _finish_install(root: Path) -> None:
    """Installs the backend's stub for this Python, and links in this environment's packages."""
    stub = root / _SERVER / f"python_backend_stubs/{_PYTHON}/triton_python_backend_stub"
    shutil.copy(stub, root / _SERVER / "backends/python")
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    borrowed = (f"import site; site.addsitedir({p!r})\n" for p in user + site.getsitepackages())
    (root / _PACKAGES / "borrowed.pth").write_text("".join(borrowed))
