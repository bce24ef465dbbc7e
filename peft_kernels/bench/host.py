"""The host's time for a training step, beside peft's: the models are so narrow that they do next to no arithmetic."""

import cProfile
import importlib
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from peft_kernels import api
from peft_kernels.backends import tracing
from peft_kernels.backends.choice import use_backend
from peft_kernels.bench import peers, timing
from peft_kernels.methods import MAM

WIDTH, LAYERS, BATCH, RANK, VOCABULARY = 32, 16, (2, 8), 8, 128
PEFT = "peft"


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    target: float
    mam: bool = False  # peft has none, so its LoRA stands beside that

    @property
    def generates(self) -> bool:
        return self.family != "roberta"


CASES = (
    Case("Llama, LoRA on all linear layers", "llama", 1.5),
    Case("Qwen3, LoRA on all linear layers", "qwen3", 1.5),
    Case("RoBERTa, LoRA on q and v", "roberta", 1.5),
    Case("RoBERTa, MAM", "roberta", 1, mam=True),
)


def _base(case: Case) -> Any:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": 2, "vocab_size": VOCABULARY}
    if case.generates:
        sizes |= {"num_key_value_heads": 1, "head_dim": WIDTH // 2, "use_cache": False}
    kind = transformers.AutoModelForCausalLM if case.generates else transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    return kind.from_config(transformers.AutoConfig.for_model(case.family, **sizes))


def _with_lora(case: Case) -> Any:
    peft = importlib.import_module("peft")
    task, targets = ("CAUSAL_LM", "all-linear") if case.generates else ("SEQ_CLS", ["query", "value"])
    return peft.get_peft_model(_base(case), peft.LoraConfig(task_type=task, r=RANK, target_modules=targets))


def steps(case: Case) -> dict[str, timing.Step]:
    """Forward and backward, on the `cpu` backend by name, which leaves no small input to the model's own code."""
    ours = api.adapt(_base(case), MAM(prefix_length=RANK, rank=RANK)) if case.mam else api.fuse(_with_lora(case))
    ids = torch.randint(3, VOCABULARY, BATCH, generator=torch.Generator().manual_seed(0))
    labels = ids if case.generates else ids[:, 0] % 2

    def step_of(model: Any) -> timing.Step:
        leaves = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
        return lambda: torch.autograd.grad(model(input_ids=ids, labels=labels).loss, leaves)

    return {peers.OURS: use_backend("cpu")(step_of(ours)), PEFT: step_of(_with_lora(case))}


def _calls(step: timing.Step) -> int:
    """Of Python's functions and of built-in ones. Unlike a time, this does not drift between runs."""
    with cProfile.Profile() as profile:
        step()
    return sum(entry.callcount for entry in profile.getstats())


def run(case: Case, rounds: int) -> dict[str, Any]:
    own = steps(case)
    with timing.one_thread():
        for _ in range(tracing.REPEATS):  # as in any run of training, every block then has its trace
            own[peers.OURS]()
        times = timing.interleave(own, torch.device("cpu"), rounds)
        results = {name: timing.quartiles(seconds) | {"calls": _calls(own[name])} for name, seconds in times.items()}
    speedup = results[PEFT]["ms"] / results[peers.OURS]["ms"]
    return {"name": case.name, "contenders": results, "speedup": speedup, "target": case.target}
