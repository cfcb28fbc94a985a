"""Opens what the `speculate` option asks for."""

from collections.abc import Callable
from dataclasses import replace

from mbuild_runtime.errors import InputError
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.kv_cache import KvGeometry
from mbuild_runtime.speculation.draft import DraftGuesser
from mbuild_runtime.speculation.ngram import NgramGuesser
from mbuild_runtime.speculation.speculator import Guesser

MODES = ("off", "ngram", "draft")
_DRAFT_CONTEXTS = 4
_STEP_OVERHEAD, _MOST_COST = 0.04, 0.3


def open_guesser(
    mode: str | None,
    folder: EngineFolder,
    limits: Limits,
    open_executor: Callable[[EngineFolder, Limits], Executor],
) -> Guesser | None:
    """Comes before the model's own executor, whose pool takes the memory that is left."""
    if mode not in (None, *MODES):
        raise InputError(f"speculate must be one of {', '.join(MODES)}, not {mode!r}")
    if mode == "ngram":
        return NgramGuesser()
    if mode == "off" or not (draft := folder.draft()):
        if mode == "draft":
            raise InputError(
                f"speculate is 'draft', but {folder.path} was compiled without --draft"
            )
        return None

    geometry, context = KvGeometry(draft.spec), min(limits.context, draft.spec.max_positions)
    size = (
        geometry.most_pages(context) * geometry.page_bytes * min(limits.sequences, _DRAFT_CONTEXTS)
    )
    size = min(size, limits.kv_cache_bytes or size)
    own = replace(limits, context=context, kv_cache_bytes=None, most_cache_bytes=size)
    # Capped, so that a draft too large to pay still does as it was asked when it is right.
    cost = min(draft.step_bytes() / folder.step_bytes() + _STEP_OVERHEAD, _MOST_COST)
    return DraftGuesser(open_executor(draft, own), draft.spec, own, cost)
