"""Real server processes, on loopback ports of their own."""

import http.client
import json
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

MBUILD = [sys.executable, "-m", "mbuild"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def patched(code):
    """Returns a command that runs `code`, which may shorten a timeout, and then `mbuild`."""
    return [sys.executable, "-c", f"{code}\nfrom mbuild.cli import main\nmain()"]


def eventually(condition, explain=lambda: "it did not happen"):
    """Waits until `condition` is true. The deadline only keeps a bug from hanging the suite."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return value


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def get(url):
    """Returns the body, or None unless the URL answers with a 200."""
    with suppress(OSError), _DIRECT.open(url, timeout=10) as response:
        return response.read().decode() or "ok"


def send(server, path, body=None, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def ask(server, path, body=None, **headers):
    with closing(send(server, path, body, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@contextmanager
def stalled_reader(server, path, body):
    """Sends a request, and reads nothing. `events` can still read the connection that it yields."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    with closing(connection):
        connection.sock = socket.socket()
        connection.sock.settimeout(120)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sock.connect((connection.host, connection.port))
        connection.request("POST", path, json.dumps(body).encode())
        yield connection


def unfinished_body(server, path, size):
    """Sends all but the last byte of a body of `size` bytes."""
    return closing(send(server, path, b" " * (size - 1), **{"Content-Length": str(size)}))


def events(connection):
    lines = connection.getresponse().read().decode().split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def wait_for(self, condition):
        def check():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        return eventually(check, self.log.read_text)

    def whole_log(self):
        """A thread writes the log. This waits for the lines of every request answered so far."""
        marker = secrets.token_hex(8)
        ask(self, f"/{marker}")
        self.wait_for(lambda: marker in self.log.read_text())
        return self.log.read_text()

    def memory(self, field="VmRSS"):
        """Returns the process's resident bytes, or with "VmHWM" their peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024

    def metric(self, name):
        families = text_string_to_metric_families(get(f"{self.url}/metrics"))
        return sum(s.value for f in families for s in f.samples if s.name == f"mbuild_{name}")


@contextmanager
def running(*command):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()
            process.wait()


@contextmanager
def serving(engine, *flags, command=MBUILD):
    with running(*command, "serve", engine, "--port", 0, "--threads", 1, *flags) as server:
        pattern = r"serving at (http://\S+)/v1"
        server.url = server.wait_for(lambda: re.search(pattern, server.log.read_text()))[1]
        yield server
