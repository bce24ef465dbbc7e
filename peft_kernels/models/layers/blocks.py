"""A frozen layer's own modules on our ops: norms, activations, dropouts, and two blocks of them.

A module is fused only if a probe shows that it computes the op's formula. It keeps its own `forward` for whatever the
op does not cover, and under `torch.compile`, which fuses these itself.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.backends import choice
from peft_kernels.models.patch import patch_set
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.patch_set import Fused, Slot, is_fused, original_class
from peft_kernels.models.patch.torch_compat import children
from peft_kernels.models.spec import probe, user_code
from peft_kernels.models.spec.model_spec import parameters_of
from peft_kernels.ops import recipes
from peft_kernels.ops.add_norm.api import kernel_limit
from peft_kernels.ops.arguments import autocast_dtype

NORMS_KEEP_DTYPE = ("cpu",)  # on any other device, autocast runs a LayerNorm in float32


class _Rms(NamedTuple):
    eps: str  # the attribute that holds it
    shifted: bool  # whether it scales by 1 + weight
    follows: tuple[bool, ...]  # whether its result is as wide as its input, and as its weight


_RMS, _ACTIVATION = Slot[_Rms]("rms"), Slot[str]("activation")


def is_ordinary(x: object) -> bool:
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_nested or x.layout != torch.strided:
        return False
    return bool(x.dim() and x.numel())


def _runs_fused(x: Tensor, dropout: float = 0.0, limit: str | None = None) -> bool:
    if not is_ordinary(x) or dropout == 1 or (not dropout and choice.too_small(x)):
        return False
    return choice.prefers_op(choice.requested_backend(), x.device, x.dtype, limit)


def _result(y: Tensor) -> Tensor:
    """Its reader may make it again in backward, unless the user's code can edit it, as `.data` does unseen."""
    return y if current().verified else recipes.detach(y)


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


class Block(Fused):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """`fused` need not name its arguments as the module does."""
        if kwargs and isinstance(self, Block):
            return self.original(*args, **kwargs)
        return Fused.forward(self, *args, **kwargs)


class Dropout(Block):
    def fused(self, input: Tensor) -> Tensor:
        if not (rate := _rate(self)) or self.inplace or not _runs_fused(input, rate):
            return self.original(input)
        return _result(ops.activate(input, None, dropout=rate))


class Activation(Block):
    def fused(self, input: Tensor) -> Tensor:
        return _result(ops.activate(input, _ACTIVATION[self])) if _runs_fused(input) else self.original(input)


class Norm(Block):
    weight: Tensor

    def takes(self, total: Tensor, dropout: float = 0.0) -> bool:
        weight = self.weight
        if type(weight) not in (nn.Parameter, Tensor) or not _runs_fused(total, dropout, kernel_limit(weight.numel())):
            return False
        return weight.device == total.device and (weight.dtype == torch.float64) == (total.dtype == torch.float64)

    def add_norm(self, x: Tensor, residual: Tensor | None = None, dropout: float = 0.0) -> Tensor:
        """In the dtype that the module's own `forward` gives. The op's result has the residual's, or else x's."""
        total, rms = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype), _RMS.get(self)
        if rms is None:
            widens = x.device.type not in NORMS_KEEP_DTYPE and autocast_dtype(x.device) is not None
            wanted = torch.promote_types(total, torch.float32) if widens else total
        else:
            first, *rest = (d for d, follows in zip((total, self.weight.dtype), rms.follows, strict=True) if follows)
            wanted = torch.promote_types(first, rest[0]) if rest else first
        wide = torch.promote_types(total, wanted)
        x, residual = (x.to(wide), None) if residual is None else (x, residual.to(wide))
        if isinstance(self, nn.LayerNorm):
            y = ops.add_norm(x, self.weight, self.bias, residual=residual, dropout=dropout, eps=self.eps)
        elif rms is not None:
            weight = 1 + self.weight.float() if rms.shifted else self.weight
            y = ops.add_norm(x, weight, residual=residual, dropout=dropout, eps=getattr(self, rms.eps), rms=True)
        return _result(y).to(wanted)

    def fused(self, input: Tensor) -> Tensor:
        return self.add_norm(input) if self.takes(input) else self.original(input)


class Join(Block):
    """The end of a post-LN sub-layer: its last matrix, dropout, the residual and the norm."""

    dense: nn.Module
    dropout: nn.Module
    LayerNorm: Norm

    def formula(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(hidden_states)) + input_tensor)

    def fused(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        alone = is_fused(self.dropout, Dropout) and is_fused(self.LayerNorm, Norm)
        if not (alone and self.LayerNorm.takes(input_tensor, _rate(self.dropout))):
            return self.original(hidden_states, input_tensor)
        return self.LayerNorm.add_norm(self.dense(hidden_states), input_tensor, _rate(self.dropout))


class GatedMLP(Block):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    act_fn: nn.Module

    def formula(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    def fused(self, x: Tensor) -> Tensor:
        if not (_runs_fused(x) and is_fused(self.act_fn, Activation)):
            return self.original(x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if gate.dtype != up.dtype:
            return self.down_proj(self.act_fn(gate) * up)
        return self.down_proj(_result(ops.activate(gate, _ACTIVATION[self.act_fn], up=up)))


def form_of_norm(module: Any) -> tuple[float, bool, float] | None:
    """Of a fused norm: its eps, whether it is an RMSNorm, and what it adds to its weight."""
    if not is_fused(module, Norm):
        return None
    rms = _RMS.get(module)
    return (module.eps, False, 0.0) if rms is None else (getattr(module, rms.eps), True, float(rms.shifted))


def activation_of(module: nn.Module) -> str | None:
    return "relu" if type(module) is nn.ReLU else _ACTIVATION[module] if is_fused(module, Activation) else None


def _probe_rms(stub: Any) -> _Rms | None:
    eps = next(name for name in ("variance_epsilon", "eps") if name in vars(stub))
    stub.weight.data = probe.values(*stub.weight.shape)  # a buffer of ones would not show whether it is used
    x = probe.values(2, len(stub.weight)) * torch.tensor([[9.0], [1e-3]])  # where eps counts, and where it does not
    for shifted in (False, True):
        if probe.agree(F.rms_norm(x, x.shape[1:], stub.weight + shifted, getattr(stub, eps)), stub(x)):
            by_weight = stub(x.bfloat16()).dtype == torch.float32
            return _Rms(eps, shifted, (stub.bfloat16()(x).dtype == torch.float32, by_weight))
    return None


def _probe(module: Any) -> tuple[type[Block], object] | None:
    """The mixin whose formula the module computes, with what the mixin has to know."""
    stub, x = probe.stub_copy(module).train(), torch.linspace(-24, 24, 96, dtype=torch.float64).view(1, 6, 16)
    for block in (Join, GatedMLP):
        if set(children(stub)) == set(block.__annotations__):
            parts = nn.Softsign(), nn.Tanh(), nn.Softplus(), nn.Mish()  # no two of them commute
            children(stub).update(zip(block.__annotations__, parts, strict=False))
            inputs = (x, x.cos())[: 1 + (block is Join)]
            with probe.NothingUnseen():
                return (block, None) if probe.agree(block.formula(stub, *inputs), stub(*inputs)) else None
    if hasattr(stub, "weight"):
        return (Norm, rms) if (rms := _probe_rms(stub)) and any(rms.follows) else None
    matching = (name for name in ("gelu", "gelu_tanh", "silu") if (ops.activate(x, name) - stub(x)).abs().max() < 1e-6)
    return next(((Activation, name) for name in matching), None)  # ReLU is quick as it is, and keeps only its result


def _may_be_block(module: nn.Module) -> bool:
    names, weight = set(children(module)), getattr(module, "weight", None)
    if len(parameters_of(original_class(module))) != 1 + names.issuperset(Join.__annotations__):
        return False  # such as a norm that may be given a gate
    if names:
        return any(names.issuperset(block.__annotations__) for block in (Join, GatedMLP))
    if weight is None:
        return original_class(module).__module__.endswith(("transformers.activations", "modules.activation"))
    return not hasattr(module, "bias") and ("eps" in vars(module) or "variance_epsilon" in vars(module))


def fuse_blocks(modules: Iterable[Any], home: user_code.Home = None) -> None:
    verdicts: dict[object, tuple[type[Block], Any] | None] = {}
    for module in (module for module in modules if not getattr(module, "inplace", False)):
        kind = original_class(module)
        if kind is nn.Dropout or (kind is nn.LayerNorm and module.weight is not None and module.weight.dim() == 1):
            patch_set.swap(module, Dropout if kind is nn.Dropout else Norm)
        elif _may_be_block(module) and user_code.is_library_code(kind, home):
            settings = (v for v in vars(module).values() if isinstance(v, (float, int, str)) or callable(v))
            if (key := (kind, *(getattr(v, "__name__", v) for v in settings))) not in verdicts:
                verdicts[key] = probe.attempt(partial(_probe, module))
            if (verdict := verdicts[key]) is not None:
                patch_set.swap(module, verdict[0])
                (_RMS if verdict[0] is Norm else _ACTIVATION)[module] = verdict[1]


def unfuse_blocks(model: nn.Module) -> nn.Module:
    """For comparisons, until the model is patched again."""
    for module in (module for module in model.modules() if isinstance(module, Block)):
        patch_set.unswap(module)
    return model
