"""Builds the CPU target, which is one program for each graph."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mbuild.graph.lowering import lower
from mbuild_plugins.schemas import GATHER_ROWS, PAGED_ATTENTIONS
from mbuild_runtime.executors.cpu.executor import TARGET_VERSION
from mbuild_runtime.format.manifest import DECODER
from mbuild_runtime.format.program import Instruction, Program
from mbuild_runtime.format.spec import DecoderSpec


def build(graphs: dict[str, ir.Model], spec: DecoderSpec, folder: Path) -> dict[str, Any]:
    """Writes the target's files, and returns its entry in the manifest."""
    for name, model in graphs.items():
        program = lower(model.graph)
        # The other ranks are not told which tokens are sampled, and all ranks' sums must match.
        if name == DECODER and spec.tp == 1:
            program = gather_early(program)
        program.write(folder, name)
    return {"version": TARGET_VERSION}


def gather_early(program: Program) -> Program:
    """Moves GatherRows up to just after the last attention, which leaves the logits the same.

    From there on no token reads another, so only the sampled tokens need computing.
    """
    start = 1 + max(n for n, each in enumerate(program.instructions) if each.op in PAGED_ATTENTIONS)
    buffers, instructions = list(program.buffers), program.instructions[:start]
    # For each buffer, the one that holds just its sampled rows.
    sampled = {number: number for number, buffer in enumerate(buffers) if buffer.per_sample}

    for each in program.instructions[start:]:
        if each.op == GATHER_ROWS.name:
            source, gathered = each.buffers
            sampled[gathered] = sampled[source]
            continue
        for index, number in enumerate(each.buffers):
            if number in sampled:
                continue
            sampled[number] = len(buffers)
            buffers.append(replace(buffers[number], per_sample=True))
            if index < len(each.buffers) - len(each.outputs):  # it is read before it is written
                gather = Instruction(GATHER_ROWS.name, [number, sampled[number]], [], {}, [""])
                instructions.append(gather)
        instructions.append(replace(each, buffers=[sampled[number] for number in each.buffers]))
    return replace(program, buffers=buffers, instructions=instructions)
