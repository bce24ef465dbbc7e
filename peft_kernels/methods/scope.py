"""Limiting a method to a part of the model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from peft_kernels.ops.arguments import check_choice


def as_tuple(name: str, value: Any, kind: type) -> tuple[Any, ...] | None:
    """One item or several, such as a list or a range."""
    if value is None:
        return None
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not items or any(type(item) is not kind for item in items):
        raise ValueError(f"{name} is {value!r}; it must be one {kind.__name__} or several")
    return items


@dataclass(frozen=True)
class Primitive:
    """The base of a method's frozen dataclass. `adapt` takes one, and a checkpoint stores its fields."""


@dataclass(frozen=True, kw_only=True)
class Scope:
    """None means all.

    Attributes:
        stacks: "encoder", "decoder" or both. A model's only stack is a decoder if it is causal.
        layers: indices within each stack; negative ones count from its end.
        attentions: "self", "cross" or both, for what is put at an attention.
    """

    stacks: str | Iterable[str] | None = None
    layers: int | Iterable[int] | None = None
    attentions: str | Iterable[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", as_tuple("layers", self.layers, int))
        for name, choices in (("stacks", ("encoder", "decoder")), ("attentions", ("self", "cross"))):
            object.__setattr__(self, name, items := as_tuple(name, getattr(self, name), str))
            for item in items or ():
                check_choice(f"an item of {name}", item, choices)

    @property
    def scope(self) -> dict[str, Any]:
        return {"stacks": self.stacks, "layers": self.layers, "attentions": self.attentions}

    @property
    def is_limited(self) -> bool:
        return any(self.scope.values())

    def refuse_attentions(self) -> None:
        if self.attentions is not None:
            raise ValueError(f"attentions is {self.attentions!r}, but {self} is at no attention")
