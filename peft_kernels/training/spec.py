"""All that a trained model needs beside its weights to read rows and to name its answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import safetensors
import torch
import transformers as hf

from peft_kernels.checkpoint import pretrained
from peft_kernels.models.layers.dequantise import REPACKS

MODELS = {
    "classification": "AutoModelForSequenceClassification",
    "multilabel": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
    "tagging": "AutoModelForTokenClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal": "AutoModelForCausalLM",
    "chat": "AutoModelForCausalLM",
}
_PROBLEMS = {"multilabel": "multi_label_classification", "regression": "regression"}
_BLOCK = 64  # of NF4. bitsandbytes fails to repack a layer that is no multiple of it wide
WRITERS, NAMED = ("seq2seq", "causal", "chat"), ("classification", "multilabel", "tagging")  # of the kinds


@dataclass
class TaskSpec:
    name: str | None
    prefix: str
    columns: dict[str, str | None]  # of its training file, by role
    labels: list[str]  # none where the model writes text; for regression, the column's name
    typed: bool = False  # whether they were JSON's numbers or booleans
    separator: str | None = None  # between the labels in a cell
    scale: float = 1.0  # a regression's value is its logit times this, plus the offset
    offset: float = 0.0
    system: str | None = None  # the message with which all of its conversations began


@dataclass
class Spec:
    model: str
    kind: str
    tasks: list[TaskSpec]
    max_length: int
    positions: int | None  # the most tokens that the model takes, if it has a limit
    gated: bool  # by HyperGrid, which takes the task's id
    max_new_tokens: int = 0
    quantize: str | None = None

    @property
    def writes(self) -> bool:
        return self.kind in WRITERS

    @property
    def labels(self) -> list[str]:
        """The head has each task's in turn."""
        several = len(self.tasks) > 1
        return [f"{task.name}: {label}" if several else label for task in self.tasks for label in task.labels]

    def places(self, task: int) -> slice:
        """Of a task's labels."""
        start = sum(len(earlier.labels) for earlier in self.tasks[:task])
        return slice(start, start + len(self.tasks[task].labels))


def default_dtype() -> str:
    return "bfloat16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(False) else "float32"


def load_tokenizer(name: str) -> Any:
    if (tokenizer := pretrained.load_tokenizer(name)) is None:
        raise ValueError(f"{name} has no tokenizer files")
    if tokenizer.pad_token is None:
        raise ValueError(f"the tokenizer of {name} has neither a padding token nor an end token to pad with")
    return tokenizer


def keep_layout(model: Any, chosen: Callable[[Any], bool] = lambda layer: True) -> None:
    """Keeps bitsandbytes from repacking these layers, which need not be fused."""
    for layer in model.modules():
        if getattr(layer, REPACKS, False) and chosen(layer):
            setattr(layer, REPACKS, False)


def load_base(spec: Spec, name: str, tokenizer: Any, dtype: str, dequantised: bool = False) -> Any:
    """With a head for the task, in the place of any that it has. `dequantised` keeps a 4-bit base's rounding."""
    options: dict[str, Any] = {"dtype": getattr(torch, dtype)}
    kind = getattr(hf, MODELS[spec.kind])
    if labels := dict(enumerate(spec.labels)):
        options |= {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
        options |= {
            "problem_type": _PROBLEMS.get(spec.kind, "single_label_classification"),
            "ignore_mismatched_sizes": True,
        }
    try:
        options |= pretrained.in_4_bits(kind, name, options["dtype"]) if spec.quantize else {}
        model, made_up = pretrained.load_model(kind, name, **options)
    except (ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{name} cannot be loaded for the task {spec.kind!r}: {str(error).splitlines()[0]}") from error
    pretrained.check_whole(name, pretrained.without_head(model, made_up) if labels else made_up)  # a head trains
    if labels or getattr(model.config, "pad_token_id", None) is None:  # a decoder's head finds the last token by it
        model.config.pad_token_id = tokenizer.pad_token_id
    keep_layout(model, lambda layer: bool(layer.in_features % _BLOCK or layer.out_features % _BLOCK))
    return model.dequantize(options["dtype"]) if spec.quantize and dequantised else model
