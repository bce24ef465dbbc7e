"""Where each family of models keeps its sub-layers. A family is data: adding one touches this file alone."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from peft_kernels.ops.arguments import check_choice
from peft_kernels.ops.lora_linear.call import MAX_PROJECTIONS


@dataclass(frozen=True)
class SubLayer:
    """One attention or FFN. A layer may lack it, as an encoder lacks cross-attention.

    Attributes:
        kind: "self", "cross" or "ffn".
        path: from the layer, to the module that calls the attention function, or that calls the FFN's matrices.
        shared: those of its children that it calls with one and the same input.

    For `adapt`, with paths from the layer:
        output: its last matrix.
        inputs: an FFN's first matrices, of which a layer may lack some. Of two, the first is activated.
        activation: an FFN's.
        join: what is called with (the inner activations, x) and adds the residual, where a module does that.
        result: what returns the sub-layer's output h, where that is not `path`.
        dropout: the module or the rate with which the layer then drops from h.
        keywords: False for an attention that the layer does not hand its keyword arguments to.
    """

    kind: str
    path: str
    shared: tuple[str, ...] = ()
    _: KW_ONLY
    output: str | None = None
    inputs: tuple[str, ...] = ()
    activation: str | None = None
    join: str | None = None
    result: str | None = None
    dropout: str | None = None
    keywords: bool = True

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("self", "cross", "ffn"))
        if not isinstance(self.shared, (tuple, list)) or len(self.shared) > MAX_PROJECTIONS:
            raise ValueError(f"shared is {self.shared!r}; it must be a tuple of at most {MAX_PROJECTIONS} names")

    @property
    def site(self) -> str:
        return "ffn" if self.kind == "ffn" else "attention"

    @property
    def result_path(self) -> str:
        """An FFN that is no module of its own ends with its last matrix."""
        return self.result or self.path or str(self.output)

    def host_path(self, insertion: str) -> str:
        """Of the module that holds an adapter."""
        return self.join if insertion == "parallel" and self.join is not None else self.result_path


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder: the module that calls the layers, and hands its keyword arguments down to them.

    Attributes:
        path: from the base model; "" where that is the stack itself.
        layers: from the stack, to the list of layers.
        masked: False where it ignores `attention_mask`.
    """

    path: str
    layers: str
    sublayers: tuple[SubLayer, ...]
    _: KW_ONLY
    masked: bool = True

    def __post_init__(self) -> None:
        _check_items("sublayers", self.sublayers, SubLayer)


@dataclass(frozen=True)
class Family:
    """Models that are built alike. `fuse` needs the stacks alone.

    Attributes:
        kv_heads, head_size: for `adapt`; attributes of an attention module.
        lm_head: for `adapt`; from the whole model. Anything else outside the base model is a task head.
        task_heads: for `adapt`; the task heads of those classes that are their own base model.
    """

    stacks: tuple[Stack, ...]
    _: KW_ONLY
    kv_heads: str | None = None
    head_size: str = "head_dim"
    lm_head: tuple[str, ...] = ("lm_head",)
    task_heads: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_items("stacks", self.stacks, Stack)

    @property
    def adaptable(self) -> bool:
        sublayers = [sublayer for stack in self.stacks for sublayer in stack.sublayers]
        placed = all(s.output and (s.kind != "ffn" or (s.inputs and s.activation)) for s in sublayers)
        return placed and self.kv_heads is not None and any(s.kind == "ffn" for s in sublayers)


def _check_items(name: str, items: object, kind: type) -> None:
    if not isinstance(items, (tuple, list)) or not items or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{name} must be a tuple of one {kind.__name__} or more, not {items!r}")


def _attention(kind: str, path: str, shared: tuple[str, ...], output: str, **options: Any) -> SubLayer:
    return SubLayer(kind, path, shared, output=f"{path}.{output}", **options)


def _ffn(
    path: str, inputs: tuple[str, ...], activation: str, output: str, shared: tuple[str, ...] = (), **options: Any
) -> SubLayer:
    """From the names of its children."""
    *first, activation, output = (f"{path}.{name}".lstrip(".") for name in (*inputs, activation, output))
    return SubLayer("ffn", path, shared, inputs=tuple(first), activation=activation, output=output, **options)


def _bert(lm_head: str) -> Family:
    def ending(path: str) -> dict[str, Any]:
        return {"output": f"{path}.dense", "join": path, "result": f"{path}.dropout"}

    inner: dict[str, Any] = {"inputs": ("intermediate.dense",), "activation": "intermediate.intermediate_act_fn"}
    sublayers = (
        SubLayer("self", "attention.self", ("query", "key", "value"), **ending("attention.output")),
        SubLayer("cross", "crossattention.self", ("key", "value"), **ending("crossattention.output")),
        SubLayer("ffn", "intermediate", **inner, **ending("output")),
    )
    stack = Stack("encoder", "layer", sublayers)
    return Family((stack,), kv_heads="num_attention_heads", head_size="attention_head_size", lm_head=(lm_head,))


_QKV = ("q_proj", "k_proj", "v_proj")
_GATED = ("gate_proj", "up_proj")
_BART = (
    _attention("self", "self_attn", _QKV, "out_proj", dropout="dropout"),
    _attention("cross", "encoder_attn", _QKV[1:], "out_proj", dropout="dropout"),
    _ffn("", ("fc1",), "activation_fn", "fc2", dropout="dropout"),
)
_T5 = (
    _attention("self", "layer.0.SelfAttention", ("q", "k", "v"), "o", dropout="layer.0.dropout"),
    _attention("cross", "layer.1.EncDecAttention", ("k", "v"), "o", dropout="layer.1.dropout"),
    *(
        _ffn(f"{last}.DenseReluDense", ("wi", "wi_0", "wi_1"), "act", "wo", ("wi_0", "wi_1"), dropout=f"{last}.dropout")
        for last in ("layer.1", "layer.2")
    ),
)
_DISTILBERT = (
    _attention("self", "attention", ("q_lin", "k_lin", "v_lin"), "out_lin"),
    _ffn("ffn", ("lin1",), "activation", "lin2"),
)
_GPT2 = (
    _attention("self", "attn", (), "c_proj"),
    _attention("cross", "crossattention", (), "c_proj", keywords=False),
    _ffn("mlp", ("c_fc",), "act", "c_proj"),
)
_LLAMA = (_attention("self", "self_attn", _QKV, "o_proj"), _ffn("mlp", _GATED, "act_fn", "down_proj", _GATED))
_VIT = (
    _attention("self", "attention", _QKV, "o_proj", dropout="dropout"),
    _ffn("mlp", ("fc1",), "activation_fn", "fc2", dropout="dropout"),
)

FAMILIES = {  # by `config.model_type`
    "bert": _bert("cls.predictions"),
    **dict.fromkeys(("roberta", "xlm-roberta"), _bert("lm_head")),
    "distilbert": Family(
        (Stack("transformer", "layer", _DISTILBERT),),
        kv_heads="n_heads",
        head_size="attention_head_size",
        lm_head=("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    ),
    **dict.fromkeys(
        ("bart", "mbart"),
        Family((Stack("encoder", "layers", _BART), Stack("decoder", "layers", _BART)), kv_heads="num_heads"),
    ),
    "whisper": Family(
        (Stack("encoder", "layers", _BART, masked=False), Stack("decoder", "layers", _BART)),
        kv_heads="num_heads",
        lm_head=("proj_out",),
        task_heads=("projector", "classifier"),
    ),
    "t5": Family(
        (Stack("encoder", "block", _T5), Stack("decoder", "block", _T5)),
        kv_heads="n_heads",
        head_size="key_value_proj_dim",
        task_heads=("qa_outputs",),
    ),
    "gpt2": Family((Stack("", "h", _GPT2),), kv_heads="num_heads"),
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"),
        Family((Stack("", "layers", _LLAMA),), kv_heads="config.num_key_value_heads"),
    ),
    "vit": Family((Stack("", "layers", _VIT),), kv_heads="config.num_attention_heads"),
}


def register_family(model_type: str, family: Family | str) -> None:
    """Teach `fuse` and `adapt` another architecture, by its `config.model_type`.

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
