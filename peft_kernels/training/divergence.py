"""Noticing that a run has diverged, on a few of its training rows, which are measured before the first step too.

The loss alone would not do: that of a collapsed model stays where a slow start's is. But its tokens all get one state.
"""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from peft_kernels.models.layers.trial_run import evaluating
from peft_kernels.models.patch.dispatch import reshard
from peft_kernels.training.batching import without_labels
from peft_kernels.training.losses import Loss

INTERVAL = 50  # steps
_RECENT = 25  # steps whose losses must agree with the rows'
_RISE, _RISE_BY = 1.25, 1.0  # a loss has diverged above the first one times this, plus that
_COLLAPSED, _COLLAPSED_UNLEARNT = 0.01, 0.05  # the share of its first spread that is left
_UNLEARNT = 0.9  # the share of the first loss above which the second of those holds
_LEARNT = 0.1  # the share of the first loss below which the states may be as alike as they like


class Measure(NamedTuple):
    loss: float
    spreads: list[float]  # of each stack's last hidden states: their variance over the tokens, by their mean square


def advice(given_rate: float | None) -> str:
    if given_rate is None:
        change = "with a lower rank or scale, a larger --batch-size, or one low rate such as --learning-rate 1e-4"
    else:
        change = f"and lower the learning rate, as by --learning-rate {given_rate / 4:.1g}, or leave it to the defaults"
    return f"Start again with --overwrite, {change}. --ignore-divergence turns this check off"


def _spread(states: Sequence[Tensor]) -> float:
    tokens = torch.cat([own.flatten(0, -2) for own in states]).float()
    return float(tokens.var(0, correction=0).sum() / tokens.square().mean(0).sum())


class Monitor:
    """All processes must make it and call it, as FSDP2 needs. They go by the first one's figures."""

    def __init__(self, loss: Loss, rows: Sequence[dict[str, Tensor]], writes: bool) -> None:
        """Each of `rows` is a batch of one, so nothing is padding."""
        self.loss, self.rows, self.writes = loss, rows, writes
        self.first = self._measure()
        self.sign: str | None = None  # of divergence, at the last look

    def _states(self, row: dict[str, Tensor]) -> list[Tensor]:
        inputs: dict[str, Any] = row | {"use_cache": False} if self.writes else without_labels(row)
        with self.loss.in_its_precision():
            found = self.loss.model(**inputs, output_hidden_states=True, return_dict=True)
        return [states[-1] for name, states in found.items() if name.endswith("hidden_states") and len(states)]

    def _measure(self) -> Measure:
        with evaluating(self.loss.model):
            loss = statistics.fmean(float(self.loss.mean(row)) for row in self.rows)
            found = [Measure(loss, list(map(_spread, zip(*map(self._states, self.rows), strict=True))))]
        reshard(self.loss.model)
        if dist.is_initialized():
            dist.broadcast_object_list(found)
        return found[0]

    def _sign(self, losses: Sequence[float]) -> str | None:
        recent, first = statistics.median(losses[-_RECENT:]), self.first
        if recent < _LEARNT * first.loss:
            return None
        now, share = self._measure(), _COLLAPSED_UNLEARNT if recent > _UNLEARNT * first.loss else _COLLAPSED
        if min(now.loss, recent) > _RISE * first.loss + _RISE_BY:
            return f"the loss has risen from {first.loss:.3g} to {now.loss:.3g}"
        if any(after < share * before for before, after in zip(first.spreads, now.spreads, strict=True)):
            return f"the model gives every token nearly the same hidden state, and the loss stays at {recent:.3g}"
        return None

    def fault(self, losses: Sequence[float]) -> str | None:
        """What shows that the run has diverged. A run can recover from a short collapse, so it must show twice."""
        if len(losses) % INTERVAL:
            return None
        before, self.sign = self.sign, self._sign(losses)
        return before and self.sign

    def last_sign(self, losses: Sequence[float]) -> str | None:
        """After `fault` at the last step, where no second check can follow."""
        return self._sign(losses) if len(losses) % INTERVAL else self.sign
