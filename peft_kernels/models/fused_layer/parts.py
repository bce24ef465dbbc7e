"""The modules of a layer that is built like Llama's or BERT's, by what they do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from peft_kernels.models.spec.families import SubLayer
from peft_kernels.models.spec.found import heads_of
from peft_kernels.models.spec.model_spec import find_module


class Parts(NamedTuple):
    pre_norm: bool  # and then with RoPE
    attention: Any
    qkv: tuple[nn.Module, ...]
    head_norms: tuple[nn.Module, ...]  # of q and of k, or none
    output: nn.Module
    attention_norm: nn.Module
    attention_end: nn.Module | None  # what the result passes before it joins the residual: a dropout, or Gemma's norm
    first: tuple[nn.Module, ...]
    activation: nn.Module
    last: nn.Module
    ffn_norm: nn.Module
    ffn_end: nn.Module | None
    adapter_host: nn.Module  # of an adapter beside the FFN


def sublayers_of(sublayers: Sequence[SubLayer]) -> tuple[SubLayer, SubLayer] | None:
    """The attention and the FFN, where the family's description has all that `parts_of` needs."""
    attention, ffn, *others = *(sublayer for sublayer in sublayers if sublayer.kind != "cross"), None, None
    if attention is None or ffn is None or len(others) > 2 or (attention.kind, ffn.kind) != ("self", "ffn"):
        return None
    named = heads_of(attention).plain and len(attention.inputs) == 3 and len(ffn.inputs) in (1, 2) and ffn.activation
    alike = all(s.output and s.norm and not s.dropout and s.pre_norm == (s.join is None) for s in (attention, ffn))
    return (attention, ffn) if named and alike and attention.pre_norm == ffn.pre_norm else None


def parts_of(layer: nn.Module, attention: SubLayer, ffn: SubLayer) -> Parts | None:
    def at(path: str | None) -> Any:
        return layer.get_submodule(str(path))

    ends = [find_module(layer, f"post_{name}_layernorm") for name in ("attention", "feedforward")]
    head_norms = (find_module(layer, f"{attention.path}.{name}_norm") for name in "qk")
    try:
        if not attention.pre_norm:
            ends = [at(attention.result), at(ffn.result)]
        attention_end, ffn_end = ends if ends[1] is not None else (None, None)
        return Parts(
            attention.pre_norm, at(attention.path), tuple(map(at, attention.inputs)), tuple(filter(None, head_norms)),
            at(attention.output), at(attention.norm), attention_end, tuple(map(at, ffn.inputs)), at(ffn.activation),
            at(ffn.output), at(ffn.norm), ffn_end, at(ffn.host_path("parallel")),
        )  # fmt: skip
    except AttributeError:
        return None
