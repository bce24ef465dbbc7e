"""A model's training step, forward and backward: ours beside plain peft's."""

import copy
import functools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from peft_kernels import api
from peft_kernels.bench import limits, peers, timing
from peft_kernels.check import subjects
from peft_kernels.check.subjects import Batch
from peft_kernels.methods import Delta, LoRA
from peft_kernels.models.layers.attention import original_of
from peft_kernels.models.patch.state import records
from peft_kernels.models.runtime import can_fuse_loss
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.tuners.hypergrid import TASK_IDS
from peft_kernels.models.tuners.lora import LoraTuner

PEFT, COMPILED, GROUPED = "peft", "peft, compiled", "peft, grouped by length"


class _Contender(NamedTuple):
    model: Any
    batches: Sequence[Batch]

    def step(self, batch: Batch) -> timing.Step:
        leaves = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return lambda: torch.autograd.grad(self.model(**batch).loss, leaves, allow_unused=True)

    def memory(self, device: torch.device) -> dict[str, int]:
        """On its largest batch."""
        batch = max(self.batches, key=lambda batch: sum(tensor.numel() for tensor in batch.values()))
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        with timing.saved_for_backward() as saved:
            self.model(**batch)
        kept = sum(size for address, size in saved.items() if address not in weights)
        return {"saved_bytes": kept, "peak_bytes": timing.peak_bytes(self.step(batch), device)}


def _peer_of(adapted: Any) -> tuple[Any, str]:
    """peft's LoRA on the same base, and its description: the model's own LoRA, or else a usual one on q and v."""
    own, *others = adapted.adapter_record.methods
    same = isinstance(own, Delta) and own.form == "lora" and not others
    delta, spec = own if same else LoRA(16).deltas[0], ModelSpec(adapted)
    paths = [spec.paths[site.host] for site in LoraTuner().sites(spec, delta)]
    options = {"config": copy.deepcopy(adapted.config), "attn_implementation": original_of(adapted.config)}
    options |= {"dtype": adapted.dtype, "ignore_mismatched_sizes": True}  # its head and its new words are made anew
    base = type(adapted).from_pretrained(adapted.name_or_path, trust_remote_code=False, **options).to(adapted.device)
    model = subjects.with_peft(base, subjects.Tuning(rank=delta.rank, targets=paths, dropout=delta.dropout))
    return model, "the same LoRA" if same else "no such method, and runs LoRA of rank 16 on q and v"


def _linear_flops(step: timing.Step) -> int:
    with FlopCounterMode(display=False) as counter:
        step()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))


def _positions(batches: Sequence[Batch]) -> tuple[int, int]:
    """The real ones, and all. An image or a sound counts as one."""
    masks = [batch.get("attention_mask", torch.ones(1)) for batch in batches]
    return sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)


def _padding(batches: Sequence[Batch]) -> float:
    real, total = _positions(batches)
    return 1 - real / total


def run(model: Any, batches: Sequence[Batch], grouped: Sequence[Batch] | None, compiled: bool) -> dict[str, Any]:
    """`model` is peft's or an adapted one. Each batch is timed once; without `grouped`, all are the same."""
    base = subjects.base_of(model.train())
    (peer, described), ours = (_peer_of(model), model) if records(model) else ((model, None), peers.twin(model))
    plain, by_length = (
        [{k: t for k, t in b.items() if k != TASK_IDS} for b in own or ()] for own in (batches, grouped)
    )
    contenders = {
        peers.OURS: _Contender(api.fuse(ours, fused_loss=can_fuse_loss(base)), batches),
        PEFT: _Contender(peer.train(), plain),
    }
    if compiled:
        contenders[COMPILED] = _Contender(torch.compile(peers.twin(peer), dynamic=bool(grouped) or None), plain)
    if grouped:
        contenders[GROUPED] = _Contender(peer, by_length)

    race = functools.partial(timing.interleave, device=base.device, rounds=1, measure=timing.wall_seconds)
    rounds = [race({name: one.step(one.batches[i]) for name, one in contenders.items()}) for i in range(len(batches))]
    results: dict[str, dict[str, float]] = {}
    for name, contender in contenders.items():
        seconds = [times[name][0] for times in rounds]
        mean = {"ms": 1e3 * statistics.mean(seconds)} if grouped else {}  # batches differ, and every one counts
        results[name] = timing.quartiles(seconds) | mean | contender.memory(base.device)

    ms = {name: result["ms"] for name, result in results.items()}
    flops = (
        _linear_flops(contenders[PEFT].step(plain[0])) / _positions(plain[:1])[1] * _positions(plain)[0] / len(plain)
    )
    report = {
        "contenders": results,
        "peer": described,
        "speedup": min(ms[name] for name in (PEFT, COMPILED) if name in ms) / ms[peers.OURS],
        "padding": _padding(batches),
        "limit_ms": 1e3 * flops / limits.measure_ceilings(base.device, base.dtype).flops,
    }
    if grouped:
        report |= {"speedup_over_grouped": ms[GROUPED] / ms[peers.OURS], "grouped_padding": _padding(grouped)}
    return report
