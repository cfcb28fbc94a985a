"""The entry point of `mbuild`. Ctrl-C at any moment ends it with one message and status 1."""

import _thread
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn


def run() -> None:
    interrupted = False

    def interrupt(*_: object) -> NoReturn:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = _repeat_lost_interrupts
    try:
        from mbuild.cli import main

        main()
    except BaseException as error:
        # A library may have turned the interrupt into any other error.
        if not interrupted or (isinstance(error, SystemExit) and not error.code):
            raise
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if not isinstance(error, SystemExit):  # after a SystemExit, click has printed this
            print("\nAborted!", file=sys.stderr)
        with suppress(OSError):
            sys.stdout.flush()
        # CPython remembers an interrupt that was raised inside `exec`, as when a dataclass is made,
        # and on a normal exit it would then kill itself with the signal.
        os._exit(1)


def _repeat_lost_interrupts(lost: Any) -> None:
    """Sends Ctrl-C again if it arrived in a finalizer, where Python discards exceptions."""
    if isinstance(lost.exc_value, KeyboardInterrupt):
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(lost)


if __name__ == "__main__":
    run()
