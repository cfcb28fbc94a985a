"""The GPU side of each op. Only `kernels` imports Triton, and only the builder imports that."""
