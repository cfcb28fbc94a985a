"""Compiles Triton kernels ahead of time, with no GPU."""

import importlib
import re
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from mbuild.targets.worker import in_worker
from mbuild.utils.progress import progress
from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Kernel
from mbuild_plugins.gpu.tiles import Architecture
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.launches import Cubin
from mbuild_runtime.utils import host

_MAX_WORKERS = 8  # each takes about 300 MiB
_REGISTERS = 2**16
_MIN_CUDA = (12, 3)  # the first whose graphs can hold programmatic dependent launches
# Line information would put this machine's paths into the cubins.
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}


def triton_version() -> str:
    try:
        return version("triton")
    except PackageNotFoundError:
        raise MbuildError("a GPU target needs Triton: pip install '.[gpu]' adds it") from None


def min_cuda_version(folder: Path) -> tuple[int, int]:
    """Returns the oldest CUDA driver that can run the folder's cubins.

    A cubin runs on any driver of its compiler's major version. PTX 8 is CUDA 12, and 9 is CUDA 13.
    """
    header = next(folder.glob("*.ptx")).read_text()
    major = int(re.findall(r"^\.version (\d+)", header, re.MULTILINE)[0]) + 4
    return max((major, 0), _MIN_CUDA)


def compile_cubins(
    kernels: list[Kernel], architecture: Architecture, folder: Path
) -> dict[Kernel, Cubin]:
    """Writes each kernel's cubin and PTX."""
    workers = min(host.usable_threads(), _MAX_WORKERS, len(kernels))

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
    return {kernel: cubins[kernel.key] for kernel in kernels}


def kernel_function(kernel: Kernel) -> Any:
    module, name = kernel.function.split(".")
    return getattr(importlib.import_module(f"mbuild_plugins.gpu.kernels.{module}"), name)


def kernel_constants(kernel: Kernel) -> dict[str, Any]:
    import triton.language as tl

    types = {dtype.triton for dtype in DTYPES.values()}
    return {
        name: tl.str_to_ty(value, None) if value in types else value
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
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    threads, blocks = 32 * kernel.warps, kernel.blocks_per_sm
    if blocks:
        # Registers are allocated in eights, and a thread has at most 255.
        options["maxnreg"] = min(_REGISTERS // (blocks * threads) // 8 * 8, 255)
    compiled = triton.compile(source, GPUTarget("cuda", architecture.sm, 32), options)
    metadata = compiled.metadata
    assert not metadata.global_scratch_size, f"{kernel.function} wants scratch memory"
    assert metadata.shared <= architecture.block_shared_bytes(blocks or 1), (
        f"{kernel} needs {metadata.shared} bytes of shared memory"
    )
    # Shared memory is padded until no extra block fits an SM, so that a wave spreads evenly.
    padded = architecture.block_shared_bytes(blocks + 1) + 1024 if blocks else 0
    (folder / f"{kernel.key}.ptx").write_text(compiled.asm["ptx"])
    (folder / f"{kernel.key}.cubin").write_bytes(compiled.asm["cubin"])
    return Cubin(metadata.name, threads, max(metadata.shared, padded))
