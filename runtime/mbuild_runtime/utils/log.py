"""The logger that all of mbuild writes to, and warnings that clients cannot flood or forge."""

import logging
from collections.abc import Iterable
from itertools import islice

logger = logging.getLogger("mbuild")
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")

_MAX_WARNINGS, _MAX_CHARACTERS = 1024, 400
_MAX_NAMES_PER_OBJECT = 32


class WarningLog:
    """Logs each distinct warning once, as one short line, and stops after `_MAX_WARNINGS`."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._logged: set[str] = set()

    def warn(self, message: str) -> None:
        if len(self._logged) >= _MAX_WARNINGS:
            return
        escaped = (c if c.isprintable() else ascii(c)[1:-1] for c in message[:_MAX_CHARACTERS])
        line = "".join(escaped)[:_MAX_CHARACTERS]
        if line not in self._logged:
            self._logged.add(line)
            logger.warning(line)
            if len(self._logged) == _MAX_WARNINGS:
                logger.warning(f"no more warnings about {self._subject} will be logged")


warn_once = WarningLog("requests").warn
# Unknown fields have a log of their own, so that a flood of them hides no other warning.
_unknown_fields = WarningLog("unknown fields")


def warn_unknown(place: str, names: Iterable[object]) -> None:
    """Logs that the fields `names` of `place`, such as "a request", are ignored."""
    for name in islice(names, _MAX_NAMES_PER_OBJECT):
        _unknown_fields.warn(f"{place} has the unknown field {str(name)[:80]!r}, which is ignored")
