"""The process of a rank that rank 0 starts on its own machine.

It reports on a pipe whether it has started, and exits when rank 0 closes its heartbeat pipe.
"""

import json
import os
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from mbuild_runtime.distributed.channels import PipeChannel
from mbuild_runtime.distributed.heartbeat import beat_until_closed
from mbuild_runtime.distributed.rank import Rank
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.format.engine_folder import EngineFolder


def _beat_while_rank_0_lives(pipe: Connection) -> None:
    beat_until_closed(pipe)
    os._exit(1)


def main() -> None:
    config = json.loads(sys.argv[1])
    heartbeat = Connection(config["heartbeat"])
    threading.Thread(target=_beat_while_rank_0_lives, args=[heartbeat], daemon=True).start()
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
