"""Every file of a run, read and checked before a model is loaded."""

import hashlib
import json
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import transformers as hf

from peft_kernels.training import kinds, labels
from peft_kernels.training.examples import Example, Say, Sheet
from peft_kernels.training.recipes import Recipe
from peft_kernels.training.settings import Settings, Source
from peft_kernels.training.spec import NAMED, WRITERS, Spec, TaskSpec
from peft_kernels.training.splitting import split
from peft_kernels.training.tables import DataError

_LONGEST, _LONGEST_CHAT, _SHORTEST = 512, 1024, 8  # tokens in a row: by default, and at the least


def _generator(config: Any) -> str | None:
    """The kind of task in which the model writes text."""
    if config.is_encoder_decoder:
        return "seq2seq"
    reads_both_ways = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return None if reads_both_ways else "causal"


def _lengths(settings: Settings, config: Any, prompt: int, kind: str) -> tuple[int, int | None]:
    """Of a row, and the most that the model takes."""
    room = getattr(config, "max_position_embeddings", math.inf) - prompt
    room -= config.pad_token_id + 1 if "roberta" in config.model_type else 0  # it numbers positions from there
    length = settings.max_length or min(room, _LONGEST_CHAT if kind == "chat" else _LONGEST)
    if not _SHORTEST <= length <= room:
        raise ValueError(f"max_length is {length}; it must be from {_SHORTEST} to the model's room, {room}")
    return int(length), None if room == math.inf else int(room)


def names_in(examples: Iterable[Example]) -> Iterator[str]:
    return (name for one in examples for name in (one.label if isinstance(one.label, list) else [one.label]))


def _respelt(examples: list[Example], spellings: Mapping[str, str], kind: str) -> list[Example]:
    def respelt(label: Any) -> Any:
        found = [spellings.get(name, name) for name in ([label] if isinstance(label, str) else label)]
        return found[0] if isinstance(label, str) else sorted(set(found)) if kind == "multilabel" else found

    return [one._replace(label=respelt(one.label)) for one in examples] if spellings else examples


def _names(examples: list[Example], kind: str, path: str) -> list[str]:
    names = sorted(set(names_in(examples)))
    if kind == "tagging" and len(examples) > 1 and all(len(one.text) == 1 for one in examples):
        raise DataError(f"{path} has one word in each row; put a sentence in each, or save it as CoNLL")
    if kind == "multilabel" and not names:
        raise DataError(f"{path} has no label in any row")
    if kind == "multilabel" and {name.removesuffix(".0") for name in names} in ({"0", "1"}, {"false", "true"}):
        raise DataError(f"{path} marks labels with {' and '.join(names)}; list the names of each row's labels instead")
    if kind == "multilabel" and len(names) > len(examples) and all(labels.number(name) is not None for name in names):
        raise DataError(f"{path} has lists of numbers, which hardly name labels; regression takes one number a row")
    if kind != "multilabel" and len(names) < 2:
        raise DataError(f"{path} has only the label {names[0]!r}, and there is nothing to tell it from")
    return names


def read_held_out(path: str, source: Source, spec: Spec, task: int, say: Say) -> list[Example]:
    """With its labels spelt as in training."""
    own = spec.tasks[task]
    source = source if source.label_separator or not own.separator else source.with_separator(own.separator)
    examples = Sheet(path, source, own.columns).like(own.columns, True, spec.kind).read(spec.kind, say)
    if spec.kind not in NAMED:
        return examples
    if spellings := labels.as_known(set(names_in(examples)), own.labels):
        shown = ", ".join(f"{name!a} as {known!a}" for name, known in sorted(spellings.items())[:3])
        say(f"{path}: labels that are read as training spelt them: {len(spellings):,}, such as {shown}")
    examples, known = _respelt(examples, spellings, spec.kind), set(own.labels)
    if unseen := [name for name in names_in(examples) if name not in known]:
        say(f"{path}: labels that training never saw, which count as errors: {len(unseen):,}, such as {unseen[0]!r}")
    return examples


def _kind_by_form(settings: Settings, sheets: list[Sheet]) -> str | None:
    first, kind = sheets[0], settings.task
    if any(source.label_separator for source in settings.tasks):
        if kind not in (None, "multilabel"):
            raise ValueError(f"label_separator is given, but task is {kind!r}, and only 'multilabel' takes it")
        return "multilabel"
    if kind == "chat" or (kind is None and first.columns["label"] is None):
        for sheet in sheets:
            sheet.prefer_conversations()
    if first.has_conversations and (first.columns["label"] is None or kind in WRITERS):
        if kind in ("causal", "seq2seq"):
            raise DataError(f"{first.table.path} holds conversations, whose JSON is no text to learn; use --task chat")
        return kind or "chat"
    return kind or ("tagging" if first.has_lists else None)


class Data:
    def __init__(self, settings: Settings, say: Say, format_1: bool = False) -> None:
        """A run of `format_1` goes on as it began: any label is a name, and each spelling another."""
        sheets = [Sheet(source.train, source) for source in settings.tasks]
        self.config = hf.AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
        generator, self.settings = _generator(self.config), settings
        if format_1:
            kind = settings.task or ("tagging" if sheets[0].has_lists else None)
        else:
            kind = _kind_by_form(settings, sheets)
        if kind in WRITERS and ("causal" if kind == "chat" else kind) != generator:
            what = f"is a {generator} model" if generator else "writes no text"
            raise ValueError(f"task is {kind!r}, but {settings.model} {what}")
        for source, sheet in zip(settings.tasks, sheets, strict=True):
            plain = kind == "causal" or (kind is None and generator == "causal" and len(sheet.table.columns) == 1)
            whole = plain or (kind == "chat" and sheet.has_conversations)
            sheet.need(*([] if whole and source.label is None else ["label"]))
            if kind == "tagging" and sheet.columns["pair"]:
                raise DataError(f"{source.train} has the second text {sheet.columns['pair']!r}, and tagging takes one")
        said: list[str] = []
        self.train = [sheet.read(kind, said.append, format_1) for sheet in sheets]
        if kind is None:
            kind, doubt = (
                (kinds.of_names(self.train, generator), None) if format_1 else kinds.infer(self.train, generator)
            )
            if kind not in ("classification", generator):
                said.clear()
                self.train = [sheet.read(kind, said.append) for sheet in sheets]
            said += [f"the task is taken to be {kind}: {doubt}"] * bool(doubt)
        for message in said:
            say(message)
        self.kind: str = kind
        self.tasks = [self._task(index, sheet, say, format_1) for index, sheet in enumerate(sheets)]
        self.validation, self.eval = dict[int, list[Example]](), dict[int, list[Example]]()

    def _task(self, index: int, sheet: Sheet, say: Say, format_1: bool) -> TaskSpec:
        source, several, examples = self.settings.tasks[index], len(self.settings.tasks) > 1, self.train[index]
        prefix = f"{source.name}: " if source.prefix is None and several else source.prefix or ""
        task = TaskSpec(source.name, prefix, sheet.columns, [], separator=source.label_separator)
        if self.kind in NAMED:
            spellings = {} if format_1 else labels.merged(Counter(names_in(examples)), source.train, say)
            self.train[index] = _respelt(examples, spellings, self.kind)
            task.labels = _names(self.train[index], self.kind, source.train)
            inner = self.kind == "multilabel" and not task.separator and kinds.separator_in(task.labels)
            if inner:
                say(f"{source.train}: a label with {inner!r} is taken as one; --label-separator '{inner}' parts it")
            task.typed = bool(sheet.has_typed_labels(sheet.columns["label"]))
        elif self.kind == "regression":
            values = [one.label for one in examples]
            task.labels, task.offset, task.scale = (
                [str(sheet.columns["label"])],
                statistics.fmean(values),
                statistics.pstdev(values),
            )
            if not task.scale:
                raise DataError(
                    f"{source.train} has only the label {values[0]:g}, and there is nothing to tell it from"
                )
        elif self.kind == "chat":
            firsts = (one.text.messages[0] for one in examples)
            systems = {first["content"] if first["role"] == "system" else None for first in firsts}
            task.system = systems.pop() if len(systems) == 1 else None
        return task

    def complete(self, recipe: Recipe, say: Say) -> None:
        """Once the method is known, which may depend on the kind: the spec, and what is held out."""
        settings = self.settings
        lengths = _lengths(settings, self.config, recipe.prompt, self.kind)
        self.spec = Spec(settings.model, self.kind, self.tasks, *lengths, recipe.gated, quantize=settings.quantize)
        if settings.class_weights and self.kind not in NAMED:
            raise ValueError(f"class_weights is given, but the task is {self.kind}, which has no classes")
        for index, source in enumerate(settings.tasks):
            if source.eval is not None:
                self.eval[index] = read_held_out(source.eval, source, self.spec, index, say)
            if settings.eval_split is not None:
                self.train[index], self.validation[index] = split(self.train[index], self.kind, settings, source.train)
        if settings.eval_split is None and (settings.eval_steps or settings.patience):
            self.validation = self.eval

    def digest(self) -> str:
        """Of what is trained on, whatever the files' form."""
        return digest_of(self.train, "\0".join(task.prefix for task in self.tasks))


def digest_of(tasks: Iterable[Sequence[Example]], start: str = "") -> str:
    digest = hashlib.sha256(start.encode())
    for example in (example for examples in tasks for example in examples):
        digest.update(json.dumps(example).encode())
    return digest.hexdigest()
