"""Starts and stops the servers that a benchmark measures."""

import http.client
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mbuild_runtime.errors import MbuildError

_SECONDS_TO_STOP = 30


@contextmanager
def started(
    name: str, command: Sequence[str], values: Mapping[str, str], timeout: int, log: Path
) -> Iterator[str]:
    """Yields the server's URL. {port} and each {key} of `values` are filled into `command`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for key, value in {"port": str(port), **values}.items():
        command = [word.replace(f"{{{key}}}", value) for word in command]
    # The measured servers are on loopback and take no key.
    environment = {key: value for key, value in os.environ.items() if key != "MBUILD_API_KEY"}
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment,
            process_group=0,
        )
    # The server is in a group of its own, so SIGTERM must unwind as Ctrl-C does, or it would stay.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        deadline = time.monotonic() + timeout
        while not _is_ready(port):
            if process.poll() is not None:
                last_lines = " ".join(log.read_text(errors="replace").splitlines()[-3:])
                raise MbuildError(f"{name} ended with status {process.returncode}: {last_lines}")
            if time.monotonic() > deadline:
                raise MbuildError(
                    f"{name} did not answer within its startup_timeout of {timeout} s: see {log}"
                )
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        # Its workers are in its group, and must free the hardware for the next server.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_SECONDS_TO_STOP)
        signal.signal(signal.SIGTERM, previous_handler)


def _is_ready(port: int) -> bool:
    """Some servers list their models while they are still loading, and some have no /health."""
    return _status(port, "/v1/models") == 200 and _status(port, "/health") in (200, 404)


def _status(port: int, path: str) -> int | None:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", path)
        return connection.getresponse().status
    return None
