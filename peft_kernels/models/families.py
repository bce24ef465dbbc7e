"""Where each family of models keeps its sub-layers. A family is data: adding one touches this file alone."""

from dataclasses import KW_ONLY, dataclass

from peft_kernels.ops.arguments import check_choice
from peft_kernels.ops.lora_linear.call import MAX_PROJECTIONS


@dataclass(frozen=True)
class SubLayer:
    """One attention or FFN. A layer may lack it, as an encoder lacks cross-attention.

    Attributes:
        kind: "self", "cross" or "ffn".
        path: from the layer, to the module that calls the attention function, or that calls the FFN's matrices.
        shared: those of its children that it calls with one and the same input.
        join: for `adapt`; from the layer, to what is called with (the inner activations, x) and adds the residual.
        result: for `adapt`; from the layer, to what returns the sub-layer's output h.
    """

    kind: str
    path: str
    shared: tuple[str, ...] = ()
    _: KW_ONLY
    join: str | None = None
    result: str | None = None

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("self", "cross", "ffn"))
        if not isinstance(self.shared, (tuple, list)) or len(self.shared) > MAX_PROJECTIONS:
            raise ValueError(f"shared is {self.shared!r}; it must be a tuple of at most {MAX_PROJECTIONS} names")

    @property
    def site(self) -> str:
        return "ffn" if self.kind == "ffn" else "attention"


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder: the module that calls the layers, and hands its keyword arguments down to them.

    Attributes:
        path: from the base model; "" where that is the stack itself.
        layers: from the stack, to the list of layers.
    """

    path: str
    layers: str
    sublayers: tuple[SubLayer, ...]

    def __post_init__(self) -> None:
        _check_items("sublayers", self.sublayers, SubLayer)


@dataclass(frozen=True)
class Family:
    """Models that are built alike. `fuse` needs the stacks alone.

    Attributes:
        kv_heads, head_size: for `adapt`; attributes of an attention module.
        lm_head: for `adapt`; from the whole model. Anything else outside the base model is a task head.
    """

    stacks: tuple[Stack, ...]
    _: KW_ONLY
    kv_heads: str | None = None
    head_size: str | None = None
    lm_head: str | None = None

    def __post_init__(self) -> None:
        _check_items("stacks", self.stacks, Stack)

    @property
    def adaptable(self) -> bool:
        placed = all(s.join is not None and s.result is not None for s in self.stacks[0].sublayers)
        return len(self.stacks) == 1 and placed and self.kv_heads is not None and self.head_size is not None


def _check_items(name: str, items: object, kind: type) -> None:
    if not isinstance(items, (tuple, list)) or not items or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{name} must be a tuple of one {kind.__name__} or more, not {items!r}")


def _bert(lm_head: str) -> Family:
    def attention(kind: str, path: str, *shared: str) -> SubLayer:
        return SubLayer(kind, f"{path}.self", shared, join=f"{path}.output", result=f"{path}.output.dropout")

    sublayers = (
        attention("self", "attention", "query", "key", "value"),
        attention("cross", "crossattention", "key", "value"),
        SubLayer("ffn", "intermediate", join="output", result="output.dropout"),
    )
    stack = Stack("encoder", "layer", sublayers)
    return Family((stack,), kv_heads="num_attention_heads", head_size="attention_head_size", lm_head=lm_head)


def _alone(path: str, layers: str, *sublayers: SubLayer) -> Family:
    return Family((Stack(path, layers, sublayers),))


def _pair(layers: str, *sublayers: SubLayer) -> Family:
    return Family((Stack("encoder", layers, sublayers), Stack("decoder", layers, sublayers)))


_QKV = ("q_proj", "k_proj", "v_proj")
_BART = _pair("layers", SubLayer("self", "self_attn", _QKV), SubLayer("cross", "encoder_attn", _QKV[1:]))
_LLAMA = _alone("", "layers", SubLayer("self", "self_attn", _QKV), SubLayer("ffn", "mlp", ("gate_proj", "up_proj")))

FAMILIES = {  # by `config.model_type`
    "bert": _bert("cls.predictions"),
    **dict.fromkeys(("roberta", "xlm-roberta"), _bert("lm_head")),
    "distilbert": _alone("transformer", "layer", SubLayer("self", "attention", ("q_lin", "k_lin", "v_lin"))),
    **dict.fromkeys(("bart", "mbart", "whisper"), _BART),
    "t5": _pair(
        "block",
        SubLayer("self", "layer.0.SelfAttention", ("q", "k", "v")),
        SubLayer("cross", "layer.1.EncDecAttention", ("k", "v")),
        *(SubLayer("ffn", f"layer.{last}.DenseReluDense", ("wi_0", "wi_1")) for last in (1, 2)),
    ),
    "gpt2": _alone("", "h", SubLayer("self", "attn"), SubLayer("cross", "crossattention")),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"), _LLAMA),
    "vit": _alone("", "layers", SubLayer("self", "attention", _QKV)),
}


def register_family(model_type: str, family: Family | str) -> None:
    """Teach `fuse` another architecture, by its `config.model_type`.

    Its attention must be a plain softmax, called through transformers' `AttentionInterface`.

    Args:
        family: its description, or the name of a known family that is built the same way.

    Example:
        >>> register_family("smollm3", "llama")
    """
    if not isinstance(model_type, str):
        raise TypeError(f"model_type must be a string, not {type(model_type).__name__}")
    if isinstance(family, str):
        check_choice("family", family, tuple(FAMILIES))
        family = FAMILIES[family]
    if not isinstance(family, Family):
        raise TypeError(f"family must be a Family or the name of one, not {type(family).__name__}")
    FAMILIES[model_type] = family
