"""A user's model with a method, peft's or ours: what `check --model` and `bench model` work on."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto as auto

from peft_kernels import api
from peft_kernels.checkpoint import files, origin, own_format
from peft_kernels.models.patch.state import records
from peft_kernels.training.folder import WHOLE_MODEL
from peft_kernels.training.recipes import FULL, recipe_of

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Tuning:
    """A saved adapter, else methods of ours, else peft's prefix, else its LoRA."""

    adapter: str | None = None
    method: Sequence[str] | None = None  # by the names that `train` takes
    prefix: int | None = None
    rank: int = 16
    targets: Sequence[str] | None = None  # every linear layer
    dropout: float = 0.0

    def __str__(self) -> str:
        if self.adapter or self.method or self.prefix:
            return self.adapter or " and ".join(self.method or [f"prefix l={self.prefix}"])
        return f"LoRA r={self.rank} on {'+'.join(self.targets or ['all-linear'])}, dropout {self.dropout}"


class Head(NamedTuple):
    """What is None follows from the model's config."""

    task: str | None = None  # by peft's name for it
    classes: int | None = None
    pad: int | None = None  # a decoder's head finds the last token by it
    problem: str | None = None  # transformers' `problem_type`


_TASKS = {  # each one's loader, and its classes' names
    "SEQ_CLS": (transformers.AutoModelForSequenceClassification, auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "TOKEN_CLS": (transformers.AutoModelForTokenClassification, auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
    "CAUSAL_LM": (transformers.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "SEQ_2_SEQ_LM": (transformers.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}


def _task_of(class_name: str) -> str | None:
    return next((task for task, (_, names) in _TASKS.items() if class_name in names.values()), None)


def _loader(config: Any, wanted: str | None) -> Any:
    """The class that gives the model a loss."""
    kind, saved = config.model_type, config.architectures or ()
    if kind in auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES and config.is_encoder_decoder:
        return transformers.AutoModelForSpeechSeq2Seq
    if kind in auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return transformers.AutoModelForImageClassification
    causal = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    generates = causal and (causal in saved or kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES)
    task = wanted or ("SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM" if generates else "SEQ_CLS")
    if task not in _TASKS:
        raise ValueError(f"the adapter is for the task {task}; this takes {', '.join(_TASKS)}")
    return _TASKS[task][0]


def base_of(model: Any) -> Any:
    return model if records(model) else model.get_base_model()


def _base(name: str, config: Any, dtype: torch.dtype, head: Head) -> Any:
    """A head of another size is made anew."""
    if head.classes is not None:
        config.num_labels, config.problem_type = head.classes, head.problem
    if head.pad is not None:
        config.pad_token_id = head.pad
    options = {"config": config, "dtype": dtype, "ignore_mismatched_sizes": head.classes is not None}
    return _loader(config, head.task).from_pretrained(name, trust_remote_code=False, **options)


def _own_config(folder: str) -> Path | None:
    path, pefts = files.own_config(Path(folder)), Path(folder, files.PEFT_CONFIG)
    if path is None and not pefts.exists() and Path(folder, WHOLE_MODEL).exists():
        raise ValueError(f"{folder} holds a whole model, and no adapter; name it as the model")
    return path


def base_named_by(folder: str) -> str:
    """The model that a saved adapter was trained on."""
    if (path := _own_config(folder)) is not None:
        name = origin.beside_run(Path(folder)) or own_format.read(Path(folder), path).base.get("name")
    else:
        name = files.read_json(Path(folder) / files.PEFT_CONFIG).get("base_model_name_or_path")
    if not name:
        raise ValueError(f"the adapter in {folder} does not name its base; give that with --model")
    return str(name)


def _with_our_adapter(name: str, config: Any, folder: str, path: Path, dtype: torch.dtype) -> Any:
    saved = own_format.read(Path(folder), path)
    if not saved.methods:
        raise ValueError(f"{folder} holds new words, and no adapter")
    classes = len(saved.labels.get("id2label") or ()) or None
    head = Head(_task_of(str(saved.base.get("class"))), classes, problem=saved.labels.get("problem_type"))
    return api.load(_base(name, config, dtype, head), folder)


def _without_zeros(model: Any) -> Any:
    """A new adapter adds nothing, which would leave half of it without a gradient to compare."""
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.any():
            nn.init.normal_(parameter, std=0.002)
    return model


def _with_our_method(base: Any, names: Sequence[str]) -> Any:
    if not (methods := recipe_of(names, 1).methods):
        raise ValueError(f"the method {FULL!r} adds nothing to a model; name one that does")
    return _without_zeros(api.adapt(base, *methods))


def _with_pefts_adapter(name: str, config: Any, folder: str, dtype: torch.dtype) -> Any:
    peft = importlib.import_module("peft")
    task = peft.PeftConfig.from_pretrained(folder).task_type
    saved = peft.load_peft_weights(folder, device="cpu")
    heads = [
        tensor
        for key, tensor in saved.items()
        if re.search(r"(classifier|score)(\.out_proj)?\.weight$|head\.out_proj\.weight$", key)
    ]
    if heads and len(heads[-1]) != config.num_labels:
        config.num_labels = len(heads[-1])
    base = _base(name, config, dtype, Head(getattr(task, "value", task)))
    model = peft.PeftModel.from_pretrained(base, folder)
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    if unused := [key for key in saved if "lora_" in key and key not in loaded]:
        raise ValueError(f"the adapter does not fit {type(base).__name__}, which has no {unused[0]}")
    model.active_peft_config.inference_mode = False
    if model.active_peft_config.is_prompt_learning:
        model.prompt_encoder.requires_grad_(True)
    else:
        model.set_adapter(model.active_adapter)
    return model


def with_peft(base: Any, tuning: Tuning) -> Any:
    """A new LoRA, or a new prefix."""
    peft, task = importlib.import_module("peft"), _task_of(type(base).__name__)
    if tuning.prefix is not None:
        if task is None:
            raise ValueError(f"peft has no prefix tuning for {type(base).__name__}")
        return peft.get_peft_model(base, peft.PrefixTuningConfig(task_type=task, num_virtual_tokens=tuning.prefix))
    targets = list(tuning.targets) if tuning.targets else "all-linear"
    lora = peft.LoraConfig(
        task_type=task, r=tuning.rank, lora_alpha=2 * tuning.rank, lora_dropout=tuning.dropout, target_modules=targets
    )
    return _without_zeros(peft.get_peft_model(base, lora))


def _load(name: str, config: Any, tuning: Tuning, dtype: torch.dtype, head: Head) -> Any:
    if tuning.adapter is None:
        base = _base(name, config, dtype, head)
        return with_peft(base, tuning) if tuning.method is None else _with_our_method(base, tuning.method)
    if (path := _own_config(tuning.adapter)) is not None:
        return _with_our_adapter(name, config, tuning.adapter, path, dtype)
    return _with_pefts_adapter(name, config, tuning.adapter, dtype)


def load(name: str, tuning: Tuning, device: torch.device, dtype: torch.dtype, head: Head | None = None) -> Any:
    """peft's model, or an adapted one. No code that comes with it is run."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "pad_token_id", 0) is None:  # a decoder that classifies needs one
        config.pad_token_id = 0
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return _load(name, config, tuning, dtype, head or Head()).to(device)
