"""HyperGrid: what a pass knows of its sequences, each layer's gate, and a decoder's gates in its cache."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from peft_kernels import ops
from peft_kernels.methods import HyperGrid, Primitive
from peft_kernels.models.adapters.registry import chosen, running
from peft_kernels.models.batch import sequences
from peft_kernels.models.batch.by_module import packing_in
from peft_kernels.models.batch.sequences import Sequences, cache_in, tokens_shape
from peft_kernels.models.batch.shared_packing import SharedPacking
from peft_kernels.models.layers import linear
from peft_kernels.models.patch import patch_set
from peft_kernels.models.patch.context import TASK_IDS, ForwardContext, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import LAYER, STACK, STATE
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import shape_of
from peft_kernels.models.spec.weight_readers import is_read_directly
from peft_kernels.models.tuners.base import Site, Tuner, places
from peft_kernels.models.tuners.bottleneck import note_input
from peft_kernels.nn import HyperGate
from peft_kernels.ops.arguments import check_each, check_shape, check_tensor


class Gating(NamedTuple):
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


def _kept_gates(cache: Cache | None) -> Tensor | None:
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


def _checked_ids(task_ids: Tensor | None, tasks: int) -> Tensor:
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


def _of_flattened(grid: HyperGrid, offsets: Tensor, arguments: Arguments) -> Gating:
    ids = None if grid.tasks is None else _checked_ids(arguments.get(TASK_IDS), grid.tasks)
    if ids is not None and len(ids) == (batch := tokens_shape(arguments)[0]):
        return Gating(Sequences(), ids)
    if ids is not None and len(ids) != len(offsets) - 1:
        raise ValueError(f"{TASK_IDS} has {len(ids)} entries, for {len(offsets) - 1} sequences in {batch} rows")
    return Gating(Sequences(offsets[:-1].long(), offsets), ids)


def _gating(grid: HyperGrid, stack: Any, arguments: Arguments, flattened: Tensor | None) -> Gating:
    causal, masked, inserted = STACK[stack].causal, STACK[stack].entry.masked, STACK[stack].inserted
    if flattened is not None:
        return _of_flattened(grid, flattened, arguments)
    mask, (batch, length) = arguments.get("attention_mask") if masked else None, tokens_shape(arguments, masked)
    if grid.tasks is not None:
        ids = _checked_ids(arguments.get(TASK_IDS), grid.tasks)
        checkpoints = stack.training and getattr(stack, "gradient_checkpointing", False)
        wanted = arguments.get("use_cache")
        caches = causal and (
            getattr(getattr(stack, "config", None), "use_cache", False) and not checkpoints
            if wanted is None
            else wanted
        )
        packs = causal and not caches and cache_in(arguments) is None  # as transformers' masks do
        positions = arguments.get("position_ids") if packs else None
        return Gating(sequences.of_tasks(mask, positions, batch, length, ids.shape[0]), ids)  # len fixes a trace
    cache: Cache = cache_in(arguments) if causal else None
    kept = _kept_gates(cache)
    past = None if kept is None else cache.get_seq_length()
    found = sequences.of_first_tokens(mask, batch, length, causal, past)
    if inserted:
        rows = torch.arange(batch, device=next(t.device for t in arguments.values() if isinstance(t, Tensor))) * length
        found = found._replace(first=(rows if found.first is None else found.first) + inserted)
    made: dict[int, Tensor] | None = {} if causal and (kept is None or mask is not None) else None
    return Gating(found, kept=kept, made=made, inserted=inserted)


def _begin(gated: bool, stack: nn.Module, own: ForwardContext, arguments: Arguments) -> ForwardContext:
    grid = STATE[stack].registry.records[active := STATE[stack].registry.active].grid
    arguments = {TASK_IDS: own.task_ids} | arguments
    if (grid is None or grid.tasks is None) and arguments.get(TASK_IDS) is not None:
        raise ValueError(f"{TASK_IDS} is given, but the model was not adapted with HyperGrid(tasks=...)")
    if grid is None or not gated or own.adapter != active:
        return own
    return own._replace(gating=_gating(grid, stack, arguments, own.flattened))


def _keep_gates(stack: nn.Module, args: object, arguments: Arguments, output: Any) -> None:
    """At the end of a decoder's pass."""
    gating = current().gating
    values = output.values() if isinstance(output, dict) else output
    caches = [cache for cache in (cache_in(arguments), *values) if isinstance(cache, Cache)]
    if gating and gating.made and caches and hasattr(caches[0], "cross_attention_cache"):
        layers, first = caches[0].cross_attention_cache.layers, next(iter(gating.made.values()))
        if layers and isinstance(layers[-1], KeptGates):
            layers.pop()
        gates = [gating.made.get(index, first).to(first.device) for index in range(max(gating.made) + 1)]
        layers.append(KeptGates(torch.stack(gates, dim=1)))


class GatedFFN(NamedTuple):
    layer: int  # among those that are gated
    inputs: tuple[str, ...]  # from the layer, as is the next
    activation: str
    half: int | None  # the activated one, where one matrix makes both

    def activations(self, layer: nn.Module, x: Tensor) -> Tensor:
        results = [layer.get_submodule(path)(x) for path in self.inputs]
        first, *others = results if self.half is None else results[0].chunk(2, -1)[:: 1 - 2 * self.half]
        h = operator.attrgetter(self.activation)(layer)(first)
        return h * others[0] if others else h


def _gate(network: HyperGate, slot: GatedFFN, gating: Gating, layer: nn.Module, x: Tensor, h: Tensor) -> Tensor:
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


def _gated_matmul(ffn: GatedFFN, matrix: nn.Module, h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    own, network = current(), chosen(matrix, "hypergrid")
    if network is None:
        return None
    if (gating := own.gating) is None or (call := own.call) is None or (x := call.ffn_input) is None:
        raise RuntimeError("a layer with HyperGrid was called on its own; the whole model finds its sequences")
    if rows := packing_in(own) if own.packed is None else own.packed["self"].queries:
        starts = rows.offsets(h.device)  # the sequences are the packed ones
        gating = gating._replace(sequences=Sequences(starts[:-1].long() + gating.inserted, starts))
        if isinstance(rows, SharedPacking) and gating.task_ids is not None:
            gating = gating._replace(task_ids=rows.by_sequence(gating.task_ids))
    residual, gate = call.residual, _gate(network, ffn, gating, call.layer, x, h)
    call.ffn_input, call.residual = x, residual  # a learned x0 has been through the FFN's first matrix since
    offsets = None if gating.sequences.offsets is None else gating.sequences.offsets.to(h.device)
    return ops.hypergrid_linear(h, weight, bias, gate, cu_seqlens=offsets, backend=own.backend)


class HyperGridTuner(Tuner[HyperGrid]):
    method = HyperGrid

    def check(self, spec: ModelSpec, method: HyperGrid, others: Sequence[Primitive]) -> None:
        for other in (other for other in others if isinstance(other, HyperGrid)):  # a pass finds its gates one way
            raise ValueError(f"{method} and {other} both want the FFN's second matrix")
        if not all(getattr(stack.entry, "keeps_tokens", True) for stack in spec.stacks):
            raise ValueError(
                f"{method} gates each sequence, but the layers of {type(spec.model).__name__} reshape them"
            )
        if getattr(spec.model.config, "chunk_size_feed_forward", 0):
            raise ValueError("chunk_size_feed_forward is set, and a chunk does not hold its first token; set it to 0")
        if method.tasks is None and spec.stacks[0].is_causal:
            raise ValueError(
                "the first position of a decoder-only model sees one token, often the same for every task; "
                "use HyperGrid(tasks=N), and pass task_ids to forward and generate"
            )

    def sites(self, spec: ModelSpec, method: HyperGrid) -> Iterator[Site]:
        options = {name: getattr(method, name) for name in ("variant", "rows", "cols", "tasks", "literal")}
        unordered = spec.unordered
        for place in places(spec, method, "ffn"):
            if place.sublayer.output is None or not unordered.isdisjoint(place.matrices):
                what = "is a mixture of experts" if place.sublayer.output is None else "does not keep its rows apart"
                raise ValueError(f"{method} gates each row's FFN, but that of {spec.paths[place.layer]} {what}")
            if method.tasks is not None and place.sublayer.activation is None:
                raise ValueError(
                    f"{method} needs the FFN's activation, which was not found in {spec.paths[place.layer]}"
                )
            read = spec.is_discovered and is_read_directly(place.layer, place.sublayer.output)
            if not linear.is_plain(matrix := place.at(place.sublayer.output)) or read:
                raise ValueError(f"{method} needs a plain linear layer, but {spec.paths[matrix]} is a {type(matrix)}")
            yield Site(matrix, "hypergrid", partial(HyperGate, *shape_of(matrix), **options), (place,))

    def patch(self, spec: ModelSpec) -> None:
        for stack in spec.stacks:
            gated = [
                p for p in stack.places if p.sublayer.output and any(running(p.at(p.sublayer.output), "hypergrid"))
            ]
            STACK[stack.module].steps.append(partial(_begin, bool(gated)))
            if gated and stack.is_causal:
                patch_set.post_hook(stack.module, _keep_gates, with_kwargs=True)
            for index, place in enumerate(gated):
                linear.adapt_layer(matrix := place.at(place.sublayer.output))
                half = getattr(place.sublayer, "activated_half", None)
                ffn = GatedFFN(index, tuple(place.inputs), str(place.sublayer.activation), half)
                linear.MATMUL[matrix] = partial(_gated_matmul, ffn)
                patch_set.pre_hook(place.at(place.inputs[0]), note_input)
                LAYER[place.layer].needs_call = True
