"""Names the processor that a benchmark ran on."""

import platform
from pathlib import Path

from mbuild_runtime import _core
from mbuild_runtime.utils import host


def processor_name() -> str:
    """A virtual machine often hides the product's name, but not its family and model."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    numbers = [f"{key} {facts[key]}" for key in ("cpu family", "model", "CPU part") if key in facts]
    name = facts.get("model name", platform.machine())
    kernels = _core.available_kernels()[0]
    return f"{name} ({', '.join(numbers)}), {host.usable_threads()} threads, {kernels}"
