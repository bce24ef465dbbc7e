"""What a model keeps between its passes: its options and adapters, and the plans of its stacks and layers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor, nn

from peft_kernels.models.adapters.registry import AdapterRegistry, Record, base_modules
from peft_kernels.models.patch.context import ForwardContext
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.lock import ReadWriteLock
from peft_kernels.models.patch.patch_set import Slot, undo
from peft_kernels.models.spec.families import Stack, SubLayer
from peft_kernels.ops.arguments import check_flag, check_rate

if TYPE_CHECKING:
    from peft_kernels.models.spec.heads import Head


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


class ModelState:
    """One for each model of a known family, shared by its base model and its stacks."""

    def __init__(self) -> None:
        self.lock = ReadWriteLock()
        self.reset()

    def reset(self) -> None:
        self.options, self.registry = Options(), AdapterRegistry()
        self.fused = False  # whether `fuse` was called on it
        self.attention = "sdpa"  # the implementation that it asked for
        self.head: tuple[int | None, Head] | None = None  # what the probe found, with the key of those modules
        self.padding_read: Tensor | None = None  # the padding guard's finding on a GPU, until the next call


@dataclass
class StackPlan:
    index: int
    entry: Stack  # with its path from the model
    causal: bool
    # Each adds to the context as a pass begins.
    steps: list[Callable[[nn.Module, ForwardContext, Arguments], ForwardContext]] = field(default_factory=list)
    needs_attention: bool = False  # ours, for a method at its heads
    inserted: int = 0  # vectors of a prompt, before each row's first token


@dataclass
class LayerPlan:
    state: ModelState
    index: int
    attention: SubLayer
    encoder_states: int | None  # their place among its arguments
    needs_call: bool = False  # a `LayerCall`, even under `torch.compile`


STATE, STACK = Slot[ModelState]("state", lasting=True), Slot[StackPlan]("stack")
LAYER, ATTENTION = Slot[LayerPlan]("layer"), Slot[tuple[str, int]]("attention")  # its kind and its layer
HAS_PREFIX = Slot[bool]("has_prefix")  # on an attention


def records(model: nn.Module) -> dict[str, Record]:
    """Its adapters, by name."""
    return STATE[model].registry.records if "adapter_record" in vars(model) else {}


@contextlib.contextmanager
def locked(model: nn.Module) -> Iterator[None]:
    """For a change. A model that is left with nothing of ours loses the lock last, since calls are waiting at it."""
    state = STATE.get(model) if isinstance(model, nn.Module) else None
    with (ReadWriteLock() if state is None else state.lock).writing():
        yield
        if state is not None and not (state.fused or state.registry.records):
            undo(reversed(base_modules(model)), lasting=True)
