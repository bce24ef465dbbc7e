"""A call whose rows have different adapters: which has which, and gathering each row's weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from peft_kernels import ops
from peft_kernels.models.adapters.registry import BASE, AdapterRegistry, Named, choice_at, served
from peft_kernels.models.batch.sequences import batch_size, cache_in
from peft_kernels.models.batch.shared_packing import SharedPacking
from peft_kernels.models.patch.context import Prefix, current
from peft_kernels.models.patch.dispatch import loaded
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.torch_compat import children
from peft_kernels.ops.arguments import constant, product_dtype
from peft_kernels.ops.gathered_low_rank.api import repeated

T = TypeVar("T")
ADAPTER_NAMES = "adapter_names"


def remembered(cache: Cache | None, name: str, make: Callable[[], T]) -> T:
    """What is the same for every token is made once for a generation, and kept with its cache."""
    if cache is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return make()
    length, kept = cache.get_seq_length(), vars(cache).setdefault("peft_kernels_kept", {})
    unread = isinstance(length, Tensor) and not length.is_cpu  # the host would have to wait
    if unread or name not in kept or length == 0:
        kept[name] = make()
    return kept[name]


def _update_of(module: Any) -> ops.Update:
    with loaded(module):
        return module.as_update()


class MixedBatch:
    """It lives for one call of `forward` or of `generate`, and keeps what is gathered meanwhile."""

    def __init__(self, names: Sequence[str], unmixable: Mapping[str, str | None], rows: int | None) -> None:
        """`unmixable` has every adapter, with why it cannot be mixed. `rows` is the batch's size, where it is known."""
        if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"{ADAPTER_NAMES} must be a list with a name for each row, not {names!r}")
        if not names or (rows is not None and len(names) != rows):
            raise ValueError(f"{ADAPTER_NAMES} has {len(names)} names, but the batch has {rows} rows")
        for name in dict.fromkeys(names):
            if name != BASE and name not in unmixable:
                known = ", ".join(map(repr, dict.fromkeys((*unmixable, BASE))))
                raise ValueError(f"{ADAPTER_NAMES} holds the unknown name {name!r}; the model has {known}")
            if reason := unmixable.get(name):
                raise ValueError(reason)
        self.unmixable = unmixable
        self.names = tuple(name for name in unmixable if name in names and name != BASE)  # those in use
        self.rows = [-1 if name == BASE else self.names.index(name) for name in names]
        self._kept: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy of a cache gathers again."""
        return vars(self) | {"_kept": {}}

    def kept(self, key: object, make: Callable[[], T]) -> T:
        """With gradients, everything is made afresh, so that a checkpointed layer replays what it did."""
        if torch.is_grad_enabled() or (torch.compiler.is_compiling() and key not in self._kept):
            return make()
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def of_rows(self, batch: int) -> list[int]:
        """Beams, returned sequences and choices lie next to their row."""
        if batch % len(self.rows):
            raise ValueError(f"{ADAPTER_NAMES} has {len(self.rows)} names, but a layer was given {batch} rows")
        return [row for row in self.rows for _ in range(batch // len(self.rows))]

    def ids(self, batch: int, device: torch.device) -> Tensor:
        return constant(tuple(self.of_rows(batch)), device)

    def bank(self, named: Named, dtype: torch.dtype, after_norm: bool = False) -> ops.Bank | None:
        """Of the rows' LoRAs or adapters there, if they have any."""

        def make() -> ops.Bank | None:
            own = (n in named and getattr(served(named, n)[0], "after_norm", False) == after_norm for n in self.names)
            modules: list[Any] = [named[name] if has else None for name, has in zip(self.names, own, strict=True)]
            return ops.Bank([m and _update_of(m) for m in modules], dtype) if any(modules) else None

        return self.kept((id(named), after_norm, dtype), make)

    def update(self, named: Named, x: Tensor, residual: Tensor, after_norm: bool = False) -> Tensor:
        """`residual`, plus each row's own LoRA or adapter on x."""

        def prepare() -> Callable[[Tensor, Tensor], Tensor]:
            if (bank := self.bank(named, dtype, after_norm)) is None:
                return lambda x, residual: residual
            ids = self.ids(x.shape[0], x.device)
            if decodes:
                return repeated(x, bank, ids, residual)
            return lambda x, residual: ops.gathered_low_rank(x, bank, ids, residual=residual)

        dtype = product_dtype(x)
        if (packed := current().packed) is not None and isinstance(rows := packed["self"].queries, SharedPacking):
            return self._update_packed(self.bank(named, dtype, after_norm), rows, x, residual)
        key = id(named), after_norm, dtype
        decodes = not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and x.shape[1] == 1
        if not decodes:
            return prepare()(x, residual)
        return self.kept((key, x.shape, x.dtype, residual.shape, residual.dtype), prepare)(x, residual)

    def _update_packed(self, bank: ops.Bank | None, rows: SharedPacking, x: Tensor, residual: Tensor) -> Tensor:
        """The tokens of one adapter lie together, and count as one row."""
        if bank is None:
            return residual
        ids, lengths = zip(*rows.stretches(self.of_rows(rows.shape[0])), strict=True)
        parts = zip(ids, x.split(lengths, 1), residual.split(lengths, 1), strict=True)
        return torch.cat(
            [ops.gathered_low_rank(x, bank, constant((i,), x.device), residual=own) for i, x, own in parts], 1
        )

    def prefix(self, own: Sequence[Prefix | None], batch: int) -> Prefix:
        """From each name's prefix, each row's; and where their lengths differ, which keys a row has."""
        some = next(prefix for prefix in own if prefix is not None)[0]
        filled = [(prefix or (some[:, :0],) * 2)[:2] for prefix in (*own, None)]  # the last is the base's, at -1
        lengths, ids = [prefix[0].shape[1] for prefix in filled], self.ids(batch, some.device).long()
        k, v = (
            torch.stack([F.pad(t, (0, 0, 0, max(lengths) - t.shape[1])) for t in side])[ids]
            for side in zip(*filled, strict=True)
        )
        if all(lengths[row] == max(lengths) for row in self.rows):
            return Prefix(k, v)
        seen = torch.arange(k.shape[2], device=k.device) < constant(tuple(lengths), k.device)[ids, None]
        return Prefix(k, v, seen=seen)

    def linear(self, x: Tensor, weights: Sequence[Mapping[str, Tensor]]) -> Tensor:
        """Each row through its own of some small layers: one for each name, and last the base's."""
        weight, *bias = (torch.cat([own[name].to(x) for own in weights]) for name in weights[0])
        results = F.linear(x, weight, *bias).unflatten(-1, (len(weights), -1))
        index = (self.ids(len(x), x.device).long() % len(weights)).view(-1, *[1] * x.dim())
        return results.take_along_dim(index, -2).squeeze(-2)


def of_call(registry: AdapterRegistry, names: Sequence[str], arguments: Arguments) -> MixedBatch:
    """A loop of the user's own goes on from a cache, which keeps what was gathered until the adapters change."""
    if not registry.records:
        raise ValueError(f"{ADAPTER_NAMES} is given, but the model has no adapter from adapt or load")
    if registry.selected == BASE:
        raise ValueError(f"{ADAPTER_NAMES} is given inside disable_adapter; give a row the name {BASE!r} instead")
    made = MixedBatch(names, registry.unmixable, batch_size(arguments))
    if reason := registry.unmixable[registry.active]:
        raise ValueError(f"{reason}, and it is the active one; call pk.set_adapter first")
    kept = remembered(cache_in(arguments), repr(names), lambda: made)
    return kept if kept.unmixable is made.unmixable else made


def update(host: nn.Module, attribute: str, x: Tensor, residual: Tensor, after_norm: bool = False) -> Tensor:
    """`residual`; in a mixed batch, plus each row's own module there on x."""
    if (named := children(host).get(attribute)) is None or not isinstance(batch := choice_at(named), MixedBatch):
        return residual
    return batch.update(named, x, residual, after_norm)
