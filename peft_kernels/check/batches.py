"""Random input for a model of any kind, with labels."""

from collections.abc import Sequence
from typing import Any

import torch

from peft_kernels.check.subjects import Batch, base_of
from peft_kernels.methods import Prompt
from peft_kernels.models.patch.state import records
from peft_kernels.models.tuners.hypergrid import TASK_IDS


def _taken_positions(model: Any) -> int:
    if records(model):
        return sum(method.length for method in model.adapter_record.methods if isinstance(method, Prompt))
    return getattr(model.active_peft_config, "num_virtual_tokens", 0)


def random_batch(model: Any, rows: int, length: int, padded: bool) -> Batch:
    """With `padded`, rows shorten evenly from the full length to half of it."""
    base, generator = base_of(model), torch.Generator().manual_seed(0)
    config, text = base.config, base.config.get_text_config()
    classifies = type(base).__name__.endswith(("SequenceClassification", "ImageClassification"))
    batch = {}
    if base.main_input_name == "pixel_values":
        size = config.image_size if isinstance(config.image_size, Sequence) else (config.image_size,) * 2
        batch["pixel_values"] = torch.randn(rows, config.num_channels, *size, generator=generator).to(base.dtype)
    else:
        room = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
        if room is not None:
            room -= _taken_positions(model) + 2 * ("roberta" in text.model_type)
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
    if records(model) and (grid := model.adapter_record.grid) is not None and grid.tasks is not None:
        batch[TASK_IDS] = torch.arange(rows) % grid.tasks
    return {name: tensor.to(base.device) for name, tensor in batch.items()}
