"""The public function: checks its arguments, then hands one `Call` to a backend."""

from torch import Tensor

from peft_kernels.backends import choice, rng, trust
from peft_kernels.ops.activate import library, reference
from peft_kernels.ops.activate.call import ACTIVATIONS, Call
from peft_kernels.ops.arguments import FLOATS, as_rows, check_choice, check_rate, check_shape, check_tensor


def activate(
    x: Tensor, activation: str | None, *, up: Tensor | None = None, dropout: float = 0.0, backend: str | None = None
) -> Tensor:
    """`drop(f(x) * up)`. Backward keeps x and `up` alone, and nothing for plain dropout.

    Args:
        x: `[..., width]`.
        activation: f: None, "relu", "gelu", "gelu_tanh" or "silu".
        up: of x's shape and dtype, for a gated FFN.
        dropout: the rate at which the result is dropped. Pass 0 when evaluating.
        backend: overrides `use_backend` for this call.

    Example:
        >>> import torch
        >>> gate, up = torch.randn(2, 10, 48)
        >>> torch.allclose(activate(gate, "silu", up=up), torch.nn.functional.silu(gate) * up, atol=1e-6)
        True
    """
    check_tensor("x", x, None, FLOATS)
    rows = as_rows("x", x)
    check_choice("activation", activation, (None, *ACTIVATIONS[1:]))
    check_rate("dropout", dropout)
    if up is not None:
        check_tensor("up", up, x.device, (x.dtype,))
        check_shape("up", up, "..., width", *x.shape)
        up = as_rows("up", up)
    variant: trust.Variant = ()
    if trust.wants_variant(x.device):
        variant = trust.variant(dropout, width=x.shape[-1], activation=activation, gated=up is not None)
    name = choice.backend_for(choice.requested_backend(backend), x.device, x.dtype, None, "activate", variant=variant)
    call = Call(rows, up, rng.draw_seed(x.device) if dropout else None, activation or "none", float(dropout))
    return (reference.activate(call) if name == "reference" else library.activate(call, name)).view(x.shape)
