"""A call whose rows have different adapters: which has which, and gathering each row's weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels import ops
from peft_kernels.models.dispatching import loaded
from peft_kernels.models.record import BASE, Named
from peft_kernels.nn.prefix import KeysAndValues
from peft_kernels.ops.arguments import constant, product_dtype
from peft_kernels.ops.gathered_low_rank.api import repeated

ADAPTER_NAMES = "adapter_names"


def _update_of(module: Any) -> ops.Update:
    with loaded(module):
        return module.as_update()


class Mixture:
    """It lives for one call of `forward` or of `generate`, and keeps what is gathered meanwhile."""

    def __init__(self, names: Any, obstacles: Mapping[str, str | None], rows: int | None) -> None:
        """`obstacles` has every adapter, with why it cannot be mixed. `rows` is the batch's size, where it is known."""
        if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"{ADAPTER_NAMES} must be a list with a name for each row, not {names!r}")
        if not names or (rows is not None and len(names) != rows):
            raise ValueError(f"{ADAPTER_NAMES} has {len(names)} names, but the batch has {rows} rows")
        for name in dict.fromkeys(names):
            if name != BASE and name not in obstacles:
                known = ", ".join(map(repr, dict.fromkeys((*obstacles, BASE))))
                raise ValueError(f"{ADAPTER_NAMES} holds the unknown name {name!r}; the model has {known}")
            if obstacle := obstacles.get(name):
                raise ValueError(obstacle)
        self.obstacles = obstacles
        self.names = tuple(name for name in obstacles if name in names and name != BASE)  # those in use
        self.rows = [-1 if name == BASE else self.names.index(name) for name in names]
        self._kept: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a cache gathers again."""
        return vars(self) | {"_kept": {}}

    def kept(self, key: Any, make: Callable[[], Any]) -> Any:
        """With gradients, everything is made afresh, so that a checkpointed layer replays what it did."""
        if torch.is_grad_enabled() or (torch.compiler.is_compiling() and key not in self._kept):
            return make()
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def ids(self, batch: int, device: torch.device) -> Tensor:
        """Beams, returned sequences and choices lie next to their row."""
        if batch % len(self.rows):
            raise ValueError(f"{ADAPTER_NAMES} has {len(self.rows)} names, but a layer was given {batch} rows")
        return constant(tuple(row for row in self.rows for _ in range(batch // len(self.rows))), device)

    def update(self, named: Named, x: Tensor, residual: Tensor, after_norm: bool = False) -> Tensor:
        """`residual`, plus each row's own LoRA or adapter on x."""

        def make() -> ops.Bank | None:
            own = (n in named and getattr(named._methods[n], "after_norm", False) == after_norm for n in self.names)
            modules: list[Any] = [named[name] if has else None for name, has in zip(self.names, own, strict=True)]
            return ops.Bank([m and _update_of(m) for m in modules], dtype) if any(modules) else None

        def prepare() -> Callable[[Tensor, Tensor], Tensor]:
            if (bank := self.kept(key, make)) is None:
                return lambda x, residual: residual
            ids = self.ids(x.shape[0], x.device)
            if decodes:
                return repeated(x, bank, ids, residual)
            return lambda x, residual: ops.gathered_low_rank(x, bank, ids, residual=residual)

        dtype = product_dtype(x)
        key = id(named), after_norm, dtype
        decodes = not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and x.shape[1] == 1
        if not decodes:
            return prepare()(x, residual)
        return self.kept((key, x.shape, x.dtype, residual.shape, residual.dtype), prepare)(x, residual)

    def prefix(self, own: Sequence[KeysAndValues | None], batch: int) -> tuple[KeysAndValues, Tensor | None]:
        """From each name's prefix, each row's; and where their lengths differ, which keys a row has."""
        some = next(prefix for prefix in own if prefix is not None)[0]
        filled = [prefix or (some[:, :0], some[:, :0]) for prefix in (*own, None)]  # the last is the base's, at -1
        lengths, ids = [prefix[0].shape[1] for prefix in filled], self.ids(batch, some.device).long()
        k, v = (
            torch.stack([F.pad(t, (0, 0, 0, max(lengths) - t.shape[1])) for t in side])[ids]
            for side in zip(*filled, strict=True)
        )
        if all(lengths[row] == max(lengths) for row in self.rows):
            return (k, v), None
        return (k, v), torch.arange(max(lengths), device=some.device) < constant(tuple(lengths), some.device)[ids, None]

    def linear(self, x: Tensor, weights: Sequence[Mapping[str, Tensor]]) -> Tensor:
        """Each row through its own of some small layers: one for each name, and last the base's."""
        weight, *bias = (torch.cat([own[name].to(x) for own in weights]) for name in weights[0])
        results = F.linear(x, weight, *bias).unflatten(-1, (len(weights), -1))
        index = (self.ids(len(x), x.device).long() % len(weights)).view(-1, *[1] * x.dim())
        return results.take_along_dim(index, -2).squeeze(-2)


def behind_keys(
    prefix: KeysAndValues, seen: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Any:
    """Prefixes of different lengths go before the keys, where a mask can hide their ends."""
    seen, keys = seen[:, None, None, :].to(k.device), k.shape[2]
    mask = seen.new_ones(1, 1, 1, keys) if mask is None else mask
    if mask.is_floating_point():
        seen = torch.zeros_like(seen, dtype=mask.dtype).masked_fill(~seen, -torch.inf)
    outer = (len(seen), *mask.shape[1:3])
    mask = torch.cat([seen.expand(*outer, -1), mask.expand(*outer, keys)], dim=3)
    dtype = product_dtype(k)  # a CPU's autocast refuses to join tensors in the other half precision
    k, v = (torch.cat([before.to(dtype), own.to(dtype)], dim=2) for before, own in zip(prefix, (k, v), strict=True))
    return k, v, mask, None if bias is None else F.pad(bias, (seen.shape[3], 0))


def batch_size(arguments: Mapping[str, Any]) -> int | None:
    names = ("inputs", "input_ids", "inputs_embeds", "hidden_states", "pixel_values", "input_features")
    found = (arguments.get(name) for name in (*names, "decoder_input_ids"))
    return next((len(value) for value in found if isinstance(value, Tensor)), None)
