"""Reading one call of a layer: its attentions and FFNs, with their matrices and norms."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.spec import probe
from peft_kernels.models.spec.discovery import token_wise
from peft_kernels.models.spec.discovery.attentions import Attention, attentions
from peft_kernels.models.spec.discovery.token_wise import Shape
from peft_kernels.models.spec.discovery.trace import Call, Trace, tensors_in
from peft_kernels.models.spec.found import FoundSubLayer, Layout
from peft_kernels.models.spec.weight_readers import is_read_directly
from peft_kernels.ops.lora_linear.call import MAX_PROJECTIONS

_CHOICES = ("topk", "argmax", "max", "sort")  # by which a router picks experts


class Reading(NamedTuple):
    layout: Layout
    attentions: list[Attention]
    packs: bool  # whether nothing keeps the whole layer from running on packed rows


def _same(a: object, b: object) -> bool:
    """As a tensor is to its reshaped or cast self."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.numel() != b.numel():
        return False
    return a is b or torch.equal(a.flatten(), b.flatten().to(a.dtype))


def _alike(x: Tensor, h: Tensor) -> bool:
    """In shape, or as flat rows."""
    return x.shape == h.shape or (x.numel(), x.shape[-1]) == (h.numel(), h.shape[-1])


def _is_norm(call: Call) -> bool:
    if call.children or call.is_matrix or len(call.args) != 1 or not isinstance(call.output, Tensor):
        return False
    return call.output.shape == call.x.shape and any("norm" in op.name or op.name.endswith("sqrt") for op in call.ops)


class LayerReader:
    """`shapes` has the rows and tokens of the layer's stack, and then those of the encoder, if there is one."""

    def __init__(self, trace: Trace, layer: Call, shapes: list[Shape], original: str) -> None:
        self.trace, self.layer, self.shapes = trace, layer, shapes
        self.paths, self.calls = base_modules(layer.module), list(layer.walk())
        self.calls = [call for call in self.calls if call.module in self.paths]
        upstream = 0
        for tensor in tensors_in(layer.output):
            upstream |= trace.origin(tensor).upstream
        self.matrices = [call for call in self.calls if call.is_matrix and upstream >> call.index & 1]
        self.attentions = attentions(trace, layer, shapes[0][0], original)
        for found in self.attentions:  # what only shapes the mask is left alone, as a sparse attention's indexer is
            self.matrices = [call for call in self.matrices if call not in trace.origin(found.mask).nearest]
        if any(not (call.reads or call.x.any()) for call in self.matrices):
            raise ValueError("a part of a layer gave nothing but zeros, as one does that needs a GPU kernel")
        self.alone = [found for found in token_wise.outermost(layer, shapes) if found[0].module in self.paths]

    def path(self, call: Call) -> str:
        return self.paths[call.module]

    def _owner(self, *calls: Call) -> Call:
        """The innermost call that holds them all."""
        return next(call for call in reversed(self.calls) if all(map(call.holds, calls)))

    def _once(self, call: Call) -> bool:
        return sum(other.module is call.module for other in self.calls) == 1

    def _norm(self, x: Tensor, h: Tensor) -> dict[str, Any]:
        norms = [call for call in self.calls if _is_norm(call) and self._once(call)]
        for call in norms if x.shape == h.shape else ():
            if call.x.numel() == x.numel() and probe.agree(call.x.flatten(), (x + h).flatten()):
                return {"norm": self.path(call), "pre_norm": False}
        return next(({"norm": self.path(call)} for call in norms if _same(call.y, x)), {})

    def _ending(self, module: Call, first: list[Call], last: Call | None) -> dict[str, Any]:
        """Where an adapter goes: around the module if that is the whole sub-layer, and else around its matrices."""
        holds = module is not self.layer and not isinstance(module.module, nn.Sequential)  # that would call the adapter
        if last is None or (holds and module.holds(last) and _same(module.y, last.y)):
            x, h, found = module.x, module.y, dict[str, Any]()
        else:
            x, h, parent = first[0].x if first else module.x, last.y, last.parent or self.layer
            later = (call for call in parent.children if isinstance(call.module, nn.Dropout) and call.x is h)
            found = {"result": self.path(next(filter(self._once, later), last))}
            if not parent.holds(module) and len(parent.args) == 2 and parent.args[1] is x:
                found["join"] = self.path(parent)
        fits = _alike(x, h) and ("result" not in found or (first and self._once(first[0])))
        return found | self._norm(x, h) | {"width": x.shape[-1] if fits else 0}

    def _sublayer(self, kind: str, module: Call, first: list[Call], last: Call | None, **more: Any) -> FoundSubLayer:
        inside = [call for call in first if call.parent is module and call.x is first[-1].x]
        shared = tuple(self.path(call).rpartition(".")[2] for call in inside if 1 < len(inside) <= MAX_PROJECTIONS)
        return FoundSubLayer(
            kind, self.path(module), shared, inputs=tuple(map(self.path, first)),
            output=None if last is None else self.path(last), **self._ending(module, first, last), **more,
        )  # fmt: skip

    def _matrices_of(self, found: Attention) -> tuple[list[Call], Call | None]:
        """Those that make q, k and v, and the one that reads the result."""
        sources = [self.trace.origin(t).nearest for t in found.qkv]
        latest = (next((call for call in reversed(self.matrices) if call in own), None) for own in sources)
        first = list(dict.fromkeys(filter(None, latest)))
        later = (call for call in self.matrices if call.index > found.call.index and call not in first)
        return first, next((call for call in later if call.reads & sources[0] and call.reads & sources[2]), None)

    def _attention(self, found: Attention) -> FoundSubLayer:
        crosses = len(self.shapes) > 1 and found.keys == self.shapes[1][1] != self.shapes[0][1]
        kind = "cross" if crosses else "self"
        return self._sublayer(kind, found.call, *self._matrices_of(found), heads=found.heads, keywords=found.whole)

    def _activation(self, first: list[Call], last: Call) -> tuple[list[Call], dict[str, Any]]:
        """With the activated matrix first, where a module's formula gives what the last one reads."""
        between = (call for call in self.calls if first[0].index < call.index < last.index and not call.children)
        for call in (call for call in between if not call.is_matrix and isinstance(call.output, Tensor)):
            forms: list[Any] = [(own, None, [own[0].y, own[1].y if own[1:] else 1]) for own in (first, first[::-1])]
            if len(first) == 1 and first[0].y.shape[-1] == 2 * last.x.shape[-1]:
                forms = [(first, half, first[0].y.chunk(2, -1)[:: 1 - 2 * half]) for half in (0, 1)]
            for own, half, (gate, up) in forms if len(first) < 3 else ():
                if _same(call.x, gate) and call.y.shape == gate.shape and probe.agree(call.y * up, last.x):
                    return own, {"activation": self.path(call), "activated_half": half}
        return first, {}

    def _dense(self, calls: list[Call]) -> Iterator[tuple[int, FoundSubLayer]]:
        """Each with its size."""
        free = [call for call in calls if call in self.matrices]
        for last in free:
            first = [call for call in free if call in last.reads]
            if not first or len(first) < len(last.reads) or not all(_same(call.x, first[0].x) for call in first):
                continue
            owner = self._owner(*first, last)
            inside_alone = any(call.holds(owner) for call, _ in self.alone)
            holds_more = owner is self.layer or any(owner.holds(found.call) for found in self.attentions)
            if first[0].x.shape == last.y.shape and (inside_alone or holds_more):
                first, more = self._activation(first, last)
                module = first[0].parent if holds_more else owner
                yield last.x.shape[-1], self._sublayer("ffn", module or owner, first, last, **more)

    def _experts(self, calls: list[Call]) -> Call | None:
        """The innermost module with a router whose result has its input's shape."""
        for call in reversed(calls):
            chooses = any(op.name in _CHOICES and op.result.dim() > 0 for op in call.ops)
            same = call.args and call.y is not None and _alike(call.x, call.y) and call.x.dim() == 3
            if chooses and same and any(parameter.dim() > 1 for parameter in call.module.parameters()):
                return call
        return None

    def _between_attentions(self) -> list[list[Call]]:
        """The calls that belong to no attention, cut at each one."""
        owned = {call for found in self.attentions for call in self._matrices_of(found)[1:]}
        groups: list[list[Call]] = [[]]
        for call in self.calls[1:]:
            if any(call is found.call for found in self.attentions):
                groups.append([])
            elif call not in owned and not any(f.call.holds(call) or call.holds(f.call) for f in self.attentions):
                groups[-1].append(call)
        return groups[1:] or groups

    def read(self) -> Reading:
        sublayers, matrices = list(map(self._attention, self.attentions)), [call.module for call in self.matrices]
        for between in self._between_attentions():
            if (experts := self._experts(between)) is not None:
                sublayers.append(self._sublayer("ffn", experts, [], None))
                lists = (own for own in experts.module.modules() if isinstance(own, (nn.ModuleList, nn.ModuleDict)))
                matrices += [own for part in lists for own in part.modules() if isinstance(own, probe.StubLinear)]
            elif dense := list(self._dense(between)):
                sublayers.append(max(reversed(dense), key=lambda found: found[0])[1])
        calls: dict[nn.Module, list[Call]] = {}
        for call in self.calls:
            calls.setdefault(call.module, []).append(call)

        def in_rows(matrix: nn.Module) -> bool:
            return matrix in calls and all(c.x.dim() > 2 and c.x.shape[:2] in self.shapes for c in calls[matrix])

        matrices = [own for own in dict.fromkeys(matrices) if not is_read_directly(self.layer.module, self.paths[own])]
        sides = dict(self.alone)
        alone = {call.module: side for call, side in self.alone}
        alone = {own: side for own, side in alone.items() if all(sides.get(call) == side for call in calls[own])}
        layout = Layout(
            tuple(dict.fromkeys(sublayers)), tuple(self.paths[own] for own in matrices),
            tuple(self.paths[own] for own in matrices if not in_rows(own)),
            tuple((self.paths[own], bool(side)) for own, side in alone.items()),
        )  # fmt: skip
        return Reading(layout, self.attentions, self._packs([sublayer.kind for sublayer in sublayers]))

    def _packs(self, kinds: list[str]) -> bool:
        if kinds.count("self") != 1 or not all(found.whole for found in self.attentions) or not self.layer.args:
            return False
        if any(token_wise.counts_positions(op, shape) for op in self.layer.ops for shape in self.shapes):
            return False
        return not token_wise.drops_rows(self.layer, [call for call, _ in self.alone], self.shapes[0])
