"""Prompt tuning. The outputs keep the input's length, so heads, labels and caches know nothing of the prompt.

An encoder gets the prompt before each row's first real token, and loses those positions at its end. In a decoder the
prompt's states depend on nothing else, so they are computed once, and their keys and values serve as a prefix.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.backends.choice import is_traced
from peft_kernels.methods import Delta, Primitive, Prompt
from peft_kernels.models import forward
from peft_kernels.models.adapters.mixed_batch import remembered
from peft_kernels.models.adapters.registry import BASE, chosen, running
from peft_kernels.models.batch.sequences import cache_in, is_packed, real_tokens
from peft_kernels.models.batch.unpadding import map_states
from peft_kernels.models.patch import configs, context, hf_compat, patch_set
from peft_kernels.models.patch.context import TASK_IDS, ForwardContext, Prefix, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import ATTENTION, HAS_PREFIX, STACK
from peft_kernels.models.spec import probe
from peft_kernels.models.spec.discovery.examples import examples
from peft_kernels.models.spec.model_spec import ModelSpec, by_name, parameters_of
from peft_kernels.models.tuners.base import Addition, Site, Tuner, hosts, placement
from peft_kernels.nn.vectors import PromptVectors

Args = tuple[Tensor, ...]
_LENGTHENED = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


def _tokens(arguments: Arguments) -> Tensor:
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if (ids is None) == (embeds is None):
        raise ValueError("give one of input_ids and inputs_embeds")
    return embeds if ids is None else ids  # type: ignore[return-value]


def _own_positions(host: PreTrainedModel, arguments: Arguments, past: Tensor | int = 0) -> Tensor | None:
    """Those that were given, or those that RoBERTa would make of the ids."""
    embeddings, ids = getattr(host, "embeddings", None), arguments.get("input_ids")
    make = getattr(embeddings, "create_position_ids_from_input_ids", None)
    if arguments.get("position_ids") is None and make is not None and ids is not None:
        return make(ids, host.embeddings.padding_idx, past)
    return arguments.get("position_ids")


def _check_room(host: PreTrainedModel, tokens: int, prompt: int) -> None:
    room = getattr(host.config, "max_position_embeddings", None)
    if room is not None and not is_traced() and not hasattr(host, "rotary_emb"):
        room -= getattr(getattr(host, "embeddings", None), "padding_idx", -1) + 1
        if tokens + prompt > room:
            raise ValueError(f"{tokens} tokens and a prompt of {prompt} are more than the model's {room} positions")


def _pick(tensor: Tensor, columns: Tensor, axis: int = 1) -> Tensor:
    """Each row's own columns along an axis."""
    index = columns.to(tensor.device).view(columns.shape[0], *(-1 if i == axis else 1 for i in range(1, tensor.dim())))
    shape = [tensor.shape[0] if columns.shape[0] == 1 else columns.shape[0], *tensor.shape[1:]]
    return tensor.expand(shape).gather(axis, index.expand(*shape[:axis], -1, *shape[axis + 1 :]))


def _insert(host: PreTrainedModel, args: Args, kwargs: Arguments) -> tuple[Args, Arguments] | None:
    if (vectors := chosen(host, "prompt")) is None:
        return None
    arguments = by_name(host, args, kwargs)
    tokens, mask = _tokens(arguments), arguments.get("attention_mask")
    batch, length = tokens.shape[:2]
    if not is_traced() and is_packed(mask, arguments.get("position_ids"), batch, length):
        raise ValueError("the batch holds packed sequences, but an encoder takes one prompt a row; pad them instead")
    embeds = host.get_input_embeddings()(tokens) if arguments.get("inputs_embeds") is None else tokens
    prompt = vectors(embeds)
    _check_room(host, length, len(prompt))

    first = embeds.new_zeros(batch, 1, dtype=torch.long)
    if mask is not None:
        first = first + real_tokens(mask).to(first.device).int().argmax(-1, keepdim=True)
    column = torch.arange(length + len(prompt), device=first.device)
    step = (column - first).clamp(0, len(prompt))  # how many of the prompt's vectors come before
    source = column - step  # the prompt is masked and typed as the first real token is
    in_prompt = (column >= first) & (step < len(prompt))
    joined = torch.cat([embeds, prompt.expand(batch, -1, -1)], dim=1)
    changed: Arguments = {
        "input_ids": None,
        "inputs_embeds": _pick(joined, torch.where(in_prompt, length + step, source)),
    }
    if mask is not None:
        mask = _pick(mask, source, mask.dim() - 1)
        changed["attention_mask"] = _pick(mask, source, 2) if mask.dim() == 4 and mask.shape[2] > 1 else mask
    if arguments.get("token_type_ids") is not None:
        changed["token_type_ids"] = _pick(arguments["token_type_ids"], source)
    if (positions := _own_positions(host, arguments)) is not None:
        changed["position_ids"] = _pick(positions, source) + step
    context.update(current()._replace(columns=column[:length] + len(prompt) * (column[:length] >= first)))
    return (), arguments | changed


def _drop_inserted(module: nn.Module, args: Args, output: object) -> object:
    if (columns := current().columns) is None:
        if chosen(module, "prompt") is None and (current().observer is not None or current().adapter == BASE):
            return None
        raise RuntimeError("a stack with a prompt was called on its own; the model that embeds the tokens adds it")
    return map_states(output, lambda states: states if states.shape[1] == columns.shape[1] else _pick(states, columns))


def _append(layer: nn.Module, args: Args, kwargs: Arguments) -> tuple[Args, Arguments] | None:
    """For images and sound, whose positions are in the states already, so that the prompt may come last."""
    if chosen(layer, "prompt") is None:
        return None
    states, *rest = args
    if (rest and rest[0] is not None) or kwargs.get("attention_mask") is not None:
        raise ValueError("attention_mask is given, but a prompt on patches or sound takes none")
    prompt = chosen(layer, "prompt")(states).expand(states.shape[0], -1, -1)
    return (torch.cat([states, prompt], dim=1), *rest), kwargs


def _drop_appended(count: int, stack: nn.Module, args: Args, output: Args) -> object:
    length = output[0].shape[1] - (0 if current().adapter == BASE else count)
    return map_states(output, lambda states: states[:, :length])


def _prompt_keys(host: PreTrainedModel, task_ids: Tensor | None) -> dict[int, Prefix]:
    found: dict[int, Prefix] = {}

    def keep(attention: nn.Module, k: Tensor, v: Tensor, *_: object) -> None:
        found[ATTENTION[attention][1]] = Prefix(k[0], v[0]) if task_ids is None else Prefix(k, v)

    prompt = chosen(host, "prompt")(host.get_input_embeddings().weight)
    kwargs: Arguments = {"inputs_embeds": prompt[None].clone(), "use_cache": False}
    if task_ids is not None:  # each task's gates give the prompt other states
        kwargs["inputs_embeds"] = prompt.repeat(len(task_ids), 1, 1)
        kwargs |= {TASK_IDS: task_ids} if current().task_ids is None else {}
    if is_traced():  # without a mask transformers looks for packed sequences, by an op that ONNX lacks
        kwargs["attention_mask"] = torch.ones_like(kwargs["inputs_embeds"][..., 0], dtype=torch.long)

    def call() -> Tensor:
        """The host is being called already, and FSDP2's hooks on it must not run again."""
        return host.forward(**forward.begin_stack(host, (), kwargs)[1] if STACK.get(host) else kwargs)[0]

    states = context.run(current()._replace(observer=keep, unpadding=None), call)
    # FSDP2 gathers a layer for backward when its output's gradient comes, so the last one's output must get one.
    last = found[max(found)]
    return found | {max(found): last._replace(keys=last.keys + states[..., :0].sum().to(last.keys))}


def _run_first(host: PreTrainedModel, args: Args, kwargs: Arguments) -> tuple[Args, Arguments] | None:
    if chosen(host, "prompt") is None:
        return None
    arguments = by_name(host, args, kwargs)
    tokens, cache = _tokens(arguments), cache_in(arguments)
    mask, ids = arguments.get("attention_mask"), arguments.get(TASK_IDS, current().task_ids)
    if isinstance(ids, Tensor) and ids.shape[:1] != tokens.shape[:1]:
        raise ValueError(f"{TASK_IDS} has shape {list(ids.shape)}; with a prompt it takes one id for each row")
    keys = remembered(cache if ids is None else None, f"prompt {current().adapter}", lambda: _prompt_keys(host, ids))
    if "position_ids" in parameters_of(type(host)):
        past, length = 0 if cache is None else cache.get_seq_length(), next(iter(keys.values()))[0].shape[-2]
        _check_room(host, tokens.shape[1] + (past if isinstance(past, int) else 0), length)
        if (positions := _own_positions(host, arguments, past)) is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + past
            if isinstance(mask, Tensor):  # padding must not lie between the prompt and the text
                positions = _pick((real_tokens(mask).long().cumsum(-1) - 1).clamp(min=0), positions)
        arguments["position_ids"] = positions + length
    context.update(current()._replace(prompt=keys))
    return (), arguments


def _behind_prefixes(stack: nn.Module, own: ForwardContext, arguments: Arguments) -> ForwardContext:
    prefixes = dict(own.prefixes)
    for layer, prompt in (own.prompt or {}).items():
        pairs = zip(prefixes["self", layer][:2], prompt[:2], strict=True) if ("self", layer) in prefixes else ()
        joined = [torch.cat([a.to(b).expand(*b.shape[:-2], -1, -1), b], dim=-2) for a, b in pairs]
        prefixes["self", layer] = Prefix(joined[0], joined[1]) if joined else prompt
    return own._replace(prefixes=prefixes, prompt=None)


def _takes_embeddings(model: PreTrainedModel, path: str) -> bool:
    """Whether the tokens are read by one table alone, and nothing else comes with them that has their length."""
    stub, lookups, states = probe.stub_copy(model), list[Tensor](), list[Tensor]()
    host, inputs = stub.get_submodule(path), next(examples(stub))
    for config in configs.holders(stub).values():
        hf_compat.set_attention_name(config, probe.implementation(config))

    def embed(host: PreTrainedModel, args: Args, kwargs: Arguments) -> tuple[Args, Arguments]:
        arguments = by_name(host, args, kwargs)
        others = {name for name, value in arguments.items() if isinstance(value, Tensor)} - _LENGTHENED
        if others or sum(ids.equal(arguments["input_ids"]) for ids in lookups) != 1:
            raise ValueError("it reads more of its tokens than their embeddings")
        return (), arguments | {"input_ids": None, "inputs_embeds": host.get_input_embeddings()(arguments["input_ids"])}

    for table in (module for module in host.modules() if isinstance(module, nn.Embedding)):
        table.register_forward_pre_hook(lambda table, args: lookups.extend(a for a in args if isinstance(a, Tensor)))
    host.register_forward_hook(lambda host, args, output: states.append(output[0][0]))
    with torch.no_grad(), probe.StubOps():
        stub(**inputs)
        host.register_forward_pre_hook(embed, with_kwargs=True)
        stub(**inputs)
    return probe.agree(states[1], states[0])


def _fault(spec: ModelSpec) -> str | None:
    """Why a discovered model takes no prompt."""
    stack, host = spec.stacks[0], spec.embedder
    entry: Any = stack.entry
    if len(spec.stacks) > 1 + any(place.sublayer.kind == "cross" for place in spec.places):
        return "it has several stacks of layers, which are no encoder and decoder"
    settings = (getattr(part, "config", None) for part in (stack.module, spec.model))
    drops = any(vars(own).get("layerdrop") for own in (stack.module, *filter(None, settings)))
    if drops and (host is None or stack.is_causal):
        return "layerdrop may skip the layers at which it joins; set that to 0"
    if not entry.keeps_tokens:
        return "its layers reshape the tokens"
    if host is None:
        return None if entry.states_alone else "its layers take positions or a mask beside the patches"
    if not probe.attempt(partial(_takes_embeddings, spec.model, spec.paths[host])):
        return "in a probe, embeddings in place of its tokens gave other results"
    if not stack.is_causal:
        return None
    if not (entry.packs_layers and all(place.heads.plain for place in stack.attentions)):
        return "a decoder's prompt is kept as keys and values, and its layers mix tokens by more than plain attention"
    return None if "position_ids" in parameters_of(type(host)) else "it takes no position_ids"


class PromptTuner(Tuner[Prompt]):
    method = Prompt

    def check(self, spec: ModelSpec, method: Prompt, others: Sequence[Primitive]) -> None:
        if fault := spec.is_discovered and _fault(spec):
            raise ValueError(f"{method} cannot go into {type(spec.model).__name__}, since {fault}")
        prefixes = (other for other in others if isinstance(other, Delta) and other.form == "prefix")
        if spec.stacks[0].is_causal and any(delta.composition != "gated" for delta in prefixes):
            raise ValueError("in a decoder a prompt shares the keys' softmax as a prefix, so no prefix can be ungated")
        if spec.embedder is None and vars(spec.stacks[0].module).get("layerdrop"):
            raise ValueError(f"{method} joins at the first layer, which layerdrop may skip; set that to 0")

    def sites(self, spec: ModelSpec, method: Prompt) -> Iterator[Site]:
        host = spec.stacks[0].layers[0] if spec.embedder is None else spec.embedder
        reads_table = spec.is_discovered and spec.embedder is not None
        width = spec.embedder.get_input_embeddings().embedding_dim if reads_table else spec.width()  # type: ignore[union-attr]
        yield Site(host, "prompt", partial(PromptVectors, method.length, width))

    @torch.no_grad()
    def start(self, spec: ModelSpec, method: Prompt, additions: Sequence[Addition]) -> None:
        """From the embeddings of random tokens, as in the paper."""
        if spec.embedder is not None and not (vectors := additions[0].module.embedding).is_meta:
            table = spec.embedder.get_input_embeddings()
            ids = torch.randint(table.num_embeddings, (method.length,), device=placement(table)["device"])
            vectors.copy_(table(ids))

    def patch(self, spec: ModelSpec) -> None:
        stack, plan = spec.stacks[0], STACK[spec.stacks[0].module]
        for host, (prompt, _) in ((host, next(running(host, "prompt"))) for host in hosts(spec, "prompt")):
            if spec.embedder is None:
                patch_set.pre_hook(host, _append, with_kwargs=True)
                patch_set.post_hook(stack.module, partial(_drop_appended, prompt.length))
            elif stack.is_causal:
                patch_set.pre_hook(host, _run_first, with_kwargs=True)
                plan.steps.append(_behind_prefixes)  # tuners patch in their files' order, so prefixes come first
                plan.needs_attention = True
                for place in (place for place in stack.attentions if place.sublayer.kind == "self"):
                    HAS_PREFIX[place.module] = True
            else:
                patch_set.pre_hook(host, _insert, with_kwargs=True)
                plan.inserted = prompt.length
                for module in {host, stack.module}:  # a pooler lies between the two
                    patch_set.post_hook(module, _drop_inserted)
