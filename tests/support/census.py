"""`mbuild`, with a signal that makes it count its live objects. Run this file as a script."""

import gc
import json
import os
import signal
import sys
import threading
from collections import Counter

COMMAND = [sys.executable, "-P", __file__]
_MARK = "census: "
_COUNTED = ("mbuild_runtime.", "starlette.", "fastapi.", "asyncio.", "_asyncio.", "PIL.")


def live_objects(server):
    """Asks a server that was started with COMMAND how many objects of each class it holds."""

    def reports():
        lines = server.log.read_text().split("\n")[:-1]
        return [line.partition(_MARK)[2] for line in lines if _MARK in line]

    earlier = len(reports())
    server.process.send_signal(signal.SIGUSR1)
    return Counter(json.loads(server.wait_for(lambda: reports()[earlier:])[0]))


def _report():
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    counts = {f"{kind.__module__}.{kind.__qualname__}": n for kind, n in kinds.items()}
    counted = {name: n for name, n in counts.items() if name.startswith(_COUNTED)}
    # One write, so that a line of the log cannot land before the newline.
    os.write(sys.stderr.fileno(), f"{_MARK}{json.dumps(counted)}\n".encode())


if __name__ == "__main__":
    from runpy import run_module

    signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=_report).start())
    run_module("mbuild", run_name="__main__")
