"""The whole steps that are benchmarked for a GPU: random weights in real shapes, and the row lengths of real data."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from peft_kernels.bench import liger, step_cases, step_worker
from peft_kernels.bench.step_cases import Example, Step

Batch = dict[str, Tensor]
Prepare = Callable[[Any, Any], Any]  # from a step and its base to the model that trains
CLASSES, OURS, PEFT = 77, "ours", "peft"

_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "use_cache": False}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
CONFIGS: dict[str, dict[str, Any]] = {
    name: own | dict(zip(_SIZES, sizes, strict=True))
    for name, sizes, own in (
        ("RoBERTa-base", (768, 3072, 12, 12, 50265), {"model_type": "roberta", "num_labels": CLASSES}),
        ("Llama 135M", (576, 1536, 30, 9, 49152), _LLAMA | {"num_key_value_heads": 3}),
        ("Llama 1B", (2048, 8192, 16, 32, 128256), _LLAMA | {"num_key_value_heads": 8}),
    )
}
_NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 128}

# 64 evenly spaced quantiles of the rows' lengths in tokens: Banking77's training texts under RoBERTa's tokenizer, and
# the medical abstracts' test texts under SmolLM2's, cut to 512.
LENGTHS = {
    "banking": (
        7, 8, 8, 8, 9, 9, 9, 9, 9, 10, 10, 10, 10, 10, 10, 11, 11, 11, 11, 11, 11, 11, 12, 12, 12, 12, 12, 12, 12, 13,
        13, 13, 13, 13, 13, 14, 14, 14, 14, 14, 15, 15, 15, 15, 16, 16, 16, 17, 17, 18, 18, 19, 19, 20, 21, 23, 25, 27,
        29, 32, 35, 38, 43, 54,
    ),
    "medical": (
        63, 72, 80, 88, 95, 101, 108, 116, 124, 131, 138, 145, 150, 155, 160, 166, 172, 178, 184, 191, 197, 203, 208,
        213, 218, 223, 227, 232, 237, 242, 247, 251, 257, 263, 267, 273, 279, 286, 291, 297, 303, 309, 316, 322, 328,
        335, 343, 350, 356, 363, 370, 376, 381, 392, 403, 413, 422, 433, 442, 458, 474, 492, 512, 512,
    ),
    "full": (512,),
}  # fmt: skip


@dataclass(frozen=True)
class GpuStep(Step):
    """`model` is a key of CONFIGS, and `data` one of LENGTHS. The base is in half precision, the adapter in float32."""

    autocast: bool = False
    layers: int | None = None  # in place of the model's own number
    narrow: bool = False  # 32 wide, with two short rows, so that it does no arithmetic to speak of


_BANKING = GpuStep("RoBERTa-base, LoRA, Banking77, 32 rows", "RoBERTa-base", "banking", 32, "lora on q and v", 2)
_ABSTRACTS = GpuStep("Llama 1B, LoRA, abstracts, 16 rows", "Llama 1B", "medical", 16, "lora on all", 3)
_DENSE = replace(_ABSTRACTS, name="Llama 1B, LoRA, 8 × 512", data="full", rows=8, target=2)
STEPS = (
    _BANKING,
    replace(_BANKING, name="RoBERTa-base, MAM, Banking77, 32 rows", method="mam"),
    replace(_ABSTRACTS, name="Llama 135M, LoRA, abstracts, 16 rows", model="Llama 135M", target=None),
    _ABSTRACTS,
    _DENSE,
    replace(_DENSE, name="Llama 1B, LoRA, 8 × 512, autocast", autocast=True),
    replace(_BANKING, name="RoBERTa-base, LoRA, Banking77, 1024 rows", rows=1024, target=None),
)
SHARED_PROMPTS = tuple(
    replace(_DENSE, name=f"Llama 1B, LoRA, {words}", rows=rows, target=None, groups=groups)
    for words, rows, groups, _ in step_cases.SHARED_PROMPTS
)


def config_of(step: GpuStep) -> Any:
    sizes = CONFIGS[step.model] | ({"num_hidden_layers": step.layers} if step.layers else {})
    if step.narrow:
        sizes |= _NARROW | ({"num_key_value_heads": 1} if step.generates else {})
    return transformers.AutoConfig.for_model(**sizes)


def base_of(step: GpuStep, device: torch.device, dtype: torch.dtype) -> Any:
    kind = transformers.AutoModelForCausalLM if step.generates else transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    with device:
        return kind.from_config(config_of(step), dtype=dtype)


def _stirred(model: nn.Module) -> Any:
    """A new adapter adds nothing, which would leave half of its gradients zero."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name or name.endswith(".up"):
            nn.init.normal_(parameter, std=0.002)
    return model.train()


def ours(step: Step, base: Any) -> Any:
    return _stirred(step_worker.with_ours(base, step.method, None))


def ours_unshared(step: Step, base: Any) -> Any:
    return _stirred(step_worker.with_ours(base, step.method, "shared prompts"))


def peer(step: Step, base: Any) -> Any:
    """peft has no MAM, so its LoRA on q and v stands beside that."""
    return _stirred(step_worker.with_peft(base, step.generates))


def peer_with_liger(step: Step, base: Any) -> Any:
    return peer(step, liger.apply(base))


CONTENDERS: dict[str, Prepare] = {OURS: ours, PEFT: peer}  # of every step


def contenders(step: GpuStep, on_gpu: bool = True) -> tuple[dict[str, Prepare], dict[str, str]]:
    """Ours and the peers; and each peer that is absent, with the reason."""
    reason = liger.absence(CONFIGS[step.model]["model_type"]) if on_gpu else "Liger-Kernel needs a GPU"
    found = CONTENDERS | ({"ours without shared prompts": ours_unshared} if step.groups else {})
    return (found | {liger.NAME: peer_with_liger}, {}) if reason is None else (found, {liger.NAME: reason})


def examples(step: GpuStep, count: int) -> list[Example]:
    """Random tokens, for `count` batches."""
    draw, tokens, found = random.Random(0), range(3, config_of(step).vocab_size), list[Example]()
    if step.groups is not None:
        return step.groups.examples(count * step.rows, lambda length: draw.choices(tokens, k=length))
    for length in draw.choices(LENGTHS[step.data], k=count * (2 if step.narrow else step.rows)):
        ids = draw.choices(tokens, k=2 + length % 7 if step.narrow else length)
        found.append((ids, ids if step.generates else draw.randrange(CLASSES)))
    return found


def batches(found: list[Example], count: int, device: torch.device, pad: int = 1) -> list[Batch]:
    lists = step_cases.batches(found, len(found) // count, pad)
    return [{name: torch.tensor(values, device=device) for name, values in batch.items()} for batch in lists]
