"""Runs a function of this package in a fresh process, with its own environment."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mbuild_runtime.errors import MbuildError

Result = TypeVar("Result")


def in_worker(
    purpose: str, environment: Mapping[str, str], function: Callable[..., Result], *arguments: Any
) -> Result:
    with tempfile.TemporaryDirectory() as work:
        exchange = Path(work, "call")
        exchange.write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
        # -P keeps the working directory, which may be a checkpoint, off the import path.
        command = [sys.executable, "-P", "-m", __name__, str(exchange)]
        done = subprocess.run(
            command,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            said = " ".join(done.stdout.splitlines()[-8:])
            raise MbuildError(f"{purpose} failed with status {done.returncode}: {said}")
        result: Result = pickle.loads(exchange.read_bytes())
        return result


if __name__ == "__main__":
    _exchange = Path(sys.argv[1])
    _module, _name, _arguments = pickle.loads(_exchange.read_bytes())
    _exchange.write_bytes(
        pickle.dumps(getattr(importlib.import_module(_module), _name)(*_arguments))
    )
