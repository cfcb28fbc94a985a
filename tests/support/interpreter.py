"""Runs one launch under Triton's interpreter, and checks every load and store.

Importing this module changes the interpreter for the whole process: it corrects the low-precision
arithmetic, and removes repeated work. Cubins are not affected: other processes compile them.
"""

import ctypes
import itertools
import threading
from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra.cuda import gdc
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

from mbuild.targets.cubins import kernel_constants, kernel_function
from support import ptx, replay

_FLOATS = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
}
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_REDUCTIONS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}
_FIRST_ADDRESS = 4096
_MEMORY = (ctypes.c_char * 2**56).from_address(_FIRST_ADDRESS)
"""The whole address space. An address is used only after `check_access` has passed it."""
_one_launch = threading.Lock()


def interpret(kernel, grid, arguments, *, reverse, check_access, overlap):
    """`check_access` is given the range of every load and store. `overlap` is an OverlapCheck."""
    function = kernel_function(kernel).rewrite()
    pairs = zip(kernel.parameters, arguments, strict=True)
    named = {name: _argument(kind, value) for (name, kind), value in pairs}
    named |= kernel_constants(kernel)
    programs = list(itertools.product(*map(range, grid)))
    with _one_launch, np.errstate(all="ignore"):
        interpreter_builder.check_access, interpreter_builder.overlap = check_access, overlap
        interpreter_builder.set_grid_dim(*grid)
        overlap.start_launch(kernel.overlaps)
        for index in reversed(programs) if reverse else programs:
            overlap.start_program()
            interpreter_builder.set_grid_idx(*index)
            function(**named)
        overlap.end_program()


def _argument(kind, value):
    storage = {"*": np.uint64, "f": np.float32, "i": np.int32}[kind[0]]
    dtype = _triton_type(kind.removesuffix(":16"))
    assert not kind.endswith(":16") or value % 16 == 0, "the cubin assumes a multiple of 16"
    return tl.tensor(TensorHandle(np.array([value], storage), dtype), dtype)


@cache
def _triton_type(name):
    return tl.str_to_ty(name, None)


def _as_float32(data, dtype):
    if dtype.name == "fp8e4nv":
        return _FP8_VALUES.take(data.view(np.uint8))
    return data.view(_FLOATS[dtype.name]).astype(np.float32, copy=False)


def _convert(data, source, target, _rounding):
    """The interpreter's own conversion truncates BF16, and rounds some FP8 values the wrong way."""
    converted = _as_float32(data, source).astype(_FLOATS[target.name], copy=False)
    return converted.view(f"uint{target.primitive_bitwidth}")


def _dot(a, b, sums, *_):
    """The interpreter's own product multiplies BF16 bit patterns as integers."""
    left, right = (_as_float32(x.data, x.dtype.scalar) for x in (a, b))
    return TensorHandle(left @ right + sums.data, sums.dtype.scalar)


@cache
def _memory_as(dtype):
    return np.frombuffer(_MEMORY, dtype)


def _checked_indices(addresses, size, note):
    """Checks the addresses of one access, and returns them as indices into `_memory_as`."""
    addresses = addresses.view(np.int64)
    first = int(np.minimum.reduce(addresses, None))
    end = int(np.maximum.reduce(addresses, None)) + size
    assert first % size == 0, "misaligned address"
    interpreter_builder.check_access(first, end)
    note(first, end)
    return (addresses - _FIRST_ADDRESS) >> (size.bit_length() - 1)


def _load(pointers, mask, other, *_):
    kind, note = pointers.get_element_ty(), interpreter_builder.overlap.read
    memory = _memory_as(interpreter._get_np_dtype(kind))
    wanted = mask.data.astype(bool, copy=False)
    count = np.count_nonzero(wanted)
    if count == wanted.size:
        return TensorHandle(memory[_checked_indices(pointers.data, memory.itemsize, note)], kind)
    values = np.zeros(wanted.shape, memory.dtype)
    if other is not None:
        values[...] = other.data.view(memory.dtype)
    if count:
        values[wanted] = memory[_checked_indices(pointers.data[wanted], memory.itemsize, note)]
    return TensorHandle(values, kind)


def _store(pointers, values, mask, *_):
    memory = _memory_as(interpreter._get_np_dtype(pointers.get_element_ty()))
    wanted = mask.data.astype(bool, copy=False)
    if (addresses := pointers.data[wanted]).size:
        indices = _checked_indices(addresses, memory.itemsize, interpreter_builder.overlap.write)
        memory[indices] = values.data[wanted].view(memory.dtype)


def _reduce(triton_reduce, x, axis, combine_fn, keep_dims=False, **options):
    """Sends the common reductions through the builder, so that they can be replayed."""
    ufunc = _REDUCTIONS.get(combine_fn.__name__)
    if not ufunc or not replay.ENABLED or not isinstance(x, tl.tensor) or keep_dims:
        return triton_reduce(x, axis, combine_fn, keep_dims, **options)
    handle = interpreter_semantic.builder.create_reduction(x.handle, ufunc, axis)
    if axis is None or len(x.shape) == 1:
        return tl.tensor(handle, x.dtype)
    return tl.tensor(handle, tl.block_type(x.dtype, list(handle.data.shape)))


def _create_reduction(x, ufunc, axis):
    return TensorHandle(np.array(ufunc.reduce(x.data, axis, x.data.dtype), ndmin=1), x.dtype.scalar)


def _tensor_bool(tensor):
    """As in Triton, any tensor of several values is true."""
    if tensor.handle.data.size > 1:
        return True
    replay.note_value_read(tensor)
    return bool(tensor.handle.data.item())


def _tensor_index(tensor):
    replay.note_value_read(tensor)
    return int(tensor.handle.data.item())


def _patch_builtin(owner, name, member, *_):
    def with_semantic(*positional, _semantic=None, **named):
        return member(*positional, **named, _semantic=interpreter_semantic)

    setattr(owner, name, replay.cached(with_semantic))


@cache
def _device_function(function):
    """Triton's library functions, such as tl.sum, are replayed whole."""
    rewritten = function.rewrite()
    return replay.cached(rewritten) if function.fn.__module__.startswith("triton.") else rewritten


def _install():
    builder = interpreter_builder
    # Its overflow checks end in an assertion that only a debug build makes.
    assert not builder.options.debug
    builder.options = replace(builder.options, sanitize_overflow=False)
    builder.create_dot, builder.create_reduction = _dot, _create_reduction
    builder.create_masked_load, builder.create_masked_store = _load, _store
    gdc.gdc_wait, gdc.gdc_launch_dependents = lambda: builder.overlap.wait(), lambda: None
    interpreter._convert_float = _convert

    numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}

    def cached_numpy_dtype(kind):
        if kind.name not in numpy_dtypes:
            numpy_dtypes[kind.name] = numpy_dtype(kind)
        return numpy_dtypes[kind.name]

    interpreter._get_np_dtype = cached_numpy_dtype
    TensorHandle.__post_init__ = lambda _: None  # it only checks the interpreter's own types

    # Triton patches its language again for every launch and every call. Here it is done once.
    interpreter._patch_attr = _patch_builtin
    interpreter._patch_lang(interpret)
    interpreter._patch_lang(tl.standard.cdiv.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *positional, **named: _device_function(
        self
    )(*positional, **named)
    tl.tensor.__bool__, tl.tensor.__index__ = _tensor_bool, _tensor_index
    tl.inline_asm_elementwise = ptx.inline_asm_elementwise
    tl.tensor.T = property(tl.trans)
    tl.reduce = tl.core.reduce = partial(_reduce, tl.core.reduce)

    to_tensor = replay.cached(interpreter_semantic.to_tensor)  # every assignment calls it
    interpreter_semantic.to_tensor = lambda value, check_type=True: (
        value if type(value) is tl.tensor else _assigned(to_tensor, value, check_type)
    )


def _assigned(to_tensor, value, check_type):
    if isinstance(value, tuple) and not check_type:
        return value
    return to_tensor(value, check_type)


_install()
