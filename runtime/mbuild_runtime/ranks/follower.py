"""A local rank's process. It says on stdout whether it has started, and ends with its stdin."""

import json
import os
import sys
import threading
from contextlib import closing
from pathlib import Path

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.ranks.group import Group


def _end_with_the_leader() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_leader, daemon=True).start()
    order = json.loads(sys.argv[1])
    try:
        folder, rank = EngineFolder(Path(order["folder"])), order["rank"]
        executor = open_executor(folder, Limits(**order["limits"]), rank=rank, **order["options"])
    except MbuildError as error:
        print(json.dumps(str(error)), flush=True)
        return
    print(json.dumps(None), flush=True)
    with closing(executor):
        group = Group(order["meeting"], rank, folder.spec.tp, executor)
        group.fewest_pages()
        group.follow()


if __name__ == "__main__":
    main()
