"""Tracing a function that launches kernels, so that later calls on tensors like the first ones run as flat code.

A launcher works out grids, strides and buffers from its tensors' shapes and dtypes, which takes the host longer than
the launch. A trace holds the outcome: the allocations, views and launches in their order, on new tensors each time.
"""

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only
from torch.utils.weak import WeakIdKeyDictionary

Tensors = Sequence[Tensor | None]
Trace = Callable[..., Tensors | None]  # None: the tensors are not like those that it was made with

REPEATS = 64  # calls before one is traced: together they lose about the time that tracing takes
MOST_KEYS = 1024  # since a CPU packs every batch to another number of rows
MOST_TRACES = 8  # of a key, for tensors that differ in a way that it does not tell
_DESCRIBE = frozenset({  # all that a traced function may ask of a tensor: a guard vouches for each answer
    "__get__", "__len__", "data_ptr", "dim", "element_size", "get_device", "is_contiguous", "is_floating_point",
    "numel", "size", "stride",
})  # fmt: skip
_VARIABLE = re.compile(r"\bt\d+\b")


class Late:
    """An argument of launches, such as the stream, that is asked for once in each run of a trace."""

    def __init__(self, function: Callable[..., object], *args: Hashable) -> None:
        self.call = function, *args


def _holds_tensors(value: object) -> bool:
    return tree_any_only(Tensor, lambda _: True, value)


class Recorder(TorchFunctionMode):
    """Writes a line of Python for each launch, and for each function of torch that makes or changes a tensor."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.inputs, self.numbers = [f"t{place}" for place in range(len(tensors))], itertools.count(len(tensors))
        self.names: Any = WeakIdKeyDictionary()
        self.present: dict[str, Tensor] = {}
        self.misfits: list[str] = []  # conditions under which other tensors are not like these
        for tensor, name in zip(tensors, self.inputs, strict=True):
            if tensor is None or tensor in self.names:
                self.misfits.append(f"{name} is not {tensor if tensor is None else self.names[tensor]}")
            else:
                self.names[tensor], self.present[name] = name, tensor
        self.lines: list[str] = []
        self.late: dict[Hashable, str] = {}
        self.constants: dict[str, Any] = {}
        self.faithful = True  # whether the lines do all that the function did, on any such tensors

    def _source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            self.faithful &= value in self.names
            return self.names.get(value, "None")
        if isinstance(value, Late):
            if value.call not in self.late:
                self.lines.append(f"late{len(self.late)} = {self._call(value.call[0], value.call[1:], {})}")
            return self.late.setdefault(value.call, f"late{len(self.late)}")
        if isinstance(value, tuple | list) and _holds_tensors(value):
            items = "".join(f"{self._source(item)}, " for item in value)
            if type(value) in (tuple, list):
                return f"({items})" if type(value) is tuple else f"[{items}]"
            return f"tuple.__new__({self._source(type(value))}, ({items}))"
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _call(self, function: object, args: Sequence[object], kwargs: dict[str, Any]) -> str:
        arguments = *map(self._source, args), *(f"{name}={self._source(value)}" for name, value in kwargs.items())
        return f"{self._source(function)}({', '.join(arguments)})"

    def _target(self, result: object) -> str:
        if isinstance(result, tuple | list):
            return f"[{', '.join(map(self._target, result))}]"
        if not isinstance(result, Tensor):
            return "_"
        self.names[result] = name = f"t{next(self.numbers)}"
        return name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs := kwargs or {})), getattr(func, "__name__", "")
        if not _holds_tensors(result):
            self.faithful &= name in _DESCRIBE
        elif not (name in ("contiguous", "to") and result is args[0]):
            call = self._call(func, args, kwargs)
            self.lines.append(f"{self._target(result)} = {call}")
        return result

    @contextlib.contextmanager
    def launching(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> Iterator[None]:
        """Records this call in place of all that is done inside."""
        call = self._call(function, args, kwargs)
        with torch._C.DisableTorchFunction(), _recording(None):
            yield
        self.lines.append(call)

    def trace(self, results: Tensors, aligned: bool) -> Trace | None:
        """Each tensor is let go after its last use."""
        lines = [*self.lines, f"return ({''.join(f'{self._source(result)}, ' for result in results)})"]
        last = {name: index for index, line in enumerate(lines) for name in _VARIABLE.findall(line)}
        for name, index in last.items():
            lines[index] += f"; del {name}" * (name not in self.inputs and index < len(self.lines))
        present = self.present
        misfits = [*self.misfits, f"not {self._source(guard(list(present.values())))}({', '.join(present)})"]
        misfits += [f"({' | '.join(f'{name}.data_ptr()' for name in present)}) % 16"] * aligned
        if not self.faithful or (aligned and any(tensor.data_ptr() % 16 for tensor in present.values())):
            return None
        body = "\n ".join([f"if {' or '.join(misfits)}: return None", *lines])
        exec(compile(f"def trace({', '.join(self.inputs)}):\n {body}", "<peft_kernels trace>", "exec"), self.constants)
        return self.constants.pop("trace")


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether others have their classes, shapes, strides, dtypes, devices and `requires_grad`, and are all distinct.

    It is the compiler's check, which runs in C++. It also fails once autocast or inference mode has been switched.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class _Thread(threading.local):
    recorder: Recorder | None = None
    paused = False


class _Seen:
    def __init__(self) -> None:
        self.calls = 0  # that no trace took
        self.traces: list[Trace] = []


thread, seen = _Thread(), dict[Hashable, _Seen]()


@contextlib.contextmanager
def _recording(recorder: Recorder | None) -> Iterator[None]:
    outer, thread.recorder = thread.recorder, recorder
    try:
        yield
    finally:
        thread.recorder = outer


def give_up() -> None:
    """For what a launcher does that no trace could do again."""
    if thread.recorder is not None:
        thread.recorder.faithful = False


def run(key: Hashable, function: Callable[..., Tensors], tensors: Tensors, aligned: bool) -> Tensors:
    """`function(*tensors)`, which has to depend on nothing but the key, the tensors' layouts and, in kernels, their
    values. With `aligned` it also depends on their lying on 16 bytes. Gradients must be off.
    """
    if thread.paused:
        return function(*tensors)
    if (own := seen.get(key)) is None:
        if len(seen) >= MOST_KEYS:
            seen.clear()
        own = seen[key] = _Seen()
    for trace in own.traces:
        if (results := trace(*tensors)) is not None:
            return results
    own.calls += 1
    if own.calls < REPEATS or torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        return function(*tensors)
    with _recording(recorder := Recorder(tensors)), recorder:
        results = function(*tensors)
    made = recorder.trace(results, aligned)
    own.calls = 0 if made else -16 * REPEATS
    own.traces = [*own.traces, made][-MOST_TRACES:] if made else own.traces
    return results
