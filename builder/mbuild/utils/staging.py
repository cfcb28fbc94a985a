"""Replaces an engine folder atomically, so that a compile which dies leaves the old one whole."""

import ctypes
import errno
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.manifest import is_engine, is_entry

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise MbuildError(f"{destination} is a file, so it will not be replaced: choose another -o")
    entries = {path.name for path in destination.iterdir()}
    if entries and not is_engine(destination):
        raise MbuildError(
            f"{destination} is not an engine, so it will not be replaced: choose another -o"
        )
    if strays := sorted(name for name in entries if not is_entry(name)):
        raise MbuildError(
            f"{destination} holds {', '.join(strays)} beside the engine, and replacing it would "
            "lose that: move it away, or choose another -o"
        )
    if destination.is_mount() or Path.cwd().is_relative_to(destination.resolve()):
        raise MbuildError(
            f"{destination} is the working directory or a mount point, and an engine takes its "
            "folder's place: give -o a folder inside it"
        )


@contextmanager
def staged(destination: Path, check: Callable[[Path], None] = check_destination) -> Iterator[Path]:
    """Yields an empty folder, which replaces the destination if the block and `check` succeed."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{destination.name}.mbuild-"
    for leftover in destination.parent.glob(f"{glob.escape(prefix)}*"):
        with suppress(OSError), _locked(leftover):  # a live compile holds its lock
            shutil.rmtree(leftover)

    with (
        _reporting_a_full_disk(destination),
        tempfile.TemporaryDirectory(prefix=prefix, dir=destination.parent) as work,
        _locked(Path(work)),
    ):
        folder = Path(work, "engine")
        folder.mkdir()
        yield folder
        for path in (*folder.rglob("*"), folder):
            with _opened(path) as descriptor:
                os.fsync(descriptor)
        check(destination)
        _replace(destination, folder)


def link_or_copy(source: Path, destination: Path) -> None:
    """Hard-links a file if possible. That is safe, since no compile edits a file in place."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), destination)
    except OSError:  # another file system
        shutil.copyfile(source, destination)


def _replace(destination: Path, new: Path) -> None:
    if not destination.exists():
        new.rename(destination)
    elif ctypes.CDLL(None).renameat2(
        _AT_FDCWD, bytes(new), _AT_FDCWD, bytes(destination), _RENAME_EXCHANGE
    ):
        # NFS cannot swap two folders. The old engine moves to a name that no clean-up removes.
        previous = destination.rename(f"{destination}.previous-{os.getpid()}")
        try:
            new.rename(destination)
        finally:
            previous.rename(new if destination.exists() else destination)


@contextmanager
def _reporting_a_full_disk(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise MbuildError(f"cannot write {destination}: {error.strerror}") from None


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
