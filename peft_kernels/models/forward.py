"""One forward pass, from the model's call down to an attention's. These hooks run in the order in which they stand.

`adapter_names` becomes `context.adapter` in `begin_call`, and `mixed_batch.update` reads it at each adapter.
`attention_mask` becomes `context.unpadding` in `plan_call`, packs the rows in `begin_layer`, and reaches the kernel in
`layers/attention.py` as their offsets. Where nothing is packed, it gets there through `layers/masks.py`.
"""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from peft_kernels.backends.choice import requested_backend
from peft_kernels.models.adapters import mixed_batch
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.batch import by_module, distinct_rows, plan, positions, sequences, sharing, survey, unpadding
from peft_kernels.models.layers import attention, linear, lm_head, matmuls, trl_head
from peft_kernels.models.layers.masks import TAKE_A_MASK
from peft_kernels.models.layers.own_attention import OwnAttention
from peft_kernels.models.patch import checkpointing, configs, context, hf_compat, torch_compat
from peft_kernels.models.patch.context import KEYWORD, TASK_IDS, ForwardContext, LayerCall, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import patches, post_hook, pre_hook, set_attributes, swap
from peft_kernels.models.patch.snapshot import SNAPSHOTS, Snapshots
from peft_kernels.models.patch.state import ATTENTION, HEADS, LAYER, STACK, STATE, LayerPlan, ModelState, StackPlan
from peft_kernels.models.peft_compat import prefix as peft_prefix
from peft_kernels.models.spec import heads, probe, user_code
from peft_kernels.models.spec import sharing as sharing_probe
from peft_kernels.models.spec.families import Family
from peft_kernels.models.spec.found import FoundFamily, FoundStack
from peft_kernels.models.spec.heads import Head
from peft_kernels.models.spec.model_spec import ModelSpec, by_name, parameters_of
from peft_kernels.models.spec.sharing import Sharing

Args = tuple[Any, ...]


def begin_call(module: nn.Module, args: Args, kwargs: Arguments) -> tuple[Args, Arguments]:
    """At the model, its base model and each stack, since any of them can be the first to be called."""
    state, ctx = STATE[module], current()
    if ctx.state is not state or ctx.stack is not None:
        ctx = ForwardContext(state, adapter=state.registry.selected)
    if (names := kwargs.pop(mixed_batch.ADAPTER_NAMES, None)) is not None:
        ctx = ctx._replace(adapter=mixed_batch.of_call(state.registry, names, by_name(module, args, kwargs)))
    if state.home is not None and TASK_IDS in kwargs:
        ctx = ctx._replace(task_ids=kwargs.pop(TASK_IDS))
    default = ctx.weights or (isinstance(module, PreTrainedModel) and module.config.output_attentions)
    weights = bool(kwargs.get("output_attentions", default) or "attentions" in hf_compat.collected())
    decodes = ctx.decodes or matmuls.decodes(args, kwargs)
    context.enter(module, ctx._replace(backend=requested_backend(), weights=weights, decodes=decodes))
    return args, kwargs


def _plan_call(model: PreTrainedModel, args: Args, kwargs: Arguments, compiled: bool) -> tuple[Args, Arguments] | None:
    if current().planned:  # by the model around this base model
        return None
    state, arguments, report = STATE[model], by_name(model, args, kwargs), list[str]()
    context.update(
        ctx := current()._replace(unpadding=None, sources=None, head=None, scored=None, verified=False, snapshots={})
    )
    if not compiled:
        linear.fuse_for_precision(model)
    looks = sharing.looks(model, arguments)
    fallback = "the model is compiled" if compiled else plan.call_fallback(model, arguments, looks)
    fuses_loss = lm_head.wants_loss(model, arguments)
    if fallback is None or fuses_loss:
        found = survey.survey(model)
        context.update(ctx := ctx if compiled else ctx._replace(verified=found.verified, snapshots=found.snapshots))
        fallback = found.fallback or fallback
    if fallback is None or fuses_loss:
        head = verified_head(model, found.key)
        fallback, fuses_loss = fallback or plan.head_fallback(model, head, arguments), fuses_loss and head.fused_loss
        more = sharing.fingerprints(model, arguments) if looks and fallback is None else {}
        host = positions.on_the_host(arguments, state, more) if fallback is None or fuses_loss else {}
    if fallback is not None:
        report.append(f"nothing was packed, since {fallback}")
    else:
        verdicts = sharing.Verdicts(found.around, functools.partial(verified_sharing, model, head)) if looks else None
        left_out, sources = plan.unpad(model, head, arguments, host, verdicts, report)
        rows = left_out.output if left_out and isinstance(ctx.adapter, str) else None  # a mixed batch's heads go by row
        ctx = ctx._replace(unpadding=left_out, sources=sources, head=lm_head.HeadWork(rows) if rows else None)
        if (scored := trl_head.plan(arguments, host)) is not None:
            ctx, arguments["shift_labels"] = ctx._replace(scored=scored), scored.labels
            report.append(f"TRL's head ran on the {scored.rows.count:,} labelled positions")
    if fuses_loss:
        rows = ctx.head.rows if ctx.head else None
        ctx = ctx._replace(head=(work := lm_head.plan_loss(model, head.shifts, arguments, host, rows)))
        plain = lm_head.is_plain(model.get_output_embeddings())
        how = "without logits" if plain else "from their logits alone, since the LM head is no plain linear layer"
        report.append(f"the loss of {work.rows.count:,} labelled positions was made {how}")
    context.update(ctx._replace(planned=fallback is None))
    model.last_call = tuple(report)
    return ((), arguments) if fuses_loss or ctx.scored else None


_plan_eagerly, _with_loss_eagerly = map(torch.compiler.disable, (_plan_call, lm_head.with_loss))


def plan_call(model: PreTrainedModel, args: Args, kwargs: Arguments) -> tuple[Args, Arguments] | None:
    """At the whole model: which positions are computed, and whether the loss is fused."""
    if not torch.compiler.is_compiling():
        return _plan_call(model, args, kwargs, False)
    return _plan_eagerly(model, args, kwargs, True) if STATE[model].options.fused_loss and model.training else None


def _config(stack: nn.Module) -> PreTrainedConfig:
    """Of its attentions. A stack need have none itself."""
    return stack.get_submodule(str(STACK[stack].attention)).config


def _keep_our_attention(config: PreTrainedConfig) -> None:
    """Whisper's timestamps, for one, switch to "eager". Ours for it takes the same masks, and gives the weights too."""
    if (name := hf_compat.attention_name(config)) not in attention.NAMES:
        if name not in attention.FUSED:
            raise RuntimeError(
                f"the attention implementation was changed to {name!r}, which would "
                f"drop what was added to the heads; set it back to {attention.ANY_OTHER!r}"
            )
        hf_compat.set_attention_name(config, attention.FUSED[name])


def begin_stack(stack: nn.Module, args: Args, kwargs: Arguments) -> tuple[Args, Arguments]:
    """Makes what the layers share, such as the prefixes, and hands the context down."""
    state, steps, ctx, arguments = STATE[stack], STACK[stack], current(), by_name(stack, args, kwargs)
    checkpointing.prepare_replay(stack)
    if steps.needs_attention and steps.attention:
        _keep_our_attention(_config(stack))
    if torch.is_grad_enabled() and not (ctx.verified or torch.compiler.is_compiling()):
        layers = stack.get_submodule(steps.entry.layers)
        ctx = ctx._replace(verified=survey.survey_layers(stack, [layers], ctx.adapter).verified)
    if state.registry.records and steps.attention and state.attention not in TAKE_A_MASK:
        if hf_compat.attention_name(_config(stack)) == attention.ANY_OTHER:
            ctx = ctx._replace(flattened=sequences.flattened_offsets(arguments))
        if ctx.flattened is not None and steps.causal and arguments.get("attention_mask") is None and len(args) < 2:
            kwargs["attention_mask"] = ctx.flattened.new_ones(sequences.tokens_shape(arguments))  # or one is T × T
    ctx = ctx._replace(stack=steps.index, head=None)
    for step in (peft_prefix.begin, *steps.steps):
        ctx = step(stack, ctx, arguments)
    context.update(ctx)
    wanted = ctx.verified or ctx.unpadding or ctx.prefixes or state.registry.records  # a user's layer may refuse it
    return args, kwargs | {KEYWORD: ctx} if wanted and steps.hands_keywords else kwargs


def begin_layer(layer: nn.Module, args: Args, kwargs: Arguments) -> tuple[Args, Arguments] | None:
    ctx = kwargs.get(KEYWORD) or (current() if current().state is LAYER[layer].state else ForwardContext())
    in_its_pass = ctx.state is current().state and current().stack is not None
    if torch.compiler.is_compiling() and in_its_pass and not LAYER[layer].needs_call:
        return None  # a graph may not change outside state under checkpointing
    context.enter(layer, ctx)
    if ctx.unpadding is not None and ctx.stack is not None and not ctx.unpadding.by_module:
        packed = unpadding.pack_layer(layer, changed := list(args), kwargs, ctx.unpadding, ctx.stack)
        args, ctx = tuple(changed), ctx if packed is ctx.packed else ctx._replace(packed=packed)
        kwargs[KEYWORD] = ctx
    context.update(ctx._replace(call=LayerCall(layer)))
    return args, kwargs


def begin_attention(module: nn.Module, args: Args, kwargs: Arguments) -> tuple[Args, Arguments] | None:
    if (ctx := kwargs.get(KEYWORD)) is None or (ctx.prefix_cache is None and ctx.packed is None):
        return None
    ctx, kind = peft_prefix.lend(module, ctx, kwargs), ATTENTION[module][0]
    if ctx.packed is not None:
        states = args[0] if args else kwargs["hidden_states"]
        ctx = ctx._replace(packed={kind: unpadding.pack_attention(module, kind, ctx.packed[kind], states, kwargs)})
    return args, kwargs | {KEYWORD: ctx}


def end_call(model: PreTrainedModel, args: Args, output: object) -> object:
    ctx = current()
    if not (ctx.planned or torch.compiler.is_compiling()) and (base := planning_base(model)) is not None:
        model.last_call = base.last_call + model.last_call[1:]
    if ctx.scored is not None:
        trl_head.pad(ctx.scored, output)
    if ctx.head is not None and ctx.head.loss is not None:
        return _with_loss_eagerly(ctx.head, output)
    if ctx.unpadding is not None and ctx.unpadding.output is not None:
        unpadding.guard_logits(ctx.unpadding.output, STATE[model], output)
    return None


def planning_base(model: PreTrainedModel) -> PreTrainedModel | None:
    """Under `unpad="always"` the base model plans a call for which the whole model's head is not known."""
    base = model.base_model if STATE[model].options.unpad == "always" else model
    return base if base is not model and survey.STACKS.get(base) else None


def entries(spec: ModelSpec) -> list[nn.Module]:
    """The modules at which a pass can begin."""
    return list(dict.fromkeys((spec.model, spec.model.base_model, *(stack.module for stack in spec.stacks))))


def patch_entries(spec: ModelSpec, state: ModelState) -> None:
    """The plans, and the hooks that come before any method's."""
    state.family, base = spec.family, spec.model.base_model
    for module in entries(spec):
        STATE[module] = state
        pre_hook(module, begin_call, with_kwargs=True)
    for index, stack in enumerate(spec.stacks):
        entry, inside = replace(stack.entry, path=spec.paths[stack.module]), base_modules(stack.module)
        first = next((torch_compat.plain_key(inside[place.module]) for place in stack.at_interface), None)
        keywords = not isinstance(entry, FoundStack) or entry.hands_keywords
        STACK[stack.module] = StackPlan(index, entry, stack.is_causal, first, keywords, spec.model is not base)
        for place in stack.attentions:
            ATTENTION[place.module] = place.sublayer.kind, place.position
            if spec.is_discovered:
                HEADS[place.module] = place.heads
        own = {place.position: place.sublayer for place in stack.attentions if place.sublayer.kind == "self"}
        for position, layer in enumerate(stack.layers):
            if position in own or spec.is_discovered:
                names = parameters_of(type(layer))
                encoder_states = names.index("encoder_hidden_states") if "encoder_hidden_states" in names else None
                LAYER[layer] = LayerPlan(state, position, own.get(position), encoder_states)
                SNAPSHOTS[layer] = Snapshots()
    if len(spec.stacks) > 1:
        pre_hook(spec.stacks[0].module, distinct_rows.select, with_kwargs=True)
    plans = tuple(STACK[stack.module] for stack in spec.stacks)
    _plan_calls_of(spec.model, plans)
    if state.options.unpad == "always" and base is not spec.model:
        _plan_calls_of(base, plans)


def _plan_calls_of(model: PreTrainedModel, plans: tuple[StackPlan, ...]) -> None:
    survey.STACKS[model] = plans
    set_attributes(model, last_call=())
    pre_hook(model, plan_call, with_kwargs=True)


def patch_stacks(spec: ModelSpec) -> None:
    """The hooks that come after the methods'."""
    for stack in spec.stacks:
        pre_hook(stack.module, begin_stack, with_kwargs=True)
        post_hook(stack.module, unpadding.pad_stack, prepend=True)
        patches(stack.module).cleanups.append(checkpointing.remove_replay)
        for layer in filter(LAYER.get, dict.fromkeys(stack.layers)):
            pre_hook(layer, begin_layer, with_kwargs=True)
            post_hook(layer, unpadding.pad_layer, prepend=True)
            post_hook(layer, context.leave, always_call=True)
        for module in dict.fromkeys(place.module for place in stack.at_interface):
            pre_hook(module, begin_attention, with_kwargs=True)
    if len(spec.stacks) > 1:
        post_hook(spec.stacks[0].module, distinct_rows.repeat)
    by_module.patch(spec)
    for place in spec.places:
        if place.heads.followed:
            swap(place.module, OwnAttention)
    if (matrix := spec.model.get_output_embeddings()) is not None:
        lm_head.patch(matrix, STATE[spec.model])
        post_hook(spec.model.base_model, trl_head.pack)
    post_hook(spec.model, end_call, prepend=True)
    for module in entries(spec):
        post_hook(module, context.leave, always_call=True)


def _stub(model: PreTrainedModel, family: Family, head: Head | None, shares: bool = False) -> PreTrainedModel:
    memo, config, discovered = {}, model.config, isinstance(family, FoundFamily)
    if (matrix := model.get_output_embeddings()) is not None:  # with logits so large that a soft cap shows
        first = next((part for part in matrix.modules() if isinstance(part, probe.LINEARS)), None)
        if not discovered or (first is not None and not probe.has_own_code(first)):
            out, width = probe.shape_of(first) if discovered else (config.vocab_size, config.hidden_size)
            memo[id(matrix)] = probe.StubLinear(out, width, gain=16)
    stub, state = probe.stub_copy(model, memo), ModelState()
    STATE[stub], state.family = state, family
    spec = ModelSpec(stub)
    probe.damp([layer for stack in spec.stacks for layer in stack.layers if discovered])
    ours = [id(place.module.config) for stack in spec.stacks for place in stack.at_interface if head is not None]
    for own in configs.holders(stub).values():
        name = probe.implementation(own) if discovered else "eager"
        replaced = id(own) in ours or (head is not None and not discovered)
        hf_compat.set_attention_name(own, attention.FUSED[name] if replaced else name)
    if head is not None:
        state.heads[stub is stub.base_model], state.sharing[stub is stub.base_model] = (None, head), Sharing()
        state.options = replace(state.options, fused_loss=head.fused_loss, share_prompts=shares)
        patch_entries(spec, state)
        patch_stacks(spec)
    return stub


def probe_head(model: PreTrainedModel) -> Head:
    family, state = ModelSpec(model).family, STATE.get(model)
    if not user_code.is_library_code(type(model), getattr(family, "home", None)):
        return Head(f"{type(model).__name__} has a forward of its own")

    def discover() -> Head:
        with probe.StubOps() if isinstance(family, FoundFamily) else contextlib.nullcontext():
            always = state is not None and state.options.unpad == "always"
            return heads.discover(functools.partial(_stub, model, family), always)

    return probe.attempt(discover, lambda error: Head(f"a probe of it failed with {error!r}")) or Head()


def verified_head(model: PreTrainedModel, key: int | None = None) -> Head:
    """The probe runs at the first call that could use its verdict, and again once a module has been replaced."""
    state, is_base = STATE[model], model is model.base_model
    key, known = hash((key or survey.survey(model).key, state.options.unpad == "always")), state.heads.get(is_base)
    if known is None or not (known[0] in (None, key) or torch_compat.is_replica(model)):
        known = state.heads[is_base] = key, probe_head(model)
        state.sharing.pop(is_base, None)
    return known[1]


def verified_sharing(model: PreTrainedModel, head: Head) -> Sharing:
    """This probe runs at the first call whose rows could share something."""

    def discover() -> Sharing:
        with torch.no_grad(), probe.StubOps() if isinstance(family, FoundFamily) else contextlib.nullcontext():
            return sharing_probe.discover(_stub(model, family, None), _stub(model, family, head, True), head)

    state, is_base = STATE[model], model is model.base_model
    if is_base not in state.sharing:
        family = ModelSpec(model).family
        found = probe.attempt(discover, lambda error: Sharing(f"a probe of it failed with {error!r}"))
        state.sharing[is_base] = found or Sharing()
    return state.sharing[is_base]
