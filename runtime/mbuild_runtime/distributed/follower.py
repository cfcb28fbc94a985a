"""The process of a rank that rank 0 starts on its own machine.

It reports on a pipe whether it has started, and exits when rank 0 closes its stdin.
"""

import json
import os
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from mbuild_runtime.distributed.channels import PipeChannel
from mbuild_runtime.distributed.rank import Rank
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.format.engine_folder import EngineFolder


def _exit_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    config = json.loads(sys.argv[1])
    with os.fdopen(config["report"], "w") as report:
        try:
            folder, rank = EngineFolder(Path(config["folder"])), config["rank"]
            limits = Limits(**config["limits"])
            executor = open_executor(folder, limits, rank=rank, **config["options"])
        except MbuildError as error:
            json.dump(str(error), report)
            return
        json.dump(None, report)
    channel = PipeChannel([Connection(config["steps"], writable=False)])
    with (
        closing(executor),
        closing(Rank(config["rendezvous_file"], rank, folder.spec.tp, executor, channel)) as own,
    ):
        try:
            own.start()
        except MbuildError:
            return  # rank 0 has the same error, and reports it
        with suppress(EOFError):  # rank 0 has died
            own.follow()


if __name__ == "__main__":
    main()
