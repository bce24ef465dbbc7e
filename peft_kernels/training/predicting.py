"""`predict`: a trained folder's answers to the rows of a file."""

import dataclasses
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from peft_kernels.training.columns import Columns
from peft_kernels.training.evaluating import constant_answer
from peft_kernels.training.examples import Say, Sheet
from peft_kernels.training.folder import Folder
from peft_kernels.training.predictor import HELD, Predictor, task_named
from peft_kernels.training.settings import Source
from peft_kernels.training.spec import NAMED, Spec
from peft_kernels.training.tables import Row, writing

__all__ = ["Predictor", "Source", "predict"]
_ENOUGH_ROWS = 20  # for one answer to all of them to be a sign of a fault


def _for_writing(spec: Spec, max_new_tokens: int | None) -> Spec:
    if max_new_tokens is None:
        return spec
    if spec.positions is not None and max_new_tokens > (most := spec.positions - 2):
        raise ValueError(f"max_new_tokens is {max_new_tokens}, and the model has room for {most}")
    return dataclasses.replace(spec, max_new_tokens=max_new_tokens)


def _generation(
    beams: int | None, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
) -> dict[str, Any]:
    """Greedy, unless an option of sampling is given."""
    if temperature is not None and not 0 <= temperature < float("inf"):
        raise ValueError(f"temperature is {temperature}; it must be positive, or 0 for the likeliest token")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p is {top_p}; it must be over 0, and at most 1")
    if temperature == 0 and (top_k or top_p):
        raise ValueError("temperature is 0, which takes the likeliest token, so top_k and top_p would do nothing")
    if not (temperature or top_k or top_p):
        if seed is not None:
            raise ValueError("seed is given, but nothing is sampled; give --temperature, --top-k or --top-p")
        return {"num_beams": beams or 1}
    sampling = {"temperature": temperature or 1.0, "top_k": top_k or 0, "top_p": top_p or 1.0}
    return {"num_beams": beams or 1, "do_sample": True, **sampling}


def _columns(spec: Spec, task: int, sheet: Sheet, out: Path, top_k: int | None, probabilities: bool) -> Columns:
    """Labels come in the type that the input has them in, so that the two compare. Without any, in training's."""
    own = spec.tasks[task]
    if (probabilities or (top_k and not spec.writes)) and spec.kind not in ("classification", "multilabel"):
        raise ValueError(f"top_k and probabilities rank the classes of a text, and this model does {spec.kind}")
    typed = sheet.has_typed_labels(own.columns.get("label") and sheet.table.find(str(own.columns["label"])))
    typed = spec.kind in NAMED and (own.typed if typed is None else typed)
    return Columns(spec.kind, own, out.suffix.lower() == ".csv", typed, min(top_k or 0, len(own.labels)), probabilities)


def predict(
    adapter: str | os.PathLike[str], source: Source, out: str | os.PathLike[str], *, overwrite: bool = False,
    beams: int | None = None, max_new_tokens: int | None = None, say: Say = lambda message: None,
    advance: Callable[[int], None] = lambda rows: None, top_k: int | None = None, probabilities: bool = False,
    temperature: float | None = None, top_p: float | None = None, seed: int | None = None, **options: Any,
) -> int:  # fmt: skip
    """What `peft-kernels predict` does, for the file `source.train` and the task `source.name`. Returns the rows."""
    out, spec = Path(out), Folder(Path(adapter)).spec()
    given = {"beams": beams, "max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    for name in (name for name, value in given.items() if value is not None and not spec.writes):
        raise ValueError(f"{name} is for a model that writes text, and this one does {spec.kind}")
    if spec.writes:
        spec, options = (
            _for_writing(spec, max_new_tokens),
            options | _generation(beams, temperature, top_k, top_p, seed),
        )
    if out.exists() and (not overwrite or out.samefile(source.train)):
        raise FileExistsError(
            f"{out} " + ("is the input" if overwrite else "exists; name another file, or pass --overwrite")
        )
    task = task_named(spec, source.name)
    sheet = Sheet(source.train, source, spec.tasks[task].columns).like(spec.tasks[task].columns, False, spec.kind)
    added = (columns := _columns(spec, task, sheet, out, top_k, probabilities)).names
    while any(map(sheet.table.find, added)):
        added = [f"new_{name}" for name in added]
    rows, count, empty, sample = iter(sheet.table), 0, list[Row](), list[Any]()
    with writing(out, [*sheet.table.columns, *added]) as write:
        predictor = Predictor(Path(adapter), spec, **options)
        torch.manual_seed(seed or 0)
        while chunk := list(itertools.islice(rows, HELD * predictor.batch_size)):
            examples = [sheet.example(row, spec.kind) for row in chunk]
            answers = iter(found := predictor(task, [example for example in examples if example.text]))
            for row, example in zip(chunk, examples, strict=True):
                own = dict(zip(added, columns.values(next(answers)), strict=True)) if example.text else {}
                write((row.cells if row.values is None else row.values) | own)
                empty += [] if example.text else [Row(row.line, {})]
            if len(sample) < _ENOUGH_ROWS or constant_answer(spec.kind, sample):
                sample = [*sample[:_ENOUGH_ROWS], *(answer.prediction for answer in found)]
            advance(count := count + len(chunk))
    for note in sheet.table.notes:
        say(note)
    if empty:
        say(f"rows with no text, and so no prediction: {len(empty):,}; the first is {sheet.table.where(empty[0])}")
    if len(sample) >= _ENOUGH_ROWS and not spec.writes and (warning := constant_answer(spec.kind, sample)):
        say(warning)
    predictor.codecs[task].report(source.train, say)
    return count
