"""Opens what the `speculate` option asks for."""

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
_STEP_OVERHEAD, _MAX_COST = 0.04, 0.3


def open_proposer(
    mode: str | None,
    folder: EngineFolder,
    limits: Limits,
    open_executor: Callable[[EngineFolder, Limits], Executor],
) -> Proposer | None:
    """Comes before the model's own executor, whose pool takes the memory that is left."""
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
    size = (
        geometry.max_pages(context) * geometry.page_bytes * min(limits.sequences, _DRAFT_CONTEXTS)
    )
    size = min(size, limits.kv_cache_bytes or size)
    # Where memory is short, the two pools come to hold the same number of tokens.
    own_bytes, its_bytes = (g.bytes_for(context) for g in (geometry, KvGeometry(folder.spec)))
    own_cost, its_cost = StepCost(draft), StepCost(folder)
    own = replace(
        limits,
        context=context,
        kv_cache_bytes=None,
        max_cache_bytes=size,
        later_bytes=its_cost.weight_bytes + (limits.kv_cache_bytes or 0),
        cache_share=1 if limits.kv_cache_bytes else own_bytes / (own_bytes + its_bytes),
    )

    def cost(batch: int, context: int) -> float:
        """Capped, so that a draft too large to pay still does as it was asked when it is right."""
        ratio = own_cost.bytes_read(batch, context) / its_cost.bytes_read(batch, context)
        return min(ratio + _STEP_OVERHEAD, _MAX_COST)

    return DraftModelProposer(open_executor(draft, own), draft.spec, own, cost)
