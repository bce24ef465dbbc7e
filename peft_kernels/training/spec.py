"""All that a trained model needs beside its weights to read rows and to name its answers."""

from dataclasses import dataclass
from typing import Any

import safetensors
import torch
import transformers as hf

_MODELS = {
    "classification": "AutoModelForSequenceClassification",
    "tagging": "AutoModelForTokenClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal": "AutoModelForCausalLM",
}


@dataclass
class TaskSpec:
    name: str | None
    prefix: str
    columns: dict[str, str | None]  # of its training file, by role
    labels: list[str]  # none where the model writes text


@dataclass
class Spec:
    model: str
    kind: str
    tasks: list[TaskSpec]
    max_length: int
    positions: int | None  # the most tokens that the model takes, if it has a limit
    gated: bool  # by HyperGrid, which takes the task's id
    max_new_tokens: int = 0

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
    tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        raise ValueError(f"{name} has no tokenizer files")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise ValueError(f"the tokenizer of {name} has neither a padding token nor an end token to pad with")
    return tokenizer


def load_base(spec: Spec, name: str, tokenizer: Any, dtype: str) -> Any:
    """With a head for the task, in the place of any that it has."""
    options: dict[str, Any] = {"dtype": getattr(torch, dtype), "trust_remote_code": False}
    if labels := dict(enumerate(spec.labels)):
        options |= {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
        options |= {"problem_type": "single_label_classification", "ignore_mismatched_sizes": True}
    try:
        model, loading = getattr(hf, _MODELS[spec.kind]).from_pretrained(name, output_loading_info=True, **options)
    except (ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{name} cannot be loaded for the task {spec.kind!r}: {str(error).splitlines()[0]}") from error
    made_up = [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]
    if labels:  # the head and its pooler train
        made_up = [key for key in made_up if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key]
    if made_up:
        raise ValueError(f"{name} lacks {len(made_up)} weights that its config calls for, such as {min(made_up)}")
    if labels or getattr(model.config, "pad_token_id", None) is None:  # a decoder's head finds the last token by it
        model.config.pad_token_id = tokenizer.pad_token_id
    return model
