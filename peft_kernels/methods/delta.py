"""A point in the design space of He et al., "Towards a Unified View of Parameter-Efficient Transfer Learning"."""

from dataclasses import KW_ONLY, dataclass, fields

from peft_kernels.nn.adapter import Scale, check_options
from peft_kernels.ops.arguments import check_choice, check_count

# What each form allows, and the options that belong to it alone.
_FORMS = {
    "prefix": {"insertion": ("parallel",), "site": ("head",), "composition": ("gated", "add"), "options": ("hidden",)},
    "adapter": {
        "insertion": ("parallel", "sequential"),
        "site": ("attention", "ffn"),
        "composition": ("add", "scaled"),
        "options": ("scale", "activation", "dropout", "init"),
    },
}


@dataclass(frozen=True)
class Delta:
    """A learned change Δh to the output h of a frozen sub-layer, whose direct input is x.

    Attributes:
        form: "prefix" is softmax(q Pk^T / √D) Pv. "adapter" is f(· down^T) up^T, with biases.
        insertion: "parallel" computes Δh from x, and "sequential" from h.
        site: "head" is each attention head; "attention" and "ffn" are whole sub-layers.
        composition: "add" is h + Δh, "scaled" is h + s Δh, and "gated" is (1 - λ) h + λ Δh.
        rank: the bottleneck's width, or the prefix's length.
        scale: s, a number or "learned".
        activation: an adapter's f: None, "relu", "gelu" or "silu".
        dropout: on an adapter's activations.
        init: an adapter's initialisation, "lora" or "bert".
        hidden: the width of the network that makes a prefix; None learns the vectors themselves.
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
    hidden: int | None = None

    def __post_init__(self) -> None:
        check_choice("form", self.form, tuple(_FORMS))
        allowed = _FORMS[self.form]
        for axis in ("insertion", "site", "composition"):
            check_choice(f"the {self.form} form's {axis}", getattr(self, axis), allowed[axis])
        check_options(self.rank, self.scale, self.activation, self.dropout, self.init)
        if self.hidden is not None:
            check_count("hidden", self.hidden)
        for option in fields(self):
            value = getattr(self, option.name)
            if option.kw_only and option.name not in allowed["options"] and value != option.default:
                raise ValueError(f"{option.name} is {value!r}, but the {self.form} form has no such option")
        if self.scale != 1 and self.composition != "scaled":
            raise ValueError(f"scale is {self.scale!r}, which needs composition='scaled', not {self.composition!r}")

    @property
    def deltas(self) -> tuple["Delta", ...]:
        return (self,)

    def __str__(self) -> str:
        if self.form == "prefix":
            return f"{'' if self.composition == 'gated' else 'ungated '}prefix l={self.rank}"
        return f"{self.insertion} adapter r={self.rank}" + (f" s={self.scale}" if self.composition == "scaled" else "")
