"""Opens the proposer that the `speculate` option asks for."""

from collections.abc import Callable
from dataclasses import replace

from mbuild_runtime.errors import InputError
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.speculation.cost import StepCost
from mbuild_runtime.speculation.draft import DraftModelProposer
from mbuild_runtime.speculation.ngram import NgramProposer
from mbuild_runtime.speculation.speculator import Proposer

MODES = ("off", "ngram", "draft")
_DRAFT_CONTEXTS = 4
"""The draft model's KV cache holds at most this many full contexts."""
# These two are fractions of the time of the target model's step.
_DRAFT_STEP_OVERHEAD, _MAX_DRAFT_STEP_COST = 0.04, 0.3


def open_proposer(
    mode: str | None,
    folder: EngineFolder,
    limits: Limits,
    open_executor: Callable[[EngineFolder, Limits], Executor],
) -> Proposer | None:
    """Call this before opening the target model, whose KV cache takes the memory that is left."""
    if mode not in (None, *MODES):
        raise InputError(f"speculate must be one of {', '.join(MODES)}, not {mode!r}")
    if mode == "ngram":
        return NgramProposer()
    if mode == "off" or not (draft := folder.draft()):
        if mode == "draft":
            raise InputError(
                f"speculate is 'draft', but {folder.path} was compiled without --draft"
            )
        return None

    geometry, context = KvGeometry(draft.spec), min(limits.context, draft.spec.max_positions)
    contexts = min(limits.sequences, _DRAFT_CONTEXTS)
    max_bytes = geometry.max_pages(context) * geometry.page_bytes * contexts
    max_bytes = min(max_bytes, limits.kv_cache_bytes or max_bytes)
    # Where memory is short, the two KV caches are sized to hold the same number of tokens.
    draft_bytes, target_bytes = (g.bytes_for(context) for g in (geometry, KvGeometry(folder.spec)))
    draft_cost, target_cost = StepCost(draft), StepCost(folder)
    draft_limits = replace(
        limits,
        context=context,
        kv_cache_bytes=None,
        max_cache_bytes=max_bytes,
        later_bytes=target_cost.weight_bytes + (limits.kv_cache_bytes or 0),
        cache_share=1 if limits.kv_cache_bytes else draft_bytes / (draft_bytes + target_bytes),
    )

    def cost(batch: int, context: int) -> float:
        # The cap keeps an oversized draft model in use for as long as its tokens are accepted.
        ratio = draft_cost.bytes_read(batch, context) / target_cost.bytes_read(batch, context)
        return min(ratio + _DRAFT_STEP_OVERHEAD, _MAX_DRAFT_STEP_COST)

    return DraftModelProposer(open_executor(draft, draft_limits), draft.spec, draft_limits, cost)
