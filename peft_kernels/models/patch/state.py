"""What a model keeps between its passes: its options and adapters, and the plans of its stacks and layers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torch import Tensor, nn

from peft_kernels.models.adapters.registry import AdapterRegistry, Record, base_modules
from peft_kernels.models.patch.context import ForwardContext
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.lock import ReadWriteLock
from peft_kernels.models.patch.patch_set import Slot, undo
from peft_kernels.models.spec.families import Family, Stack, SubLayer
from peft_kernels.models.spec.found import FoundFamily, Heads
from peft_kernels.ops.arguments import check_flag, check_rate

if TYPE_CHECKING:
    from peft_kernels.models.spec.heads import Head
    from peft_kernels.models.spec.sharing import Sharing

Unpad = bool | Literal["always"]


@dataclass(frozen=True)
class Options:
    unpad: Unpad = True
    fused_loss: bool = False
    label_smoothing: float = 0.0
    share_prompts: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.unpad, bool) and self.unpad != "always":
            raise TypeError(f"unpad must be True or False, or 'always', not {self.unpad!r}")
        check_flag("fused_loss", self.fused_loss)
        check_flag("share_prompts", self.share_prompts)
        check_rate("label_smoothing", self.label_smoothing)
        if self.label_smoothing and not self.fused_loss:
            raise ValueError("label_smoothing is part of the fused loss; pass fused_loss=True with it")


class ModelState:
    """One for each model whose layers are known, shared by its base model and its stacks."""

    def __init__(self) -> None:
        self.lock = ReadWriteLock()
        self.reset()

    def reset(self) -> None:
        self.options, self.registry = Options(), AdapterRegistry()
        self.fused = False  # whether `fuse` was called on it
        self.attention = "sdpa"  # the implementation that it asked for
        self.family: Family | None = None  # as it was registered or discovered when the model was patched
        # What the probe found, with the key of those modules: for the whole model, and under True for its base model.
        self.heads: dict[bool, tuple[int | None, Head]] = {}
        self.sharing: dict[bool, Sharing] = {}  # likewise, for as long as that holds, once a call has needed it
        self.padding_read: Tensor | None = None  # the padding guard's finding on a GPU, until the next call
        self.matmuls: object = None  # which the last call made on a CPU

    @property
    def home(self) -> tuple[str, ...] | None:
        """None unless its family was discovered."""
        return self.family.home if isinstance(self.family, FoundFamily) else None


@dataclass
class StackPlan:
    index: int
    entry: Stack  # with its path from the model
    causal: bool
    attention: str | None  # the path of one that calls the attention interface, from the stack
    hands_keywords: bool
    under_head: bool  # whether its path begins with the base model's name
    # Each adds to the context as a pass begins.
    steps: list[Callable[[nn.Module, ForwardContext, Arguments], ForwardContext]] = field(default_factory=list)
    needs_attention: bool = False  # ours, for a method at its heads
    inserted: int = 0  # vectors of a prompt, before each row's first token


@dataclass
class LayerPlan:
    state: ModelState
    index: int
    attention: SubLayer | None
    encoder_states: int | None  # their place among its arguments
    needs_call: bool = False  # a `LayerCall`, even under `torch.compile`


STATE, STACK = Slot[ModelState]("state", lasting=True), Slot[StackPlan]("stack")
LAYER, ATTENTION = Slot[LayerPlan]("layer"), Slot[tuple[str, int]]("attention")  # its kind and its layer
HAS_PREFIX, HEADS = Slot[bool]("has_prefix"), Slot[Heads]("heads")  # on an attention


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
