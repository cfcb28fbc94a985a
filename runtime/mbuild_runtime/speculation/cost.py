"""What a step costs, by the bytes that it reads and the arithmetic that it does."""

from collections import Counter

from mbuild_runtime.format.engine_folder import EngineFolder


class StepCost:
    """Of one rank."""

    def __init__(self, folder: EngineFolder) -> None:
        spec = folder.spec.one_rank()
        self.weight_bytes, self._row_flops = folder.step_bytes(), spec.flops_per_token
        self._windows = Counter(layer.window for layer in spec.layers)
        self._key_bytes = 2 * spec.kv_heads * spec.head_dim * (1 if spec.kv_dtype == "fp8" else 2)
        self._key_flops = 4 * spec.heads * spec.head_dim

    def _keys(self, context: int) -> int:
        """How many keys one row attends to, summed over the layers."""
        return sum(min(context, size or context) * layers for size, layers in self._windows.items())

    def bytes_read(self, batch: int, context: int) -> int:
        return self.weight_bytes + batch * self._keys(context) * self._key_bytes

    def row_cost(self, batch: int, context: int, memory_bound_tokens: int) -> float:
        """The cost of verifying one guess, as a share of what one accepted token saves.

        Arithmetic overlaps with reading memory, so the cost nears 1 once each request and one guess
        use up the free rows. A long context adds to a row's arithmetic. It also adds to the
        reading, which a request's rows share, and that makes more rows free.
        """
        arithmetic = 1 + self._keys(context) * self._key_flops / self._row_flops
        reading = self.bytes_read(batch, context) / self.weight_bytes
        load = batch * arithmetic / (memory_bound_tokens * reading)
        load = max(load, (2 * load) ** 2)
        return load / (load + 1)
