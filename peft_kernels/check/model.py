"""A fused model against the same model unfused: one step against float64, and then a short run.

The step is judged by the ops' rule. Through many layers, though, one tensor's error is a matter of luck, so
errors are taken relative to each tensor's size, and the plain model's worst one stands for all outputs, or all
gradients. Dropout is off, since the two draw different masks; the ops' own check covers it.

The plain model is peft's. For a method of ours it is the reference backend, with padding and the model's own norms.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.backends.choice import requested_backend, use_backend
from peft_kernels.check.compare import GRADIENT_FACTOR, OUTPUT_FACTOR, Verdict, least_error
from peft_kernels.check.subjects import Batch, base_of
from peft_kernels.models import fuse, unfuse
from peft_kernels.models.layers.blocks import unfuse_blocks
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.state import records
from peft_kernels.models.runtime import can_fuse_loss
from peft_kernels.nn import Adapter, HeadAdapter

Tensors = dict[str, Tensor]
_NEAR_ZERO = 1e-4  # of the largest input that a token gives a ReLU
_MOST_NUDGES = 32


def in_plain_layers(model: Any) -> Any:
    """Unfused, or if it is adapted, with its padding and its own norms, activations and dropouts."""
    return unfuse_blocks(fuse(model, unpad=False, fused_loss=False)) if records(model) else unfuse(model)


def _trainable(model: Any) -> Tensors:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _is_near_zero(x: Tensor) -> Tensor:
    return x.abs() < _NEAR_ZERO * x.abs().amax(-1, keepdim=True)


@torch.no_grad()
def _clear_of_zero(model: nn.Module, batch: Batch) -> None:
    """An adapter's ReLU is inside its kernel, so a row of `down` that gives it an input next to zero is moved."""
    generator = torch.Generator().manual_seed(0)

    def nudge(adapter: Any, args: tuple[Tensor, ...]) -> None:
        down = adapter.down.view(-1, *adapter.down.shape[-2:])  # by KV head
        heads = args[0].shape[2] if isinstance(adapter, HeadAdapter) else 1
        x = args[0].to(down).reshape(-1, len(down), heads // len(down), down.shape[2])
        for _ in range(_MOST_NUDGES):
            inputs = torch.einsum("tkhd,krd->thkr", x, down) + getattr(adapter, "down_bias", 0)
            if not (near := _is_near_zero(inputs).flatten(0, 1).any(0)).any():
                return
            down.mul_(1 + 0.01 * near[..., None] * torch.randn(down.shape, generator=generator).to(down))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, (Adapter, HeadAdapter)) and module.activation == "relu":
                hooks.enter_context(module.register_forward_pre_hook(nudge))
        model.eval()(**batch)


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
        flipped = (sign * x < 0) & _is_near_zero(x)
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
    base = base_of(model)
    eps = least_error(base.dtype, base.device.type == "cuda")
    results = {}
    signs: list[Tensor] = []
    fused_loss, plainly = can_fuse_loss(base), "reference" if records(model) else requested_backend()
    if records(model):
        with use_backend(plainly):
            _clear_of_zero(in_plain_layers(model), batch)
    fused = functools.partial(fuse, unpad=True, fused_loss=fused_loss)
    for name, prepare, backend in (("fused", fused, requested_backend()), ("plain", in_plain_layers, plainly)):
        with use_backend(backend):
            step = _step(prepare(model).eval(), batch, signs)
            base.training = fused_loss  # that alone, so the run has the fused loss and still no dropout
            results[name] = step, losses(model, batch, progress(range(steps), f"Training, {name}"))
    (ours, our_run), (plain, plain_run) = results.values()
    with use_backend(plainly):
        exact = _step(model.double(), {k: t.double() if t.is_floating_point() else t for k, t in batch.items()}, signs)
    verdicts = _judge(ours[0], plain[0], exact[0], OUTPUT_FACTOR, eps)
    return [*verdicts, *_judge(ours[1], plain[1], exact[1], GRADIENT_FACTOR, eps), _tracking(our_run, plain_run, eps)]
