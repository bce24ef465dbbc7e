"""A whole training step on a device, beside peft and Liger-Kernel: its error, time, memory and profile."""

import contextlib
import copy
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from peft_kernels.backends.choice import FallbackWarning, use_backend
from peft_kernels.bench import gpu_cases, limits, step_cases, timing
from peft_kernels.bench.gpu_cases import Batch, GpuStep
from peft_kernels.check.compare import GRADIENT_FACTOR, OUTPUT_FACTOR
from peft_kernels.check.model import in_plain_layers
from peft_kernels.models import explain
from peft_kernels.models.batch.survey import STACKS
from peft_kernels.models.layers.attention import SDPA_ON_GPU

BATCHES, PROFILE_TOP = 6, 12
ERROR_TOKENS = 2048  # the most positions of the batch on which the error is taken, for plain float32 to fit


def trainable(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def training(model: Any, batches: list[Batch], autocast: torch.dtype | None) -> timing.Step:
    """Forward, backward and AdamW, on each batch in turn."""
    optimizer, turns = torch.optim.AdamW(trainable(model), lr=1e-5, fused=True), itertools.cycle(batches)

    def step() -> None:
        batch = next(turns)
        with torch.autocast(batch["input_ids"].device.type, autocast, enabled=autocast is not None):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@contextlib.contextmanager
def without_fallback(model: Any) -> Iterator[None]:
    """Raises if a part of the model runs anything but our kernels, or the SDPA that `fuse` keeps on a GPU."""
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield
    for layer in explain(model).layers:
        if layer.backend not in ("cpu", "triton", "torch") and layer.reason != SDPA_ON_GPU:
            raise RuntimeError(f"{layer.path} falls back to {layer.backend}: {layer.reason}")


def _loss_and_gradient(model: Any, batch: Batch, autocast: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Without dropout, whose masks differ. The outermost model alone trains, so that its loss is fused."""
    model.eval()
    for module in model.modules():
        module.training = STACKS.get(module) is not None
    with torch.autocast(batch["input_ids"].device.type, autocast, enabled=autocast is not None):
        loss = model(**batch).loss
    grads = torch.autograd.grad(loss, trainable(model), materialize_grads=True)
    model.train()
    return loss.detach().double(), torch.cat([grad.flatten() for grad in grads]).double()


def errors(model: Any, batch: Batch, autocast: torch.dtype | None) -> dict[str, Any]:
    """Ours and plain PyTorch's, against plain PyTorch in float32, in the norm of all gradients together.

    Plain PyTorch is peft for a fused model. For an adapted one it is the reference, with its padding and its own norms.
    """
    rows = max(ERROR_TOKENS // batch["input_ids"].shape[1], 1)
    batch = {name: tensor[:rows] for name, tensor in batch.items()}
    with without_fallback(model):
        found = {"ours": _loss_and_gradient(model, batch, autocast)}
    plain = in_plain_layers(copy.deepcopy(model))
    with use_backend("reference"):
        found["plain"] = _loss_and_gradient(plain, batch, autocast)
        loss, gradient = _loss_and_gradient(plain.float(), batch, None)
    report: dict[str, Any] = {
        "loss_error": {name: ((own - loss).abs() / loss).item() for name, (own, _) in found.items()},
        "gradient_error": {
            name: ((own - gradient).norm() / gradient.norm()).item() for name, (_, own) in found.items()
        },
    }
    rounding = torch.finfo(autocast or model.dtype).eps  # a loss is one number, so plain PyTorch can be lucky in it
    loss_passes = report["loss_error"]["ours"] <= OUTPUT_FACTOR * max(report["loss_error"]["plain"], rounding)
    gradient_passes = report["gradient_error"]["ours"] <= GRADIENT_FACTOR * report["gradient_error"]["plain"]
    return {"loss": loss.item(), **report, "passed": loss_passes and gradient_passes}


def _profile(step: Callable[[], object], device: torch.device) -> dict[str, Any]:
    """The kernels' own time on a GPU, and the operators' on a CPU; the mean over all batches."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as recorded:
        timing.wall_seconds(step, device, BATCHES)
    found = [
        (event.key[:100], (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3, event.count)
        for event in recorded.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    found.sort(key=lambda row: -row[1])
    return {
        "device_ms": sum(ms for _, ms, _ in found) / BATCHES,
        "launches": sum(count for *_, count in found) / BATCHES,
        "top": [[name, round(ms / BATCHES, 3), round(count / BATCHES)] for name, ms, count in found[:PROFILE_TOP]],
    }


def _waits(step: Callable[[], object]) -> int:
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


def first_step(model: Any, batch: Batch, autocast: torch.dtype | None) -> float:
    """Its seconds, most of which go to compiling. Two rows take the same kernels as all."""
    step = training(model, [{name: tensor[:2] for name, tensor in batch.items()}], autocast)
    with without_fallback(model):
        return timing.wall_seconds(step, batch["input_ids"].device)


def run(case: GpuStep, device: torch.device, dtype: torch.dtype, rounds: int) -> dict[str, Any]:
    """A time is the mean over the batches, and the median of that over the rounds, in which the contenders take turns.

    The speed-up is over the faster peer.
    """
    found = gpu_cases.examples(case, BATCHES)
    batches, steps, results = gpu_cases.batches(found, BATCHES, device), {}, {}
    contenders, absent = gpu_cases.contenders(case, device.type == "cuda")
    for name, prepare in contenders.items():
        model = prepare(case, gpu_cases.base_of(case, device, dtype))
        steps[name] = step = training(model, batches, dtype if case.autocast else None)
        results[name] = {"peak_bytes": max(timing.peak_bytes(step, device) for _ in batches)}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(rounds), steps.items()):
        seconds[name].append(timing.wall_seconds(step, device, BATCHES))
    report: dict[str, Any] = {
        name: results[name] | timing.quartiles(seconds[name]) | _profile(step, device) for name, step in steps.items()
    }
    for name, step in steps.items() if device.type == "cuda" else ():
        report[name]["waits"] = _waits(step)
    flops = step_cases.necessary_flops(case, gpu_cases.config_of(case), found) / BATCHES
    peer = min(report.keys() - {gpu_cases.OURS}, key=lambda name: report[name]["ms"])
    return {
        "speedup": report[peer]["ms"] / report[gpu_cases.OURS]["ms"],
        "peer": peer,
        "absent": absent,
        "target": case.target,
        "limit_ms": 1e3 * flops / limits.measure_ceilings(device, dtype).flops,
        "padding": 1 - statistics.mean(batch["attention_mask"].float().mean().item() for batch in batches),
        "contenders": report,
    }
