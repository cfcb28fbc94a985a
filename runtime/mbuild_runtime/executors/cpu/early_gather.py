"""After the last attention no row reads another, so only the sampled rows need computing."""

from dataclasses import replace

from mbuild_plugins.schemas import GATHER_ROWS, PAGED_WINDOW_ATTENTION
from mbuild_runtime.format.program import Instruction, Program


def gather_early(program: Program) -> Program:
    """The same logits, with GatherRows moved up to just after the last attention."""
    ops = [instruction.op for instruction in program.instructions]
    start = len(ops) - ops[::-1].index(PAGED_WINDOW_ATTENTION.name)
    buffers, instructions = list(program.buffers), program.instructions[:start]
    twins = {number: number for number, buffer in enumerate(buffers) if buffer.per_sample}

    def add_twin(number: int) -> None:
        twins[number] = len(buffers)
        buffers.append(replace(buffers[number], per_sample=True))

    for each in program.instructions[start:]:
        if each.op == GATHER_ROWS.name:
            source, gathered = each.buffers
            twins[gathered] = twins[source]
            continue
        for index, number in enumerate(each.buffers):
            if number not in twins:
                add_twin(number)
                if index < len(each.buffers) - len(each.outputs):  # read before it is written
                    gather = Instruction(GATHER_ROWS.name, [number, twins[number]], [], {}, [""])
                    instructions.append(gather)
        instructions.append(replace(each, buffers=[twins[number] for number in each.buffers]))
    return replace(program, buffers=buffers, instructions=instructions)
