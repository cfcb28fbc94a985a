"""The GPU implementation of each op. Only `kernels` imports Triton, and only at build time."""
