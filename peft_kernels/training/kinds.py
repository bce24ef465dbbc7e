"""Telling the kind of task from the labels, and saying so where they could mean another."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from peft_kernels.training.conversations import is_conversation
from peft_kernels.training.examples import Example, is_list, items
from peft_kernels.training.labels import number
from peft_kernels.training.tables import DataError

_MOST_RARE_CLASSES, _MANY_VALUES = 100, 20
_SEPARATORS = "|;,"
_WITH_UNIT = re.compile(r"[+-]?(?:[A-Z]{0,2}[$€£¥₹]\s?[0-9][0-9.,]*|[0-9][0-9.,]*\s?[^0-9]{1,4})")
_CODE = re.compile(r"([0-9]+)\.[1-9][0-9]?")


class Choice(NamedTuple):
    kind: str
    doubt: str | None = None  # what speaks for another, and the flag that chooses it


def _repeat(labels: Sequence[object]) -> bool:
    return len(set(labels)) <= len(labels) / 2


def of_names(tasks: Sequence[Sequence[Example]], generator: str | None) -> str:
    """Where labels are classes or text. `generator` is the kind in which the model writes text, if it does."""
    labels = [[example.label for example in examples] for examples in tasks]
    repeat = all(own[0] is not None and _repeat(own) for own in labels)
    if generator is not None and (len(tasks) > 1 or not repeat):
        return generator
    if not repeat and any(len(set(own)) > max(_MOST_RARE_CLASSES, len(own) / 2) for own in labels):
        raise DataError(
            "most labels occur only once, so they hardly name classes, and this model writes no text; "
            "use a model that does, or pass --task classification"
        )
    return "classification"


def _of_lists(examples: Sequence[Example], generator: str | None, several: bool) -> Choice | None:
    """In a CSV a list is text, which a model that writes may be meant to write."""
    as_text = not any(isinstance(one.label, list) for one in examples)
    if as_text and not all(is_list(one.label) for one in examples):
        return None
    lists = [(one.text.split(), items(one.label) or []) for one in examples if is_list(one.label)]
    if as_text and generator and (several or not _repeat([item for _, own in lists for item in own])):
        return Choice(generator, "the labels look like lists, and are written as text; see --task multilabel")
    if all(len(words) == len(tags) for words, tags in lists) and any(len(set(tags)) < len(tags) for _, tags in lists):
        return Choice("tagging", "each word has a label; --task multilabel takes them as the whole text's")
    return Choice("multilabel", f"--task {generator} would write the lists as text" if as_text and generator else None)


def _are_codes(labels: set[str]) -> bool:
    """As sections are numbered, where 1.10 follows 1.9."""
    return all(map(_CODE.fullmatch, labels)) and any(own.endswith("0") and own[:-1] in labels for own in labels)


def _of_numbers(examples: Sequence[Example], generator: str | None, several: bool) -> Choice | None:
    """Whole numbers that recur are classes. A few words among many numbers get an error when they are read."""
    labels = [one.label for one in examples]
    distinct, repeat = set(labels), _repeat(labels)
    values = {value for label in distinct if (value := number(label, comma=True)) is not None}
    real, words = not all(map(float.is_integer, values)), sum(number(label, comma=True) is None for label in distinct)
    if generator and several:
        return None
    real = real and not (repeat and _are_codes(distinct))
    if len(values) > _MANY_VALUES and words <= len(values) / 10 and (real or not (generator or repeat)):
        other = "classification" if repeat else generator
        return Choice("regression", other and f"the labels are numbers; --task {other} takes them as text")
    if real and len(values) == sum(number(label) is not None for label in distinct) == len(distinct):  # 1.1 is not 1.10
        return Choice("regression", f"the labels are only {len(values)} real numbers; see --task classification")
    if len(values) > 2 and words <= len(values) * real:
        doubt = "the labels are numbers, and are taken as text; --task regression learns their values"
        return Choice(of_names([examples], generator), doubt)
    if sum(bool(_WITH_UNIT.fullmatch(label)) for label in distinct) > max(_MANY_VALUES, len(distinct) / 2):
        doubt = "the labels are amounts with a unit, and are taken as text; --task regression needs plain numbers"
        return Choice(of_names([examples], generator), doubt)
    return None


def separator_in(labels: Sequence[str]) -> str | None:
    """Between parts that other labels have too."""
    for separator in _SEPARATORS:
        parts = [part.strip() for label in set(labels) for part in set(label.split(separator))]
        if len(parts) > len(set(labels)) and (separator == "|" or len(set(parts)) < len(parts)):
            return separator
    return None


def _of_task(examples: Sequence[Example], generator: str | None, several: bool) -> Choice | None:
    if examples[0].label is None:
        return None
    return _of_lists(examples, generator, several) or _of_numbers(examples, generator, several)


def infer(tasks: Sequence[Sequence[Example]], generator: str | None) -> Choice:
    """Of tasks whose texts are no lists of words."""
    found = [_of_task(examples, generator, len(tasks) > 1) for examples in tasks]
    special = {choice.kind for choice in found if choice and choice.kind in ("multilabel", "regression", "tagging")}
    if special and {choice and choice.kind for choice in found} != {min(special)}:
        raise DataError(
            f"the labels of some tasks call for {min(special)}, and a run's tasks are of one kind; see --task"
        )
    doubt = next((choice.doubt for choice in found if choice and choice.doubt), None)
    if special:
        return Choice(special.pop(), doubt)
    kind = (
        generator if generator and any(own and own.kind == generator for own in found) else of_names(tasks, generator)
    )
    if kind == "causal" and is_conversation(tasks[0][0].text):
        return Choice("chat")
    for examples in tasks if kind == "classification" else ():
        if separator := separator_in([one.label for one in examples]):
            doubt = f"a label with {separator!r} is taken as one class; --label-separator '{separator}' parts it"
            doubt += ", and --task regression reads numbers" * any(found)
    return Choice(kind, doubt)
