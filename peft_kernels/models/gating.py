"""HyperGrid in a model: what a pass knows of its sequences, each layer's gate, and a decoder's gates in its cache."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from peft_kernels.methods import HyperGrid
from peft_kernels.models import sequences
from peft_kernels.models.sequences import Sequences
from peft_kernels.ops.arguments import check_each, check_shape, check_tensor

TASK_IDS = "task_ids"
CACHE_NAMES = ("cache", "past_key_values")  # before transformers 5.24, the second
_TOKENS, _SIGNALS = ("input_ids", "inputs_embeds", "hidden_states"), ("pixel_values", "input_features")


class Gating(NamedTuple):
    """Part of a pass's state."""

    sequences: Sequences
    task_ids: Tensor | None = None
    kept: Tensor | None = None  # [B, layers, rows, cols], from the cache
    made: dict[int, Tensor] | None = None  # by layer: the gates for the cache, as the layers make them
    inserted: int = 0  # vectors of a prompt, before each first token


class KeptGates(DynamicLayer):
    """One more layer of the cross-attention cache, whose keys are the gates.

    The cache thereby reorders, repeats, selects and copies them with its rows.
    """

    def __init__(self, gates: Tensor) -> None:
        super().__init__()
        self.update(gates, gates)

    def reset(self) -> None:
        self.keys, self.values, self.is_initialized = None, None, False


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def _kept_gates(cache: Any) -> Tensor | None:
    """None where the call starts from nothing. A static cache's length is a tensor, read only at the start."""
    if cache is None:
        return None
    layers = cache.cross_attention_cache.layers if hasattr(cache, "cross_attention_cache") else []
    gates = layers[-1].keys if layers and isinstance(layers[-1], KeptGates) else None
    length = cache.get_seq_length()
    if gates is not None and isinstance(length, Tensor):
        return gates
    if length > 0 and gates is None:
        raise RuntimeError(
            f"the cache holds {int(length)} tokens but not HyperGrid's gates for them; go on from an "
            "EncoderDecoderCache that forward filled and that was not rebuilt since, as Whisper's generate does, or "
            "gate by task with HyperGrid(tasks=...)"
        )
    return gates if length > 0 else None


def _checked_ids(task_ids: Any, tasks: int) -> Tensor:
    if task_ids is None:
        raise ValueError(
            f"this model gates by task, so the call needs {TASK_IDS}, one for each sequence; "
            "a Trainer passes them on only with remove_unused_columns=False, and generate leaves them out of the "
            "passes for guidance_scale and for Whisper's language detection"
        )
    check_tensor(TASK_IDS, task_ids, None, (torch.int64, torch.int32))
    check_shape(TASK_IDS, task_ids, "sequences", None)
    valid, rule = (task_ids >= 0) & (task_ids < tasks), f"with tasks={tasks}, an id runs from 0 to {tasks - 1}"
    check_each(TASK_IDS, task_ids, valid, rule)
    return task_ids


def refuse_needless_ids(grid: HyperGrid | None, arguments: dict[str, Any]) -> None:
    if (grid is None or grid.tasks is None) and arguments.get(TASK_IDS) is not None:
        raise ValueError(f"{TASK_IDS} is given, but the model was not adapted with HyperGrid(tasks=...)")


def tokens_shape(arguments: dict[str, Any], masked: bool = False) -> tuple[int, int]:
    """B and S of a stack's call. Images and sound count as one token, or with `masked` as their mask says."""
    mask = arguments.get("attention_mask") if masked else None
    name = next((name for name in (*_TOKENS, *_SIGNALS) if arguments.get(name) is not None), None)
    if name is None:
        raise ValueError(f"the call has none of {', '.join((*_TOKENS, *_SIGNALS))}")
    batch, length = arguments[name].shape[:2]
    if name in _SIGNALS:
        length = 1 if mask is None else mask.shape[-1]
    return batch, length


def _of_flattened(grid: HyperGrid, offsets: Tensor, arguments: dict[str, Any]) -> Gating:
    ids = None if grid.tasks is None else _checked_ids(arguments.get(TASK_IDS), grid.tasks)
    if ids is not None and len(ids) == (batch := tokens_shape(arguments)[0]):
        return Gating(Sequences(), ids)
    if ids is not None and len(ids) != len(offsets) - 1:
        raise ValueError(f"{TASK_IDS} has {len(ids)} entries, for {len(offsets) - 1} sequences in {batch} rows")
    return Gating(Sequences(offsets[:-1].long(), offsets), ids)


def begin(
    grid: HyperGrid, causal: bool, masked: bool, inserted: int, arguments: dict[str, Any], flattened: Tensor | None
) -> Gating:
    """From the arguments of a stack's call, by name. `inserted` counts a prompt's vectors before the first token."""
    if flattened is not None:
        return _of_flattened(grid, flattened, arguments)
    mask, (batch, length) = arguments.get("attention_mask") if masked else None, tokens_shape(arguments, masked)
    if grid.tasks is not None:
        ids = _checked_ids(arguments.get(TASK_IDS), grid.tasks)
        packs = causal and not arguments.get("use_cache") and cache_in(arguments) is None  # as transformers' masks do
        positions = arguments.get("position_ids") if packs else None
        return Gating(sequences.of_tasks(mask, positions, batch, length, len(ids)), ids)
    cache: Any = cache_in(arguments) if causal else None
    kept = _kept_gates(cache)
    past = None if kept is None else cache.get_seq_length()
    found = sequences.of_first_tokens(mask, batch, length, causal, past)
    if inserted:
        rows = torch.arange(batch, device=next(t.device for t in arguments.values() if isinstance(t, Tensor))) * length
        found = found._replace(first=(rows if found.first is None else found.first) + inserted)
    return Gating(
        found, kept=kept, made={} if causal and (kept is None or mask is not None) else None, inserted=inserted
    )


def keep(gating: Gating, arguments: dict[str, Any], output: Any) -> None:
    """At the end of a decoder's pass."""
    values = output.values() if isinstance(output, dict) else output
    caches = [cache for cache in (cache_in(arguments), *values) if isinstance(cache, Cache)]
    if gating.made and caches and hasattr(caches[0], "cross_attention_cache"):
        layers, first = caches[0].cross_attention_cache.layers, next(iter(gating.made.values()))
        if layers and isinstance(layers[-1], KeptGates):
            layers.pop()
        gates = [gating.made.get(index, first).to(first.device) for index in range(max(gating.made) + 1)]
        layers.append(KeptGates(torch.stack(gates, dim=1)))


class GateSlot(NamedTuple):
    """The gated matrix holds this as `gate_slot`."""

    layer: int
    inputs: tuple[str, ...]  # from the layer, as is the next
    activation: str

    def activations(self, layer: Any, x: Tensor) -> Tensor:
        first, *others = (layer.get_submodule(path) for path in self.inputs)
        h = operator.attrgetter(self.activation)(layer)(first(x))
        return h * others[0](x) if others else h


def gate_of(network: Any, slot: GateSlot, gating: Gating, layer: Any, x: Tensor, h: Tensor) -> Tensor:
    """[N, rows, cols], for an FFN whose input is x and whose activations are h."""
    if gating.task_ids is not None:
        return network(gating.task_ids.to(h.device), lambda x0: slot.activations(layer, x0[None].to(x.dtype))[0])
    found, kept = gating.sequences, None if gating.kept is None else gating.kept[:, slot.layer].to(h.device)
    if kept is not None and found.begun is None:
        return kept
    gate = network(found.at_first(x), found.at_first(h) if network.reads_activations else None)
    if kept is not None and found.begun is not None:
        by_row = gate.unflatten(0, (len(kept), -1))
        gate = torch.where(found.begun.to(h.device)[:, None, None, None], kept[:, None], by_row).flatten(0, 1)
    if gating.made is not None:
        gating.made[slot.layer] = gate if found.last is None else gate[found.last.to(h.device)]
    return gate
