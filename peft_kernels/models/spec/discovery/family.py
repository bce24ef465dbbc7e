"""From a model to its family's description: its stacks, their layers, and its heads."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import configs, hf_compat
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import original_class
from peft_kernels.models.spec import probe, user_code
from peft_kernels.models.spec.discovery import token_wise
from peft_kernels.models.spec.discovery.examples import examples
from peft_kernels.models.spec.discovery.sublayers import LayerReader, Reading
from peft_kernels.models.spec.discovery.trace import TRACED, Call, Op, Trace, tensors_in
from peft_kernels.models.spec.found import FoundFamily, FoundStack, Layout, heads_of

_found: "weakref.WeakKeyDictionary[nn.Module, tuple[int, FoundFamily | str]]" = weakref.WeakKeyDictionary()
_REPLACES = "is replaced by another module as the model runs"
_SHIFTS = "gives scores that change with the amount of padding, beside which a prefix's share would too"


class _Run(NamedTuple):
    trace: Trace
    inputs: Arguments
    no_prefix: str | None  # why none of its attentions can take one


def _run(model: PreTrainedModel, inputs: Arguments, marked: frozenset[str] | None = None) -> _Run:
    """With `marked`, under an attention function of ours, which records its calls."""
    stub = probe.stub_copy(model)
    for config in {id(config): config for config in configs.holders(stub).values()}.values():
        name = probe.implementation(config)
        hf_compat.set_attention_name(config, name if marked is None else TRACED[name])
    trace = Trace(stub, marked or frozenset()).run(stub, inputs)
    return _Run(trace, inputs, None if set(base_modules(stub)) == set(trace.paths) else _REPLACES)


def _first_run(model: PreTrainedModel) -> _Run:
    """A forward of the user's around a base model is not run."""
    own = not user_code.is_library_code(type(model)) and user_code.is_library_code(type(model.base_model))
    error: Exception = ValueError("it takes no input_ids, pixel_values, input_values or input_features")
    for part in dict.fromkeys((model, model.base_model)[own:]):
        for inputs in examples(part):
            try:
                return _run(part, inputs)
            except Exception as failure:
                error = failure
    raise error


def _lists(trace: Trace) -> dict[Call, dict[nn.ModuleList, list[Call]]]:
    """The outermost lists of layers that ran, by the module that called them, with each layer's first call."""
    root = trace.calls[0]
    lists = (own for own in base_modules(root.module.base_model) if isinstance(own, nn.ModuleList))  # type: ignore[arg-type]
    holders, found, owners = {layer: own for own in lists for layer in own}, dict[Call, Any](), dict[object, Call]()

    def look(owner: Call) -> None:
        for call in owner.children:
            layers = holders.get(call.module)
            if layers is None or call.is_matrix or not any(inner.is_matrix for inner in call.walk()):
                look(call)
            elif layers in base_modules(owner.module) and call.x.dim() > 2:
                calls = found.setdefault(owners.setdefault(owner.module, owner), {}).setdefault(layers, [])
                calls += [call] * all(other.module is not call.module for other in calls)

    look(root)
    return found


def _with_interface(model: PreTrainedModel, plain: _Run) -> _Run:
    """The same pass with the attention functions' calls in it, unless the model's code goes by their name."""
    paths, root = plain.trace.paths, plain.trace.calls[0]
    stacks = [call.module for call in _lists(plain.trace)]
    takes = (own for own in stacks if inspect.getfullargspec(inspect.unwrap(type(own).forward)).varkw)
    for marked in dict.fromkeys((frozenset(paths[own] for own in takes), frozenset[str]())):
        with contextlib.suppress(Exception):
            run = _run(model, plain.inputs, marked)
            if [op.name for op in run.trace.calls[0].ops] == [op.name for op in root.ops]:
                return run
    return plain


def _is_own_softmax(op: Op) -> bool:
    """And not a router's."""
    return op.name == "softmax" and op.result.dim() > 2 and not op.in_interface


def _first_scores(trace: Trace) -> Iterator[Tensor]:
    """Of each softmax that the model's own code computes: the first token's for itself."""
    return (op.args[0].flatten()[0] for op in trace.calls[0].ops if _is_own_softmax(op))


def _with_scores_checked(model: PreTrainedModel, run: _Run) -> _Run:
    """A softmax does not notice a constant in a row of scores, such as MPT's bias has. A prefix beside them would."""
    if run.no_prefix or "attention_mask" not in run.inputs or not (scores := list(_first_scores(run.trace))):
        return run
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    text = {name: t for name, t in run.inputs.items() if name.endswith(("input_ids", "attention_mask"))}
    longer = {name: F.pad(t, (0, 3), value=max(pad, 0) * name.endswith("ids")) for name, t in text.items()}
    others = list(_first_scores(_run(model, run.inputs | longer, frozenset() if run.trace.interface else None).trace))
    same = len(others) == len(scores) and probe.agree(torch.stack(others), torch.stack(scores), 1e-3)
    return run if same else run._replace(no_prefix=_SHIFTS)


def _path(outer: nn.Module, inner: nn.Module) -> str:
    return base_modules(outer)[inner]


def _by_layer(real: Any, layers: nn.ModuleList, readings: dict[nn.Module, Reading], run: _Run) -> tuple[Layout, ...]:
    """For every layer of the model, of which the stub has the first of each kind."""
    layouts = [readings[layer].layout if layer in readings else Layout() for layer in layers]
    for index, layout in enumerate(layouts if run.no_prefix else ()):
        change: Any = {"no_prefix": run.no_prefix} | ({"followed": False} if run.no_prefix == _REPLACES else {})
        refused = (replace(own, heads=heads_of(own)._replace(**change)) for own in layout.sublayers)  # type: ignore[call-arg]
        layouts[index] = layout._replace(sublayers=tuple(refused))
    kinds = probe.kinds_of(real)
    return tuple(layouts[index if index < len(layouts) else kinds.index(kind)] for index, kind in enumerate(kinds))


def _stacks(model: PreTrainedModel, run: _Run) -> Iterator[FoundStack]:
    trace, shapes = run.trace, list[token_wise.Shape]()
    for owner, lists in _lists(trace).items():
        first = next(iter(lists.values()))[0]
        shapes = [tuple(first.x.shape[:2]), *shapes[:1]]
        config = next(call for call in reversed(trace.calls) if call.holds(first) and hasattr(call.module, "config"))
        original = probe.implementation(config.module.config)
        calls = [call for calls in lists.values() for call in calls]
        readings = {call.module: LayerReader(trace, call, shapes, original).read() for call in calls}
        real = model.base_model.get_submodule(path := _path(trace.calls[0].module.base_model, owner.module))  # type: ignore[arg-type]
        names = {layers: _path(owner.module, layers) for layers in lists}
        main, *beside = [(name, _by_layer(real.get_submodule(name), own, readings, run)) for own, name in names.items()]
        attentions = [found for reading in readings.values() for found in reading.attentions]
        mask = run.inputs.get(f"{'decoder_' * (len(shapes) > 1)}attention_mask")
        tokens = shapes[0] if mask is None else mask.shape
        causal = [found.causal for found in attentions]
        yield FoundStack(
            path, main[0], tuple(dict.fromkeys(own for layout in main[1] for own in layout.sublayers)),
            masked="attention_mask" in run.inputs or len(shapes) > 1, layouts=main[1], beside=tuple(beside),
            causal=any(causal) if causal else model.can_generate(), width=first.x.shape[-1],
            hands_keywords=bool(attentions) and all(found.whole for found in attentions),
            keeps_tokens=all(call.x.shape[:2] == tokens and (call.x.dim() == 3 or mask is not None) for call in calls),
            states_alone=len(first.args) > 0 and len(list(tensors_in((first.args, first.kwargs)))) == 1,
            packs_layers=not beside and all(reading.packs for reading in readings.values()),
        )  # fmt: skip


def _padding_fallback(stacks: tuple[FoundStack, ...], run: _Run) -> str | None:
    if "attention_mask" not in run.inputs:
        return "it reads no text with an attention_mask"
    if len(stacks) > 1 + any(own.kind == "cross" for own in stacks[-1].sublayers):
        return f"it has {len(stacks)} stacks of layers, which are no encoder and decoder"
    if not all(stack.keeps_tokens for stack in stacks):
        return "its layers do not get the call's tokens as [rows, tokens, width]"
    layers = [call for lists in _lists(run.trace).values() for calls in lists.values() for call in calls]
    if any(token_wise.fills_a_capacity(op) for layer in layers for op in layer.ops):
        return "its tokens compete for its experts"
    return None


def _heads(model: PreTrainedModel, run: _Run) -> dict[str, tuple[str, ...]]:
    """What lies outside the base model of a language model is its LM head, unless it ran and does not feed that."""
    root, names = run.trace.calls[0], inspect.signature(type(model).forward).parameters
    if (matrix := model.get_output_embeddings()) is None and model is not model.base_model:
        return {"lm_head": ()}
    last = list(_lists(run.trace))[-1]
    later = [call for call in root.children if call.index > last.index and not last.holds(call)]
    path = base_modules(model).get(matrix)
    made = [call for call in run.trace.calls if run.trace.paths[call.module] == path]
    upstream = run.trace.origin(made[0].y).upstream if made else -1
    others = (call for call in later if any(c.is_matrix and not upstream >> c.index & 1 for c in call.walk()))
    if matrix is None:
        takes_labels = "labels" in names or "start_positions" in names
        return {"lm_head": (), "task_heads": tuple(run.trace.paths[call.module] for call in later if takes_labels)}
    tasks = {run.trace.paths[call.module] for call in others if root.module is not root.module.base_model}
    outside = (name for name, child in model.named_children() if child is not model.base_model and name not in tasks)
    return {"lm_head": (str(path),) if model is model.base_model else tuple(outside)}


def _home(model: PreTrainedModel, stacks: tuple[FoundStack, ...]) -> tuple[str, ...]:
    """A user's own architecture is its model's code. What a user puts into one of transformers' is not."""
    modules = [model.base_model.get_submodule(stack.path) for stack in stacks]
    if all(user_code.is_library_code(original_class(module)) for module in modules):
        return ()
    if type(model.config).__module__.startswith("transformers."):
        return ()
    return tuple({original_class(module).__module__: None for module in (model, model.base_model, *modules)})


def _discover(model: PreTrainedModel) -> FoundFamily | str:
    plain = _first_run(model)
    traced = model if type(plain.trace.calls[0].module) is original_class(model) else model.base_model
    run = _with_scores_checked(traced, _with_interface(traced, plain))
    if not (stacks := tuple(_stacks(model, run))):
        return "a tiny input ran through no list of layers with linear layers in them"
    heads: dict[str, Any] = _heads(model, run)
    return FoundFamily(stacks, padding_fallback=_padding_fallback(stacks, run), home=_home(model, stacks), **heads)


def discover(model: PreTrainedModel) -> FoundFamily | str:
    """Or why nothing was found."""
    key = hash((probe.implementation(model.config), *map(id, base_modules(model))))
    if model not in _found or _found[model][0] != key:
        found = probe.attempt(lambda: _discover(model), lambda error: f"a run on a tiny input failed with {error!r}")
        _found[model] = key, found or ""
    return _found[model][1]
