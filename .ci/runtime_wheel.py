"""Usage: runtime_wheel.py FULL_WHEEL. Writes the mbuild-runtime wheel beside the full wheel.

It copies the full wheel's files, so the C++ is compiled once. `[tool.mbuild-runtime]` in
pyproject.toml says what is left out. This script needs only the standard library.
"""

import base64
import email.policy
import hashlib
import re
import sys
import tomllib
import zipfile
from pathlib import Path

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
PROJECT, RUNTIME = PYPROJECT["project"], PYPROJECT["tool"]["mbuild-runtime"]


def renamed(name: str) -> str:
    return re.sub(r"^mbuild_engines-", "mbuild_runtime-", name)


def requirements() -> list[str]:
    shared = [
        line
        for line in PROJECT["dependencies"]
        if re.split(r"[^\w.-]", line)[0] not in RUNTIME["builder-dependencies"]
    ]
    optional = [
        f'{line}; extra == "{extra}"'
        for extra, lines in RUNTIME["optional-dependencies"].items()
        for line in lines
    ]
    server = PROJECT["optional-dependencies"]["server"]
    return [*shared, *server, *RUNTIME["dependencies"], *optional]


def runtime_metadata(full: bytes) -> bytes:
    policy = email.policy.compat32.clone(max_line_length=0)
    metadata = email.message_from_bytes(full, policy=policy)
    metadata.replace_header("Name", "mbuild-runtime")
    metadata.replace_header("Summary", RUNTIME["description"])
    del metadata["Requires-Dist"], metadata["Provides-Extra"]
    for line in requirements():
        metadata["Requires-Dist"] = line
    for extra in RUNTIME["optional-dependencies"]:
        metadata["Provides-Extra"] = extra
    return metadata.as_bytes()


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def write_runtime_wheel(full_wheel: Path) -> Path:
    path = full_wheel.with_name(renamed(full_wheel.name))
    if path == full_wheel:
        sys.exit(f"{full_wheel} is not an mbuild-engines wheel")
    left_out = tuple(f"mbuild/{package}/" for package in RUNTIME["builder-packages"])
    with zipfile.ZipFile(full_wheel) as full, zipfile.ZipFile(path, "w") as runtime:
        record = ""
        for entry in full.infolist():
            if entry.is_dir() or entry.filename.startswith(left_out):
                continue
            content, entry.filename = full.read(entry), renamed(entry.filename)
            if entry.filename.endswith(".dist-info/RECORD"):
                record_entry = entry
                continue
            if entry.filename.endswith(".dist-info/METADATA"):
                content = runtime_metadata(content)
            runtime.writestr(entry, content)
            record += record_line(entry.filename, content)
        runtime.writestr(record_entry, f"{record}{record_entry.filename},,\n")
    return path


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(f"wrote {write_runtime_wheel(Path(sys.argv[1]))}")
