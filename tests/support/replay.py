"""Caches the type checking in Triton's interpreter, which takes most of its time.

Each `tl` operation checks, promotes and broadcasts its operands, and then makes a few calls to a
builder that does the arithmetic in NumPy. Those calls depend only on the operands' types. So Triton
runs the first operation with given types, its builder calls are recorded, and later operations
replay them. An operation that looks at a tensor's value is never replayed.
"""

import re
from operator import itemgetter

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

ENABLED = True
"""test_interpreter.py turns this off, to compare the replays with Triton's own results."""
_HAS_EFFECTS = re.compile("load|store|atomic|program|print|assert|assume")
_ELEMENTWISE = re.compile(r"create_(f?(add|sub|mul)|fdiv|and|or|xor|addptr|select|[if]cmp\w+)")
_recording = None


def cached(operation):
    """Wraps a function of tensors and constants so that its builder calls are replayed."""
    replays = {}

    def call(*positional, **named):
        if _recording or not ENABLED:
            return operation(*positional, **named)
        named.pop("_semantic", None)
        key, handles = [*named], []
        for value in (*positional, *named.values()):
            if type(value) is tl.tensor:
                key.append(value.type.name)
                handles.append(value.handle)
            else:
                key.append(_constant_key(value))
        key = tuple(key)
        if key not in replays:
            result, replays[key] = _record(operation, positional, named)
            return result
        replay = replays[key]
        return replay(handles) if replay else operation(*positional, **named)

    return call


def note_value_read(tensor):
    """Tells the recording, if there is one, that Python is about to branch on a tensor's value."""
    if _recording and id(tensor.handle) not in _recording.constant_handles:
        _recording.replayable = False


def _constant_key(value):
    """Tells apart values that Python finds equal, such as 1, 1.0 and True."""
    if type(value) is int:
        return value
    return (type(value), value.name if isinstance(value, tl.dtype) else repr(value))


def _record(operation, positional, named):
    """Runs the operation. Returns its result, and a function that replays it or else None."""
    global _recording
    recording = _Recording()
    positional = [recording.add_input(value) for value in positional]
    named = {name: recording.add_input(value) for name, value in named.items()}
    _recording = interpreter_semantic.builder = recording
    try:
        result = operation(*positional, **named)
    finally:
        _recording, interpreter_semantic.builder = None, interpreter.interpreter_builder
    return result, recording.replay_of(result)


class _Recording:
    """Stands in for the builder. Every input, constant and result gets a slot in `_values`."""

    def __init__(self):
        self.replayable, self.constant_handles = True, set()
        self._values, self._slots, self._steps = [], {}, []
        self._inputs, self._before_broadcast = 0, {}

    def add_input(self, value):
        if type(value) is not tl.tensor:
            return value
        # Each gets a handle of its own, or a recording of x * x would not serve for x * y.
        handle = TensorHandle(value.handle.data, value.handle.dtype)
        self._add(handle)
        self._inputs += 1
        return tl.tensor(handle, value.type)

    def __getattr__(self, name):
        method = getattr(interpreter.interpreter_builder, name)
        if not callable(method):
            return method

        def record(*arguments):
            result = method(*arguments)
            self._add_call(name, method, arguments, result)
            return result

        return record

    def _add(self, value):
        self._slots[id(value)] = len(self._values)
        self._values.append(value)
        return len(self._values) - 1

    def _slot(self, value):
        if not isinstance(value, TensorHandle):
            return self._add(value)
        if id(value) not in self._slots:  # it was computed without the builder
            self.replayable = False
        return self._slots.get(id(value), 0)

    def _add_call(self, name, method, arguments, result):
        has_effects = bool(_HAS_EFFECTS.search(name))
        if not isinstance(result, TensorHandle) and not has_effects:
            self.replayable &= not name.startswith("create_")  # the others return types
            return
        handles = [each for each in arguments if isinstance(each, TensorHandle)]
        if name in ("create_splat", "create_broadcast"):
            [source] = handles
            self._before_broadcast[id(result)] = source
        if not has_effects and all(id(each) in self.constant_handles for each in handles):
            self.constant_handles.add(id(result))
            self._add(result)
            return
        if _ELEMENTWISE.fullmatch(name):
            arguments = self._left_to_numpy(arguments, result.data.shape)
        slots = [self._slot(each) for each in arguments]
        self._steps.append((method, slots, self._add(result), has_effects))

    def _left_to_numpy(self, operands, shape):
        """The operands before Triton broadcast them, if NumPy's own broadcasting does the same."""
        sources = [self._before_broadcast.get(id(each), each) for each in operands]
        same = np.broadcast_shapes(*(each.data.shape for each in sources)) == shape and all(
            source.data.dtype == operand.data.dtype
            for source, operand in zip(sources, operands, strict=True)
        )
        return sources if same else operands

    def replay_of(self, result):
        if type(result) is not tl.tensor:
            return None
        output, fields = self._slot(result.handle), vars(result) | {"handle": None}
        if not self.replayable:
            return None
        needed, steps = {output}, []
        for method, slots, slot, has_effects in reversed(self._steps):
            if has_effects or slot in needed:
                needed.update(slots)
                # A slice, because itemgetter with one index does not return a sequence.
                indices = slots if len(slots) > 1 else [slice(slots[0], slots[0] + 1)]
                steps.insert(0, (method, itemgetter(*indices), slot))
        computed = {slot for _, _, slot, _ in self._steps}
        constants = [
            value if slot in needed - computed else None for slot, value in enumerate(self._values)
        ][self._inputs :]

        def replay(handles):
            values = handles + constants
            for method, pick, slot in steps:
                values[slot] = method(*pick(values))
            tensor = object.__new__(tl.tensor)
            tensor.__dict__.update(fields, handle=values[output])
            return tensor

        return replay
