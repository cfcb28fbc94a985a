import logging
from functools import lru_cache

logger = logging.getLogger("mbuild")


@lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    """For what a client would otherwise cause on every request."""
    logger.warning(message)
