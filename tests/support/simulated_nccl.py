"""Simulates NCCL between processes on the simulated driver, by exchanging files in a folder."""

import ctypes
import os
import time
from pathlib import Path

import ml_dtypes
import numpy as np

_DTYPES = {2: np.int32, 7: np.float32, 9: ml_dtypes.bfloat16}
MEMORY = 1600 * 2**20
"""The GPU memory that the real NCCL has been seen to take at its first collective."""


class SimulatedNccl:
    def __init__(self, driver, folder):
        self._driver, self._folder = driver, Path(folder)
        self._count, self._aborted, self._memory = 0, False, None
        self.waiting = False
        self.rank = 0
        self.queued = []
        """Each collective's name, and whether it went into a graph."""

    def ncclGetErrorString(self, status):
        return b"out of memory"

    def ncclGetUniqueId(self, identity):
        ctypes.memmove(identity, os.urandom(16), 16)

    def ncclCommInitRank(self, handle, size, identity, rank):
        self._name, self.rank, self._size = bytes(identity)[:16].hex(), rank, size
        handle._obj.value = 1
        os.write(1, b"NCCL INFO a line of the log that NCCL_DEBUG asks for\n" * 2000)

    def ncclCommAbort(self, handle):
        self._aborted = True

    def ncclAllReduce(self, source, result, count, dtype, operation, *_):
        return self._queue("reduce", source, result, count, dtype, lambda parts: sum(parts))

    def ncclAllGather(self, source, result, count, dtype, *_):
        return self._queue("gather", source, result, count, dtype, np.concatenate)

    def ncclBroadcast(self, source, result, count, dtype, root, *_):
        return self._queue("broadcast", source, result, count, dtype, lambda parts: parts[root])

    def _queue(self, name, source, result, count, dtype, combine):
        if self._memory is None:
            if self._driver.free_memory() < MEMORY:
                return 1
            self._memory = MEMORY
            self._driver.memory -= MEMORY
        kind = np.dtype(_DTYPES[dtype])

        def run():
            parts = self._exchange(ctypes.string_at(source, count.value * kind.itemsize))
            assert len(set(map(len, parts))) <= 1, f"the ranks {name} different sizes"
            if parts:
                combined = combine([np.frombuffer(part, kind) for part in parts]).astype(kind)
                ctypes.memmove(result, combined.tobytes(), combined.nbytes)

        self.queued.append((name, self._driver.capturing))
        self._driver.enqueue(run)
        return 0

    def _exchange(self, data):
        self._count += 1
        paths = [self._folder / f"{self._name}.{self._count}.{rank}" for rank in range(self._size)]
        (unfinished := paths[self.rank].with_name(f"unfinished.{self.rank}")).write_bytes(data)
        unfinished.rename(paths[self.rank])
        while not all(path.exists() for path in paths):
            if self._aborted:
                return []
            self.waiting = True
            time.sleep(0.002)
        self.waiting = False
        return [path.read_bytes() for path in paths]
