"""Embedding distillation (Dobler, Elliott and de Melo 2025, arXiv 2505.20133).

The new rows train alone, so that the frozen model's hidden states on a text with the new words match those on the same
text in its old pieces. The model's tables are not touched: hooks put the rows in while it runs.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.models.domain.vocabulary import Tables, scaled
from peft_kernels.models.layers.trial_run import trial_run
from peft_kernels.prepare.contexts import Batch, Context, batch_of
from peft_kernels.prepare.selection import Distillation

_BATCH, _EPOCHS, _MEASURED = 16, 2, 128
_RATE = 0.1  # as a share of the table's standard deviation


def stack_of(model: PreTrainedModel) -> Any:
    """The part that reads the text."""
    return model.get_encoder() if model.config.is_encoder_decoder else model.base_model


def is_causal(model: PreTrainedModel, size: int) -> bool:
    """Whether the first position's state is blind to the tokens after it. The old ids lie below `size`."""
    with trial_run(model):
        tokens = torch.tensor([[0, 0], [0, 1]], device=model.device) + size // 2
        states = stack_of(model)(input_ids=tokens, attention_mask=torch.ones_like(tokens))[0].float()
    first, second = (states[0] - states[1]).norm(dim=-1).tolist()
    return first < 1e-3 * second


@contextlib.contextmanager
def _with_rows(embeddings: Sequence[nn.Module], rows: Tensor, first: int) -> Iterator[None]:
    given = dict[nn.Module, Tensor]()

    def hide(embedding: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Any:
        [given[embedding]] = (*args, *kwargs.values())
        return (given[embedding].clamp(max=first - 1),), {}

    def put(embedding: nn.Module, args: object, output: Tensor) -> Tensor:
        is_new = (ids := given.pop(embedding)) >= first
        found = F.embedding((ids[is_new] - first).to(rows.device), rows, sparse=True)
        return output.masked_scatter(is_new[..., None].to(output.device), scaled(embedding, found.to(output)))

    with contextlib.ExitStack() as hooks:
        for embedding in embeddings:
            hooks.enter_context(embedding.register_forward_pre_hook(hide, with_kwargs=True))
            hooks.enter_context(embedding.register_forward_hook(put))
        yield


def _error(stack: nn.Module, batch: Batch) -> Tensor:
    """The squared distance of each position's last hidden state from its target, as a share of the target's square."""
    with torch.no_grad():
        states = stack(**batch.old)[0].float()
        weights = batch.weights.to(states.device)
        targets = (weights @ states)[paired := weights.any(2)]
    found = stack(**batch.new)[0][paired].float()
    return ((found - targets).square().sum(1) / targets.square().sum(1).clamp(min=1e-12)).mean()


@torch.inference_mode(False)
def distill(
    tables: Tables, start: Tensor, first: int, contexts: Sequence[Context], pad: int, seed: int
) -> tuple[Tensor, Distillation]:
    """`start` has the rows of the ids from `first` on."""
    model, table, generator = tables.model, tables.parameters["input"].detach(), random.Random(seed)
    rows, stack = start.to(table.device, torch.float32, copy=True).requires_grad_(), stack_of(model)

    def batches(chosen: Sequence[Context]) -> list[Sequence[Context]]:
        ordered = sorted(chosen, key=lambda context: len(context.old))
        found = [ordered[at : at + _BATCH] for at in range(0, len(ordered), _BATCH)]
        return generator.sample(found, len(found))

    measured = batches(generator.sample(contexts, min(_MEASURED, len(contexts))))
    steps = [batch for _ in range(_EPOCHS) for batch in batches(generator.sample(contexts, len(contexts)))]

    @torch.no_grad()
    def mean_error() -> float:
        return sum(float(_error(stack, batch_of(own, pad, table.device))) for own in measured) / len(measured)

    optimizer = torch.optim.SparseAdam([rows], _RATE * float(table[:first].std()), (0.5, 0.9), eps=1e-12)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(steps))
    with trial_run(model), _with_rows(tables.embeddings, rows, first), torch.enable_grad():
        before = mean_error()
        for own in steps:
            [rows.grad] = torch.autograd.grad(_error(stack, batch_of(own, pad, table.device)), rows)
            optimizer.step()
            schedule.step()
        after = mean_error()
    if not rows.isfinite().all():
        raise ValueError(f"distillation gave rows that are not finite, in {table.dtype}; load the model in float32")
    seen = {index for context in contexts for index in context.new if index >= first}
    return rows.detach().to(start), Distillation(len(contexts), len(rows) - len(seen), before, after)
