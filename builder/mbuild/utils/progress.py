"""Notes and progress bars of the builder, which all go to stderr."""

import sys
from typing import NoReturn

from tqdm import tqdm


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(label: str, total: int, *, unit: str = "B") -> "tqdm[NoReturn]":
    """Returns a progress bar. In a log file it shows only for slow steps, every five seconds."""
    interval = 0.1 if sys.stderr.isatty() else 5
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        mininterval=interval,
        delay=interval,
    )
