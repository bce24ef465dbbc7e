"""Prompt tuning. The outputs keep the input's length, so heads, labels and caches know nothing of the prompt.

An encoder gets the prompt before each row's first real token, and loses those positions at its end. In a decoder the
prompt's states depend on nothing else, so they are computed once, and their keys and values serve as a prefix.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from peft_kernels.models import hooks
from peft_kernels.models.call_state import PROMPT_KEYWORD, WATCH_KEYWORD, remembered
from peft_kernels.models.gating import TASK_IDS, cache_in
from peft_kernels.models.hooks import Keywords
from peft_kernels.models.record import active
from peft_kernels.models.sequences import is_packed, real_tokens

_COLUMNS_KEYWORD = "peft_kernels_columns"  # [B, S]: where the input's tokens lie once the prompt is in


def _vectors(host: Any, like: Tensor) -> Tensor:
    return active(host, "prompt")(like)


def _tokens(arguments: Keywords) -> Tensor:
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if (ids is None) == (embeds is None):
        raise ValueError("give one of input_ids and inputs_embeds")
    return embeds if ids is None else ids  # type: ignore[return-value]


def _own_positions(host: Any, arguments: Keywords, past: Tensor | int = 0) -> Tensor | None:
    """Those that were given, or those that RoBERTa would make of the ids."""
    embeddings, ids = getattr(host, "embeddings", None), arguments.get("input_ids")
    make = getattr(embeddings, "create_position_ids_from_input_ids", None)
    if arguments.get("position_ids") is None and make is not None and ids is not None:
        return make(ids, host.embeddings.padding_idx, past)
    return arguments.get("position_ids")


def _check_room(host: Any, tokens: int, prompt: int) -> None:
    room = getattr(host.config, "max_position_embeddings", None)
    if room is not None and not hasattr(host, "rotary_emb"):
        room -= getattr(getattr(host, "embeddings", None), "padding_idx", -1) + 1
        if tokens + prompt > room:
            raise ValueError(f"{tokens} tokens and a prompt of {prompt} are more than the model's {room} positions")


def _pick(tensor: Tensor, columns: Tensor, axis: int = 1) -> Tensor:
    """Each row's own columns along an axis."""
    shape = [len(columns), *(-1 if i == axis else 1 for i in range(1, tensor.dim()))]
    return tensor.take_along_dim(columns.to(tensor.device).view(shape), axis)


def insert_prompt(host: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords]:
    arguments = hooks.by_name(host.forward_parameters, args, kwargs)
    tokens, mask = _tokens(arguments), arguments.get("attention_mask")
    batch, length = tokens.shape[:2]
    if is_packed(mask, arguments.get("position_ids"), batch, length):
        raise ValueError("the batch holds packed sequences, but an encoder takes one prompt a row; pad them instead")
    embeds = host.get_input_embeddings()(tokens) if arguments.get("inputs_embeds") is None else tokens
    prompt = _vectors(host, embeds)
    _check_room(host, length, len(prompt))

    first = embeds.new_zeros(batch, 1, dtype=torch.long)
    if mask is not None:
        first = first + real_tokens(mask).to(first.device).byte().argmax(-1, keepdim=True)
    column = torch.arange(length + len(prompt), device=first.device)
    step = (column - first).clamp(0, len(prompt))  # how many of the prompt's vectors come before
    source = column - step  # the prompt is masked and typed as the first real token is
    in_prompt = (column >= first) & (step < len(prompt))
    joined = torch.cat([embeds, prompt.expand(batch, -1, -1)], dim=1)
    changed: Keywords = {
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
    changed[_COLUMNS_KEYWORD] = column[:length] + len(prompt) * (column[:length] >= first)
    return (), arguments | changed


def map_states(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, dict):
        for name in list(output):
            output[name] = map_states(output[name], change)
        return output
    if isinstance(output, tuple):
        return tuple(map_states(item, change) for item in output)
    return change(output) if isinstance(output, Tensor) and output.dim() == 3 else output


def drop_inserted(module: Any, args: Any, kwargs: Keywords, output: Any) -> Any:
    if (columns := kwargs.get(_COLUMNS_KEYWORD)) is None:
        raise RuntimeError("a stack with a prompt was called on its own; the model that embeds the tokens adds it")
    return map_states(output, lambda states: states if states.shape[1] == columns.shape[1] else _pick(states, columns))


def append_to_states(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For images and sound, whose positions are in the states already, so that the prompt may come last."""
    states, *rest = args
    if rest and rest[0] is not None:
        raise ValueError("attention_mask is given, but a prompt on patches takes none")
    return torch.cat([states, _vectors(layer, states).expand(len(states), -1, -1)], dim=1), *rest


def drop_appended(stack: Any, args: Any, output: Any) -> Any:
    vectors = next(active(module, "prompt") for module in stack.modules() if hasattr(module, "prompt"))
    length = output[0].shape[1] - len(vectors.embedding)
    return map_states(output, lambda states: states[:, :length])


def _prompt_keys(host: Any, task_ids: Tensor | None) -> dict[int, tuple[Tensor, Tensor]]:
    found: dict[int, tuple[Tensor, Tensor]] = {}

    def keep(attention: Any, k: Tensor, v: Tensor, *_: Any) -> None:
        found[attention.prefix_slot.layer] = (k[0], v[0]) if task_ids is None else (k, v)

    prompt = _vectors(host, host.get_input_embeddings().weight)
    kwargs: Keywords = {"inputs_embeds": prompt[None], "use_cache": False, WATCH_KEYWORD: keep}
    if task_ids is not None:  # each task's gates give the prompt other states
        kwargs |= {"inputs_embeds": prompt.expand(len(task_ids), -1, -1), TASK_IDS: task_ids}
    # The host is being called already, and FSDP2's hooks on it must not run again.
    states = host.forward(**hooks.begin_pass(host, (), kwargs)[1] if hasattr(host, "adaptation") else kwargs)[0]
    # FSDP2 gathers a layer for backward when its output's gradient comes, so the last one's output must get one.
    k, v = found[last := max(found)]
    return found | {last: (k + states[..., :0].sum().to(k), v)}


def run_prompt_first(host: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords]:
    arguments = hooks.by_name(host.forward_parameters, args, kwargs)
    tokens, mask, cache, ids = (
        _tokens(arguments),
        arguments.get("attention_mask"),
        cache_in(arguments),
        arguments.get(TASK_IDS),
    )
    if isinstance(ids, Tensor) and ids.shape[:1] != tokens.shape[:1]:
        raise ValueError(f"{TASK_IDS} has shape {list(ids.shape)}; with a prompt it takes one id for each row")
    keys = remembered(cache if ids is None else None, f"prompt {host.prompt._active}", lambda: _prompt_keys(host, ids))
    if "position_ids" in host.forward_parameters:
        past, length = 0 if cache is None else cache.get_seq_length(), next(iter(keys.values()))[0].shape[-2]
        _check_room(host, tokens.shape[1] + (past if isinstance(past, int) else 0), length)
        if (positions := _own_positions(host, arguments, past)) is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + past
            if isinstance(mask, Tensor):  # padding must not lie between the prompt and the text
                positions = _pick((real_tokens(mask).cumsum(-1) - 1).clamp(min=0), positions)
        arguments["position_ids"] = positions + length
    return (), arguments | {PROMPT_KEYWORD: keys}
