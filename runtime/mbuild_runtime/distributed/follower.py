"""A local rank's process. It reports on a pipe whether it has started, and ends with its stdin."""

import json
import os
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from mbuild_runtime.distributed.channels import PipeChannel
from mbuild_runtime.distributed.group import RankGroup
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.format.engine_folder import EngineFolder


def _end_with_the_leader() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_leader, daemon=True).start()
    order = json.loads(sys.argv[1])
    with os.fdopen(order["report"], "w") as report:
        try:
            folder, rank = EngineFolder(Path(order["folder"])), order["rank"]
            limits = Limits(**order["limits"])
            executor = open_executor(folder, limits, rank=rank, **order["options"])
        except MbuildError as error:
            json.dump(str(error), report)
            return
        json.dump(None, report)
    with closing(executor):
        channel = PipeChannel([Connection(order["steps"], writable=False)])
        group = RankGroup(order["meeting"], rank, folder.spec.tp, executor, channel)
        try:
            group.start()
        except MbuildError:
            return  # rank 0 has the same error, and reports it
        with suppress(EOFError):  # rank 0 has died
            group.follow()


if __name__ == "__main__":
    main()
