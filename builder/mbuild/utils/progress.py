"""Notes and progress bars, which all go to stderr. A bar shows only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from tqdm import tqdm


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(label: str, total: int, *, unit: str = "B") -> "tqdm[NoReturn]":
    hidden = not sys.stderr.isatty()
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=unit == "B", delay=0.1, disable=hidden
    )


@contextmanager
def hub_progress_only_on_a_terminal() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with ExitStack() as stack:
        if not sys.stderr.isatty() and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)  # the caller's own downloads keep their bars
        yield
