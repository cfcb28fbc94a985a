"""Opens the proposer that the `speculate` option asks for, and the speculator around it."""

from collections.abc import Callable
from dataclasses import replace

from mbuild_runtime.errors import InputError
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.speculation.cost import StepCost
from mbuild_runtime.speculation.draft import DraftModelProposer
from mbuild_runtime.speculation.ngram import NgramProposer
from mbuild_runtime.speculation.speculator import Proposer, Speculator
from mbuild_runtime.speculation.timing import time_steps

MODES = ("off", "ngram", "draft")
_DRAFT_CONTEXTS = 4
"""The draft model's KV cache holds at most this many full contexts."""
# A draft that is as large as its model can save no time, and is only a way to check speculation.
# Nothing is timed then. These stand in, so that the draft runs while its tokens are accepted.
_CHECK_TIMINGS, _CHECK_DRAFT_TIMINGS = {1: 1.0, 16: 1.5}, {1: 0.1, 16: 0.15}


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
    draft_limits = replace(
        limits,
        context=context,
        kv_cache_bytes=None,
        max_cache_bytes=max_bytes,
        later_bytes=folder.step_bytes() + (limits.kv_cache_bytes or 0),
        cache_share=1 if limits.kv_cache_bytes else draft_bytes / (draft_bytes + target_bytes),
    )
    executor = open_executor(draft, draft_limits)
    try:
        timings = (
            _CHECK_DRAFT_TIMINGS
            if _is_full_size(draft.spec, folder)
            else time_steps(executor, draft.spec, draft_limits)
        )
    except BaseException:
        executor.close()
        raise
    return DraftModelProposer(executor, draft.spec, draft_limits, StepCost(draft, timings))


def open_speculator(
    proposer: Proposer, folder: EngineFolder, executor: Executor, limits: Limits
) -> Speculator:
    """Times the target model's steps, so call this before `executor` serves a request."""
    is_check = isinstance(proposer, DraftModelProposer) and _is_full_size(proposer.spec, folder)
    timings = _CHECK_TIMINGS if is_check else time_steps(executor, folder.spec, limits)
    max_samples = min(limits.sequences, executor.max_batch_tokens)
    return Speculator(proposer, StepCost(folder, timings), max_samples)


def _is_full_size(draft: DecoderSpec, folder: EngineFolder) -> bool:
    return draft.flops_per_token >= folder.spec.flops_per_token
