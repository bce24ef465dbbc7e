"""The public function: checks its arguments, then hands one `Call` to a backend."""

import torch
from torch import Tensor

from peft_kernels.backends import choice, trust
from peft_kernels.ops.arguments import as_rows, check_cap, check_each, check_rate, check_shape, check_tensor, operand
from peft_kernels.ops.linear_cross_entropy import library, reference
from peft_kernels.ops.linear_cross_entropy.call import IGNORED, Call


def _check_labels(labels: Tensor, classes: int) -> None:
    valid, rule = (labels == IGNORED) | (labels == labels.clamp(0, classes - 1)), f"a label is a class or {IGNORED}"
    check_each("labels", labels, valid, rule, f", and there are {classes} classes")


def _variant(call: Call) -> trust.Variant:
    """The kernels are compiled for no size, and tell widths apart only as Triton does any integer."""
    learns = [tensor is not None and tensor.requires_grad for tensor in call[:3]]
    return trust.variant(
        width=40 if call.x.shape[1] % 16 else 48,
        smoothing=0.1 if call.smoothing else 0.0,
        softcap=4.0 if call.softcap else None,
        frozen=(*(() if learns[0] else ("x",)), *(() if any(learns[1:]) else ("weight", "bias"))),
    )


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each row's cross-entropy of `x weight^T + bias`, in float32. The logits exist a chunk at a time.

    Args:
        x: `[..., in]`.
        weight: `[classes, in]`.
        bias: `[classes]`, or None.
        labels: int64 `[...]`. A row with -100 gives zero, but costs as much as any, so leave such rows out.
        label_smoothing: the share of the target that is spread over all classes.
        softcap: the logits become `softcap * tanh(logits / softcap)`.
        backend: overrides `use_backend` for this call.

    Example:
        >>> x, weight, labels = torch.randn(10, 32), torch.randn(1000, 32), torch.randint(1000, (10,))
        >>> plain = torch.nn.functional.cross_entropy(x @ weight.T, labels)
        >>> torch.allclose(linear_cross_entropy(x, weight, None, labels).mean(), plain)
        True
    """
    x = operand("x", x)
    rows, weight = as_rows("x", x), operand("weight", weight, x)
    check_shape("weight", weight, "classes, in", None, x.shape[-1])
    if weight.shape[0] == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}; it must have at least one class")
    if bias is not None:
        bias = operand("bias", bias, x)
        check_shape("bias", bias, "classes", weight.shape[0])
    check_tensor("labels", labels, x.device, (torch.int64,))
    check_shape("labels", labels, "...", *x.shape[:-1])
    _check_labels(labels, weight.shape[0])
    check_rate("label_smoothing", label_smoothing)
    check_cap(softcap)
    call = Call(rows, weight, bias, labels.reshape(-1), float(label_smoothing), float(softcap or 0))
    variant = _variant(call) if trust.wants_variant(x.device) else ()
    requested = choice.requested_backend(backend)
    name = choice.backend_for(requested, x.device, x.dtype, None, "linear_cross_entropy", variant=variant)
    if name == "reference":
        return reference.linear_cross_entropy(call).view(labels.shape)
    return library.forward(*call, torch.is_grad_enabled() and x.requires_grad, name)[0].view(labels.shape)
