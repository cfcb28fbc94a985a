"""Runs one prompt through an engine's own program, and keeps what passes between its layers."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mbuild.trace import hidden_name
from mbuild_runtime import _core, host
from mbuild_runtime.executors import cpu
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Instruction, Program

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Activations:
    hidden: list[Floats]
    """What enters each layer, then what leaves the last."""
    logits: Floats


def run_engine(engine: EngineFolder, tokens: list[int], samples: int, kernels: str) -> Activations:
    """The logits are those of the last `samples` tokens."""
    spec, windows = engine.spec, engine.spec.groups.windows
    program = Program.read(engine.target(cpu.TARGET, cpu.TARGET_VERSION))
    taps = {hidden_name(layer) for layer in range(len(spec.layers) + 1)}
    pages = _core.pages_needed([0] * len(windows), len(tokens))
    executor = cpu.CpuExecutor(
        spec,
        _tapped(program, taps),
        engine.weights().map(),
        kernels=kernels,
        threads=host.usable_threads(),
        pages=pages,
    ).core

    # Offered as a draft, the prompt's tail gets logits for each of its rows.
    scheduler = _core.Scheduler(pages, windows, len(tokens), 1, False)
    known = len(tokens) - samples + 1
    scheduler.add(0, tokens[:known], len(tokens) + 1)
    scheduler.propose(0, tokens[known:])

    hidden = []
    buffer = executor.run(scheduler.plan())
    while buffer is not None:
        hidden.append(executor.buffer(buffer).copy())
        buffer = executor.resume()
    return Activations(hidden, executor.buffer(program.logits).copy())


def _tapped(program: Program, names: set[str]) -> Program:
    instructions = []
    for instruction in program.instructions:
        instructions.append(instruction)
        written = instruction.buffers[-len(instruction.outputs) :]
        for name, buffer in zip(instruction.outputs, written, strict=True):
            if name in names:
                instructions.append(Instruction("Yield", [buffer], [], {}, []))
    return replace(program, instructions=instructions)
