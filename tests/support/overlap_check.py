"""Checks that kernels follow the rules of programmatic dependent launch, in kernels/overlap.py.

The interpreter runs launches one after another, so a broken rule would change no result.
"""

import numpy as np


class OverlapCheck:
    def __init__(self):
        self._unfinished, self._overlaps, self._waited = set(), False, True

    def finish_launches(self):
        self._unfinished.clear()

    def start_launch(self, overlaps):
        if not overlaps:
            self.finish_launches()
        self._overlaps = overlaps
        self._earlier = np.array([*self._unfinished], np.int64).reshape(-1, 2)

    def start_program(self):
        self.end_program()
        self._waited = not self._overlaps

    def end_program(self):
        waited, self._waited = self._waited, True
        assert waited, "a program ended without waiting for the kernel before it"

    def wait(self):
        self._waited = True

    def read(self, first, end):
        if not self._waited:
            clashes = (self._earlier[:, 0] < end) & (first < self._earlier[:, 1])
            assert not clashes.any(), "a program read an earlier kernel's result without waiting"

    def write(self, first, end):
        assert self._waited, "a program wrote without waiting for the kernel before it"
        self._unfinished.add((first, end))
