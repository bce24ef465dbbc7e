"""Evaluation during a run: which step was the best, and whether to stop."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from peft_kernels.models.layers.trial_run import evaluating
from peft_kernels.models.patch.dispatch import reshard
from peft_kernels.training import metrics
from peft_kernels.training.batching import Features, batches
from peft_kernels.training.codecs import CODECS, Codec
from peft_kernels.training.data import Data, names_in
from peft_kernels.training.examples import Example
from peft_kernels.training.losses import Loss
from peft_kernels.training.spec import NAMED
from peft_kernels.training.stream import label_count

_AT_ONCE = 4  # rows whose logits of every word are made together
_RANKED_BY = ("entity F1", "micro F1", "macro F1")  # the first that there is; and else, or where that ties, the loss
_EVALUATIONS = 10  # of a run, at the least
Evaluation = dict[str, Any]  # its step, its scores by task, and what it is ranked by


def interval(steps: int, epoch: float) -> int:
    return max(min(math.ceil(epoch), steps // _EVALUATIONS), 1)


@torch.no_grad()
def mean_loss(loss: Loss, codec: Codec, rows: Sequence[Features], batch_size: int) -> float:
    size, shifts = _AT_ONCE if codec.spec.writes else batch_size, codec.spec.kind in ("causal", "chat")
    total, count = 0.0, 0
    for indices, batch in batches(rows, size, codec.tokenizer.pad_token_id, loss.model.device):
        count += (own := sum(label_count(rows[index], shifts) for index in indices))
        total += own * float(loss.mean(batch))
    return total / max(count, 1)


class Validation:
    """All processes evaluate all rows, as FSDP2 needs, and go by the first one's scores."""

    def __init__(self, loss: Loss, data: Data, tokenizer: Any, history: Sequence[Evaluation]) -> None:
        self.loss, self.data, self.history = loss, data, list(history)
        self.codecs = {task: CODECS[data.kind](data.spec, task, tokenizer) for task in data.validation}
        self.rows = {task: self.codecs[task].encode(self._known(task)) for task in data.validation}
        self.size = max(data.settings.batch_size // loss.parts, 1)

    def _known(self, task: int) -> list[Example]:
        """A label that training never saw has no loss."""
        examples, known = self.data.validation[task], set(self.data.tasks[task].labels)
        return [one for one in examples if self.data.kind not in NAMED or known.issuperset(names_in([one]))]

    def _scores(self, task: int) -> metrics.Scores:
        codec, examples = self.codecs[task], self.data.validation[task]
        scores = {"loss": mean_loss(self.loss, codec, self.rows[task], self.size)}
        if not self.data.spec.writes:
            with self.loss.in_its_precision():
                found = [answer.prediction for answer in codec.answer(self.loss.model, examples, self.size)]
            scores |= metrics.OF_HEADS[self.data.kind](found, [one.label for one in examples])
        return {name: float(value) for name, value in scores.items()}

    def evaluate(self, step: int) -> Evaluation:
        with evaluating(self.loss.model):
            found = [{self.data.tasks[task].name or "eval": self._scores(task) for task in self.codecs}]
        reshard(self.loss.model)
        if dist.is_initialized():
            dist.broadcast_object_list(found)
        tasks = found[0].values()
        score = statistics.fmean(next((own[name] for name in _RANKED_BY if name in own), 0.0) for own in tasks)
        rank = [score, -statistics.fmean(own["loss"] for own in tasks)]
        self.history.append({"step": step, "scores": found[0], "rank": rank})
        return self.history[-1]

    @property
    def best(self) -> Evaluation:
        return max(self.history, key=lambda evaluation: evaluation["rank"])

    @property
    def has_run_out(self) -> bool:
        """Of patience."""
        patience = self.data.settings.patience
        return bool(patience and self.history and len(self.history) - self.history.index(self.best) > patience)
