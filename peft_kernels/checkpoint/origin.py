"""What a saved adapter says of its base model: its name, its class and its labels."""

import inspect
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers as hf

from peft_kernels.checkpoint import adapters_format, files, loading, own_format, peft_format
from peft_kernels.checkpoint.files import CheckpointError, Tensors

_PEFT_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_FLEXIBLE_HEADS = {
    "classification": "AutoModelForSequenceClassification",
    "multilabel_classification": "AutoModelForSequenceClassification",
    "tagging": "AutoModelForTokenClassification",
    "question_answering": "AutoModelForQuestionAnswering",
    "seq2seq_lm": "AutoModelForSeq2SeqLM",
}


@dataclass
class Origin:
    name: str | None
    kind: str | None  # the name of its class, or of an auto class; None for the class that the base was saved with
    labels: dict[str, Any] = field(default_factory=dict)  # for its configuration
    tensors: Tensors = field(default_factory=dict)  # that the adapter brings, by the model's keys
    revision: str | None = None
    pad_token_id: int | None = None
    is_pefts: bool = False  # whose files record neither labels nor sizes


def class_named(name: object) -> Any:
    """None unless it is a model class of transformers, or an auto class for models."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Z]\w*", name):
        return None
    kind: Any = getattr(hf, name, None) or getattr(hf, name.removeprefix("FSDP"), None)  # FSDP2 renames a class
    if not inspect.isclass(kind):
        return None
    return (
        kind
        if name.startswith("AutoModel") or (issubclass(kind, hf.PreTrainedModel) and kind is not hf.PreTrainedModel)
        else None
    )


def _named(names: dict[int, str]) -> dict[str, Any]:
    return {"id2label": names, "label2id": {label: index for index, label in names.items()}} if names else {}


def spec_of_run(folder: Path) -> dict[str, Any]:
    """Empty unless `train` wrote the folder."""
    found = files.read_json(folder / files.RUN).get("spec") if (folder / files.RUN).is_file() else None
    return found if isinstance(found, dict) else {}


def beside_run(folder: Path) -> str | None:
    """A run names a local base from its own folder, where its adapter does so from the run's working directory."""
    name = str(spec_of_run(folder).get("model"))
    return os.path.realpath(folder / name) if name.startswith(".") and (folder / name).is_dir() else None


def _ours(folder: Path, path: Path) -> Origin:
    saved = own_format.read(folder, path)
    name, kind, padding = (saved.base.get(key) for key in ("name", "class", "pad_token_id"))
    return Origin(beside_run(folder) or name, kind, loading.labels_of(saved), saved.tensors, pad_token_id=padding)


def _pefts(folder: Path, config: dict[str, Any]) -> Origin:
    peft_format.check(folder, config)
    kind = _PEFT_TASKS.get(config.get("task_type") or "") or (config.get("auto_mapping") or {}).get("base_model_class")
    beside = files.read_json(path) if (path := files.find(folder, files.MODEL_CONFIG)) else {}
    labels = _named({int(index): label for index, label in (beside.get("id2label") or {}).items()})
    labels |= {"problem_type": beside["problem_type"]} if beside.get("problem_type") else {}
    name, tensors = config.get("base_model_name_or_path"), peft_format.read_tensors(folder)
    return Origin(name, kind, labels, tensors, config.get("revision"), beside.get("pad_token_id"), is_pefts=True)


def _adapters(folder: Path, config: dict[str, Any], head: bool) -> Origin:
    """A class of that library's own, with heads from options, stands for the auto class with such a head."""
    kind = config.get("model_class") if class_named(config.get("model_class")) else "AutoModel"
    if not head or (path := files.find(folder, adapters_format.HEAD_CONFIG)) is None:
        return Origin(config.get("model_name"), kind)
    about = files.read_json(path)
    if (options := about.get("config")) is None:
        kind, options = about.get("model_class"), about
    elif (kind := _FLEXIBLE_HEADS.get(options.get("head_type"))) is None:
        raise CheckpointError(f"the adapter has a {options.get('head_type')} head, which is not read; pass head=False")
    labels = _named({index: label for label, index in (options.get("label2id") or {}).items()})
    labels = labels or ({"num_labels": options["num_labels"]} if options.get("num_labels") else {})
    if options.get("head_type") == "multilabel_classification":
        labels["problem_type"] = "multi_label_classification"
    return Origin(config.get("model_name"), kind, labels, adapters_format.head_tensors(folder))


def read(folder: Path, head: bool) -> Origin:
    if (path := loading.config_in(folder)).name == files.CONFIG:
        origin = _ours(folder, path)
    else:
        config = files.read_json(path)
        try:
            origin = _pefts(folder, config) if "peft_type" in config else _adapters(folder, config, head)
        except CheckpointError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{path} describes no adapter that can be read ({error!r})") from error
    if not isinstance(origin.name, str | None) or not isinstance(origin.pad_token_id, int | None):
        raise CheckpointError(f"{path} is damaged: its base is {origin.name!r}, padded with {origin.pad_token_id!r}")
    return origin
