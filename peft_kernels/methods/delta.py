"""A point in the design space of He et al., "Towards a Unified View of Parameter-Efficient Transfer Learning"."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from peft_kernels.methods.scope import Primitive, Scope, as_tuple
from peft_kernels.nn.adapter import Scale, check_options
from peft_kernels.ops.arguments import check_choice, check_count, check_flag

_AXES = {
    "form": ("prefix", "adapter", "lora"),
    "insertion": ("parallel", "sequential"),
    "site": ("head", "attention", "ffn", "all"),
    "composition": ("add", "scaled", "gated"),
}
_OPTIONS = {  # those that each form has
    "prefix": ("hidden", "tokens", "init"),
    "adapter": ("scale", "activation", "dropout", "init", "after_norm"),
    "lora": ("scale", "dropout", "init", "targets", "dora"),
}


def described(method: Any) -> str:
    """A dataclass's repr, which names `dora` and `rslora` only where they are set."""
    shown = (f.name for f in fields(method) if f.name not in ("dora", "rslora") or getattr(method, f.name))
    return f"{type(method).__qualname__}({', '.join(f'{name}={getattr(method, name)!r}' for name in shown)})"


@dataclass(frozen=True)
class Delta(Scope, Primitive):
    """A learned change Δh to the output h of a frozen sub-layer, whose direct input is x.

    Attributes:
        form: "prefix" is softmax(q Pk^T / √D) Pv. "adapter" is f(· down^T) up^T, with biases except at a head.
            "lora" is · down^T up^T, beside single matrices.
        insertion: "parallel" computes Δh from x, and "sequential" from h.
        site: "head" is each attention head; "attention" and "ffn" are whole sub-layers. For "lora" they are the
            q and v projections and the FFN's matrices, and "all" is every matrix of a layer.
        composition: "add" is h + Δh, "scaled" is h + s Δh, and "gated" is (1 - λ) h + λ Δh.
        rank: the bottleneck's width, or the prefix's length.
        scale: s, a number or "learned".
        activation: an adapter's f: None, "relu", "gelu" or "silu".
        dropout: on an adapter's activations, or on LoRA's input.
        init: "lora" starts near no change: an up matrix is zero, and a prefix's λ about 0.01. "bert" is N(0, 0.02).
        after_norm: a sequential adapter reads LN(residual + h), with the sub-layer's own norm, and not h.
        hidden: the width of the network that makes a prefix; None learns the vectors themselves.
        tokens: a prefix starts as the model's keys and values for these token ids, repeated to its length.
        targets: with the site "all", the names or the ends of the paths of LoRA's matrices.
        dora: LoRA sets the direction of each row of a matrix, and a learned magnitude its length.
    """

    form: str
    insertion: str
    site: str
    composition: str
    rank: int
    _: KW_ONLY
    scale: Scale = 1.0
    activation: str | None = "relu"
    dropout: float = 0.0
    init: str = "lora"
    after_norm: bool = False
    hidden: int | None = None
    tokens: Iterable[int] | None = None
    targets: str | Iterable[str] | None = None
    dora: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for axis, choices in _AXES.items():
            check_choice(axis, getattr(self, axis), choices)
        object.__setattr__(self, "tokens", as_tuple("tokens", self.tokens, int))
        object.__setattr__(self, "targets", as_tuple("targets", self.targets, str))
        check_options(self.rank, self.scale, self.activation, self.dropout, self.init)
        check_flag("after_norm", self.after_norm)
        check_flag("dora", self.dora)
        if self.hidden is not None:
            check_count("hidden", self.hidden)
        if fault := self._fault():
            raise ValueError(fault)
        for option in fields(self):
            value, own = getattr(self, option.name), (*_OPTIONS[self.form], *self.scope)
            if option.kw_only and option.name not in own and value != option.default:
                raise ValueError(f"{option.name} is {value!r}, but the {self.form} form has no such option")
        if self.site == "ffn":
            self.refuse_attentions()

    def _fault(self) -> str | None:
        """Why this is no method."""
        prefix, lora, sequential = self.form == "prefix", self.form == "lora", self.insertion == "sequential"
        rules = (
            ("site", prefix and self.site != "head", "a prefix is keys and values, which only a 'head' reads"),
            ("insertion", prefix and sequential, "a prefix is read by the query, so it is 'parallel'"),
            ("composition", prefix and self.composition == "scaled", "a prefix's values have a scale of their own"),
            ("composition", not prefix and self.composition == "gated", "λ is a prefix's share of the softmax"),
            ("insertion", lora and sequential, "LoRA lies beside a matrix; use an adapter with activation=None"),
            ("site", lora and self.site == "head", "LoRA changes whole matrices; use an adapter with activation=None"),
            ("site", not lora and self.site == "all", "only LoRA has that one; give a Delta for each site"),
            ("insertion", self.site == "head" and sequential, "an adapter at a head reads the query: use 'parallel'"),
            ("site", lora and self.targets and self.site != "all", "targets choose among 'all' matrices"),
            ("init", self.tokens and self.init != "lora", "tokens give it its start"),
            ("insertion", self.after_norm and not sequential, "after_norm reads h, so it needs 'sequential'"),
            ("composition", self.scale != 1 and self.composition != "scaled" and not prefix,
             f"scale is {self.scale!r}, which needs composition='scaled'"),
        )  # fmt: skip
        faults = (
            f"the {self.form} form's {axis} is {getattr(self, axis)!r}, but {why}" for axis, bad, why in rules if bad
        )
        return next(faults, None)

    @property
    def deltas(self) -> tuple["Delta", ...]:
        return (self,)

    def __repr__(self) -> str:
        return described(self)

    def __str__(self) -> str:
        if self.form == "prefix":
            return f"{'' if self.composition == 'gated' else 'ungated '}prefix l={self.rank}"
        kind = "multi-head" if self.site == "head" else "Pfeiffer" if self.after_norm else self.insertion
        name = "DoRA" if self.dora else "LoRA" if self.form == "lora" else f"{kind} adapter"
        return f"{name} r={self.rank}" + (f" s={self.scale}" if self.composition == "scaled" else "")
