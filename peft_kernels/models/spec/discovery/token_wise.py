"""Which modules of a layer treat each token alone, so that they can be given packed rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.models.spec import probe
from peft_kernels.models.spec.discovery.trace import Call, Op, tensors_in

Shape = tuple[int, ...]  # rows and tokens
SCALARS = (bool, int, float, str, type(None))


def counts_positions(op: Op, shape: Shape) -> bool:
    """A probe's few tokens would not show what it does with them: some models change their arithmetic far out."""
    return op.name == "arange" and len(op.result) in (shape[1], shape[0] * shape[1]) and not op.in_interface


def fills_a_capacity(op: Op) -> bool:
    """As a router does that drops the tokens beyond an expert's."""
    return op.name == "cumsum" and not op.result.is_floating_point() and op.result.dim() > 1


def _has_tokens(value: object, shape: Shape) -> bool:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 2):
        return False
    return value.shape[:2] == shape and (value.dim() == 3 or shape[1] not in value.shape[2:])


def _in_training(call: Call, inputs: dict[int, Tensor]) -> tuple[Any, list[int]]:
    """Its result for these in place of its tensors, and the sizes of its random draws."""
    args = [inputs[id(value)].clone() if id(value) in inputs else value for value in call.args]
    call.module.train()
    try:
        with probe.StubOps() as mode, torch.no_grad():
            return call.module.forward(*args, **call.kwargs), mode.draws
    finally:
        call.module.eval()


def _agrees(call: Call, shape: Shape) -> bool:
    """With some of the tokens, in another order and in one row."""
    count = shape[0] * shape[1]
    picked, given = torch.arange(count - 1, 1, -2), list(tensors_in(call.args))
    flat = {id(t): probe.values(count + i, t[0, 0].numel())[i:].view(count, *t.shape[2:]) for i, t in enumerate(given)}
    whole, draws = _in_training(call, {key: rows.contiguous().unflatten(0, shape) for key, rows in flat.items()})
    packed, _ = _in_training(call, {key: rows[picked][None] for key, rows in flat.items()})
    results = whole if isinstance(whole, tuple) else (whole,)
    if any(size <= shape[0] for size in draws) or not _has_tokens(results[0], shape):  # stochastic depth, for one
        return False
    for theirs, ours in zip(results, packed if isinstance(packed, tuple) else (packed,), strict=True):
        if theirs is not None:
            expected = theirs.flatten(0, 1)[picked][None] if theirs.shape[:2] == shape else theirs[picked]
            if count not in (len(theirs), theirs.shape[:2].numel()) or not probe.agree(ours.float(), expected.float()):
                return False
    return True


def is_token_wise(call: Call, shape: Shape) -> bool:
    if not (call.args and _has_tokens(call.args[0], shape)) or isinstance(call.module, nn.Identity):
        return False
    if not all(isinstance(value, SCALARS) or _has_tokens(value, shape) for value in call.args):
        return False
    if not all(isinstance(value, SCALARS) for value in call.kwargs.values()):
        return False
    if any(counts_positions(op, shape) or fills_a_capacity(op) or op.in_interface for op in call.ops):
        return False
    try:
        return call.is_matrix or _agrees(call, shape)
    except Exception:  # code that cannot take packed rows
        return False


def outermost(call: Call, shapes: list[Shape]) -> Iterator[tuple[Call, int]]:
    """Inside a call, each with the index of its tokens' shape."""
    for child in call.children:
        side = next((index for index, shape in enumerate(shapes) if is_token_wise(child, shape)), None)
        yield from outermost(child, shapes) if side is None else [(child, side)]


def drops_rows(layer: Call, token_wise: list[Call], shape: Shape) -> bool:
    """Whether a module without parts draws a random number for each row when it trains."""
    leaves = (call for call in layer.walk() if not call.children and not any(own.holds(call) for own in token_wise))
    calls = (call for call in leaves if len(call.args) == 1 and not call.kwargs and _has_tokens(call.x, shape))
    return any(size <= shape[0] for call in calls for size in _in_training(call, {})[1])
