"""Holding out a part of a training file."""

import json
from collections import Counter, defaultdict

from peft_kernels.training.examples import Example
from peft_kernels.training.settings import Settings
from peft_kernels.training.tables import DataError


def question(example: Example, kind: str) -> str:
    """Equal for the examples that ask the model the same."""
    return json.dumps([example.text.answered().unanswered() if kind == "chat" else example.text, example.pair])


def split(examples: list[Example], kind: str, settings: Settings, path: str) -> tuple[list[Example], list[Example]]:
    """Rows with the same text stay together. Classes keep their shares, and one with a single text trains."""
    from sklearn.model_selection import train_test_split

    assert settings.eval_split is not None
    by_text = defaultdict[str, list[int]](list)
    for index, example in enumerate(examples):
        by_text[question(example, kind)].append(index)
    groups = list(by_text.values())
    count, classes = max(round(settings.eval_split * len(groups)), 1), None
    if kind == "classification":
        sizes = Counter(examples[group[0]].label for group in groups)
        groups = [group for group in groups if sizes[examples[group[0]].label] > 1]
        classes = [examples[group[0]].label for group in groups]
        classes = classes if len(set(classes)) <= min(count, len(groups) - count) else None
    if count >= len(groups):
        raise DataError(f"{path} has too few different texts for eval_split={settings.eval_split:g}")
    _, held = train_test_split(groups, test_size=count, random_state=settings.seed, stratify=classes)
    chosen = {index for group in held for index in group}
    return [one for i, one in enumerate(examples) if i not in chosen], [examples[i] for i in sorted(chosen)]
