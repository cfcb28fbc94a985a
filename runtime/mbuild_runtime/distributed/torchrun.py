"""Detects whether torchrun started this process as one of an engine's ranks."""

import os


def torchrun_rank(ranks: int) -> int | None:
    """Returns this process's rank if torchrun started exactly `ranks` processes, or else None."""
    started = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") == str(ranks)
    return int(os.environ["RANK"]) if started and ranks > 1 else None
