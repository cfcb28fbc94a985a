"""What the builder tells the user while it works. It all goes to stderr."""

import sys
from typing import NoReturn

from tqdm import tqdm


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(label: str, total: int, *, unit: str = "B") -> "tqdm[NoReturn]":
    """A bar on a terminal. In a log, only a slow step shows, and only now and then."""
    interval = 0.1 if sys.stderr.isatty() else 5
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        mininterval=interval,
        delay=interval,
    )
