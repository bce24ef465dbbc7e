"""`evaluate`: a trained folder's scores on held-out rows, beside what a constant answer gets."""

import itertools
import math
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from peft_kernels import atomic, plots
from peft_kernels.training import metrics
from peft_kernels.training.data import read_held_out
from peft_kernels.training.examples import Example, Say
from peft_kernels.training.folder import CONFUSION, Folder
from peft_kernels.training.losses import Loss
from peft_kernels.training.metrics import Scores
from peft_kernels.training.predictor import Predictor, task_named
from peft_kernels.training.settings import Source
from peft_kernels.training.splitting import question
from peft_kernels.training.validating import mean_loss

_MOST_DRAWN = 150  # labels in a picture


class Report(NamedTuple):
    scores: Scores
    baseline: Scores  # of the rows' most common label, or their mean; empty for a model that writes text
    classes: dict[str, Scores]  # precision, recall, F1, the baseline's F1, and rows
    picture: Path | None


def _of_texts(predictor: Predictor, task: int, examples: Sequence[Example]) -> Scores:
    codec, kind, scores = predictor.codecs[task], predictor.spec.kind, Scores()
    if examples[0].label is None or kind == "chat":
        loss = mean_loss(Loss(predictor.model, kind, 1, False, None), codec, codec.encode(examples), 1)
        scores["perplexity"] = math.exp(min(loss, 700))
    if examples[0].label is None:
        return scores
    asked, references = dict[str, Example](), dict[str, list[str]]()
    for one in examples:  # rows with the same text give it several references
        asked[key := question(one, kind)] = one._replace(text=one.text.answered()) if kind == "chat" else one
        references.setdefault(key, []).append(codec.reference(one).strip())
    found = [str(answer.prediction) for answer in predictor(task, list(asked.values()))]
    return metrics.of_texts(found, list(references.values())) | scores


def constant_answer(kind: str, found: Sequence[Any]) -> str | None:
    """A warning, where all of several rows get one answer."""
    answers = list(itertools.chain(*found)) if kind == "tagging" else found
    if len(answers) < 2 or kind == "regression" or any(answer != answers[0] for answer in answers):
        return None
    advice = "train for longer or at another --learning-rate, or with --class-weights balanced"
    return f"warning: the model predicts {answers[0] or 'no label'!r} for everything; {advice}"


def scored(
    predictor: Predictor, task: int, examples: Sequence[Example], path: str, say: Say
) -> tuple[Scores, list[Any]]:
    """With a head's predictions."""
    kind, found, true = predictor.spec.kind, list[Any](), [one.label for one in examples]
    if predictor.spec.writes:
        scores = _of_texts(predictor, task, examples)
    else:
        found = [answer.prediction for answer in predictor(task, examples)]
        scores = metrics.OF_HEADS[kind](found, true)
        if warning := constant_answer(kind, found):
            say(f"{path}: {warning}")
    predictor.codecs[task].report(path, say)
    return {name: float(value) for name, value in scores.items()}, found


def _baseline(kind: str, true: list[Any]) -> list[Any]:
    if kind == "regression":
        return [statistics.fmean(true)] * len(true)
    counts = Counter(true if kind == "classification" else itertools.chain(*true))
    if kind == "multilabel":
        return [[name for name, count in counts.items() if count > len(true) / 2]] * len(true)
    [(most, _)] = counts.most_common(1)
    return [most if kind == "classification" else [most] * len(own) for own in true]


def _by_class(found: list[list[str]], constant: list[list[str]], true: list[list[str]]) -> dict[str, Scores]:
    """Each row has a set of labels."""
    from sklearn.metrics import precision_recall_fscore_support

    both, theirs, names = metrics.indicators([*found, *constant], true)
    report = {}
    for name, ours, base, own in zip(names, *(t.T for t in (*np.split(both, 2), theirs)), strict=True):
        scores, baseline = (
            precision_recall_fscore_support(own, t, average="binary", zero_division=0) for t in (ours, base)
        )
        report[name] = dict(zip(("precision", "recall", "F1"), map(float, scores[:3]), strict=True))
        report[name] |= {"baseline F1": float(baseline[2]), "rows": int(own.sum())}
    return report


def _draw(kind: str, found: list[Any], true: list[Any], path: Path) -> None:
    """The most common labels, where there are too many to read."""
    from sklearn.metrics import confusion_matrix

    if kind == "regression":
        return plots.scatter(true, found, path)
    names = sorted(name for name, _ in Counter(itertools.chain(*true, *found)).most_common(_MOST_DRAWN))
    if kind != "multilabel":
        return plots.confusion(confusion_matrix(np.ravel(true), np.ravel(found), labels=names), names, names, path)
    cells = [[(name in own, name in ours) for own, ours in zip(true, found, strict=True)] for name in names]
    counts = [[own.count((has, True)), own.count((has, False))] for own in cells for has in (True, False)]
    rows = [f"{word}{name}" for name in names for word in ("", "not ")]
    return plots.confusion(np.array(counts or [[0, 0]]), rows or [""], ["present", "absent"], path)


def evaluate(
    adapter: str | os.PathLike[str], source: Source, picture: str | os.PathLike[str] | None = None, *,
    say: Say = lambda message: None, **options: Any,
) -> Report:  # fmt: skip
    """What `peft-kernels evaluate` does, for the file `source.train` and the task `source.name`."""
    spec = Folder(Path(adapter)).spec()
    task, kind, path = task_named(spec, source.name), spec.kind, Path(picture or Path(adapter) / CONFUSION)
    if spec.writes and picture is not None:
        raise ValueError("--plot is given, but a model that writes text has no confusion matrix")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {path}; it must end in .png, .svg or .pdf")
    if source.label_separator and kind != "multilabel":
        raise ValueError(f"--label-separator is given, but the task is {kind}")
    examples = read_held_out(source.train, source, spec, task, say)
    scores, found = scored(Predictor(Path(adapter), spec, **options), task, examples, source.train, say)
    if spec.writes:
        return Report(scores, {}, {}, None)
    constant = _baseline(kind, true := [one.label for one in examples])
    baseline = {name: float(value) for name, value in metrics.OF_HEADS[kind](constant, true).items()}
    if kind in ("classification", "tagging"):  # as sets of one label
        found, constant, true = (
            [[name] for name in (own if kind == "classification" else itertools.chain(*own))]
            for own in (found, constant, true)
        )
    try:
        with atomic.replacing(path) as new:
            _draw(kind, found, true, new)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}; name another file with --plot") from error
    return Report(scores, baseline, {} if kind == "regression" else _by_class(found, constant, true), path)
