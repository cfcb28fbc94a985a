"""Runs compiled engines. The names exported here are the whole public Python interface."""

from mbuild_runtime.engine.api import Engine
from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.protocol.results import Delta, EngineStats, Result, ToolCall, ToolCallDelta
from mbuild_runtime.protocol.sampling_params import SamplingParams

__all__ = [
    "Delta",
    "Engine",
    "EngineStats",
    "InputError",
    "MbuildError",
    "Result",
    "SamplingParams",
    "ToolCall",
    "ToolCallDelta",
]
