"""State that belongs to one forward pass travels with it, and is the same when checkpointing replays a layer.

A hook on the stack makes the state once, and adds it to the keyword arguments that transformers hands down
to the attention function. Checkpointing keeps a layer's keyword arguments, so a replay meets its own pass's
state even after other passes, and no module holds any. `Replay` mends the two things that this leaves.
An FFN gets no keyword arguments, so while a layer runs, its state is also in this thread's `frame`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peft_kernels.backends.choice import requested_backend, use_backend
from peft_kernels.models.gating import Gating
from peft_kernels.models.stand_in import replay_keywords
from peft_kernels.nn.prefix import KeysAndValues

KEYWORD = "peft_kernels_state"
WATCH_KEYWORD = "peft_kernels_watch"  # for a stack's call: becomes the state's `watch`
PROMPT_KEYWORD = "peft_kernels_prompt"  # for a decoder's call: the prompt's keys and values, by layer
FIRST_TOKENS_KEYWORD = "peft_kernels_first_tokens"  # for a layer that is called with those alone
_WANTS_GRADIENT = torch.empty(0, device="cpu", requires_grad=True)


class PrefixSlot(NamedTuple):
    """Which prefix an attention module takes. The module holds this as `prefix_slot`."""

    kind: str
    layer: int
    gated: bool


class CallState(NamedTuple):
    backend: str  # as requested when the pass began
    prefixes: dict[str, dict[int, KeysAndValues]]  # by kind of attention, then layer
    cache: Any = None  # in which peft handed over its prefixes
    gating: Gating | None = None
    watch: Callable[..., None] | None = None  # called with each attention, its keys, values and mask, and λ
    choice: Any = None  # the adapter's name, or a `Mixture`
    prefix_masks: dict[tuple[str, int], Tensor] | None = (
        None  # by kind and layer, where rows' prefixes differ in length
    )
    flattened: Tensor | None = None  # the offsets of sequences that share a row, where the mask does not part them

    def to(self, *args: Any, **kwargs: Any) -> "CallState":
        """A device map would else copy all of it to each layer's device. Its readers move what they need."""
        return self


def remembered(cache: Any, name: str, make: Callable[[], Any]) -> Any:
    """What is the same for every row and token is made once for a generation, and kept with its cache."""
    if cache is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return make()
    length, kept = cache.get_seq_length(), vars(cache).setdefault("peft_kernels_kept", {})
    unread = isinstance(length, Tensor) and not length.is_cpu  # the host would have to wait
    if unread or name not in kept or length == 0:
        kept[name] = make()
    return kept[name]


class _Frame(threading.local):
    """The layer that is running. It is empty between layers."""

    def __init__(self) -> None:
        self.open(None, None)
        self.outside: Any = None  # the running model's `Mixture`, for what lies outside its layers

    @property
    def choice(self) -> Any:
        """None stands for the active adapter."""
        return self.outside if self.state is None else self.state.choice

    def open(self, layer: nn.Module | None, state: CallState | None) -> None:
        self.layer, self.state = layer, state
        self.ffn_input: Tensor | None = None
        self.residual: Tensor | None = None  # what the running sub-layer's result will be added to


frame = _Frame()


def chosen(host: nn.Module, attribute: str) -> Any:
    """The module there of this pass's adapter, or None. In a mixed batch it is None too."""
    named: Any = host._modules.get(attribute)
    return None if named is None else named._modules.get(frame.choice or named._active)


class Replay:
    """Stands in for a layer's checkpointing function.

    Reentrant checkpointing differentiates positional tensors only, so the layer's prefixes are passed as such,
    and it skips a layer none of whose inputs wants a gradient, so one more input does. A replay runs in
    backward, outside the caller's `use_backend`, so the pass's backend is requested again.
    """

    def __init__(self, checkpoint: Callable[..., Any], layer: nn.Module) -> None:
        self.checkpoint, self.layer = checkpoint, layer

    def __call__(self, function: Any, *args: Any) -> Any:
        state: Any = function.keywords.get(KEYWORD) if isinstance(function, functools.partial) else None
        if state is not None and state.watch is not None:  # what it sees may be differentiated
            return function(*args)
        if isinstance(function, functools.partial) and FIRST_TOKENS_KEYWORD in function.keywords:
            return function(*args)  # it saves next to nothing, and its keys have a history
        slots: list[Any] = [m.prefix_slot for m in self.layer.modules() if hasattr(m, "prefix_slot")] if state else []
        slots = [slot for slot in slots if slot.layer in state.prefixes.get(slot.kind, ())]
        backend, count, keywords = requested_backend(), len(args), replay_keywords(self.layer)
        framed = hasattr(self.layer, "opens_frame")
        gating = state.gating._replace(made=None) if state and state.gating else None  # no cache is filled

        def run(*values: Tensor) -> Any:
            tensors = iter(values[count:])
            prefixes = {slot.kind: {slot.layer: (next(tensors), next(tensors))} for slot in slots}
            own_state = {KEYWORD: state._replace(prefixes=prefixes, gating=gating)} if state else {}
            if framed:
                frame.open(self.layer, own_state.get(KEYWORD))
            try:
                with contextlib.nullcontext() if torch.compiler.is_compiling() else use_backend(backend):
                    return function(*values[:count], **own_state, **keywords)
            finally:
                if framed:
                    frame.open(None, None)

        own = [tensor for slot in slots for tensor in state.prefixes[slot.kind][slot.layer]]
        trains = any(parameter.requires_grad for parameter in self.layer.parameters())
        return self.checkpoint(run, *args, *own, *([_WANTS_GRADIENT] if trains else []))


def prepare_replay(stack: nn.Module, args: Any = ()) -> None:
    """Done at every pass, because enabling checkpointing puts a new function on each layer."""
    layer: Any
    for layer in (layer for layers in stack.children() if isinstance(layers, nn.ModuleList) for layer in layers):
        checkpoint = getattr(layer, "_gradient_checkpointing_func", None)
        if checkpoint is not None and not isinstance(checkpoint, Replay):
            layer._gradient_checkpointing_func = Replay(checkpoint, layer)


def remove_replay(layer: Any) -> None:
    if isinstance(replay := vars(layer).get("_gradient_checkpointing_func"), Replay):
        layer._gradient_checkpointing_func = replay.checkpoint
