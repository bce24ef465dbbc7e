"""The public function: checks its arguments, then hands one `Call` to a backend."""

from collections.abc import Callable

import torch
from torch import Tensor

from peft_kernels.backends import choice, cuda, rng
from peft_kernels.ops.arguments import check_shape, check_tensor, mixable, operand
from peft_kernels.ops.gathered_low_rank import library, reference
from peft_kernels.ops.gathered_low_rank.bank import Bank, hidden_width
from peft_kernels.ops.gathered_low_rank.call import Call
from peft_kernels.ops.low_rank.api import kernel_limit


def gathered_low_rank(
    x: Tensor, bank: Bank, ids: Tensor, *, residual: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """`residual_b + update[ids_b](x_b)`: each row of the batch takes its own update out of a bank.

    Args:
        x: `[B, ..., in]`.
        bank: `Bank(updates, dtype)`, in x's dtype, or in autocast's. When decoding, make it once.
        ids: int32 `[B]`. A row whose id is no update's, such as -1, gets none.
        residual: `[B, ..., out]`. Its dtype may differ from x's, and is the result's.
        backend: overrides `use_backend` for this call.

    Example:
        >>> from peft_kernels.ops import Update
        >>> bank = Bank([Update(torch.randn(r, 32), torch.randn(8, r)) for r in (2, 5)], torch.float32)
        >>> gathered_low_rank(torch.randn(3, 10, 32), bank, torch.tensor([1, -1, 0], dtype=torch.int32)).shape
        torch.Size([3, 10, 8])
    """
    call, name = checked(x, bank, ids, residual, backend)
    y = reference.gathered_low_rank(call) if name == "reference" else library.forward(*call, name)[0]
    return y.view(*x.shape[:-1], y.shape[1])


def repeated(x: Tensor, bank: Bank, ids: Tensor, residual: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """The op on any x and residual of these shapes and dtypes, without gradients. It is checked once, for decoding."""
    call, name = checked(x, bank, ids, residual, None)
    if name == "reference" or bank.drops or call.x.dtype != x.dtype or not x.numel():
        return lambda x, residual: gathered_low_rank(x, bank, ids, residual=residual)
    return library.repeated(call, name)


def checked(x: Tensor, bank: Bank, ids: Tensor, residual: Tensor | None, backend: str | None) -> tuple[Call, str]:
    if not isinstance(bank, Bank):
        raise TypeError(f"bank must be a Bank, not {type(bank).__name__}")
    x, width, out = operand("x", x), bank.down.shape[1], bank.up.shape[1]
    check_tensor("bank", bank.down, x.device, (x.dtype,))
    shape = x.shape
    if len(shape) < 2 or shape[-1] != width:
        raise ValueError(f"x has shape {list(shape)}; it must be [B, ..., in] = [*, ..., {width}]")
    check_tensor("ids", ids, x.device, (torch.int32, torch.int64))
    check_shape("ids", ids, "B", shape[0])
    if residual is not None:
        check_tensor("residual", residual, x.device, mixable(x.dtype))
        check_shape("residual", residual, "B, ..., out", *shape[:-1], out)
        residual = residual.reshape(-1, out)

    tensors = x.reshape(-1, width), bank.down, bank.up, bank.down_bias, bank.up_bias, residual
    no_cuda = cuda.obstacle(shape[0], shape[1:-1].numel(), (width, out), *tensors)
    if bank.drops or (residual is not None and residual.dtype != x.dtype):
        no_cuda = "its kernel has no dropout, and takes one dtype"
    limit = kernel_limit(bank.rank, max(width, out))
    name = choice.backend_for(choice.requested_backend(backend), x.device, x.dtype, limit, "gathered_low_rank", no_cuda)
    ids = ids if ids.dtype == torch.int32 else ids.clamp(-1, len(bank.table)).int()
    seed = rng.draw_seed(x.device) if bank.drops else None
    return Call(*tensors, ids.contiguous(), bank.table, seed, hidden_width(bank.rank)), name
