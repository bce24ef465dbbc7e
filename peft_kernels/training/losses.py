"""The loss of a part of a step: the model's own, or ours for real-valued targets and weighted classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.training.batching import TARGETS
from peft_kernels.training.data import names_in
from peft_kernels.training.examples import Example
from peft_kernels.training.spec import Spec


def balanced(spec: Spec, tasks: Sequence[Sequence[Example]]) -> Tensor:
    """For each output. Of a set of labels, it weighs a label's presence against its absence."""
    from sklearn.utils.class_weight import compute_class_weight

    weights = list[float]()
    for task, examples in zip(spec.tasks, tasks, strict=True):
        names = np.array(list(names_in(examples)), dtype=object)
        classes, counts = np.unique(names, return_counts=True)
        if spec.kind == "multilabel":
            found = np.maximum(len(examples) - counts, 1) / counts
        else:
            found = compute_class_weight("balanced", classes=classes, y=names)
        by_name = dict(zip(classes, found, strict=True))
        weights += [by_name.get(name, 1.0) for name in task.labels]
    return torch.tensor(weights, dtype=torch.float32)


class Loss(nn.Module):
    """The Trainer averages over the parts of a step, and this weighs each part by its labels."""

    def __init__(self, model: Any, kind: str, parts: int, autocast: bool, weights: Tensor | None) -> None:
        super().__init__()
        self.model, self.kind, self.parts, self.autocast, self.weights = model, kind, parts, autocast, weights

    def in_its_precision(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.autocast)

    def _of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        weights = None if self.weights is None else self.weights.to(logits.device)
        if not labels.is_floating_point():
            return (
                F.cross_entropy(logits.flatten(0, -2), labels.flatten(), weights, reduction="sum")
                / (labels != IGNORED).sum()
            )
        own, targets = ~labels.isnan(), labels.nan_to_num()
        if self.kind == "regression":
            losses = F.mse_loss(logits, targets, reduction="none")
        else:
            losses = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none")
        return ((losses * own).sum(1) / own.sum(1)).mean()

    def mean(self, inputs: dict[str, Tensor]) -> Tensor:
        """Over the labels."""
        options = {"use_cache": False} if self.model.can_generate() or self.model.config.is_encoder_decoder else {}
        with self.in_its_precision():
            if TARGETS not in inputs and self.weights is None:
                return self.model(**inputs, **options).loss.float()
            labels = (inputs := dict(inputs)).pop(TARGETS if TARGETS in inputs else "labels")
            logits = self.model(**inputs, **options).logits
        return self._of_logits(logits.float(), labels.to(logits.device))

    def forward(self, inputs: dict[str, Tensor], share: float) -> dict[str, Tensor]:
        return {"loss": self.mean(inputs) * (share * self.parts)}
