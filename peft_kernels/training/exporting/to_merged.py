"""A whole model, for transformers."""

import collections
from pathlib import Path
from typing import Any

import transformers as hf

from peft_kernels import api
from peft_kernels.training.exporting import checking
from peft_kernels.training.exporting.run import DTYPE, Run, is_lora, name_of, offset_refusal

TOOL, NEEDS = "transformers", ()


def _hosts(run: Run, container: str) -> list[Any]:
    mark = f".{container}.{run.adapter['name']}."
    return [run.skeleton.get_submodule(key.partition(mark)[0]) for key in run.adapter["tensors"] if mark in key]


def refusal(run: Run) -> str | None:
    """By the rules of `merge`."""
    for method in (method for method in run.methods if not is_lora(method) and method.get("type") != "BitFit"):
        return f"it has {name_of(method)}, which cannot be folded into the weights"
    if not all(map(is_lora, run.methods)) and any(host.bias is None for host in _hosts(run, "bitfit")):
        return "BitFit has added biases, and this model has none to fold them into"
    if any(method.get("targets") for method in run.methods):  # a layer's own matrices are never tied
        uses = collections.Counter(weight for _, weight in run.skeleton.named_parameters(remove_duplicate=False))
        if any(uses[host.weight] > 1 for host in _hosts(run, "lora")):
            return "it has LoRA on a weight that is tied to another"
    return offset_refusal(run)


def write(run: Run, model: Any, tokenizer: Any, folder: Path) -> None:
    if not run.is_whole and hasattr(api.merge(model), "adapter_record"):
        raise checking.CheckError("a part of the adapter cannot be folded into the weights")
    api.unfuse(model).save_pretrained(folder)


def opened(run: Run, kind: str, folder: Path) -> checking.Logits:
    options = {"dtype": DTYPE, "trust_remote_code": False, "output_loading_info": True}
    model, loading = getattr(hf, kind).from_pretrained(folder, **options)
    for key in sorted((*loading["missing_keys"], *loading["unexpected_keys"])):
        raise checking.CheckError(f"transformers misses {key}, or has no place for it")
    return checking.logits_of(model, run.spec)


def opening(run: Run, kind: str) -> str:
    return f"""from transformers import {kind}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = {kind}.from_pretrained(folder)"""
