"""A user's model under peft, with random inputs: what `check --model` and `bench model` work on."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto as auto

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Tuning:
    """A saved adapter, else a prefix, else a new LoRA."""

    adapter: str | None = None
    prefix: int | None = None
    rank: int = 16
    targets: Sequence[str] | None = None  # every linear layer
    dropout: float = 0.0

    def __str__(self) -> str:
        if self.adapter is not None or self.prefix is not None:
            return self.adapter or f"prefix l={self.prefix}"
        return f"LoRA r={self.rank} on {'+'.join(self.targets or ['all-linear'])}, dropout {self.dropout}"


_LOADERS = {  # by peft's name for the task
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "SEQ_2_SEQ_LM": transformers.AutoModelForSeq2SeqLM,
}


def _task(config: Any, wanted: str | None) -> tuple[Any, str | None]:
    """The class that gives the model a loss, and peft's name for the task."""
    kind, saved = config.model_type, config.architectures or ()
    if kind in auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES and config.is_encoder_decoder:
        return transformers.AutoModelForSpeechSeq2Seq, None
    if kind in auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return transformers.AutoModelForImageClassification, None
    causal = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    generates = causal and (causal in saved or kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES)
    task = wanted or ("SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM" if generates else "SEQ_CLS")
    if task not in _LOADERS:
        raise ValueError(f"the adapter is for the task {task}; this takes {', '.join(_LOADERS)}")
    return _LOADERS[task], task


def _with_saved_adapter(name: str, config: Any, folder: str, dtype: torch.dtype) -> Any:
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
    base = _task(config, getattr(task, "value", task))[0].from_pretrained(
        name, config=config, dtype=dtype, trust_remote_code=False
    )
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


def _with_new_adapter(name: str, config: Any, tuning: Tuning, dtype: torch.dtype) -> Any:
    peft = importlib.import_module("peft")
    loader, task = _task(config, None)
    base = loader.from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False)
    if tuning.prefix is not None:
        if task is None:
            raise ValueError(f"peft has no prefix tuning for {type(base).__name__}")
        return peft.get_peft_model(base, peft.PrefixTuningConfig(task_type=task, num_virtual_tokens=tuning.prefix))
    targets = list(tuning.targets) if tuning.targets else "all-linear"
    lora = peft.LoraConfig(
        task_type=task, r=tuning.rank, lora_alpha=2 * tuning.rank, lora_dropout=tuning.dropout, target_modules=targets
    )
    model = peft.get_peft_model(base, lora)
    for path, parameter in model.named_parameters():
        if "lora_B" in path:  # at zero it would leave lora_A without a gradient to compare
            nn.init.normal_(parameter, std=0.002)
    return model


def load(name: str, tuning: Tuning, device: torch.device, dtype: torch.dtype) -> Any:
    """No code that comes with the model is run."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "pad_token_id", 0) is None:  # a decoder that classifies needs one
        config.pad_token_id = 0
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        if tuning.adapter is not None:
            return _with_saved_adapter(name, config, tuning.adapter, dtype).to(device)
        return _with_new_adapter(name, config, tuning, dtype).to(device)


def random_batch(model: Any, rows: int, length: int, padded: bool) -> Batch:
    """With `padded`, rows shorten evenly from the full length to half of it."""
    base, generator = model.get_base_model(), torch.Generator().manual_seed(0)
    config, text = base.config, base.config.get_text_config()
    classifies = type(base).__name__.endswith(("SequenceClassification", "ImageClassification"))
    batch = {}
    if base.main_input_name == "pixel_values":
        size = config.image_size if isinstance(config.image_size, Sequence) else (config.image_size,) * 2
        batch["pixel_values"] = torch.randn(rows, config.num_channels, *size, generator=generator).to(base.dtype)
    else:
        room = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
        if room is not None:
            room -= getattr(model.active_peft_config, "num_virtual_tokens", 0) + 2 * ("roberta" in text.model_type)
            if length > room:
                raise ValueError(f"a length of {length} is more than the {room} positions that the model has room for")
        if length < 3:
            raise ValueError(f"a length of {length} leaves a padded row nothing to predict; use 3 or more")
        low = text.vocab_size // 10  # special tokens lie at either end
        ids = torch.randint(low, text.vocab_size - low, (rows, length), generator=generator)
        mask = torch.arange(length) < (length * torch.linspace(1, 0.5 if padded else 1, rows)).ceil()[:, None]
        tags = type(base).__name__.endswith("TokenClassification")
        batch["labels"] = (ids % config.num_labels if tags else ids).masked_fill(~mask, -100)
        if classifies and hasattr(base, "classification_head"):  # it reads the end-of-text token
            ids[torch.arange(rows), mask.sum(1) - 1] = text.eos_token_id
        if base.main_input_name == "input_features":
            shape = (rows, config.num_mel_bins, 2 * config.max_source_positions)
            batch["input_features"] = torch.randn(shape, generator=generator).to(base.dtype)
        else:
            batch |= {"input_ids": ids, "attention_mask": mask.long()}
    if classifies:
        real = config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification")
        labels = torch.randint(max(config.num_labels, 2), (rows,), generator=generator)
        batch["labels"] = torch.rand(rows, config.num_labels, generator=generator).to(base.dtype) if real else labels
    return {name: tensor.to(base.device) for name, tensor in batch.items()}
