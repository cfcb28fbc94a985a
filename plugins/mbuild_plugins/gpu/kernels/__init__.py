"""Kernels in the Triton language. `launchers` gives each its grid, tiles and arguments.

No program reads what another in the same launch writes, and none uses atomics. A pointer that a
launcher passes as None removes the code that uses it.
"""
