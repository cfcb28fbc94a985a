"""Notes and progress bars, which all go to stderr. A bar shows only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm  # importing it takes a part of the first second of `mbuild run`


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(label: str, total: int, *, unit: str = "B") -> "tqdm[NoReturn]":
    from tqdm import tqdm

    hidden = not sys.stderr.isatty()
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=unit == "B", delay=0.1, disable=hidden
    )


@contextmanager
def library_bars_only_on_a_terminal() -> Iterator[None]:
    """The hub, transformers and compressed-tensors all use tqdm, and the last has no switch."""
    from tqdm import tqdm

    start: Any = tqdm.__init__

    def start_hidden(*arguments: Any, **options: Any) -> None:
        start(*arguments, **options | {"disable": True})

    if not sys.stderr.isatty():
        tqdm.__init__ = start_hidden  # type: ignore[method-assign]
    try:
        yield
    finally:
        tqdm.__init__ = start  # type: ignore[method-assign]
