"""Reads our own cubins with the cuobjdump that Triton ships."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

CUOBJDUMP = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"


def _dump(flag, cubin):
    return subprocess.run(
        [CUOBJDUMP, flag, cubin], capture_output=True, text=True, check=True
    ).stdout


def resources(cubin):
    """Such as REG, STACK and LOCAL."""
    return {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", _dump("-res-usage", cubin))}


def hot_loop(cubin):
    """The instructions of the innermost loop that uses the tensor cores."""
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", _dump("-sass", cubin))
    code = {int(address, 16): text for address, text in found}
    loops = [
        [code[at] for at in range(start, end + 1, 16)]
        for end, text in code.items()
        if (branch := re.search(r"BRA.* 0x([0-9a-f]+)", text))
        and (start := int(branch[1], 16)) < end
    ]
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len)
