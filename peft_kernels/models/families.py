"""Where each family of models keeps its sub-layers. A family is data: adding one touches this file alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class SubLayer:
    """Paths from a layer. A layer may lack a sub-layer, as an encoder lacks cross-attention."""

    kind: str  # "self", "cross" or "ffn"
    join: str  # is called with (the inner activations, x), and adds x as the residual
    result: str  # returns h
    attention: str | None = None  # calls the attention function

    @property
    def site(self) -> str:
        return "ffn" if self.attention is None else "attention"


@dataclass(frozen=True)
class Family:
    stack: str  # from the base model; it passes its keyword arguments to each layer
    layers: str  # from the stack
    sublayers: tuple[SubLayer, ...]
    kv_heads: str  # attributes of an attention module
    head_size: str
    lm_head: str  # from the whole model; anything else outside the base model is a task head


def _bert_like(lm_head: str) -> Family:
    sublayers = (
        SubLayer("self", "attention.output", "attention.output.dropout", attention="attention.self"),
        SubLayer("cross", "crossattention.output", "crossattention.output.dropout", attention="crossattention.self"),
        SubLayer("ffn", "output", "output.dropout"),
    )
    return Family("encoder", "layer", sublayers, "num_attention_heads", "attention_head_size", lm_head)


FAMILIES = {"bert": _bert_like("cls.predictions"), "roberta": _bert_like("lm_head")}  # by `config.model_type`


class Anatomy:
    """A model, read through its family's entry."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
        if model.config.model_type not in FAMILIES:
            raise ValueError(
                f"{type(model).__name__} is of the family {model.config.model_type!r}; "
                f"the families supported are {', '.join(FAMILIES)}"
            )
        self.model, self.family = model, FAMILIES[model.config.model_type]
        self.stack: nn.Module = model.base_model.get_submodule(self.family.stack)
        self.layers = list(self.stack.get_submodule(self.family.layers).children())

    def sublayers(self) -> Iterator[tuple[nn.Module, SubLayer]]:
        """Each one that the model has, with its layer."""
        for layer in self.layers:
            present = dict(layer.named_modules())
            yield from ((layer, sublayer) for sublayer in self.family.sublayers if sublayer.join in present)

    def kv_shape(self, attention: nn.Module) -> tuple[int, int]:
        return getattr(attention, self.family.kv_heads), getattr(attention, self.family.head_size)

    def task_head(self) -> list[nn.Module]:
        """The modules with parameters of their own that belong neither to the base model nor to the LM head."""
        modules = dict(self.model.named_modules())
        frozen = [self.model.base_model, *([modules[self.family.lm_head]] if self.family.lm_head in modules else [])]
        frozen_ids = {id(parameter) for module in frozen for parameter in module.parameters()}
        return [m for m in modules.values() if any(id(p) not in frozen_ids for p in m.parameters(recurse=False))]
