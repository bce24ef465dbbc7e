"""Decoding a batch whose rows each have their own adapter, beside the base model and peft."""

import importlib.util
import statistics
import time
from typing import Any

import torch
import transformers

from peft_kernels import api
from peft_kernels.bench import limits, peers
from peft_kernels.methods import MAM, LoRA

BASE, FUSED = "the base model", "the base model, fused"
LORAS, MAMS = "ours, a LoRA for each row", "ours, a MAM adapter for each row"
TARGETS = {LORAS: 1.25, MAMS: 1.25}  # times the fused base model's time


def _contenders(base: Any, names: list[str]) -> dict[str, tuple[Any, dict[str, Any]]]:
    found: dict[str, tuple[Any, dict[str, Any]]] = {
        BASE: (base, {}),
        FUSED: (api.fuse(peers.twin(base)), {}),
    }
    for title, method in ((LORAS, LoRA(16, site="all")), (MAMS, MAM(prefix_length=16, rank=16))):
        model = peers.twin(base)
        for name in names:
            api.adapt(model, method, name=name)
        found[title] = model, {"adapter_names": names}
    if importlib.util.find_spec("peft") is not None:
        peft = importlib.import_module("peft")
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        model = peft.get_peft_model(peers.twin(base), config, names[0])
        for name in names[1:]:
            model.add_adapter(name, config)
        found["peft, a LoRA for each row"] = model, {"adapter_names": names}
    return found


class _Clock(transformers.StoppingCriteria):
    """Notes when each token is there."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        input_ids[0, -1].item()  # waits for a GPU, as generate's own test for the end does
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def run(
    name: str, device: torch.device, dtype: torch.dtype, rows: int, prompt: int, tokens: int, rounds: int
) -> dict[str, Any]:
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)
    ids = torch.randint(3, base.config.vocab_size, (rows, prompt), generator=torch.Generator().manual_seed(0)).to(
        device
    )
    options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": tokens, "max_new_tokens": tokens}
    options |= {"do_sample": False, "pad_token_id": 0}
    contenders = _contenders(base, [f"task{row}" for row in range(rows)])
    clocks: dict[str, list[list[float]]] = {title: [] for title in contenders}
    for _ in range(rounds + 1):
        for title, (model, own) in contenders.items():
            model.eval().generate(input_ids=ids, stopping_criteria=[clock := _Clock()], **options, **own)
            clocks[title].append(clock.times)
    results = {
        title: {
            "first_token_ms": 1e3 * statistics.median(times[1] - times[0] for times in runs),
            "token_ms": 1e3 * statistics.median((times[-1] - times[1]) / (tokens - 1) for times in runs),
            "whole_ms": 1e3 * statistics.median(times[-1] - times[0] for times in runs),
        }
        for title, (_, *runs) in clocks.items()
    }
    for title, result in results.items():
        for key, other in ("over_base", BASE), ("over_fused_base", FUSED):
            result[key] = result["token_ms"] / results[other]["token_ms"]
        result["target"] = TARGETS.get(title, 0.0)
    weights = sum(parameter.nbytes for parameter in base.parameters())
    return {"contenders": results, "limit_ms": 1e3 * weights / limits.measure_ceilings(device, dtype).bandwidth}
