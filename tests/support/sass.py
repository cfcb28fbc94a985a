"""Reads our own cubins with the cuobjdump and nvdisasm that Triton ships."""

import functools
import re
import struct
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

_TOOLS = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
CUOBJDUMP = _TOOLS / "cuobjdump"
_INSTRUCTION_BYTES, _EXECUTABLE_SECTION = 16, 4


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(cubin):
    """Returns what a kernel uses, by names such as REG, STACK and LOCAL."""
    usage = _output(CUOBJDUMP, "-res-usage", cubin)
    return {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", usage)}


def hot_loop(cubin):
    """Returns the instructions of the innermost loop that uses the tensor cores."""
    code = _disassemble_matrix_kernels(cubin.parent)[cubin]
    loops = []
    for end, text in code.items():
        branch = re.search(r"BRA.* 0x([0-9a-f]+)", text)
        if branch and int(branch[1], 16) < end:
            loops.append(
                [code[at] for at in range(int(branch[1], 16), end + 1, _INSTRUCTION_BYTES)]
            )
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len)


@functools.cache
def _disassemble_matrix_kernels(folder):
    """Returns each cubin's instructions by address. nvdisasm is slow to start, so it runs once."""
    joined, addresses = b"", {}
    for path in sorted(folder.glob("*.ptx")):
        ptx = path.read_text()
        if re.search(r"mma[._]", ptx):
            cubin, start = path.with_suffix(".cubin"), len(joined)
            joined += _machine_code(cubin.read_bytes())
            addresses[cubin] = range(start, len(joined), _INSTRUCTION_BYTES)
            architecture = re.search(r"\.target sm_(\w+)", ptx)[1]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(joined)
        flags = "--binary", f"SM{architecture}", "--no-dataflow"
        listing = _output(_TOOLS / "nvdisasm", *flags, file.name)
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", listing)
    code = {int(address, 16): text for address, text in found}
    return {cubin: {at: code[at] for at in span} for cubin, span in addresses.items()}


def _machine_code(elf):
    """Returns the one executable section of a 64-bit ELF file."""
    table, entry_size, entries = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [struct.unpack_from("<8xQ8xQQ", elf, table + n * entry_size) for n in range(entries)]
    [code] = [elf[at : at + size] for flags, at, size in sections if flags & _EXECUTABLE_SECTION]
    return code
