"""Looking into a model's attentions: a prefix's λ, and the keys and values of a text."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.backends.choice import requested_backend
from peft_kernels.models.anatomy import Anatomy, find_stacks
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.call_state import KEYWORD, WATCH_KEYWORD, CallState
from peft_kernels.models.configs import switched_attention
from peft_kernels.models.mixture import ADAPTER_NAMES
from peft_kernels.models.record import BASE
from peft_kernels.models.sequences import real_tokens
from peft_kernels.nn.prefix import KeysAndValues


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def keys_of_text(anatomy: Anatomy, tokens: Iterable[int], length: int) -> dict[nn.Module, KeysAndValues]:
    """By attention, without any adapter. Both stacks of an encoder-decoder read the text."""
    model, base = anatomy.model, anatomy.model.base_model
    if anatomy.embedder(anatomy.stacks[0]) is None:
        raise ValueError(f"a prefix cannot start from text, since {type(model).__name__} reads none")
    if model.device.type == "meta":
        raise ValueError("a prefix cannot start from text on the meta device, where the model cannot run")
    ids, size = list(itertools.islice(itertools.cycle(tokens), length)), model.get_input_embeddings().num_embeddings
    if bad := [token for token in ids if not 0 <= token < size]:
        raise ValueError(
            f"the prefix's text has the token {bad[0]}, but the model has {size}; is the tokenizer its own?"
        )
    found: dict[nn.Module, KeysAndValues] = {}
    state = CallState(requested_backend(), {}, watch=lambda module, k, v, *_: found.update({module: (k[0], v[0])}))
    names = ("input_ids", "decoder_input_ids")[: len(anatomy.stacks)]
    own = {WATCH_KEYWORD: state.watch, ADAPTER_NAMES: [BASE]} if anatomy.stacks[0].is_adapted else {KEYWORD: state}
    with evaluating(model), switched_attention(model, IMPLEMENTATION):
        base(**dict.fromkeys(names, torch.tensor([ids], device=model.device)), **own)
    return found


def prefix_gates(model: nn.Module, **batch: Any) -> dict[str, Tensor]:
    """λ, the prefix's share of the attention, averaged over a batch's real tokens.

    Returns `[layers, heads]` for each of "encoder self", "decoder self" and "decoder cross" that has a prefix.
    A layer without one has zeros.
    """
    stacks = [stack for stack in find_stacks(model) if stack.is_adapted]
    owners = {attention: stack for stack in stacks for attention, _ in stack.modules("self", "cross")}
    selves = {attention for stack in stacks for attention, _ in stack.modules("self")}
    if not any(hasattr(attention, "prefix_slot") for attention in owners):
        raise ValueError(f"{type(model).__name__} has no prefix from adapt or load")
    gates: dict[str, Tensor] = {}
    real = torch.ones(())

    def note(attention: Any, k: Tensor, v: Tensor, mask: Tensor | None, gate: Tensor) -> None:
        nonlocal real
        stack = owners[attention]
        if attention in selves:  # its keys are the queries of the cross-attention that follows, too
            real = torch.ones_like(gate[:, 0]) * (1 if mask is None else real_tokens(mask)[:, -gate.shape[2] :])
            if stack.is_causal and len(stacks) > 1 and batch.get("labels", real[0]).shape == real.shape:
                real = real * (batch["labels"] != -100).to(real.device)
        if (slot := getattr(attention, "prefix_slot", None)) is not None:
            table = gates.setdefault(f"{stack.role} {slot.kind}", torch.zeros(len(stack.layers), gate.shape[1]))
            table[slot.layer] = (gate.float() * real[:, None]).sum((0, 2)) / real.float().sum()

    with evaluating(model):
        model(**batch, **{WATCH_KEYWORD: note})
    return gates
