"""`ForwardContext`: all that one forward pass knows.

Each module that begins something (the model, a stack, a layer) enters a context for the length of its call, and code
inside reads it with `current()`. A stack also hands its context to the layers as a keyword argument, which
checkpointing keeps, so a replay meets its own pass's context.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache

from peft_kernels.backends import choice

if TYPE_CHECKING:
    from peft_kernels.models.adapters.mixed_batch import MixedBatch
    from peft_kernels.models.batch.packing import PackedAttention, Unpadding
    from peft_kernels.models.layers.lm_head import HeadWork
    from peft_kernels.models.layers.trl_head import Scored
    from peft_kernels.models.patch.snapshot import Snapshot
    from peft_kernels.models.patch.state import ModelState
    from peft_kernels.models.tuners.hypergrid import Gating

T = TypeVar("T")
KEYWORD, TASK_IDS = "peft_kernels_context", "task_ids"
Plans = dict[Hashable, Any]


class Prefix(NamedTuple):
    keys: Tensor
    values: Tensor
    gated: bool = True
    seen: Tensor | None = None  # [B, L]: which keys each row has, where their lengths differ
    masked: bool = False  # peft's: the attention's mask has columns for it


class DistinctRows(NamedTuple):
    """Of an encoder's batch, on the CPU."""

    rows: Tensor  # the first that has each source
    inverse: Tensor  # [B]: each row's place among those


class LayerCall:
    """What one part of a layer leaves for another. It ends with the layer's call."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.ffn_input: Tensor | None = None
        self.residual: Tensor | None = None  # what the running sub-layer's result will be added to
        self.packed: dict[int, tuple[Any, ...]] = {}  # by the id of padded states; see `batch/by_module.py`


class SharedInput:
    """Linear layers that one module calls with one input."""

    def __init__(self, layers: list[nn.Module | None]) -> None:
        self.waiting = layers
        self.results: dict[nn.Module, tuple[Tensor, int, Tensor]] = {}  # each with its input, and that input's version


class ForwardContext(NamedTuple):
    # Set by the model's call.
    state: "ModelState | None" = None  # whose pass this is
    backend: str | None = None  # as requested when it began
    adapter: "str | MixedBatch | None" = None
    verified: bool = False  # whether the layers were found to hold nothing of the user's, and replay as they ran
    snapshots: Mapping[nn.Module, "Snapshot"] = {}  # of the layers, where no code of the user's can change them
    task_ids: Tensor | None = None  # HyperGrid's, where the model might not hand them down as a keyword
    weights: bool = False  # whether the attention's weights are asked for
    decodes: bool = False  # whether it is a step of generation
    observer: Callable[..., None] | None = None  # called with each attention, its k, v, mask, λ, q and options
    keeps_attention: bool = False  # whether the observer can do without λ, and so without our kernel
    unpadding: "Unpadding | None" = None
    sources: DistinctRows | None = None
    planned: bool = False  # whether the whole model has decided what is packed
    head: "HeadWork | None" = None
    scored: "Scored | None" = None  # by TRL's head
    prompt: dict[int, Prefix] | None = None  # a decoder's, by layer
    columns: Tensor | None = None  # [B, S]: where the input's tokens lie once an encoder's prompt is in
    # Set by a stack.
    stack: int | None = None
    prefixes: Mapping[tuple[str, int], Prefix] = {}  # by kind of attention, and layer
    prefix_cache: Cache | None = None  # in which peft handed over its prefixes
    gating: "Gating | None" = None
    flattened: Tensor | None = None  # the offsets of sequences that share a row, where the mask does not part them
    # Set by a layer.
    checkpointed: dict[nn.Module, Any] | None = (
        None  # how it ran, so that its replay does the same whatever has changed
    )
    packed: "dict[str, PackedAttention] | None" = None  # by kind of attention
    call: LayerCall | None = None
    shared: SharedInput | None = None

    def to(self, *args: object, **kwargs: object) -> "ForwardContext":
        """A device map would else copy all of it to each layer's device. Its readers move what they need."""
        return self


class _Frame:
    def __init__(self, module: nn.Module | None, context: ForwardContext) -> None:
        self.module, self.context = module, context
        self.cleanup: Callable[[], None] | None = None


class _Running(threading.local):
    def __init__(self) -> None:
        self.frames = [_Frame(None, ForwardContext())]  # never assigned again: `torch.compile` would lose that
        self.plans: Plans | None = None


_running = _Running()


def current() -> ForwardContext:
    return _running.frames[-1].context


def plans() -> Plans | None:
    """What one layer worked out and the next can use. It lasts for one `run`, such as a stack's call or a replay."""
    return None if torch.compiler.is_compiling() else _running.plans


def enter(module: nn.Module | None, context: ForwardContext) -> None:
    _running.frames.append(_Frame(module, context))


def update(context: ForwardContext) -> None:
    """For the rest of the call that entered last."""
    _running.frames[-1].context = context


def on_leaving(cleanup: Callable[[], None]) -> None:
    _running.frames[-1].cleanup = cleanup


def leave(module: nn.Module | None, *_: object) -> None:
    """A forward hook."""
    if _running.frames[-1].module is module and (cleanup := _running.frames.pop().cleanup) is not None:
        cleanup()


def run(context: ForwardContext, function: Callable[[], T]) -> T:
    """This also leaves what was entered inside: torch runs no hook after Ctrl-C."""
    frames, requested = _running.frames, choice.thread
    depth, settled, outer = len(frames), requested.settled, _running.plans
    try:
        enter(None, context)
        requested.settled, _running.plans = choice.requested_backend(), {}
        return function()
    finally:  # no call comes before the restoring, since a signal is handled as one begins
        left, frames[depth:], requested.settled, _running.plans = frames[depth:], [], settled, outer
        for frame in left:
            if frame.cleanup is not None:
                frame.cleanup()
