"""A fused model against the same model unfused: one step against float64, and then a short run.

The step is judged by the ops' rule. Through many layers, though, one tensor's error is a matter of luck, so
errors are taken relative to each tensor's size, and plain peft's worst one stands for all outputs, or all
gradients. Dropout is off, since the two draw different masks; the ops' own check covers it.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.check.compare import GRADIENT_FACTOR, OUTPUT_FACTOR, Verdict, least_error
from peft_kernels.check.subjects import Batch
from peft_kernels.models import fuse, unfuse
from peft_kernels.models.patch.context import current
from peft_kernels.models.runtime import can_fuse_loss

Tensors = dict[str, Tensor]


def _trainable(model: Any) -> Tensors:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@contextlib.contextmanager
def _relus_as_in(signs: list[Tensor], model: nn.Module) -> Iterator[None]:
    """An empty `signs` is filled, and a full one is followed where an input is next to zero.

    Among a million inputs to a ReLU one is within a rounding of zero, where the gradient jumps.
    """
    recorded = iter(list(signs))

    def pin(module: nn.ReLU, args: tuple[Tensor]) -> Tensor:
        x, sign, packed = args[0], next(recorded, None), current().packed
        if sign is None:
            signs.append(x.detach().sign() if packed is None else packed["self"].queries.pad(x.detach().sign()))
            return x
        flipped = (sign * x < 0) & (x.abs() < 1e-4 * x.abs().amax(-1, keepdim=True))
        return x - 2 * x.detach() * flipped

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.ReLU):
                hooks.enter_context(module.register_forward_pre_hook(pin))
        yield


def _step(model: Any, batch: Batch, signs: list[Tensor]) -> tuple[Tensors, Tensors]:
    with _relus_as_in(signs, model):
        output, parameters = model(**batch), _trainable(model)
    grads = torch.autograd.grad(output.loss, list(parameters.values()), materialize_grads=True)
    logits, mask = output.logits.detach(), batch.get("attention_mask", batch["labels"] != -100)
    if logits.dim() == 3:
        logits = logits[:, -mask.shape[1] :][mask.bool()]
    outputs = {"loss": output.loss.detach(), "logits": logits}
    return outputs, {f"d_{name}": grad for name, grad in zip(parameters, grads, strict=True)}


def _judge(ours: Tensors, plain: Tensors, exact: Tensors, factor: int, floor: float) -> list[Verdict]:
    sizes = {name: tensor.abs().max().item() for name, tensor in exact.items()}
    least = statistics.median(sizes.values()) / 100 or 1.0  # a gradient that should be zero holds only noise

    def errors(tensors: Tensors) -> dict[str, float]:
        return {name: (tensors[name] - exact[name]).abs().max().item() / max(sizes[name], least) for name in exact}

    theirs = errors(plain)
    allowed = factor * max(*theirs.values(), floor)
    return [Verdict(name, error, theirs[name], allowed) for name, error in errors(ours).items()]


def losses(model: Any, batch: Batch, steps: Iterable[int]) -> list[float]:
    """Of a run of AdamW on one batch, after which the parameters are put back."""
    parameters = list(_trainable(model).values())
    start = [parameter.detach().clone() for parameter in parameters]
    optimizer, found = torch.optim.AdamW(parameters, lr=1e-4), []
    for _ in steps:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    for parameter, value in zip(parameters, start, strict=True):
        parameter.detach().copy_(value)
    return found


def _tracking(ours: list[float], plain: list[float], eps: float) -> Verdict:
    """Rounding sends two runs slowly apart, so a gap is set against how far the loss moves."""
    gap = (torch.tensor(ours, dtype=torch.float64) - torch.tensor(plain, dtype=torch.float64)).abs().max().item()
    allowed = max(0.001, 16 * eps) * (max(plain) - min(plain)) + OUTPUT_FACTOR * eps * max(map(abs, plain))
    return Verdict(f"loss over {len(plain)} steps", gap, 0.0, allowed)


def compare_model(
    model: Any,
    batch: Batch,
    steps: int,
    progress: Callable[[Sequence[int], str], Iterable[int]] = lambda items, _: items,
) -> list[Verdict]:
    """Leaves the model unfused and in float64, so that only one copy of it has to fit."""
    base = model.get_base_model()
    eps = least_error(base.dtype, base.device.type == "cuda")
    results = {}
    signs: list[Tensor] = []
    fused_loss = can_fuse_loss(base)
    for name, prepare in (("fused", functools.partial(fuse, fused_loss=fused_loss)), ("peft", unfuse)):
        step = _step(prepare(model).eval(), batch, signs)
        base.training = fused_loss  # that alone, so the run has the fused loss and still no dropout
        results[name] = step, losses(model, batch, progress(range(steps), f"Training, {name}"))
    (ours, our_run), (plain, plain_run) = results.values()
    exact = _step(
        model.double(), {name: t.double() if t.is_floating_point() else t for name, t in batch.items()}, signs
    )
    verdicts = _judge(ours[0], plain[0], exact[0], OUTPUT_FACTOR, eps)
    return [*verdicts, *_judge(ours[1], plain[1], exact[1], GRADIENT_FACTOR, eps), _tracking(our_run, plain_run, eps)]
