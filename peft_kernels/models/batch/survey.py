"""Looking through a model, at each call, for what keeps it from being unpadded."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from peft_kernels.models.adapters.registry import choice_in
from peft_kernels.models.patch import dispatch, hf_compat, torch_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.patch_set import Slot
from peft_kernels.models.patch.snapshot import Snapshot, snapshot_of
from peft_kernels.models.patch.state import LAYER, STATE, StackPlan
from peft_kernels.models.spec import user_code

STACKS = Slot[tuple[StackPlan, ...]]("stacks")  # on the whole model


class Survey(NamedTuple):
    """Of a model's modules, as they are at one call."""

    verified: bool  # of its layers
    fallback: str | None  # why no call can be unpadded
    key: int  # it changes when a module is replaced
    snapshots: dict[nn.Module, Snapshot]  # of its layers, where they hold for the whole call
    around: str | None = None  # what of the user's lies outside its layers


class _Layer(NamedTuple):
    has_users_code: bool
    partly_checkpointed: bool  # by torch's wrapper, as is the next
    reentrant: bool
    wrapped: bool
    kinds: frozenset[type]


def stack_of(model: PreTrainedModel, stack: StackPlan) -> nn.Module:
    """`model` is the whole model or its base model."""
    path = stack.entry.path
    return model.get_submodule(path.partition(".")[2] if model is model.base_model and stack.under_head else path)


def layers_of(model: PreTrainedModel, stack: StackPlan) -> Any:
    return stack_of(model, stack).get_submodule(stack.entry.layers)


def _has_users_forward(model: PreTrainedModel) -> bool:
    """accelerate wraps a model's `forward` for autocast and device maps, and TRL for its loss."""

    def is_users(forward: object) -> bool:
        return not user_code.is_from(forward, "transformers.", "trl.", "accelerate.", "torch.", *(home or ()))

    home = STATE[model].home
    forward = inspect.unwrap(vars(model).get("forward", type(model).forward), stop=is_users)
    return not user_code.is_library_code(type(model), home) or is_users(forward)


def _model_fallback(model: PreTrainedModel) -> str | None:
    if not STATE[model].options.unpad:
        return "unpad=False"
    if not getattr(STATE[model].family, "adaptable", False):
        return "its family's description does not name the sub-layers' matrices"
    if _has_users_forward(model):
        return f"{type(model).__name__} has no head that we know, so any position may be read"
    if hf_compat.OWN_LOSS in vars(model):
        return "the model has a loss_function of its own, which may read any position"
    return None


def _downstream(model: PreTrainedModel, outside: list[nn.Module]) -> list[nn.Module]:
    """Without what runs before the packing, and an encoder of sound, which is never packed."""
    table, stack = model.get_input_embeddings(), stack_of(model, STACKS[model][0])
    holders = [m for m in outside if table in m.children() and not isinstance(m, PreTrainedModel)]
    first = stack if model.main_input_name == "input_features" else getattr(stack, "rotary_emb", table)
    before = set(user_code.modules_in([table, first, *holders]))
    return [module for module in outside if module not in before and not isinstance(module, nn.Embedding)]


def _look_at(home: user_code.Home, layer: nn.Module, snapshot: Snapshot) -> _Layer:
    if (found := snapshot.memo.get(_Layer)) is None:
        wrappers = torch_compat.checkpoint_wrappers(modules := [layer, *snapshot.modules])
        snapshot.memo[_Layer] = found = _Layer(
            bool(user_code.fault_in(modules, home)),
            any(LAYER.get(module) is None for module, _ in wrappers),
            any(reentrant for _, reentrant in wrappers),
            bool(wrappers),
            frozenset(kind for kind in set(map(type, modules)) if not kind.__module__.startswith("peft_kernels.nn")),
        )
    return found


def survey_layers(root: nn.Module, lists: list[Any], adapter: object) -> Survey:
    """torch's checkpoint wrapper replays from its arguments alone, and only a whole layer's hold the context."""
    sound = set[object]()
    snapshots = {layer: snapshot_of(layer, adapter, sound) for layers in lists for layer in layers.children()}
    home = STATE[root].home
    found = [_look_at(home, layer, snapshot) for layer, snapshot in snapshots.items()]
    partly = any(layer.partly_checkpointed for layer in found)
    if partly and torch.is_grad_enabled() and not isinstance(current().adapter, str | None):
        raise ValueError("a part of a layer is checkpointed, and would lose adapter_names; checkpoint whole layers")
    suspect = any(layer.has_users_code for layer in found)
    fallback = user_code.find(root, user_code.modules_in(lists, adapter) if suspect else list(lists), home)
    if home is not None and any(layer.wrapped for layer in found):  # the context may not reach them as a keyword
        fallback = fallback or "torch's checkpoint wrapper is around a layer; use gradient_checkpointing_enable"
    replays = not (partly or any(layer.reentrant for layer in found))
    kinds = frozenset[type]().union(*(layer.kinds for layer in found))
    return Survey(replays and not fallback, fallback, hash(kinds), snapshots)


def survey(model: PreTrainedModel) -> Survey:
    lists, adapter = [layers_of(model, stack) for stack in STACKS[model]], choice_in(STATE[model].registry)
    inside, outside = survey_layers(model, lists, adapter), user_code.modules_in([model], adapter, lists)[1:]
    in_layers = inside.fallback
    if any(LAYER.get(torch_compat.unwrapped(layer)) is None for layers in lists for layer in layers.children()):
        in_layers = in_layers or "a layer was added after fusing"
    if partitioned := STATE[model].options.unpad and dispatch.is_partitioned(model):
        dispatch.warn_of_partitions()
    fallback = _model_fallback(model) or (dispatch.ZERO_3 if partitioned else in_layers)
    if (around := user_code.find(model, outside, home := STATE[model].home)) and fallback is None:
        fallback = user_code.find(model, _downstream(model, outside), home)
    theirs = around and user_code.find(model, outside, home or ())  # torch's own modules treat equal rows alike
    base = [(id(module), type(module)) for module in user_code.modules_in([model], None, lists)]
    snapshots = {} if in_layers or around or _has_users_forward(model) else inside.snapshots
    return Survey(inside.verified and not in_layers, fallback, hash((inside.key, *base)), snapshots, theirs)
