"""Named methods. Each only says which `Delta` values it stands for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from peft_kernels.methods.delta import Delta, described
from peft_kernels.methods.scope import Scope, as_tuple
from peft_kernels.nn.adapter import Scale, check_options
from peft_kernels.ops.arguments import check_choice, check_count, check_flag


@dataclass(frozen=True)
class Preset(Scope, ABC):
    @property
    @abstractmethod
    def deltas(self) -> tuple[Delta, ...]: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.deltas  # a bad value fails where it was written


@dataclass(frozen=True, kw_only=True)
class _LowRank(Preset):
    init: str = "lora"

    def _delta(self, form: str, insertion: str, site: str, rank: int, scale: Scale = 1.0, **options: Any) -> Delta:
        options = self.scope | {"scale": scale, "init": self.init} | options
        return Delta(form, insertion, site, "add" if scale == 1 else "scaled", rank, **options)


@dataclass(frozen=True, kw_only=True)
class _Bottleneck(_LowRank):
    dropout: float = 0.0

    def _adapter(self, insertion: str, site: str, rank: int, scale: Scale = 1.0, **options: Any) -> Delta:
        check_choice("site", site, ("attention", "ffn"))
        return self._delta("adapter", insertion, site, rank, scale, dropout=self.dropout, **options)


@dataclass(frozen=True)
class Prefix(Preset):
    """Prefix tuning: `length` learned keys and values at every attention.

    Attributes:
        hidden: the width of the network that makes them; None uses none.
        text: with `tokenizer`, they start as the model's own keys and values for this text, repeated to the length.
        init: without a text, "lora" starts with the gate near zero, and "bert" from N(0, 0.02), as any prefix
            without a gate does.
    """

    length: int = 30
    hidden: int | None = 800
    _: KW_ONLY
    gated: bool = True
    text: str | None = None
    tokenizer: Any = field(default=None, repr=False)
    init: str = "lora"

    @property
    def deltas(self) -> tuple[Delta, ...]:
        check_count("length", self.length)
        check_flag("gated", self.gated)
        if (self.text is None) != (self.tokenizer is None):
            raise ValueError("text and tokenizer go together, as in Prefix(text='Summarise:', tokenizer=tokenizer)")
        tokens = None if self.text is None else self.tokenizer(self.text, add_special_tokens=False)["input_ids"]
        if tokens is not None and not 0 < len(tokens) <= self.length:
            raise ValueError(f"text has {len(tokens)} tokens; it must have from 1 to the length, {self.length}")
        options: dict[str, Any] = self.scope | {"hidden": self.hidden, "tokens": tokens, "init": self.init}
        return (Delta("prefix", "parallel", "head", "gated" if self.gated else "add", self.length, **options),)


@dataclass(frozen=True)
class LoRA(_LowRank):
    """A low-rank update beside each matrix of `site`: "attention" (q and v), "ffn" or "all"; or beside `targets`.

    Attributes:
        scale: alpha / rank, in peft's terms.
        targets: names or the ends of paths. "all-linear" is `site="all"`.
        dora: the update sets only the direction of each row of a matrix, and a learned magnitude its length.
        rslora: rank-stabilised LoRA, whose update is scaled by alpha / √rank, which is `scale` × √rank.
    """

    rank: int = 8
    scale: Scale = 2.0
    dropout: float = 0.0
    site: str = "attention"
    targets: str | Iterable[str] | None = None
    _: KW_ONLY
    dora: bool = False
    rslora: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", as_tuple("targets", self.targets, str))
        super().__post_init__()

    @property
    def deltas(self) -> tuple[Delta, ...]:
        site = "all" if self.targets is not None and self.site == "attention" else self.site
        targets = None if site == "all" and self.targets == ("all-linear",) else self.targets
        options: dict[str, Any] = {"dropout": self.dropout, "targets": targets, "dora": self.dora}
        return (self._delta("lora", "parallel", site, self.rank, self._scale(), **options),)

    def _scale(self) -> Scale:
        check_flag("rslora", self.rslora)
        if not self.rslora:
            return self.scale
        check_options(self.rank, self.scale, None, self.dropout, self.init)
        if isinstance(self.scale, str):
            raise ValueError("scale is 'learned', and rslora fixes it at alpha / √rank; give a number, or no rslora")
        return self.scale * math.sqrt(self.rank)

    def __repr__(self) -> str:
        return described(self)


@dataclass(frozen=True)
class ParallelAdapter(_Bottleneck):
    """An adapter beside each FFN or attention. `scale` may be "learned"."""

    rank: int = 512
    scale: Scale = 1.0
    site: str = "ffn"

    @property
    def deltas(self) -> tuple[Delta, ...]:
        return (self._adapter("parallel", self.site, self.rank, self.scale),)


@dataclass(frozen=True)
class SequentialAdapter(_Bottleneck):
    """An adapter after each FFN or attention."""

    rank: int = 200
    site: str = "ffn"

    @property
    def deltas(self) -> tuple[Delta, ...]:
        return (self._adapter("sequential", self.site, self.rank),)


@dataclass(frozen=True)
class Houlsby(_Bottleneck):
    """A sequential adapter after each attention and each FFN."""

    rank: int = 200

    @property
    def deltas(self) -> tuple[Delta, ...]:
        at_ffn = self._adapter("sequential", "ffn", self.rank, attentions=None)
        return self._adapter("sequential", "attention", self.rank), at_ffn


@dataclass(frozen=True)
class Pfeiffer(_Bottleneck):
    """A sequential adapter after each FFN's residual and norm: LN(x + h + A(LN(x + h)))."""

    rank: int = 600

    @property
    def deltas(self) -> tuple[Delta, ...]:
        return (self._adapter("sequential", "ffn", self.rank, after_norm=True),)


@dataclass(frozen=True)
class MultiHeadAdapter(_Bottleneck):
    """A parallel adapter in each attention head, which reads the head's query."""

    rank: int = 30

    @property
    def deltas(self) -> tuple[Delta, ...]:
        return (self._delta("adapter", "parallel", "head", self.rank, dropout=self.dropout),)


@dataclass(frozen=True)
class MAM(_Bottleneck):
    """Mix and match: a short prefix at every attention, and a scaled parallel adapter at every FFN."""

    prefix_length: int = 30
    rank: int = 512
    scale: Scale = 4.0
    prefix_hidden: int | None = 800

    @property
    def deltas(self) -> tuple[Delta, ...]:
        check_count("prefix_length", self.prefix_length)
        if self.prefix_hidden is not None:
            check_count("prefix_hidden", self.prefix_hidden)
        adapter = self._adapter("parallel", "ffn", self.rank, self.scale, attentions=None)
        return (*Prefix(self.prefix_length, self.prefix_hidden, init=self.init, **self.scope).deltas, adapter)
