"""The instruction sets of the CPU kernels, and how this processor can test each one."""

import platform

import pytest

from mbuild_runtime import _core

if platform.machine() == "aarch64":
    WHOLE_SETS = ["neon_bf16", "neon", "portable"]
    _INTEGER_SETS = ["neon_dotprod"]
else:
    WHOLE_SETS = ["amx", "avx512_bf16", "avx512", "avx2", "portable"]
    _INTEGER_SETS = ["avx512_vnni", "avx2_vnni"]  # these take their float ops from another set
ALL_SETS = WHOLE_SETS + _INTEGER_SETS


def rounds_to_bf16(kernels):
    return kernels.startswith("amx") or "bf16" in kernels


def native_or_emulated(request, integers_only=False):
    """Returns the kernels that test the instruction set in `request.param`, and records them."""
    names = [request.param, f"{request.param}_emulated"]
    if integers_only:
        names.append(f"{request.param}_integers_emulated")
    for name in names:
        if name in _core.available_kernels():
            request.node.user_properties.append(("kernels", name))
            return name
    pytest.skip(f"this processor cannot run {request.param}")


def summary(reports):
    """Yields lines that name the instruction sets which ran in these test reports."""
    ran = {name for each in reports for key, name in each.user_properties if key == "kernels"}
    emulated = {name for name in ran if name.endswith("_emulated")}
    for how, names in (("natively", ran - emulated), ("emulated", emulated)):
        if names:
            listed = ", ".join(sorted(name.removesuffix("_emulated") for name in names))
            yield f"CPU kernels that ran {how}: {listed}"
