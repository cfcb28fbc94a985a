"""Writes the server's log to stderr, on a thread of its own so that no request waits for it."""

import logging
import os
import queue
import select
import threading
import warnings
from contextlib import suppress

from mbuild_runtime.utils.log import logger

_MAX_UNWRITTEN_LINES = 10_000
_SECONDS_TO_FLUSH = 2
_STDERR = 2


def start_logging(level: str) -> None:
    number = logging.getLevelNamesMapping()[level.upper()]
    # Other libraries stay at warnings: at lower levels, httpx would log each image's URL.
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        level=max(number, logging.WARNING),
        handlers=[_BackgroundHandler()],
    )
    logger.setLevel(number)
    # uvicorn warns about malformed requests, and each of those has a line of its own.
    logging.getLogger("uvicorn.error").setLevel(max(number, logging.ERROR))
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)


class _BackgroundHandler(logging.Handler):
    """Drops lines while stderr is blocked and its backlog is full, and later says how many."""

    def __init__(self) -> None:
        super().__init__()
        self._backlog: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._write_backlog, name="mbuild-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._backlog.qsize() >= _MAX_UNWRITTEN_LINES:
            self._dropped += 1
            return
        self._report_dropped_lines()
        try:
            # A traceback's lines are indented, so that none of them can pass for a record.
            self._backlog.put("\n    ".join(self.format(record).splitlines()))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        """Waits briefly for the backlog to be written. `logging.shutdown` calls it at exit."""
        self._report_dropped_lines()
        self._backlog.put(written := threading.Event())
        written.wait(_SECONDS_TO_FLUSH)

    def _report_dropped_lines(self) -> None:
        if self._dropped:
            message = f"{self._dropped} log lines were dropped, because stderr was blocked"
            self._dropped = 0
            record = logging.makeLogRecord({"levelname": "WARNING", "msg": message})
            self._backlog.put(self.format(record))

    def _write_backlog(self) -> None:
        while True:
            if isinstance(item := self._backlog.get(), threading.Event):
                item.set()
                continue
            # A write that blocked in `sys.stderr` would hold a lock that Python needs to exit.
            data = f"{item}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    select.select([], [_STDERR], [])  # the parent may have made it non-blocking
                    data = data[os.write(_STDERR, data) :]
