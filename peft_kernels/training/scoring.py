"""A score for each task."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from peft_kernels.models.layers.trial_run import evaluating
from peft_kernels.training.tasks import Encoder, Task

Metric = Callable[[list[Any], list[Any]], float]


def accuracy(predictions: list[Any], targets: list[Any]) -> float:
    """Text counts as right where it equals the target, apart from spaces at its ends."""
    pairs = zip(predictions, targets, strict=True)
    return sum(ours == (target.strip() if isinstance(target, str) else target) for ours, target in pairs) / len(targets)


def _predict(model: Any, encoder: Encoder, batch: dict[str, Tensor], options: dict[str, Any]) -> list[Any]:
    if not encoder.generates:
        return model(**batch).logits.argmax(-1).tolist()
    tokens = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] if encoder.continues else 0 :]
    return [text.strip() for text in encoder.tokenizer.batch_decode(tokens, skip_special_tokens=True)]


def score_tasks(
    model: Any,
    tokenizer: Any,
    tasks: Sequence[Task],
    *,
    metrics: dict[str, Metric] | None = None,
    batch_size: int = 64,
    **generation: Any,
) -> dict[str, float]:
    """Each task's score, by name.

    Args:
        metrics: by a task's name, a function of (predictions, targets). The rest are scored by accuracy.
        generation: for `generate`. By default it is greedy, and has room for the task's longest target.
    """
    encoder, metrics, scores = Encoder(model, tokenizer, tasks), metrics or {}, {}
    if unknown := set(metrics) - {task.name for task in tasks}:
        raise ValueError(f"metrics names {', '.join(sorted(map(repr, unknown)))}, which is no task")
    if generation and not encoder.generates:
        raise ValueError(f"{next(iter(generation))} is given, but {type(model).__name__} does not generate")
    if generation.get("num_return_sequences", 1) != 1 or generation.get("return_dict_in_generate"):
        raise ValueError(
            "a score needs one text an example: leave out num_return_sequences and return_dict_in_generate"
        )
    with evaluating(model):
        for task_id, task in enumerate(tasks):
            targets, options = [target for _, target in task.examples], {}
            if encoder.generates:
                longest = max(len(tokenizer(f" {target}")["input_ids"]) for target in set(targets))
                room = {} if "max_length" in generation else {"max_new_tokens": longest + 1}
                options = {"do_sample": False, "pad_token_id": encoder.pad} | room | generation
            found: dict[int, Any] = {}
            for indices, batch in encoder.batches(task_id, batch_size, model.device, labelled=False):
                found |= zip(indices, _predict(model, encoder, batch, options), strict=True)
            scores[task.name] = metrics.get(task.name, accuracy)([found[i] for i in range(len(targets))], targets)
    return scores
