"""Named methods. Each only says which `Delta` values it stands for."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from peft_kernels.methods.delta import Delta
from peft_kernels.methods.hypergrid import HyperGrid
from peft_kernels.nn.adapter import Scale
from peft_kernels.ops.arguments import check_count


class Preset(ABC):
    @property
    @abstractmethod
    def deltas(self) -> tuple[Delta, ...]: ...

    def __post_init__(self) -> None:
        _ = self.deltas  # a bad value fails where it was written


Method = Delta | Preset | HyperGrid


@dataclass(frozen=True)
class Prefix(Preset):
    """Prefix tuning: `length` learned keys and values at every attention. `hidden=None` uses no network."""

    length: int = 30
    hidden: int | None = 800
    _: KW_ONLY
    gated: bool = True

    @property
    def deltas(self) -> tuple[Delta, ...]:
        check_count("length", self.length)
        return (Delta("prefix", "parallel", "head", "gated" if self.gated else "add", self.length, hidden=self.hidden),)


@dataclass(frozen=True)
class ParallelAdapter(Preset):
    """An adapter beside each FFN or attention. `scale` may be "learned"."""

    rank: int = 512
    scale: Scale = 1.0
    site: str = "ffn"
    _: KW_ONLY
    dropout: float = 0.0

    @property
    def deltas(self) -> tuple[Delta, ...]:
        composition = "add" if self.scale == 1 else "scaled"
        return (
            Delta("adapter", "parallel", self.site, composition, self.rank, scale=self.scale, dropout=self.dropout),
        )


@dataclass(frozen=True)
class SequentialAdapter(Preset):
    """An adapter after each FFN or attention."""

    rank: int = 200
    site: str = "ffn"
    _: KW_ONLY
    dropout: float = 0.0

    @property
    def deltas(self) -> tuple[Delta, ...]:
        return (Delta("adapter", "sequential", self.site, "add", self.rank, dropout=self.dropout),)


@dataclass(frozen=True)
class Houlsby(Preset):
    """A sequential adapter after each attention and each FFN."""

    rank: int = 200
    _: KW_ONLY
    dropout: float = 0.0

    @property
    def deltas(self) -> tuple[Delta, ...]:
        attention, ffn = (SequentialAdapter(self.rank, site, dropout=self.dropout) for site in ("attention", "ffn"))
        return attention.deltas + ffn.deltas


@dataclass(frozen=True)
class MAM(Preset):
    """Mix and match: a short prefix at every attention, and a scaled parallel adapter at every FFN."""

    prefix_length: int = 30
    rank: int = 512
    scale: Scale = 4.0
    prefix_hidden: int | None = 800
    _: KW_ONLY
    dropout: float = 0.0

    @property
    def deltas(self) -> tuple[Delta, ...]:
        check_count("prefix_length", self.prefix_length)
        if self.prefix_hidden is not None:
            check_count("prefix_hidden", self.prefix_hidden)
        adapter = ParallelAdapter(self.rank, self.scale, dropout=self.dropout)
        return Prefix(self.prefix_length, self.prefix_hidden).deltas + adapter.deltas
