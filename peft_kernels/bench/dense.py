"""A language model's step with no padding and no dropout, where nothing can be skipped, beside the limit and peft."""

import importlib
import statistics
from typing import Any

import torch

from peft_kernels import api
from peft_kernels.bench import gpu_cases, limits, peers, step_cases, timing
from peft_kernels.bench.gpu_cases import GpuStep
from peft_kernels.ops import products

CPU, BATCH, RANK, TARGET = torch.device("cpu"), (4, 128), 16, 0.75  # of the limit


def dtypes() -> list[torch.dtype]:
    """bfloat16 too, where the processor has instructions for it."""
    return [torch.float32, *[torch.bfloat16] * (not products.cpu_lacks(torch.bfloat16))]


def case(layers: int | None = None) -> GpuStep:
    """Of SmolLM2-135M's shape."""
    return GpuStep("dense", "Llama 135M", "full", BATCH[0], "lora on all", TARGET, layers=layers)


def with_lora(base: Any) -> Any:
    """The adapters are float32, as peft makes them."""
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(base, config)


def step_of(model: Any, ids: torch.Tensor) -> timing.Step:
    """Forward and backward."""
    leaves = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    return lambda: torch.autograd.grad(model(input_ids=ids, labels=ids).loss, leaves)


def steps(step: GpuStep, dtype: torch.dtype, ids: torch.Tensor) -> dict[str, timing.Step]:
    base = gpu_cases.base_of(step, CPU, dtype)
    ours, theirs = (with_lora(peers.twin(base)) for _ in range(2))
    return {peers.OURS: step_of(api.fuse(ours, fused_loss=True), ids), "peft": step_of(theirs, ids)}


def run(step: GpuStep, dtype: torch.dtype, rounds: int) -> dict[str, Any]:
    config = gpu_cases.config_of(step)
    ids = torch.randint(3, config.vocab_size, BATCH, generator=torch.Generator().manual_seed(0))
    own, rates = steps(step, dtype, ids), list[float]()
    seconds: dict[str, list[float]] = {name: [] for name in own}
    for _ in range(rounds):
        for name, found in timing.interleave(own, CPU, 1).items():
            seconds[name] += found
        rates.append(limits.measure_ceilings(CPU, dtype).flops)
    results = {name: timing.quartiles(found) for name, found in seconds.items()}
    limit = 1e3 * step_cases.necessary_flops(step, config, [(row, row[1:]) for row in ids.tolist()]) / max(rates)
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "contenders": results,
        "flops": max(rates),
        "limit_ms": limit,
        "share_of_limit": limit / results[peers.OURS]["ms"],
        "share_at_median_rate": limit * max(rates) / statistics.median(rates) / results[peers.OURS]["ms"],
        "speedup": results["peft"]["ms"] / results[peers.OURS]["ms"],
        "target": TARGET,
    }
