"""Tells apart the two wheels that hold this package: the full one, and the runtime's."""

import warnings
from pathlib import Path

from mbuild_runtime.errors import MbuildError

FULL, RUNTIME = "mbuild-engines", "mbuild-runtime"
PACKAGE = Path(__file__).parents[1]
_UNINSTALL = f"run `pip uninstall {FULL} {RUNTIME}`, and then install only one of them"


def require_builder(purpose: str) -> None:
    """Raises unless the builder is installed. `purpose` is the subject of the error's sentence."""
    if not _has_builder():
        raise MbuildError(
            f"{purpose} needs the builder, which {RUNTIME} leaves out: run `pip uninstall "
            f"{RUNTIME}` and install {FULL} in its place, or use a machine that has {FULL}"
        )
    if both := _both_wheels():
        full, runtime = map(_file_hashes, both)
        if not runtime.items() <= full.items():
            raise MbuildError(
                f"different builds of {FULL} and {RUNTIME} are installed, and one has overwritten "
                f"files of the other: {_UNINSTALL}"
            )


def warn_if_both_are_installed() -> None:
    if _both_wheels():
        warnings.warn(
            f"{FULL} and {RUNTIME} are both installed. They share files, so upgrading or removing "
            f"either breaks the other: {_UNINSTALL}",
            stacklevel=2,
        )


def installed_wheel() -> str:
    return FULL if _has_builder() else RUNTIME


def _has_builder() -> bool:
    return (PACKAGE / "compiler/compile.py").is_file()


def _both_wheels() -> list[Path]:
    """Returns both .dist-info folders or neither. Only those beside this package share files."""
    patterns = (f"{name.replace('-', '_')}-*.dist-info" for name in (FULL, RUNTIME))
    found = [folder for pattern in patterns for folder in sorted(PACKAGE.parent.glob(pattern))[-1:]]
    return found if len(found) == 2 else []


def _file_hashes(dist_info: Path) -> dict[str, str]:
    from importlib.metadata import Distribution

    files = Distribution.at(dist_info).files or ()
    return {str(f): f.hash.value for f in files if f.hash and f.suffix in (".py", ".so")}
