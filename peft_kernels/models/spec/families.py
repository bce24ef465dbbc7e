"""Where each family of models keeps its sub-layers. A family is data, with no code of its own."""

from dataclasses import KW_ONLY, dataclass, replace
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
        inputs: its first matrices, of which a layer may lack some: q to v, or an FFN's with the activated one first.
        activation: an FFN's.
        join: what is called with (the inner activations, x) and adds the residual, where a module does that.
        result: what returns the sub-layer's output h, where that is not `path`.
        dropout: the module or the rate with which the layer then drops from h.
        norm: the one that comes before it, or with `pre_norm` false, after its residual.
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
    norm: str | None = None
    pre_norm: bool = True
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


def _attention(kind: str, path: str, inputs: tuple[str, ...], output: str, norm: str, **options: Any) -> SubLayer:
    """From the names of its children. Cross-attention's query has an input of its own."""
    shared = inputs[kind == "cross" :] if len(inputs) == 3 else ()
    paths = tuple(f"{path}.{name}" for name in inputs)
    return SubLayer(kind, path, shared, inputs=paths, output=f"{path}.{output}", norm=norm, **options)


def _ffn(path: str, inputs: tuple[str, ...], activation: str, output: str, norm: str, **options: Any) -> SubLayer:
    *first, activation, output = (f"{path}.{name}".lstrip(".") for name in (*inputs, activation, output))
    shared = inputs[-2:] if len(inputs) > 1 else ()
    return SubLayer(
        "ffn", path, shared, inputs=tuple(first), activation=activation, output=output, norm=norm, **options
    )


def _bert(lm_head: str) -> Family:
    def ending(sublayer: SubLayer, path: str) -> SubLayer:
        return replace(
            sublayer, output=f"{path}.dense", join=path, result=f"{path}.dropout", norm=f"{path}.LayerNorm",
            pre_norm=False,
        )  # fmt: skip

    sublayers = (
        ending(_attention("self", "attention.self", ("query", "key", "value"), "", ""), "attention.output"),
        ending(_attention("cross", "crossattention.self", ("query", "key", "value"), "", ""), "crossattention.output"),
        ending(_ffn("intermediate", ("dense",), "intermediate_act_fn", "", ""), "output"),
    )
    stack = Stack("encoder", "layer", sublayers)
    return Family((stack,), kv_heads="num_attention_heads", head_size="attention_head_size", lm_head=(lm_head,))


def _bart(pre_norm: bool, masked: bool = True, **options: Any) -> Family:
    own: dict[str, Any] = {"dropout": "dropout", "pre_norm": pre_norm}
    sublayers = (
        _attention("self", "self_attn", _QKV, "out_proj", "self_attn_layer_norm", **own),
        _attention("cross", "encoder_attn", _QKV, "out_proj", "encoder_attn_layer_norm", **own),
        _ffn("", ("fc1",), "activation_fn", "fc2", "final_layer_norm", **own),
    )
    stacks = Stack("encoder", "layers", sublayers, masked=masked), Stack("decoder", "layers", sublayers)
    return Family(stacks, kv_heads="num_heads", **options)


def _llama(ffn_norm: str) -> Family:
    sublayers = (
        _attention("self", "self_attn", _QKV, "o_proj", "input_layernorm"),
        _ffn("mlp", ("gate_proj", "up_proj"), "act_fn", "down_proj", ffn_norm),
    )
    return Family((Stack("", "layers", sublayers),), kv_heads="config.num_key_value_heads")


_QKV = ("q_proj", "k_proj", "v_proj")
_T5 = (
    *(
        _attention(kind, f"{at}.{name}", ("q", "k", "v"), "o", f"{at}.layer_norm", dropout=f"{at}.dropout")
        for kind, at, name in (("self", "layer.0", "SelfAttention"), ("cross", "layer.1", "EncDecAttention"))
    ),
    *(
        _ffn(f"{at}.DenseReluDense", ("wi", "wi_0", "wi_1"), "act", "wo", f"{at}.layer_norm", dropout=f"{at}.dropout")
        for at in ("layer.1", "layer.2")
    ),
)
_DISTILBERT = (
    _attention("self", "attention", ("q_lin", "k_lin", "v_lin"), "out_lin", "sa_layer_norm", pre_norm=False),
    _ffn("ffn", ("lin1",), "activation", "lin2", "output_layer_norm", pre_norm=False),
)
_GPT2 = (
    _attention("self", "attn", ("c_attn",), "c_proj", "ln_1"),
    _attention("cross", "crossattention", ("q_attn", "c_attn"), "c_proj", "ln_cross_attn", keywords=False),
    _ffn("mlp", ("c_fc",), "act", "c_proj", "ln_2"),
)
_VIT = (
    _attention("self", "attention", _QKV, "o_proj", "layernorm_before", dropout="dropout"),
    _ffn("mlp", ("fc1",), "activation_fn", "fc2", "layernorm_after", dropout="dropout"),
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
    "bart": _bart(pre_norm=False),
    "mbart": _bart(pre_norm=True),
    "whisper": _bart(pre_norm=True, masked=False, lm_head=("proj_out",), task_heads=("projector", "classifier")),
    "t5": Family(
        (Stack("encoder", "block", _T5), Stack("decoder", "block", _T5)),
        kv_heads="n_heads",
        head_size="key_value_proj_dim",
        task_heads=("qa_outputs",),
    ),
    "gpt2": Family((Stack("", "h", _GPT2),), kv_heads="num_heads"),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama("post_attention_layernorm")),
    **dict.fromkeys(("gemma2", "gemma3_text"), _llama("pre_feedforward_layernorm")),
    "vit": Family((Stack("", "layers", _VIT),), kv_heads="config.num_attention_heads"),
}

BUILT_IN = dict(FAMILIES)


def register_family(model_type: str, family: Family | str) -> None:
    """Describe an architecture, by its `config.model_type`, in place of what discovery would find.

    Its attention must be a plain softmax, called through transformers' `AttentionInterface`. A model that lacks the
    matrices which the description names is discovered all the same.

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
