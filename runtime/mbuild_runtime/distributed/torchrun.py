import os


def torchrun_rank(ranks: int) -> int | None:
    """This process's rank, if torchrun has started exactly one process for each."""
    started = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") == str(ranks)
    return int(os.environ["RANK"]) if started and ranks > 1 else None
