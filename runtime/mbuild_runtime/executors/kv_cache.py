"""Sizes the KV cache: its bytes, its pages, and how much context fits."""

import bisect

from mbuild_runtime import _core
from mbuild_runtime.errors import InputError, require_integer
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.utils.units import format_bytes

_MAX_PAGES = 2**26  # the pool's bookkeeping takes 20 bytes a page, and is allocated at once


class KvGeometry:
    """Converts between tokens, pages and bytes for the KV cache of one rank."""

    def __init__(self, spec: DecoderSpec) -> None:
        groups = spec.groups
        self.windows = groups.windows
        token_bytes = spec.one_rank().cached_token_bytes
        self.page_bytes = groups.layers_per_group * _core.PAGE_TOKENS * token_bytes

    def pages_for(self, tokens: int) -> int:
        """Returns the pages that a sequence needs, when those behind a window are freed."""
        return _core.pages_needed(self.windows, tokens)

    def max_pages(self, tokens: int) -> int:
        """Returns the pages that a sequence needs if none is freed, as in one prefill chunk."""
        return _core.pages_needed([0] * len(self.windows), tokens)

    def bytes_for(self, tokens: int) -> int:
        return self.pages_for(tokens) * self.page_bytes

    def share_of_full_attention(self, tokens: int) -> float:
        return self.pages_for(tokens) / self.max_pages(tokens)

    def tokens_that_fit(self, pages: int, limit: int) -> int:
        return bisect.bisect_right(range(1, limit + 1), pages, key=self.pages_for)

    def _pages_in(self, kv_cache_bytes: int) -> int:
        size = require_integer("kv_cache_bytes", kv_cache_bytes, 1, _MAX_PAGES * self.page_bytes)
        if size < self.bytes_for(1):
            raise InputError(
                f"a KV cache of {format_bytes(size)} holds no token of this model: "
                f"kv_cache_bytes must be at least {self.bytes_for(1)}"
            )
        return size // self.page_bytes

    def pages(self, limits: Limits, spare_bytes: int) -> int:
        """Returns the pool's size in pages: the user's choice, or else sized by `spare_bytes`."""
        if limits.kv_cache_bytes is not None:
            return self._pages_in(limits.kv_cache_bytes)
        useful = self.max_pages(limits.context) * limits.sequences
        spare_bytes = int(spare_bytes * limits.cache_share)
        spare_bytes = min(spare_bytes, limits.max_cache_bytes or spare_bytes)
        return max(self.pages_for(1), min(spare_bytes // self.page_bytes, useful, _MAX_PAGES))
