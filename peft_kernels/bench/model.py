"""A model's training step, forward and backward: fused beside plain peft."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from peft_kernels.bench import limits, peers, timing
from peft_kernels.check.subjects import Batch
from peft_kernels.models import fuse
from peft_kernels.models.runtime import can_fuse_loss


def _linear_flops(step: timing.Step) -> int:
    with FlopCounterMode(display=False) as counter:
        step()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))


def run(model: Any, batch: Batch, rounds: int, compiled: bool) -> dict[str, Any]:
    base = model.train().get_base_model()
    models = {
        peers.OURS: fuse(peers.twin(model), fused_loss=can_fuse_loss(base)),
        "peft": model,
    }
    if compiled:
        models["peft, compiled"] = torch.compile(peers.twin(model))
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def step_of(one: Any) -> timing.Step:
        return lambda: torch.autograd.grad(one(**batch).loss, leaves, allow_unused=True)

    steps, results = {name: step_of(one) for name, one in models.items()}, {}
    for name, seconds in timing.interleave(steps, base.device, rounds, timing.wall_seconds).items():
        with timing.saved_for_backward() as saved:
            models[name](**batch)
        results[name] = timing.quartiles(seconds) | {
            "saved_bytes": sum(size for address, size in saved.items() if address not in weights),
            "peak_bytes": timing.peak_bytes(steps[name], base.device),
        }
    fastest = min(result["ms"] for name, result in results.items() if name != peers.OURS)
    return {
        "contenders": results,
        "speedup": fastest / results[peers.OURS]["ms"],
        "limit_ms": 1e3 * _linear_flops(steps["peft"]) / limits.measure_ceilings(base.device, base.dtype).flops,
    }
