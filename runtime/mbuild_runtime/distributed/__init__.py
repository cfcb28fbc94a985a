"""Tensor parallelism: rank 0 plans and samples, and every rank runs its shard of each step."""
