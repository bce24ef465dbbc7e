"""Reading the bottleneck, prefix and MAM adapters that the adapters library, 1.3, saves for BERT, RoBERTa and BART."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from peft_kernels.checkpoint import base_model, files
from peft_kernels.checkpoint.files import CheckpointError, Tensors
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.methods import Delta
from peft_kernels.models.adapt import Plan
from peft_kernels.models.spec.model_spec import ModelSpec, StackSpec
from peft_kernels.models.tuners.base import Addition

HEAD_CONFIG = "head_config.json"
_BERT = {"self": "attention.output", "cross": "crossattention.output", "ffn": "output"}
_BART = {"self": "attention_adapters", "cross": "cross_attention_adapters", "ffn": "output_adapters"}
_HOSTS = {"bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT, "bart": _BART}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "silu", "silu": "silu", "linear": None}
_REQUIRED: dict[str, dict[str, tuple[Any, ...]]] = {  # the values that we have a method for
    "prefix_tuning": {"non_linearity": ("tanh",), "use_gating": (False,)},
    "bottleneck": {
        "non_linearity": tuple(_ACTIVATIONS),
        "original_ln_after": (True,),
        "residual_before_ln": (True,),
        "inv_adapter": (None,),
        "invertible_adapter": (None,),
        "stochastic_depth": (0,),
        **dict.fromkeys(("ln_before", "ln_after", "use_gating", "phm_layer"), (False,)),
    },
}
_DEFAULTS = {"scaling": 1.0, "is_parallel": False, "original_ln_before": False}  # AdapterHub's first files lack them
_PRESETS = {  # and some name their configuration
    "pfeiffer": {"mh_adapter": False, "non_linearity": "relu", "original_ln_before": True},
    "houlsby": {"mh_adapter": True, "non_linearity": "swish"},
}
_EARLY_HOLDER = re.compile(r"\.(attention|layer)_text_(task|lang)_adapters\.")
_NAMES = {  # ours, and theirs
    "down": "adapter_down.0.weight",
    "down_bias": "adapter_down.0.bias",
    "up": "adapter_up.weight",
    "up_bias": "adapter_up.bias",
    "scale": "scaling",
    "embedding": "wte.weight",
    **{f"mlp.{index}.{own}": f"control_trans.{index}.{own}" for index in (0, 2) for own in ("weight", "bias")},
}


def _prefix_name(spec: ModelSpec, stack: StackSpec, kind: str) -> str:
    return "encoder_prefix" if len(spec.stacks) > 1 and stack is spec.stacks[0] else f"{kind}_prefix"


def _bottleneck(config: dict[str, Any], kind: str, rank: int, **scope: Any) -> Delta:
    scale = 1.0 if config["scaling"] == "channel" else config["scaling"]  # that one goes into `up`
    parallel = config["is_parallel"]
    return Delta(
        "adapter", "parallel" if parallel else "sequential", "ffn" if kind == "ffn" else "attention",
        "add" if scale == 1 else "scaled", rank, scale=scale, activation=_ACTIVATIONS[config["non_linearity"]],
        dropout=config.get("dropout", 0.0), after_norm=config["original_ln_before"] and not parallel,
        attentions=None if kind == "ffn" else kind, **scope,
    )  # fmt: skip


def _deltas(config: Any, spec: ModelSpec) -> Iterator[Delta]:
    if isinstance(config, str):
        if config not in _PRESETS:
            raise CheckpointError(f"the adapter's configuration is {config!r}; only {' and '.join(_PRESETS)} are known")
        config = {"output_adapter": True, "reduction_factor": 16} | _PRESETS[config]
    config = _DEFAULTS | config
    architecture = config.get("architecture") or "bottleneck"
    if architecture == "union":
        yield from (delta for part in config["configs"] for delta in _deltas(part, spec))
        return
    if architecture not in _REQUIRED:
        raise CheckpointError(f"the adapter is of the kind {architecture!r}; only bottlenecks and prefixes are read")
    if "non_linearity" in config:
        config = config | {"non_linearity": config["non_linearity"].lower()}
    for option, allowed in _REQUIRED[architecture].items():
        if config.get(option, allowed[0]) not in allowed:
            raise CheckpointError(f"the adapter has {option}={config[option]!r}, which no method here has")
    offset = 0  # their layers are counted through both stacks
    for stack in spec.stacks:
        layers = [i for i in range(len(stack.layers)) if offset + i not in (config.get("leave_out") or ())]
        for kind in dict.fromkeys(place.sublayer.kind for place in stack.places) if layers else ():
            if architecture == "prefix_tuning":
                if kind != "ffn" and config.get(_prefix_name(spec, stack, kind), True):
                    hidden = None if config["flat"] else config["bottleneck_size"]
                    scope: dict[str, Any] = {"stacks": stack.role, "layers": layers, "attentions": kind}
                    yield Delta("prefix", "parallel", "head", "gated", config["prefix_length"], hidden=hidden, **scope)
                continue
            own = "cross_adapter" if kind == "cross" and len(spec.stacks) > 1 else "mh_adapter"
            factors, groups = config["reduction_factor"], dict[int, list[int]]()
            for i in layers if config.get("output_adapter" if kind == "ffn" else own) else ():
                factor = factors.get(str(offset + i), factors.get("default")) if isinstance(factors, dict) else factors
                groups.setdefault(max(1, int(spec.model.config.hidden_size // factor)), []).append(i)
            yield from (_bottleneck(config, kind, rank, stacks=stack.role, layers=at) for rank, at in groups.items())
        offset += len(stack.layers)


def _their_path(plan: Plan, addition: Addition, name: str) -> str:
    """From the base model."""
    position, layer, sublayer = addition.site.places[0]
    stack = next(stack for stack in plan.spec.stacks if layer in stack.layers)
    if addition.site.attribute in ("parallel", "sequential"):
        host = _HOSTS[plan.spec.model.config.model_type][sublayer.kind]
        return f"{stack.entry.path}.{stack.entry.layers}.{position}.{host}.adapters.{name}"
    return f"prefix_tuning.prefix_tunings.{name}.{_prefix_name(plan.spec, stack, sublayer.kind)}"


def _converted(plan: Plan, theirs: Tensors, name: str) -> Tensors:
    # Each attention lists the prefix network again, as its "pool".
    root = rf"^({plan.spec.model.base_model_prefix}|roberta)\."
    keys = {key: _EARLY_HOLDER.sub(".adapters.", re.sub(root, "", key)) for key in theirs if ".pool." not in key}
    theirs, ours = {new: theirs[key] for key, new in keys.items()}, {}
    for addition in plan.additions.values():
        path, shapes = _their_path(plan, addition, name), addition.module.state_dict()
        channels = None if "scale" in shapes else theirs.pop(f"{path}.scaling", None)
        for own, like in shapes.items():
            flat = list(shapes) == ["embedding"]
            key = f"{path}.{'control_trans' if flat else _NAMES[own]}"
            if (tensor := theirs.pop(key, None)) is None:
                raise CheckpointError(f"wrong base or damaged file: the tensor {key} is missing")
            if flat and tensor.numel() == like.numel():
                tensor = tensor.view(like.shape)
            if channels is not None and own in ("up", "up_bias"):
                tensor = tensor * channels.view(-1, *[1] * (tensor.dim() - 1))
            ours[plan.key(addition, own)] = tensor
    if theirs:
        raise CheckpointError(f"wrong base: the adapter has {next(iter(theirs))}, for which this model has no place")
    return ours


def _flexible_head(spec: ModelSpec, options: dict[str, Any], tensors: Tensors) -> Tensors:
    """One that an AutoAdapterModel built from options: linear layers, which the model's own must match."""
    model, kind = spec.model, options.get("head_type")
    layers = sorted({key.rpartition(".")[0] for key in tensors}, key=lambda path: (len(path), path))
    own = [m for m in (spec.lm_head if kind == "seq2seq_lm" else spec.task_head) if isinstance(m, nn.Linear)]
    pools = kind in ("classification", "multilabel_classification")
    pooler = getattr(model.base_model, "pooler", None)
    if pools and pooler is not None and not options.get("use_pooler"):  # its first layer is a pooler of its own
        own.insert(0, pooler.dense)
    tagged = {"tagging": "Token", "question_answering": "Question", "seq2seq_lm": "Conditional"}.get(str(kind))
    fits = ("Sequence" if pools else str(tagged)) in type(model).__name__ and len(own) == len(layers)
    fits = fits and (len(layers) == 1 or options.get("activation_function") == "tanh")
    if (
        not fits
        or (options.get("use_pooler") and pooler is None)
        or (not options.get("bias", True) and own[-1].bias is not None)
    ):
        raise CheckpointError(
            f"the adapter's {kind} head of {len(layers)} layers does not fit {type(model).__name__}'s; "
            "pass head=False to load the adapter without it"
        )
    paths = {module: path for path, module in model.named_modules()}
    pairs = dict(zip(layers, own, strict=True))
    return {f"{paths[pairs[key.rpartition('.')[0]]]}.{key.rpartition('.')[2]}": t for key, t in tensors.items()}


def head_tensors(folder: Path) -> Tensors:
    return files.read_tensors(folder, "model_head.safetensors", "pytorch_model_head.bin")


def _add_head(folder: Path, spec: ModelSpec, saved: Saved) -> None:
    if (path := files.find(folder, HEAD_CONFIG)) is None:
        return
    if not (spec.task_head or spec.lm_head):
        warnings.warn(f"{type(spec.model).__name__} has no head, so the adapter's is left out", stacklevel=4)
        return
    config, tensors = files.read_json(path), head_tensors(folder)
    if config.get("config") is not None:
        tensors = _flexible_head(spec, config["config"], tensors)
    saved.tensors |= tensors
    if not spec.task_head:
        saved.frozen |= set(tensors)
    elif labels := (config.get("config") or config).get("label2id"):
        saved.labels = {"id2label": {index: label for label, index in labels.items()}}


def read(folder: Path, config: dict[str, Any], spec: ModelSpec, head: bool) -> Saved:
    base = {"name": config.get("model_name")} | {
        key: config[key] for key in ("model_type", "hidden_size") if key in config
    }
    base_model.check(spec, base, weights=False)
    if spec.model.config.model_type not in _HOSTS:
        raise CheckpointError(f"files of the adapters library are read for these families only: {', '.join(_HOSTS)}")
    plan = Plan(spec.model, list(_deltas(config["config"], spec)), "default", blank=True)
    theirs = files.read_tensors(folder, "adapter.safetensors", "pytorch_adapter.bin")
    saved = Saved(plan.methods, plan.name, _converted(plan, theirs, config["name"]), base=base)
    if head:
        _add_head(folder, spec, saved)
    return saved
