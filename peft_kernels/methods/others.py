"""The two methods that stand outside the design space."""

from dataclasses import dataclass

from peft_kernels.methods.scope import Primitive, Scope
from peft_kernels.ops.arguments import check_count


@dataclass(frozen=True)
class Prompt(Primitive):
    """Prompt tuning: `length` learned vectors before the input embeddings; the encoder's, where there are two."""

    length: int = 30

    def __post_init__(self) -> None:
        check_count("length", self.length)

    def __str__(self) -> str:
        return f"prompt l={self.length}"


@dataclass(frozen=True)
class BitFit(Scope, Primitive):
    """A learned change to every bias. In a model without biases, every matrix of a layer gets one."""

    def __str__(self) -> str:
        return "BitFit"
