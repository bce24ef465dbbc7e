"""A family's description as discovery writes it: what a registered one says, and what only a run can show."""

from dataclasses import dataclass
from typing import NamedTuple

from peft_kernels.models.spec.families import Family, Stack, SubLayer


class Heads(NamedTuple):
    """How an attention computes. The defaults are what a registered family promises."""

    shape: tuple[int, int] | None = None  # KV heads, and the size of a key or a value, whichever is larger
    interface: bool = True  # whether it calls transformers' `AttentionInterface`, whatever the implementation's name
    plain: bool = True  # whether the function that it calls there is the softmax that our kernel computes
    query_scale: float = 1.0  # outside the interface: the factor that q has when it meets k
    followed: bool = False  # outside the interface: whether an `AttentionMode` finds its softmax and its matmuls
    no_prefix: str | None = None  # why it cannot take one


@dataclass(frozen=True, kw_only=True)
class FoundSubLayer(SubLayer):
    width: int = 0  # of its input and its result; 0 where no adapter fits between the two
    heads: Heads | None = None
    activated_half: int | None = None  # of an FFN whose one first matrix holds the gate and the up projection


class Layout(NamedTuple):
    """One kind of layer, with paths from the layer."""

    sublayers: tuple[SubLayer, ...] = ()
    matrices: tuple[str, ...] = ()  # the linear layers that its result depends on
    unordered: tuple[str, ...] = ()  # those of them whose input is not `[rows, tokens, width]`, as an expert's is not
    # The outermost modules that treat each token alone, each with whether the tokens are the encoder's.
    token_wise: tuple[tuple[str, bool], ...] = ()


@dataclass(frozen=True, kw_only=True)
class FoundStack(Stack):
    layouts: tuple[Layout, ...]  # by layer
    beside: tuple[tuple[str, tuple[Layout, ...]], ...]  # its other lists of layers, by path
    causal: bool
    width: int
    hands_keywords: bool  # whether its keyword arguments reach every attention function
    keeps_tokens: bool  # whether every layer gets `[rows, tokens, width]`, with the tokens of the call's mask
    states_alone: bool  # whether its layers take no tensor but the hidden states
    packs_layers: bool  # whether nothing was seen that keeps whole layers from running on packed rows

    def __post_init__(self) -> None:
        """A stack may have no sub-layer that we know."""


@dataclass(frozen=True, kw_only=True)
class FoundFamily(Family):
    padding_fallback: str | None  # why no call is unpadded
    home: tuple[str, ...]  # the Python modules that define the architecture, where that is not in transformers

    @property
    def adaptable(self) -> bool:
        return True


def heads_of(sublayer: SubLayer) -> Heads:
    return sublayer.heads if isinstance(sublayer, FoundSubLayer) and sublayer.heads else Heads()
