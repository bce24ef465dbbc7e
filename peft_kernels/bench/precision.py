"""What half precision and 4-bit weights do to a CPU's speed and memory, beside the vendors and bitsandbytes."""

import copy
import functools
import importlib
import operator
import resource
import statistics
import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from peft_kernels import api
from peft_kernels.backends import native
from peft_kernels.bench import dense, gpu_cases, limits, peers, step_cases, timing
from peft_kernels.ops import products

CPU, HALF, ROWS, WIDTH, OUT = dense.CPU, torch.bfloat16, 512, 768, 3072
TARGETS = {"matmul": 1.5, "bfloat16": 1.3, "nf4": 0.85, "gigabytes": 9.0}
LLAMA_3_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "use_cache": False,
}  # fmt: skip
# For each of our instruction sets, what holds ATen, oneDNN and MKL to it. They read these as they load.
_VARIABLES = "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"
_CAPS = {
    "avx512_vnni": ("avx512", "AVX512_CORE_VNNI", "AVX512_E1"),
    "avx2_vnni": ("avx2", "AVX2_VNNI", "AVX2_E1"),
    "avx2": ("avx2", "AVX2", "AVX2"),
    "portable": ("default", "SSE41", "SSE4_2"),
}


def caps() -> dict[str, str]:
    """The environment in which the peers have the instructions that we have."""
    name = native.instruction_set()
    return {} if name == native.instruction_sets()[0] else dict(zip(_VARIABLES, _CAPS[name], strict=True))


def _summary(seconds: Mapping[str, list[float]]) -> dict[str, dict[str, float]]:
    return {name: timing.quartiles(found) for name, found in seconds.items()}


def _speedup(theirs: list[float], ours: list[float]) -> float:
    """Round by round, since a shared machine's speed can halve from one second to the next."""
    return statistics.median(map(operator.truediv, theirs, ours))


def matmul(rounds: int) -> dict[str, Any]:
    """Forward, and the input's gradient. Each vendor gets the weight in the layout that the layer has."""
    x, weight, d_y = torch.randn(ROWS, WIDTH), torch.randn(OUT, WIDTH), torch.randn(ROWS, OUT)

    def ours(dtype: torch.dtype) -> timing.Step:
        rows, w, grads, y, d_x = (t.to(dtype, copy=True) for t in (x, weight, d_y, d_y, x))
        calls = (rows, w, None, True, None, y), (grads, w, None, False, None, d_x)

        def both() -> None:
            for call in calls:
                native.run("product", (*call, False, dtype == HALF))

        return both

    def torchs(dtype: torch.dtype) -> timing.Step:
        rows, w, grads, y, d_x = (t.to(dtype, copy=True) for t in (x, weight, d_y, d_y, x))
        return lambda: (torch.mm(rows, w.T, out=y), torch.mm(grads, w, out=d_x))

    steps = {"ours, bfloat16": ours(HALF), "ours, float32": ours(torch.float32), "BLAS, float32": torchs(torch.float32)}
    if torch.backends.mkldnn.is_available():
        rows, w, grads, turned = (t.to_mkldnn() for t in (x, weight, d_y, weight.T.contiguous()))
        steps["oneDNN, float32"] = lambda: (nn.functional.linear(rows, w), nn.functional.linear(grads, turned))
    seconds = timing.interleave(steps, CPU, rounds)
    own, *in_float32 = seconds.values()
    seconds |= timing.interleave({"PyTorch, bfloat16": torchs(HALF)}, CPU, 1 if products.cpu_lacks(HALF) else rounds)
    speedup = min(_speedup(theirs, own) for theirs in in_float32)
    return {"contenders": _summary(seconds), "flops": 4 * ROWS * WIDTH * OUT, "speedup": speedup}


def in_4_bits(model: Any, dtype: torch.dtype) -> Any:
    """NF4 with double quantisation. Layers on the meta device get random weights, the same for each shape."""
    bnb = importlib.import_module("bitsandbytes")

    def quantised(weight: torch.Tensor) -> Any:
        layer = bnb.nn.Linear4bit(*reversed(weight.shape), False, dtype, quant_type="nf4", device="meta")
        layer.weight = bnb.nn.Params4bit(weight.detach(), requires_grad=False, quant_type="nf4").to(CPU)
        return layer

    @functools.cache
    def random(shape: torch.Size) -> Any:
        return quantised(torch.empty(shape, dtype=dtype).normal_(std=0.02))

    for name, module in list(model.model.named_modules()):
        if isinstance(module, nn.Linear):
            weight = module.weight
            model.model.set_submodule(
                name, copy.deepcopy(random(weight.shape)) if weight.is_meta else quantised(weight)
            )
    model.is_loaded_in_4bit = True  # peft goes by it
    return model


def steps(layers: int | None, rounds: int) -> dict[str, Any]:
    """The dense step. peft computes in float32 where the processor lacks bfloat16, since that is its faster way."""
    step = dense.case(layers)
    config, theirs = gpu_cases.config_of(step), torch.float32 if products.cpu_lacks(HALF) else HALF
    ids = torch.randint(3, config.vocab_size, dense.BATCH, generator=torch.Generator().manual_seed(0))

    def base(dtype: torch.dtype, four_bit: bool = False) -> Any:
        model = gpu_cases.base_of(step, CPU, dtype)
        return dense.with_lora(in_4_bits(model, dtype) if four_bit else model)

    ours = {"float32": base(torch.float32), "bfloat16": base(HALF), "NF4": base(HALF, True)}
    models = {f"{peers.OURS}, {name}": api.fuse(model, fused_loss=True) for name, model in ours.items()}
    models[f"peft with bitsandbytes, NF4 in {str(theirs).removeprefix('torch.')}"] = base(theirs, True)
    own, seconds = (
        {name: dense.step_of(model, ids) for name, model in models.items()},
        {name: list[float]() for name in models},
    )
    rates = dict.fromkeys((torch.float32, HALF), 0.0)
    for one in own.values():
        one()
    for _ in range(rounds):
        for name, one in own.items():
            seconds[name].append(timing.wall_seconds(one, CPU))
        rates = {dtype: max(rate, limits.measure_ceilings(CPU, dtype).flops) for dtype, rate in rates.items()}
    wide, half, four_bit, peer = seconds.values()
    flops = step_cases.necessary_flops(step, config, [(row, row[1:]) for row in ids.tolist()])
    return {
        "contenders": _summary(seconds),
        "limit_ms": [1e3 * flops / rate for rate in rates.values()],
        "bfloat16": _speedup(wide, half),
        "nf4": _speedup(half, four_bit),
        "over_peft": _speedup(peer, four_bit),
    }


def memory(layers: int | None) -> dict[str, Any]:
    """The peak of this process, so it has to come first. The step is checkpointed, and AdamW's state is counted."""
    config = transformers.LlamaConfig(**LLAMA_3_8B | ({"num_hidden_layers": layers} if layers else {}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=HALF)
    for module in in_4_bits(model, HALF).modules():
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            weight = module.to_empty(device=CPU).weight.detach()
            weight.fill_(1) if weight.dim() == 1 else weight.copy_(torch.randn(1, weight.shape[1]) * 0.02)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = api.fuse(dense.with_lora(model), fused_loss=True).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    ids = torch.randint(3, config.vocab_size, (1, ROWS))

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()

    seconds = timing.wall_seconds(step, CPU)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"gigabytes": peak / 1e9, "seconds": seconds}
