"""The CPU executor, which runs a program on the C++ kernels."""
