"""Compiles Triton kernels ahead of time, with no GPU."""

import importlib
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from mbuild.report import progress
from mbuild.targets.worker import in_worker
from mbuild_plugins.gpu.launch import Kernel
from mbuild_plugins.gpu.skus import Architecture
from mbuild_runtime import host
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.folder.cubins import Cubin, write_index

_MAX_WORKERS = 4  # each takes about 300 MiB
# Line information would put this machine's paths into the cubins.
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}


def triton_version() -> str:
    try:
        return version("triton")
    except PackageNotFoundError:
        raise MbuildError("a GPU target needs Triton: pip install '.[gpu]' adds it") from None


def compile_cubins(kernels: list[Kernel], architecture: Architecture, folder: Path) -> str:
    """Writes each kernel's cubin and PTX, and their index. Returns Triton's version."""
    triton, workers = triton_version(), min(host.usable_threads(), _MAX_WORKERS, len(kernels))

    def compile_share(first: int) -> dict[str, Cubin]:
        share = kernels[first::workers]
        return in_worker("Triton", _ENVIRONMENT, _compile_all, share, architecture, folder)

    cubins: dict[str, Cubin] = {}
    with (
        ThreadPoolExecutor(workers) as pool,
        progress("kernels", len(kernels), unit="kernel") as bar,
    ):
        shares = [pool.submit(compile_share, first) for first in range(workers)]
        while wait(shares, timeout=0.5).not_done:
            bar.update(len(list(folder.glob("*.cubin"))) - bar.n)
    for share in shares:
        cubins |= share.result()
    write_index(folder, cubins)
    return triton


def kernel_function(kernel: Kernel) -> Any:
    module, name = kernel.function.split(".")
    return getattr(importlib.import_module(f"mbuild_plugins.gpu.kernels.{module}"), name)


def kernel_constants(kernel: Kernel) -> dict[str, Any]:
    import triton.language as tl

    return {
        name: tl.str_to_ty(value, None) if isinstance(value, str) else value
        for name, value in kernel.constants
    }


def _compile_all(
    kernels: list[Kernel], architecture: Architecture, folder: Path
) -> dict[str, Cubin]:
    return {kernel.key: _compile(kernel, architecture, folder) for kernel in kernels}


def _compile(kernel: Kernel, architecture: Architecture, folder: Path) -> Cubin:
    import triton
    from triton.backends.compiler import GPUTarget

    function, types = kernel_function(kernel), dict(kernel.parameters)
    names = function.arg_names
    assert [name for name in names if name in types] == list(types), "arguments are out of order"
    source = triton.compiler.ASTSource(
        function,
        {name: types.get(name, "constexpr").removesuffix(":16") for name in names},
        kernel_constants(kernel),
        {(names.index(n),): [["tt.divisibility", 16]] for n in types if types[n].endswith(":16")},
    )
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    compiled = triton.compile(source, GPUTarget("cuda", architecture.sm, 32), options)
    facts = compiled.metadata
    assert not facts.global_scratch_size, f"{kernel.function} wants scratch memory"
    assert facts.shared <= architecture.shared_bytes, (
        f"{kernel.function} needs {facts.shared} bytes of shared memory"
    )
    (folder / f"{kernel.key}.ptx").write_text(compiled.asm["ptx"])
    (folder / f"{kernel.key}.cubin").write_bytes(compiled.asm["cubin"])
    return Cubin(facts.name, 32 * facts.num_warps, facts.shared)
