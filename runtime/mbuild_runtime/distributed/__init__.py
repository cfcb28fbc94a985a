"""Tensor parallelism: rank 0 plans and samples, and every rank runs its share of each step."""
