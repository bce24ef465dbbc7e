"""Recording one pass of a stub copy: its modules' calls, their ops, and which linear layers each tensor comes from."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import hf_compat, torch_compat
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.spec import probe

TRACED = {name: f"peft_kernels_trace_{name}" for name in ("sdpa", "eager")}
MARK = "peft_kernels_mark"  # a keyword argument that is followed from a stack to its attention functions
_OF_THE_FIRST = ("to", "type_as", "view_as", "expand_as", "reshape_as")  # they read no value of their other tensor
_POWERS = {"mul": 1, "mul_": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "div_": -1, "__truediv__": -1}


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class Call:
    """Of a module."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments, parent: "Call | None") -> None:
        self.module, self.args, self.kwargs, self.parent = module, args, kwargs, parent
        self.children: list[Call] = []
        self.ops: list[Op] = []  # with those of the calls inside it
        self.output: Any = None
        self.is_matrix = False
        self.reads: frozenset[Call] = frozenset()  # a matrix's: the nearest ones that its input comes from
        self.index = 0  # among all calls

    @property
    def x(self) -> Any:
        return next(tensors_in((self.args, self.kwargs)), None)

    @property
    def y(self) -> Any:
        return next(tensors_in(self.output), None)

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def holds(self, other: "Call | None") -> bool:
        return other is not None and (other is self or self.holds(other.parent))


class Op(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: Arguments
    result: Tensor
    call: Call
    in_interface: bool


class InterfaceCall(NamedTuple):
    call: Call
    heads: tuple[Tensor, Tensor, Tensor]
    mask: Any
    options: Arguments
    marked: bool


class Origin(NamedTuple):
    """Of a tensor, along the ways that a gradient takes."""

    nearest: frozenset[Call] = frozenset()  # linear layers
    upstream: int = 0  # all of those, as a bit for each call
    factor: float = 1.0  # by which it was scaled since


class Trace(probe.StubOps):
    def __init__(self, stub: nn.Module, marked: frozenset[str] = frozenset()) -> None:
        """The modules at the paths in `marked` are given the keyword `MARK`."""
        super().__init__()
        self.paths, self.marked = base_modules(stub), marked
        self.calls: list[Call] = []
        self.interface: list[InterfaceCall] = []
        self._origins: dict[int, tuple[Tensor, Origin]] = {}  # while a tensor lives, no other has its id
        self._running: list[Call] = []
        self._in_interface = False

    def run(self, stub: nn.Module, inputs: Arguments) -> "Trace":
        for module in self.paths:
            vars(module).update({torch_compat.CALL: partial(self._call, module), MARK: self})
            if isinstance(module, (probe.StubLinear, nn.Linear)):
                getattr(module, "scale" if isinstance(module, probe.StubLinear) else "weight").requires_grad_()
        try:
            with self:
                stub(**inputs)
        finally:
            for module in self.paths:
                del vars(module)[torch_compat.CALL], vars(module)[MARK]
        return self

    def origin(self, tensor: object) -> Origin:
        return self._origins.get(id(tensor), (None, Origin()))[1]

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        call = Call(module, args, kwargs, self._running[-1] if self._running else None)
        call.index, before = len(self.calls), self.origin(call.x)
        self.calls.append(call)
        if call.parent is not None:
            call.parent.children.append(call)
        self._running.append(call)
        try:
            call.output = module.forward(*args, **kwargs, **{MARK: True} if self.paths[module] in self.marked else {})
        finally:
            self._running.pop()
        if _is_matrix(call):
            call.is_matrix, call.reads = True, before.nearest
            if call.output.requires_grad:
                origin = Origin(frozenset([call]), before.upstream | 1 << call.index)
                self._origins[id(call.output)] = call.output, origin
        return call.output

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        result = super().__torch_function__(function, types, args, kwargs)
        made = list(tensors_in(args[0] if name == "__setitem__" else result))
        if not made or not self._running or isinstance(self._running[-1].module, probe.StubLinear):
            return result
        op = Op(name, args, kwargs, made[0], self._running[-1], self._in_interface)
        for call in self._running:
            call.ops.append(op)
        if name == "detach" or name.endswith("like") or name.startswith("new_"):
            return result
        origins = [self.origin(t) for t in tensors_in(args[:1] if name in _OF_THE_FIRST else (args, kwargs))]
        nearest, upstream, factor = frozenset[Call](), 0, origins[0].factor if origins else 1.0
        for origin in origins:
            nearest, upstream = nearest | origin.nearest, upstream | origin.upstream
        if name in _POWERS and (number := _number(args[-1])):
            factor *= number ** _POWERS[name]
        self._origins |= {id(t): (t, Origin(nearest, upstream, factor)) for t in made if t.is_floating_point()}
        return result

    def attend(self, function: Callable[..., Any], module: nn.Module, *tensors: Any, **options: Any) -> object:
        marked = options.pop(MARK, False)
        self.interface.append(InterfaceCall(self._running[-1], tensors[:3], tensors[3], options, marked))
        self._in_interface = True
        try:
            return function(module, *tensors, **options)
        finally:
            self._in_interface = False


def _number(value: object) -> float | None:
    if isinstance(value, Tensor):
        return float(value.detach()) if value.dim() == 0 else None
    return value if isinstance(value, (int, float)) else None


def _is_matrix(call: Call) -> bool:
    """A subclass of `nn.Linear` may do anything, as a router does."""
    module, y = call.module, call.output
    if not (isinstance(y, Tensor) and len(call.args) == 1 and not call.kwargs):
        return False
    if not isinstance(module, nn.Linear) or call.x.shape[-1] != module.in_features:
        return isinstance(module, probe.StubLinear)
    with torch.no_grad():
        return probe.agree(F.linear(call.x, module.weight, module.bias), y)


def _attend(
    original: str, /, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> object:
    function = hf_compat.attention_function(original, module)
    return vars(module)[MARK].attend(function, module, query, key, value, attention_mask, **options)


for _original, _name in TRACED.items():
    AttentionInterface.register(_name, partial(_attend, _original))
    AttentionMaskInterface.register(_name, getattr(masking_utils, f"{_original}_mask"))
