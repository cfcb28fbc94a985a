"""The arrays that describe one step of the decoder. runtime/csrc/step.h defines their contents.

The graph's inputs, the GPU's upload and the message to the other ranks all follow this one table.
"""

from dataclasses import dataclass

from mbuild_plugins.schemas import SAMPLES, TOKENS


@dataclass(frozen=True)
class StepInput:
    """One one-dimensional array. `length` is the name of its axis in the graph, or a number."""

    dtype: str
    length: str | int
    from_scheduler: bool = True
    """Whether it is a field of the scheduler's `Step`. The executor supplies the others."""


# The page table comes last, so that a copy to the GPU can stop where its entries do.
STEP_INPUTS = {
    "kv_pool": StepInput("I64", 1, from_scheduler=False),
    "tokens": StepInput("I32", TOKENS),
    "positions": StepInput("I32", TOKENS),
    "sample_rows": StepInput("I32", SAMPLES),
    "sequence_offsets": StepInput("I32", "sequence_bounds"),
    "table_offsets": StepInput("I32", "tables"),
    "page_table": StepInput("I32", "listed_pages"),
}
