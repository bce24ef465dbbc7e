"""Planning a layer once, for its modules and parameters as they are and for one setting of a call."""

import functools
import inspect
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peft_kernels.backends import choice, trust, tuning
from peft_kernels.models.fused_layer import parity
from peft_kernels.models.fused_layer.parts import Parts, parts_of
from peft_kernels.models.fused_layer.reading import Entry, Reader, Unfused, check_nothing_is_passed_over
from peft_kernels.models.layers import blocks
from peft_kernels.models.layers.dequantise import four_bit_of, in_usual_layout
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.patch_set import Override
from peft_kernels.models.patch.snapshot import Snapshot
from peft_kernels.models.spec import user_code
from peft_kernels.models.spec.families import SubLayer
from peft_kernels.ops.add_norm.call import MAX_WIDTH as WIDEST_NORM
from peft_kernels.ops.blocks.plan import ABSENT, BESIDE_FFN, AfterAttention, BeforeAttention, Gathered, Linears, Weights
from peft_kernels.ops.gathered_low_rank import api as gathered_api
from peft_kernels.ops.lora_linear.api import route_key
from peft_kernels.ops.low_rank.api import kernel_limit

NARROW_RANK = 64  # above it, a GPU's kernels leave matmuls to cuBLAS, which needs operands of one dtype


class Setting(NamedTuple):
    """Of a call, as far as a plan depends on it."""

    backend: str
    device: torch.device
    residual: torch.dtype
    autocast: torch.dtype | None
    mixed: tuple[str, ...] | None  # the adapters of a mixed batch
    few_rows: bool  # which a tuned route goes by
    inference_mode: bool  # which a `Signature` goes by


@functools.lru_cache(maxsize=256)
def _interned(plan: Any) -> Any:
    """Layers that are alike share one, so that finding its trace compares no fields."""
    return plan


class Block:
    """A plan, and where its tensors are found."""

    def __init__(self, plan: Any, reader: Reader, setting: Setting) -> None:
        self.plan, self.entries, self.mixed = _interned(plan), reader.entries, reader.mixed
        self.holders, self.names = [entry.holder for entry in self.entries], [entry.name for entry in self.entries]
        self.quantised, self.unpacks, tensors = reader.quantised, setting.backend == "cpu", self.parameters()
        own = [(place, self.entries[place], tensor) for place, tensor in enumerate(tensors)]
        for place, entry, tensor in own:
            (self._check_4bit if place in self.quantised else _check)(entry, tensor, setting)
        self.casts = [place for place, entry, tensor in own if _is_cast(entry, tensor, setting)]
        self.trains_base = any(t.requires_grad and entry.kind not in ("lora", "adapter") for _, entry, t in own)

    def _check_4bit(self, entry: Entry, weight: Any, setting: Setting) -> None:
        state, dtype = getattr(weight, "quant_state", None), setting.autocast or setting.residual
        layer: Any = next(layer for layer in self.quantised.values() if layer.weight is weight)
        usual = state is not None and tuple(state.shape) == entry.shape and weight.device == setting.device
        if not (usual and layer.compute_type_is_set and layer.compute_dtype == dtype):
            raise Unfused(f"a 4-bit layer is not quantised yet, or does not compute in {dtype}")
        if self.unpacks and four_bit_of(layer) is None:
            raise Unfused("a 4-bit layer's codes or scales are sharded, or have an unknown form")

    def parameters(self) -> list[Any]:
        return list(map(dict.get, self.holders, self.names))

    def weights(self, tensors: list[Any], adapter: Any, x: Tensor) -> Weights | None:
        """None where the rows' adapters need their modules."""
        dtype, quantised = self.plan.dtype, {}
        for place in self.casts:
            tensors[place] = tensors[place].to(dtype)
        for place, linear in self.quantised.items():
            weight, tensors[place] = tensors[place], None
            size, source = (0, four_bit_of) if self.unpacks else (weight.quant_state.shape.numel(), _dequantised)
            quantised[place] = size, functools.partial(source, linear)
        if not self.mixed:
            return Weights((*tensors, None), quantised)
        banks = adapter.kept((self, x.shape), functools.partial(self._banks, adapter, x))
        return banks and Weights((*tensors, *banks[0], None), quantised, banks[1])

    def _banks(self, batch: Any, x: Tensor) -> tuple[list[Any], tuple[Gathered, ...]] | None:
        if current().packed is not None:  # the kernels take rows of one length
            return None
        tensors, gathered = list[Any](), []
        for place, named in self.mixed.items():
            if (bank := batch.bank(named, self.plan.dtype)) is None:
                continue
            if bank.drops:
                return None
            sides = [bank.down.new_empty(*x.shape[:2], side.shape[1]) for side in (bank.down, bank.up)]
            residual = sides[1] if place != BESIDE_FFN or self.plan.pre_norm else x
            call, backend = gathered_api.checked(sides[0], bank, batch.ids(len(x), x.device), residual, None)
            if backend == "reference":
                return None
            gathered.append(Gathered(place, len(self.entries) + len(tensors), call.hidden_width, backend))
            tensors += *call[1:5], call.ids, call.table
        return tensors, tuple(gathered)


def _dequantised(linear: Any, buffer: Tensor) -> Tensor:
    weight = in_usual_layout(linear)
    state, dequantise = weight.quant_state, sys.modules["bitsandbytes.functional"].dequantize_4bit
    if state.dtype != buffer.dtype or buffer.is_cpu:  # bitsandbytes fills no buffer on a CPU
        return dequantise(weight.data.view(-1, 1), state).to(buffer.dtype)
    return dequantise(weight.data.view(-1, 1), state, out=buffer)


def _check(entry: Entry, tensor: Tensor, setting: Setting) -> None:
    if type(tensor) not in (nn.Parameter, Tensor) or tensor.device != setting.device or not tensor.is_contiguous():
        raise Unfused(f"a parameter is a {type(tensor).__name__} on {tensor.device}, or is not dense")
    dtype = setting.autocast or setting.residual
    stays_wide = entry.kind in ("lora", "adapter") and tensor.dtype == torch.float32
    converted = tensor.dtype in choice.KERNEL_DTYPES and setting.autocast
    if entry.kind == "norm" and setting.residual != torch.float32:  # a wider one could widen the residual stream
        converted = None
    if tensor.shape != entry.shape or not (tensor.dtype == dtype or stays_wide or converted):
        raise Unfused(f"a parameter of shape {list(tensor.shape)} is in {tensor.dtype}, and the input in {dtype}")


def _is_cast(entry: Entry, tensor: Tensor, setting: Setting) -> bool:
    """Before the block. That casts a frozen weight itself, so that backward keeps no copy."""
    if tensor.dtype == (setting.autocast or setting.residual) or entry.kind in ("weight", "norm"):
        return False
    by_cublas = setting.backend == "triton" and entry.rank > NARROW_RANK and (setting.autocast or entry.kind != "lora")
    return bool(entry.kind == "bias" or by_cublas or tensor.dtype != torch.float32)


class Plan(NamedTuple):
    attention: Any  # the module
    call: parity.AttentionCall
    before: Block
    after: Block
    seeds: tuple[int, int]  # of each block
    width: int
    backend: str


def _linears(reader: Reader, modules: Sequence[nn.Module], width: int, setting: Setting) -> Linears:
    members = tuple(reader.linear(module, width) for module in modules)
    downs = [reader.entries[linear.down] for linear in members if linear.down != ABSENT]
    ranks, route = tuple(entry.shape[0] for entry in downs), "vendor"
    if len({entry.holder[entry.name].dtype for entry in downs}) > 1:
        raise Unfused("the LoRAs of one input differ in dtype")
    if ranks and (limit := kernel_limit(max(ranks), max(width, *(linear.out for linear in members)))):
        raise Unfused(limit)
    for place in (place for linear in members if linear.down != ABSENT for place in (linear.down, linear.up)):
        reader.entries[place] = reader.entries[place]._replace(rank=max(ranks))
    if ranks and setting.backend == "triton" and not reader.quantised:
        rows = torch.empty(1 if setting.few_rows else 1 << 20, 0, dtype=reader.dtype)
        route = tuning.route(setting.device, route_key(rows, max(ranks))) or route
    return Linears.of(members, ranks, route)


def _before(parts: Parts, reader: Reader, width: int, size: int, setting: Setting) -> BeforeAttention:
    norm = reader.norm(parts.attention_norm, width) if parts.pre_norm else None
    qkv = _linears(reader, parts.qkv, width, setting)
    return BeforeAttention(reader.dtype, norm, qkv, size, reader.rotary(parts, size) if parts.pre_norm else None)


def _after(parts: Parts, reader: Reader, width: int, attended: int, setting: Setting) -> AfterAttention:
    if (activation := blocks.activation_of(parts.activation)) is None:
        raise Unfused(f"its {type(parts.activation).__name__} is no fused activation")
    output, first = _linears(reader, [parts.output], attended, setting), _linears(reader, parts.first, width, setting)
    last = _linears(reader, [parts.last], first.members[0].out, setting)
    if {output.members[0].out, last.members[0].out} != {width} or len({own.out for own in first.members}) > 1:
        raise Unfused("its matrices' sizes do not fit together")
    if parts.pre_norm:
        ends = parts.attention_end, parts.ffn_end
        output_norm, last_norm = (None if end is None else reader.norm(end, width) for end in ends)
        norm = reader.norm(parts.ffn_norm, width)
    else:
        output_norm, norm = None, reader.norm(parts.attention_norm, width, parts.attention_end)
        last_norm = reader.norm(parts.ffn_norm, width, parts.ffn_end)
    adapter = reader.parallel_adapter(parts.adapter_host, width)
    if adapter is not None and (limit := kernel_limit(reader.entries[adapter.down].shape[0], width)):
        raise Unfused(limit)
    return AfterAttention(
        reader.dtype, parts.pre_norm, output, output_norm, norm, first, activation, last, last_norm, adapter
    )


def _check_dtypes(parts: Parts, setting: Setting) -> None:
    """The residual stream has to keep its dtype through the layer's own code."""
    widens = setting.autocast and not parts.pre_norm and setting.device.type not in blocks.NORMS_KEEP_DTYPE
    if setting.residual != torch.float32 and (widens or setting.autocast not in (None, setting.residual)):
        raise Unfused(f"autocast turns its input of {setting.residual} into float32")


def _is_trusted(block: Block, setting: Setting, width: int, named: bool) -> bool:
    """On a GPU, a block's first use is checked as a whole, so the very kernels that it will launch are."""
    if setting.device.type not in trust.CHECKED_DEVICES:
        return True
    converted = *block.casts, *block.quantised
    dtypes = [block.plan.dtype if place in converted else t.dtype for place, t in enumerate(block.parameters())]
    described = tuple((entry.kind, entry.shape, dtype) for entry, dtype in zip(block.entries, dtypes, strict=True))
    variant = trust.variant(plan=block.plan, tensors=described, width=width)
    kernel = "a fused layer", setting.backend, setting.device, setting.residual
    return choice.is_trusted(*kernel, named, "the layer's modules one by one", variant)


def _is_replaced_method(module: nn.Module, name: str) -> bool:
    """A `forward` is looked at elsewhere, since accelerate sets one."""
    ours = type(vars(module)[name]) is Override
    return not ours and name not in ("forward", "to", "cuda") and inspect.isfunction(getattr(type(module), name, None))


def plan_layer(
    layer: nn.Module, snapshot: Snapshot, sublayers: tuple[SubLayer, SubLayer], head_size: str | int, adapter: Any,
    setting: Setting,
) -> Plan:  # fmt: skip
    """Raises `Unfused`."""
    if found := user_code.fault_in(snapshot.modules):
        raise Unfused(f"a {type(found[0]).__name__} in it {found[1].partition(',')[0]}")
    if not user_code.is_library_code(type(layer)):
        raise Unfused("it has a forward of its own")
    for module in (layer, *snapshot.modules):
        if name := next(filter(functools.partial(_is_replaced_method, module), vars(module)), None):
            raise Unfused(f"the method {name} of a {type(module).__name__} in it was replaced")
    if torch_compat.checkpoint_wrappers(snapshot.modules):
        raise Unfused("a part of it is checkpointed on its own")
    if (parts := parts_of(layer, *sublayers)) is None or getattr(layer, "chunk_size_feed_forward", None):
        raise Unfused("it lacks a part that its family names, or chunk_size_feed_forward is set")
    size = head_size if isinstance(head_size, int) else operator.attrgetter(head_size)(parts.attention)
    width = getattr(parts.qkv[0], "in_features", 0)
    if not 0 < width <= WIDEST_NORM:
        raise Unfused(f"the kernels take layers up to {WIDEST_NORM} wide")
    first, second = (Reader(adapter, setting.autocast or setting.residual) for _ in range(2))
    before = _before(parts, first, width, size, setting)
    after = _after(parts, second, width, before.qkv.members[0].out, setting)
    check_nothing_is_passed_over(snapshot.modules, adapter, first.read | second.read)
    _check_dtypes(parts, setting)
    both = Block(before, first, setting), Block(after, second, setting)
    if isinstance(call := parity.attention_call(layer, parts, *sublayers, size), str):
        raise Unfused(call)
    if not all(_is_trusted(block, setting, width, choice.requested_backend() != "auto") for block in both):
        raise Unfused("a kernel failed its first check")
    return Plan(parts.attention, call, *both, (before.seeds, after.seeds), width, setting.backend)
