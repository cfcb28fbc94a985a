"""Carries each step from rank 0 to the other ranks, as one message of 32-bit words."""

from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.int32]
_FIRST_BROADCAST_WORDS = 4096
"""Most steps fit in a first broadcast of this size, and need no second."""


class Channel(Protocol):
    def send(self, message: Words) -> None: ...

    def receive(self) -> Words: ...


class PipeChannel:
    """Connects ranks that rank 0 started itself. A pipe costs far less than a gloo broadcast."""

    def __init__(self, pipes: Sequence[Connection]) -> None:
        """Rank 0 passes its pipes to all the other ranks. Any other rank passes its one pipe."""
        self._pipes = pipes

    def send(self, message: Words) -> None:
        data = message.tobytes()
        for pipe in self._pipes:
            pipe.send_bytes(data)

    def receive(self) -> Words:
        return np.frombuffer(self._pipes[0].recv_bytes(), np.int32)


class BroadcastChannel:
    """Connects ranks that torchrun started, which may be on other machines."""

    def __init__(self, broadcast: Callable[[Words], Words]) -> None:
        self._broadcast = broadcast

    def send(self, message: Words) -> None:
        words = np.concatenate([[len(message)], message], dtype=np.int32)
        self._broadcast(np.resize(words, _FIRST_BROADCAST_WORDS))
        if len(words) > _FIRST_BROADCAST_WORDS:
            self._broadcast(words[_FIRST_BROADCAST_WORDS:])

    def receive(self) -> Words:
        words = self._broadcast(np.empty(_FIRST_BROADCAST_WORDS, np.int32))
        rest = 1 + words[0] - len(words)  # the first word is the message's length
        if rest > 0:
            words = np.concatenate([words, self._broadcast(np.empty(rest, np.int32))])
        return words[1 : 1 + words[0]]
