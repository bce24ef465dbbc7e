"""Taking out of a model's step the work that nothing reads. A hook on the whole model decides that for each call."""

import inspect
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.backends.choice import FallbackWarning
from peft_kernels.backends.trust import is_capturing
from peft_kernels.models import blocks, dispatching, flattening, heads, lm_loss, unpadding
from peft_kernels.models.anatomy import FoundStack, find_stacks
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.call_state import KEYWORD, WATCH_KEYWORD
from peft_kernels.models.changes import TRIMMED
from peft_kernels.models.families import BUILT_IN, FAMILIES, Stack
from peft_kernels.models.gating import cache_in
from peft_kernels.models.hooks import Keywords, by_name
from peft_kernels.models.mixture import ADAPTER_NAMES
from peft_kernels.models.rows import Packing
from peft_kernels.models.stand_in import ORIGINALS
from peft_kernels.models.swapping import is_patched, is_watched, own_class, unswap
from peft_kernels.ops.arguments import check_flag, check_rate

_ROW_BY_ROW = ("peft.tuners.lora.layer", "peft.tuners.lora.bnb", "peft.tuners.lora.dora", "peft.tuners.ia3")
_LIBRARIES = ("torch.", "torchao.", "transformers.", "peft.", "bitsandbytes.", "peft_kernels.")
_TUPLE_KEYWORD = "peft_kernels_tuple"


@dataclass(frozen=True)
class Options:
    unpad: bool = True
    fused_loss: bool = False
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_flag("unpad", self.unpad)
        check_flag("fused_loss", self.fused_loss)
        check_rate("label_smoothing", self.label_smoothing)
        if self.label_smoothing and not self.fused_loss:
            raise ValueError("label_smoothing is part of the fused loss; pass fused_loss=True with it")


def options_for(model: nn.Module, **given: Any) -> Options:
    """An option that is None stays as the model has it."""
    found = (vars(module)["trimming"].options for module in model.modules() if "trimming" in vars(module))
    given = {name: value for name, value in given.items() if value is not None}
    return replace(
        next(found, Options()), **({"label_smoothing": 0.0} if given.get("fused_loss") is False else {}) | given
    )


class Trimming(NamedTuple):
    """The model holds this as `trimming`, and what its last call did as `last_call`."""

    options: Options
    kind: str | None  # of its head
    obstacle: str | None  # to unpadding in any call
    fuses_loss: bool
    parameters: tuple[str, ...]  # of its `forward`
    stacks: tuple[Stack, ...]  # with paths from the model


def _watcher(modules: Any) -> str | None:
    for path, module in modules:
        origin = own_class(module).__module__
        if is_watched(module):
            return f"{path} has a hook, which expects padded rows"
        if module._compiled_call_impl is not None or origin.startswith("torch._dynamo"):
            return f"{path} is compiled, and its shapes stay as they are"
        if origin.startswith("peft.tuners.") and not origin.startswith((*_ROW_BY_ROW, "peft.tuners.tuners_utils")):
            return f"{path} is a {type(module).__name__}, which may tell rows apart"
        if not origin.startswith(_LIBRARIES) or is_patched(module):
            return f"{path} has a forward of its own, which may tell rows apart"
    return None


def _layer_lists(model: Any) -> dict[str, Any]:
    paths = (f"{stack.path}.{stack.layers}".lstrip(".") for stack in model.trimming.stacks)
    return {path: model.get_submodule(path) for path in paths}


def _call_obstacle(model: Any, arguments: Keywords) -> str | None:
    cache, config = cache_in(arguments), model.config
    kept = arguments.get("logits_to_keep", 0)
    if isinstance(kept, Tensor) or kept or arguments.get("encoder_outputs") is not None:
        return "the call is a step of generation, or asks for some logits only"
    if cache is not None and not hasattr(getattr(cache, "self_attention_cache", cache), "shared_prefix"):
        return "the call brings a cache"
    if arguments.get(ADAPTER_NAMES) is not None:
        return "its rows have different adapters"
    if arguments.get("encoder_hidden_states") is not None:
        return "the call brings an encoder's states"
    if (
        arguments.get("output_attentions", config.output_attentions)
        or KEYWORD in arguments
        or WATCH_KEYWORD in arguments
    ):
        return "the call asks for the attention's weights"
    if config._attn_implementation not in (IMPLEMENTATION, *ORIGINALS):
        return f"the attention is {config._attn_implementation!r}"
    if getattr(config, "chunk_size_feed_forward", 0):
        return "chunk_size_feed_forward is set"
    device = next((value.device for value in arguments.values() if isinstance(value, Tensor)), torch.device("cpu"))
    if device.type == "meta" or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return "the call is being traced, and its shapes stay as they are"
    if is_capturing(device):
        return "a graph is being captured, and its shapes stay as they are"
    if dispatching.is_partitioned(model):
        dispatching.warn_of_partitions()
        return dispatching.ZERO_3
    lists = _layer_lists(model)
    if any(unpadding.wired_layer(entry) is None for layers in lists.values() for entry in layers):
        return "a layer was added after fusing"
    return _watcher(found for path, layers in lists.items() for found in layers.named_modules(prefix=path))


def _inserted(model: Any) -> int:
    return getattr(getattr(model.get_submodule(model.trimming.stacks[0].path), "adaptation", None), "inserted", 0)


def _with_prompt(kept: Tensor, count: int) -> Tensor:
    """An encoder's prompt stands before each row's first real token."""
    column, first = torch.arange(kept.shape[1] + count, device="cpu"), kept.byte().argmax(1, keepdim=True)
    return kept.gather(1, column - (column - first).clamp(0, count))


def _prunes(model: Any, arguments: Keywords, needed: heads.Needed) -> bool:
    """Whether the last layer's first tokens are all that is read."""
    if model.trimming.kind != "first" or arguments.get("output_hidden_states", model.config.output_hidden_states):
        return False
    stack = model.get_submodule(model.trimming.stacks[0].path)
    if getattr(vars(stack).get("adaptation"), "varlen", False) and flattening.may_be_flattened(arguments):
        return False
    return needed.plain and not (_inserted(model) or is_watched(stack) or is_watched(model.base_model))


def _unpad(model: Any, arguments: Keywords, host: dict[str, Tensor], report: list[str]) -> unpadding.Pass:
    own: Trimming = model.trimming
    needs = heads.needed(model, str(own.kind), own.stacks[0].masked, arguments, host)
    outputs = [None if need.kept is None or need.kept.all() else Packing(need.kept) for need in needs]
    for stack, need, packing in zip(own.stacks, needs, outputs, strict=True):
        done = packing and f"{packing.count:,} of {packing.kept.numel():,} positions ran packed"
        report.append(
            f"{stack.path}: {done or 'nothing was packed, since ' + (need.reason or 'no position is padding')}"
        )
    if prunes := _prunes(model, arguments, needs[0]):
        report.append("the last layer ran on each row's first token")
    if own.kind in heads.LANGUAGE_MODELS and not is_watched(model.get_output_embeddings()):
        lm_loss.head.rows = outputs[-1]
    first, inserted = outputs[0], _inserted(model)
    inside = Packing(_with_prompt(first.kept, inserted)) if first and inserted else first
    last: Any = tuple(unpadding.wired_layer(layers[-1]) for layers in _layer_lists(model).values())
    window, mask = getattr(model.config, "sliding_window", None), host.get("attention_mask")
    windowed = window is not None and mask is not None and mask.shape[-1] > window
    return unpadding.Pass(
        (inside, *outputs[1:]), first, last, prunes, tuple(need.plain and not windowed for need in needs)
    )


def _plan(model: Any, args: tuple[Any, ...], kwargs: Keywords, compiled: bool) -> tuple[Any, Keywords] | None:
    own: Trimming = model.trimming
    arguments, report = by_name(own.parameters, args, kwargs), []
    lm_loss.head.rows = lm_loss.head.loss = None  # torch runs no hook after Ctrl-C
    if arguments.get(ADAPTER_NAMES) is not None and "adapter_records" not in vars(model):
        raise ValueError(f"{ADAPTER_NAMES} is given, but the model has no adapter from adapt or load")
    obstacle = own.obstacle or ("the model is compiled" if compiled else _call_obstacle(model, arguments))
    fuses_loss = own.fuses_loss and model.training and arguments.get("labels") is not None
    host = heads.on_the_host(arguments) if fuses_loss or obstacle is None else {}
    if obstacle is not None:
        report.append(f"nothing was packed, since {obstacle}")
    elif any((plan := _unpad(model, arguments, host, report)).packings) or plan.first_tokens:
        arguments[unpadding.PASS_KEYWORD] = plan
    if fuses_loss:
        lm_loss.check(model, arguments)
        lm_loss.head.loss = loss = lm_loss.plan(model, str(own.kind), arguments, host, own.options.label_smoothing)
        plain = lm_loss.is_plain(model.get_output_embeddings())
        how = "without logits" if plain else "from their logits alone, since the LM head is no plain linear layer"
        report.append(f"the loss of {loss.labelled.count:,} labelled positions was made {how}")
        wanted = arguments.get("return_dict")
        arguments |= {_TUPLE_KEYWORD: not (model.config.return_dict if wanted is None else wanted), "return_dict": True}
    model.last_call = tuple(report)
    return ((), arguments) if unpadding.PASS_KEYWORD in arguments or fuses_loss else None


_plan_eagerly = torch.compiler.disable(_plan)


def begin_call(model: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords] | None:
    if not torch.compiler.is_compiling():
        return _plan(model, args, kwargs, False)
    return _plan_eagerly(model, args, kwargs, True) if model.trimming.fuses_loss and model.training else None


def _finish(kwargs: Keywords, output: Any) -> Any:
    loss, lm_loss.head.loss, lm_loss.head.rows = lm_loss.head.loss, None, None
    if loss is None or output is None:
        return None
    assert loss.value is not None
    total = loss.value.view(()).to(output["logits"].device)  # a device map has sent the outputs back to the inputs
    output = type(output)(loss=total, **{name: value for name, value in output.items() if name != "logits"})
    return output.to_tuple() if kwargs[_TUPLE_KEYWORD] else output


_finish_eagerly = torch.compiler.disable(_finish)


def end_call(model: Any, args: Any, kwargs: Keywords, output: Any = None) -> Any:
    """After an error, torch calls this with the output in the place of the keywords."""
    if not torch.compiler.is_compiling():
        return _finish(kwargs, output)
    return _finish_eagerly(kwargs, output) if _TUPLE_KEYWORD in kwargs else None


def _lasting_obstacle(model: Any, kind: str | None, options: Options) -> str | None:
    if not options.unpad:
        return "unpad=False"
    if not FAMILIES[model.config.model_type].adaptable:
        return "its family's description does not name the sub-layers' matrices"
    if kind is None:
        return f"{own_class(model).__name__} has no head that we know, so any position may be read"
    return "a span's softmax runs over padded positions too" if kind == "span" else None


def can_fuse_loss(model: Any) -> bool:
    """A family that a user registered may scale its logits."""
    kind = heads.kind_of(model, [stack.role for stack in find_stacks(model)])
    return kind in heads.LANGUAGE_MODELS and model.config.model_type in BUILT_IN


def _trim_one(model: Any, stacks: list[FoundStack], options: Options) -> bool:
    """Returns whether its loss is fused."""
    kind, paths = heads.kind_of(model, [stack.role for stack in stacks]), {m: p for p, m in model.named_modules()}
    speaks = kind in heads.LANGUAGE_MODELS
    fuses_loss = options.fused_loss and can_fuse_loss(model)
    obstacle, parameters = (
        _lasting_obstacle(model, kind, options),
        tuple(inspect.signature(type(model).forward).parameters),
    )
    found = tuple(replace(stack.entry, path=paths[stack.module]) for stack in stacks)
    TRIMMED.change(model, trimming=Trimming(options, kind, obstacle, fuses_loss, parameters[1:], found), last_call=())
    blocks.swap_in(model)
    if obstacle is None:
        for index, stack in enumerate(stacks):
            unpadding.wire(stack, index)
    if obstacle is None or fuses_loss:
        before = model.register_forward_pre_hook(begin_call, with_kwargs=True)
        TRIMMED.change(
            model, before, model.register_forward_hook(end_call, with_kwargs=True, prepend=True, always_call=True)
        )
    if speaks and (obstacle is None or fuses_loss):
        matrix = model.get_output_embeddings()
        enter = lm_loss.enter_matrix_eagerly if fuses_loss else lm_loss.enter_matrix
        leave = lm_loss.leave_matrix_eagerly if fuses_loss else lm_loss.leave_matrix
        TRIMMED.change(matrix, matrix.register_forward_pre_hook(enter), matrix.register_forward_hook(leave))
    return fuses_loss


def untrim(model: nn.Module) -> None:
    TRIMMED.undo(model)
    for module in model.modules():
        if isinstance(module, blocks.Block):
            unswap(module)


def trim(model: nn.Module, options: Options) -> None:
    """On each outermost model of a known family in it, in place of what an earlier call did."""
    untrim(model)
    stacks, fused = find_stacks(model), False
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and stacks:
            inside = set(part.modules())
            own = [stack for stack in stacks if stack.module in inside and stack.model_type == part.config.model_type]
            stacks = [stack for stack in stacks if stack not in own]
            fused |= bool(own) and _trim_one(part, own, options)
    if options.fused_loss and not fused:
        message = f"fused_loss does nothing: {type(model).__name__} has no LM head of a built-in family"
        warnings.warn(message, FallbackWarning, stacklevel=3)
