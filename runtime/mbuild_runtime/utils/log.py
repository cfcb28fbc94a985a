"""The logger that all of mbuild writes to."""

import logging
from functools import lru_cache

logger = logging.getLogger("mbuild")


@lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    """Logs each distinct warning once, so that a client cannot repeat it with every request."""
    logger.warning(message)
