"""A user's model under peft, with random inputs: what `check --model` and `bench model` work on."""

import importlib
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


def _task(config: Any, wanted: str | None) -> tuple[Any, str | None]:
    """The class that gives the model a loss, and peft's name for the task."""
    kind, saved = config.model_type, config.architectures or ()
    if kind in auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES and config.is_encoder_decoder:
        return transformers.AutoModelForSpeechSeq2Seq, None
    if kind in auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return transformers.AutoModelForImageClassification, None
    if wanted != "SEQ_CLS" and config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"
    causal = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    if wanted != "SEQ_CLS" and causal and (causal in saved or kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return transformers.AutoModelForCausalLM, "CAUSAL_LM"
    return transformers.AutoModelForSequenceClassification, "SEQ_CLS"


def load(name: str, tuning: Tuning, device: torch.device, dtype: torch.dtype) -> Any:
    """No code that comes with the model is run."""
    peft = importlib.import_module("peft")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    loader, task = _task(config, peft.PeftConfig.from_pretrained(tuning.adapter).task_type if tuning.adapter else None)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        base = loader.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        if tuning.adapter is not None:
            return peft.PeftModel.from_pretrained(base, tuning.adapter, is_trainable=True).to(device)
        if tuning.prefix is not None:
            if task is None:
                raise ValueError(f"peft has no prefix tuning for {type(base).__name__}")
            return peft.get_peft_model(
                base, peft.PrefixTuningConfig(task_type=task, num_virtual_tokens=tuning.prefix)
            ).to(device)
        targets = list(tuning.targets) if tuning.targets else "all-linear"
        lora = peft.LoraConfig(
            task_type=task,
            r=tuning.rank,
            lora_alpha=2 * tuning.rank,
            lora_dropout=tuning.dropout,
            target_modules=targets,
        )
        model = peft.get_peft_model(base, lora)
        for path, parameter in model.named_parameters():
            if "lora_B" in path:  # at zero it would leave lora_A without a gradient to compare
                nn.init.normal_(parameter, std=0.002)
        return model.to(device)


def random_batch(model: Any, rows: int, length: int, padded: bool) -> Batch:
    """With `padded`, rows shorten evenly from the full length to half of it."""
    base, generator = model.get_base_model(), torch.Generator().manual_seed(0)
    config, text = base.config, base.config.get_text_config()
    classifies = "Classification" in type(base).__name__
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
        low = text.vocab_size // 10  # special tokens lie at either end
        ids = torch.randint(low, text.vocab_size - low, (rows, length), generator=generator)
        mask = torch.arange(length) < (length * torch.linspace(1, 0.5 if padded else 1, rows)).ceil()[:, None]
        batch["labels"] = ids.masked_fill(~mask, -100)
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
