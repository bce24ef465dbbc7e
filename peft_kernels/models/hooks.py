"""The hooks that run an adapted model's methods.

Each finds what it needs on the module that it is given, so that copies and replicas use their own parameters.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from peft_kernels.backends.choice import requested_backend
from peft_kernels.methods import Delta, HyperGrid
from peft_kernels.models import gating
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.call_state import KEYWORD, CallState, frame, prepare_replay

Keywords = dict[str, Any]


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` did. Each stack holds this as `adaptation`."""

    name: str
    deltas: tuple[Delta, ...]
    grid: HyperGrid | None
    parameters: tuple[str, ...]  # of the stack's `forward`
    attention: str  # the path to one, whose configuration is the stack's
    causal: bool
    masked: bool

    def by_name(self, args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}


def begin_pass(stack: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords]:
    own: Adaptation = stack.adaptation
    implementation = stack.get_submodule(own.attention).config._attn_implementation
    if implementation != IMPLEMENTATION and len(stack.prefixes):
        raise RuntimeError(
            f"the attention implementation was changed to {implementation!r}, which would "
            f"drop the prefixes; set it back to {IMPLEMENTATION!r}"
        )
    prepare_replay(stack)
    arguments = own.by_name(args, kwargs)
    if own.causal and arguments.get("use_cache") is None:
        checkpoints = stack.training and getattr(stack, "gradient_checkpointing", False)
        arguments["use_cache"] = stack.config.use_cache and not checkpoints
    gates = gating.begin(own.grid, own.causal, own.masked, arguments)
    prefixes = {kind: dict(enumerate(named[own.name]())) for kind, named in stack.prefixes.items()}
    return args, {**kwargs, KEYWORD: CallState(requested_backend(), prefixes, gating=gates)}


def end_pass(stack: Any, args: tuple[Any, ...], kwargs: Keywords, output: Any) -> None:
    gating.keep(kwargs[KEYWORD].gating, stack.adaptation.by_name(args, kwargs), output)


def enter_layer(layer: Any, args: tuple[Any, ...], kwargs: Keywords) -> None:
    frame.open(layer, kwargs.get(KEYWORD))


def leave_layer(layer: Any, args: tuple[Any, ...], output: Any) -> None:
    frame.open(None, None)


def note_input(first_matrix: Any, args: tuple[Tensor]) -> None:
    frame.ffn_input = args[0]


def add_to_residual(join: Any, args: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """LN(h + x) becomes LN(h + x + A(x))."""
    inner, x = args
    [adapter] = join.parallel.values()
    return inner, adapter(x, residual=x)


def change_result(result: Any, args: tuple[Any, ...], kwargs: Keywords, output: Any) -> Any:
    """h becomes h + A(h) + B(x), after the dropout that the layer would have applied next."""
    h = output[0] if isinstance(output, tuple) else output
    if hasattr(result, "result_dropout"):
        h = result.result_dropout(h)
    for adapter in getattr(result, "sequential", {}).values():
        h = adapter(h, residual=h)
    for adapter in getattr(result, "parallel", {}).values():
        x = frame.ffn_input if hasattr(result, "weight") else args[0] if args else kwargs["hidden_states"]
        h = adapter(x, residual=h)
    return (h, *output[1:]) if isinstance(output, tuple) else h


def cast_input(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A task head trains in float32 on top of a half-precision base."""
    weight = getattr(head, "weight", None)
    if not isinstance(weight, Tensor):
        return args
    return tuple(a.to(weight.dtype) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)
