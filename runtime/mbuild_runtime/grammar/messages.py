"""What the engine and a grammar worker send each other, and the limits on a worker.

The engine sends a `GrammarRequest` or a `MaskRequest`, and the worker answers each with a `Reply`.
"""

import msgspec

CPU_SECONDS, WALL_SECONDS = 5, 30
"""The time that a worker has to compile a grammar, or to compute a mask."""
WORKER_BYTES, ALL_WORKERS_BYTES = 2**30, 2**31
SLOW_SECONDS = 0.01
"""A mask that takes longer than this is slow: no step waits for it, and it gets a low priority."""

TOO_COMPLEX = (
    f"it is too complex or too deeply nested for the {CPU_SECONDS} s of processor time "
    f"and {WORKER_BYTES // 2**30} GiB of memory that a grammar may take"
)


class MaskRequest(msgspec.Struct):
    tokens: dict[int, list[int]]
    """The tokens that each matcher has sampled since its last mask. A new id starts a matcher."""
    ended: list[int]
    """The matchers that will need no more masks."""


class Reply(msgspec.Struct):
    error: str = ""
    """The reason that the grammar is refused, as a whole message."""
    warnings: list[str] = []
    masks: bytes = b""
    """A bitmask for each matcher of the `MaskRequest`, in its order."""
    matcher_errors: dict[int, str] = {}
    slow: bool = False
    worker_bytes: int = 0
    """The memory that the worker has taken since it started."""
