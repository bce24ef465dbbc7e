"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend.

An op's arguments are flat, so a call has the tensors of MAX_PROJECTIONS projections, None for those it lacks.
On the vendor route a backend writes only the update, and the large product is then added to it in place.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from peft_kernels.ops import products, recipes
from peft_kernels.ops.lora_linear.call import MAX_PROJECTIONS, TENSORS, Call, Grads, Projection, hidden_width
from peft_kernels.ops.registration import launcher, register, spread

_SLOTS = range(MAX_PROJECTIONS)
_COUNT = 1 + MAX_PROJECTIONS * len(TENSORS)  # x, and the projections' tensors
_DOWNS, _BASES = (range(1 + TENSORS.index(name), _COUNT, len(TENSORS)) for name in ("down", "base"))  # their places
_CALL = (
    f"Tensor x, {', '.join(f'Tensor? {name}{i}' for i in _SLOTS for name in TENSORS)}, Tensor? seed, "
    f"{', '.join(f'float scale{i}, float dropout{i}' for i in _SLOTS)}, str route, str backend"
)


def flattened(call: Call, backend: str) -> list[Any]:
    slots: list[Any] = [*call.projections, *[(None,) * len(TENSORS) + (0.0, 0.0)] * MAX_PROJECTIONS][:MAX_PROJECTIONS]
    tensors = [tensor for slot in slots for tensor in slot[: len(TENSORS)]]
    return [call.x, *tensors, call.seed, *[n for slot in slots for n in slot[len(TENSORS) :]], call.route, backend]


def _gathered(args: Sequence[Any]) -> Call:
    size, numbers = len(TENSORS), args[_COUNT + 1 : -2]
    filled = [i for i in _SLOTS if args[_DOWNS[i]] is not None]
    slots = [Projection(*args[1 + i * size : 1 + (i + 1) * size], *numbers[2 * i : 2 * i + 2]) for i in filled]
    return Call(args[0], slots, args[_COUNT], args[-2])


def _empty_outputs(call: Call) -> tuple[Tensor, ...]:
    """Each slot's result, and the rank-r activations of all."""
    rows = call.x.shape[0]
    outs = [(call.x if p.base is None else p.base).new_empty(rows, p.up.shape[0]) for p in call.projections]
    outs += [call.x.new_empty(0) for _ in range(MAX_PROJECTIONS - len(outs))]
    return *outs, call.projections[0].down.new_empty(rows, sum(map(hidden_width, call.projections)))


def _forward(*args: Any) -> tuple[Tensor, ...]:
    call = _gathered(args)
    *outs, hidden = outputs = _empty_outputs(call)
    if call.x.shape[0]:
        launcher("lora_linear", args[-1]).forward(call, outs[: len(call.projections)], hidden)
    for p, out in zip(call.projections, outs, strict=False):
        if p.weight is not None and call.route == "vendor":
            products.multiply(call.x, p.weight.T, out, adds=True)
    return outputs


def _empty_grads(args: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [tensor.new_empty(tensor.shape) if want else None for tensor, want in zip(args, wanted, strict=False)]


def _backward(wanted: Sequence[bool], hidden: Tensor, *args: Any) -> list[Tensor]:
    """Takes each slot's incoming gradient and then the call. Returns the wanted gradients, in the call's order."""
    d_outs, args = args[:MAX_PROJECTIONS], args[MAX_PROJECTIONS:]
    call, (d_x, *rest) = _gathered(args), _empty_grads(args, wanted)
    found = [grad for grad in (d_x, *rest) if grad is not None]
    if call.x.shape[0] == 0:
        return [grad.zero_() for grad in found]
    own = [rest[i * len(TENSORS) : (i + 1) * len(TENSORS)] for i in range(len(call.projections))]
    grads = [Grads(d_out, *slot[1:4]) for d_out, slot in zip(d_outs, own, strict=False)]
    launcher("lora_linear", args[-1]).backward(call, hidden, grads, d_x)
    for p, d_out, (d_weight, *_) in zip(call.projections, d_outs, own, strict=False):
        if d_weight is not None:
            products.multiply(d_out.T, call.x, d_weight, rounds=False)
        if d_x is not None and d_out is not None and p.weight is not None and call.route == "vendor":
            products.multiply(d_out, p.weight, d_x, adds=True)
    return found


def _backward_fake(wanted: Sequence[bool], hidden: Tensor, *args: Any) -> list[Tensor]:
    return [grad for grad in _empty_grads(args[MAX_PROJECTIONS:], wanted) if grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors = list(inputs[: _COUNT + 1])
    for place in _BASES:
        tensors[place] = None
    recipes.save(ctx, *tensors, output[-1])
    ctx.options, ctx.count = inputs[_COUNT + 1 :], sum([inputs[place] is not None for place in _DOWNS])
    ctx.mark_non_differentiable(*output[ctx.count :])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, hidden = recipes.saved(ctx)
    d_outs, asked = [*incoming[: ctx.count], *[None] * (MAX_PROJECTIONS - ctx.count)], ctx.needs_input_grad
    used = [d_out is not None for d_out in d_outs]
    reached = [any(used), *[is_used and name != "base" for is_used in used for name in TENSORS]]
    wanted = list(map(operator.and_, asked, reached))
    grads = spread(wanted, backward(wanted, hidden, *d_outs, *tensors, *ctx.options) if any(wanted) else [])
    for place, d_out in zip(_BASES, d_outs, strict=True):  # a base's gradient is the incoming one
        grads[place] = d_out if asked[place] else None
    return *grads, *[None] * (len(asked) - _COUNT)


forward = register(
    "lora_linears", _forward, lambda *args: _empty_outputs(_gathered(args)), _save, _differentiate,
    schema=f"({_CALL}) -> ({', '.join(['Tensor'] * (MAX_PROJECTIONS + 1))})",
)  # fmt: skip
backward = register(
    "lora_linears_backward", _backward, _backward_fake,
    schema=f"(bool[] wanted, Tensor hidden, {', '.join(f'Tensor? d_out{i}' for i in _SLOTS)}, {_CALL}) -> Tensor[]",
)  # fmt: skip


def lora_linears(call: Call, backend: str) -> list[Tensor]:
    return list(forward(*flattened(call, backend))[: len(call.projections)])
