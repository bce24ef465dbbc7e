"""A LoRA or DoRA adapter with its task head, for peft."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from peft_kernels.checkpoint import files, pretrained
from peft_kernels.training.exporting import checking
from peft_kernels.training.exporting.run import DTYPE, Run, is_lora, name_of, offset_refusal

TOOL, NEEDS = "peft", ("peft",)


def refusal(run: Run) -> str | None:
    """A save writes peft's files wherever peft can hold the adapter, so this only has to find the words."""
    if files.PEFT_CONFIG in run.adapter.get("files", ()):
        return offset_refusal(run)
    if run.is_whole:
        return "every weight was trained, so it has no adapter"
    for method in (method for method in run.methods if not is_lora(method)):
        return f"it has {name_of(method)}, and only LoRA and DoRA are written for peft"
    for key, change in ("noise", "NoisyTune has"), ("vocabulary", "new words have"):
        if key in run.adapter:
            return f"{change} changed the base, and peft would open the adapter on the unchanged one"
    return "its LoRA is of a form that peft lacks, such as DoRA on some matrices only"


def write(run: Run, model: Any, tokenizer: Any, folder: Path) -> None:
    config = files.read_json(files.need(run.folder, files.PEFT_CONFIG)) | {"base_model_name_or_path": run.base_name}
    (folder / files.PEFT_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    shutil.copyfile(files.need(run.folder, files.PEFT_WEIGHTS), folder / files.PEFT_WEIGHTS)


def opened(run: Run, kind: str, folder: Path) -> checking.Logits:
    """As `opening` tells the user to."""
    import peft

    options: dict[str, Any] = {"dtype": DTYPE, "trust_remote_code": False}
    if not run.spec.writes:
        config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        options |= {"config": config, "ignore_mismatched_sizes": True}
    if run.spec.quantize:
        options |= pretrained.in_4_bits(getattr(hf, kind), run.base, getattr(torch, DTYPE))
    base = getattr(hf, kind).from_pretrained(run.base, **options)
    base = base.dequantize(getattr(torch, DTYPE)).cpu() if run.spec.quantize else base  # as the run's is
    return checking.logits_of(peft.PeftModel.from_pretrained(base, folder, torch_device="cpu").eval(), run.spec)


def _quantisation(run: Run, kind: str) -> str:
    config = pretrained.in_4_bits(getattr(hf, kind), run.base, getattr(torch, DTYPE))["quantization_config"].to_dict()
    names = ("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules")
    return f"BitsAndBytesConfig({', '.join(f'{name}={config[name]!r}' for name in names)})"


def opening(run: Run, kind: str) -> str:
    names, arguments, after = [kind, "AutoTokenizer"], [json.dumps(run.base_name, ensure_ascii=False)], ""
    if run.spec.writes:
        names.append("GenerationConfig")
        after = "\nbase.generation_config = GenerationConfig.from_pretrained(folder)"
    else:
        names.append("AutoConfig")
        arguments += ["config=AutoConfig.from_pretrained(folder)", "ignore_mismatched_sizes=True"]
    if run.spec.quantize:
        names.append("BitsAndBytesConfig")
        arguments.append(f"quantization_config={_quantisation(run, kind)}")
    listed = "".join(f"    {argument},\n" for argument in arguments)
    return f"""from peft import PeftModel
from transformers import {", ".join(sorted(names))}

tokenizer = AutoTokenizer.from_pretrained(folder)
base = {kind}.from_pretrained(
{listed}){after}
model = PeftModel.from_pretrained(base, folder)"""
