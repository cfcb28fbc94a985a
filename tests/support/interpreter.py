"""Runs one launch under Triton's interpreter, with its low-precision arithmetic put right."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra.cuda import gdc
from triton.runtime import interpreter

from mbuild.targets.cubins import kernel_constants, kernel_function

_FLOATS = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
}


def _convert(data, source, target, _rounding):
    """The interpreter's own truncates BF16, and rounds some FP8 values the wrong way."""
    converted = data.view(_FLOATS[source.name]).astype(np.float32).astype(_FLOATS[target.name])
    return converted.view(f"uint{target.primitive_bitwidth}")


def _dot(_builder, a, b, sums, *_):
    """The interpreter's own multiplies BF16 bit patterns as integers."""
    left, right = (x.data.view(_FLOATS[x.dtype.scalar.name]).astype(np.float32) for x in (a, b))
    return interpreter.TensorHandle(left @ right + sums.data, sums.dtype.scalar)


def _argument(kind, value):
    storage = {"*": np.uint64, "f": np.float32, "i": np.int32}[kind[0]]
    dtype = tl.str_to_ty(kind.removesuffix(":16"), None)
    assert not kind.endswith(":16") or value % 16 == 0, "the cubin assumes a multiple of 16"
    return tl.tensor(interpreter.TensorHandle(np.array([value], storage), dtype), dtype)


_numpy_dtype, _init_block, _init_tensor = (
    interpreter._get_np_dtype,
    tl.block_type.__init__,
    tl.tensor.__init__,
)
_numpy_dtypes, _block_fields, _tensor_fields = {}, {}, {}


def _cached_numpy_dtype(kind):
    if kind.name not in _numpy_dtypes:
        _numpy_dtypes[kind.name] = _numpy_dtype(kind)
    return _numpy_dtypes[kind.name]


def _cached_init_block(self, element, shape):
    if (key := (element.name, *map(int, shape))) not in _block_fields:
        _init_block(self, element, shape)
        _block_fields[key] = vars(self).copy()
    vars(self).update(_block_fields[key])


def _cached_init_tensor(self, handle, kind):
    if kind.name not in _tensor_fields:
        _init_tensor(self, None, kind)
        _tensor_fields[kind.name] = vars(self).copy()
    vars(self).update(_tensor_fields[kind.name], handle=handle)


def _without_idle_work(stack):
    """Most of the interpreter's time goes on work that changes nothing, or that it repeats."""
    builder, patch_language, seen = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def once_per_module(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            return patch_language(function)

    # Its overflow checks end in an assertion that only a debug build makes.
    assert not builder.options.debug
    options = replace(builder.options, sanitize_overflow=False)
    stack.enter_context(patch.object(builder, "options", options))
    stack.enter_context(patch.object(interpreter, "_patch_lang", once_per_module))
    stack.enter_context(patch.object(interpreter, "_get_np_dtype", _cached_numpy_dtype))
    stack.enter_context(patch.object(tl.block_type, "__init__", _cached_init_block))
    stack.enter_context(patch.object(tl.tensor, "__init__", _cached_init_tensor))


def interpret(kernel, grid, arguments, *, reverse, check_access, overlap):
    """`check_access` is given the range of every load and store. `overlap` is an OverlapCheck."""
    builder = interpreter.InterpreterBuilder
    load, store, place = (
        builder.create_masked_load,
        builder.create_masked_store,
        builder.set_grid_idx,
    )

    def checked(pointers, mask, note):
        used = pointers.data[np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)]
        if used.size:
            size = pointers.get_element_ty().primitive_bitwidth // 8
            check_access(*(span := (int(used.min()), int(used.max()) + size)))
            note(*span)

    def checked_load(self, pointers, mask, *rest, **named):
        checked(pointers, mask, overlap.read)
        return load(self, pointers, mask, *rest, **named)

    def checked_store(self, pointers, value, mask, *rest):
        checked(pointers, mask, overlap.write)
        return store(self, pointers, value, mask, *rest)

    def place_program(self, *index):
        overlap.start_program()
        place(self, *(size - 1 - i if reverse else i for size, i in zip(grid, index, strict=True)))

    pairs = zip(kernel.parameters, arguments, strict=True)
    with ExitStack() as stack, np.errstate(all="ignore"):
        _without_idle_work(stack)
        stack.enter_context(patch.object(interpreter, "_convert_float", _convert))
        stack.enter_context(
            patch.multiple(
                builder,
                create_dot=_dot,
                create_masked_load=checked_load,
                create_masked_store=checked_store,
                set_grid_idx=place_program,
            )
        )
        stack.enter_context(
            patch.multiple(gdc, gdc_wait=overlap.wait, gdc_launch_dependents=lambda: None)
        )
        overlap.start_launch(kernel.overlaps)
        named = {name: _argument(kind, value) for (name, kind), value in pairs}
        kernel_function(kernel)[grid](**named, **kernel_constants(kernel))
        overlap.end_program()
