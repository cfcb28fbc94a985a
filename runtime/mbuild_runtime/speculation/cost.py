"""A roofline model of a step: the bytes that it reads, and the arithmetic that it does."""

from collections import Counter

from mbuild_runtime.format.engine_folder import EngineFolder


class StepCost:
    """Estimates the cost of a step on one rank."""

    def __init__(self, folder: EngineFolder) -> None:
        spec = folder.spec.one_rank()
        self.weight_bytes, self._token_flops = folder.step_bytes(), spec.flops_per_token
        self._windows = Counter(layer.window for layer in spec.layers)
        self._key_bytes, self._key_flops = spec.cached_token_bytes, spec.flops_per_key

    def _keys(self, context: int) -> int:
        """Returns how many keys one token attends to, summed over the layers."""
        return sum(min(context, size or context) * layers for size, layers in self._windows.items())

    def bytes_read(self, batch: int, context: int) -> int:
        return self.weight_bytes + batch * self._keys(context) * self._key_bytes

    def draft_token_cost(self, batch: int, context: int, memory_bound_tokens: int) -> float:
        """Returns the cost of verifying a draft token, as a fraction of what accepting it saves.

        Tokens are nearly free while a step is memory-bound. The cost approaches 1 once one draft
        token per request makes the step compute-bound. A long context adds arithmetic to each
        token. It also adds KV cache reads, which a request's tokens share, so more tokens are free.
        """
        arithmetic = 1 + self._keys(context) * self._key_flops / self._token_flops
        reading = self.bytes_read(batch, context) / self.weight_bytes
        load = batch * arithmetic / (memory_bound_tokens * reading)
        load = max(load, (2 * load) ** 2)
        return load / (load + 1)
