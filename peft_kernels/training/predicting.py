"""`predict`: a trained folder's answers to the rows of a file."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from peft_kernels import api
from peft_kernels.checkpoint import files
from peft_kernels.training.codecs import CODECS, Answer
from peft_kernels.training.examples import Example, Say, Sheet
from peft_kernels.training.folder import Folder
from peft_kernels.training.settings import Source
from peft_kernels.training.spec import Spec, default_dtype, load_base, load_tokenizer
from peft_kernels.training.tables import Row, writing

_HELD = 32  # batches that are in memory at once, and sorted by length


class Predictor:
    def __init__(
        self, folder: Path, spec: Spec, *, model: str | None = None, dtype: str | None = None, batch_size: int = 32,
        beams: int = 1,
    ) -> None:  # fmt: skip
        tokenizer, dtype = load_tokenizer(str(folder)), dtype or default_dtype()
        if not files.holds_whole_model(folder):
            loaded = api.load(load_base(spec, model or spec.model, tokenizer, dtype), folder)
        elif model is None:
            loaded = api.fuse(load_base(spec, str(folder), tokenizer, dtype))
        else:
            raise ValueError(f"model is given, but {folder} holds a whole model, and needs no base")
        self.model = loaded.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self.codecs = [CODECS[spec.kind](spec, task, tokenizer) for task in range(len(spec.tasks))]
        self.spec, self.batch_size, self.beams = spec, batch_size, beams

    @torch.no_grad()
    def __call__(self, task: int, examples: Sequence[Example]) -> list[Answer]:
        size, codec = _HELD * self.batch_size, self.codecs[task]
        chunks = (examples[start : start + size] for start in range(0, len(examples), size))
        return [answer for chunk in chunks for answer in codec.answer(self.model, chunk, self.batch_size, self.beams)]


def _task(spec: Spec, name: str | None) -> int:
    names = [task.name for task in spec.tasks]
    if name not in names and (name is not None or len(names) > 1):
        raise ValueError(
            f"--task-name is {name or 'missing'}; the tasks are {', '.join(filter(None, names)) or 'one, unnamed'}"
        )
    return 0 if name is None else names.index(name)


def _for_writing(spec: Spec, beams: int | None, max_new_tokens: int | None) -> Spec:
    if spec.labels and (beams or max_new_tokens):
        raise ValueError(f"beams and max_new_tokens are for a model that writes text, and this one does {spec.kind}")
    if max_new_tokens is None:
        return spec
    if spec.positions is not None and max_new_tokens > (most := spec.positions - 2):
        raise ValueError(f"max_new_tokens is {max_new_tokens}, and the model has room for {most}")
    return dataclasses.replace(spec, max_new_tokens=max_new_tokens)


def predict(
    adapter: str | os.PathLike[str], source: Source, out: str | os.PathLike[str], *, overwrite: bool = False,
    beams: int | None = None, max_new_tokens: int | None = None, say: Say = lambda message: None,
    advance: Callable[[int], None] = lambda rows: None, **options: Any,
) -> int:  # fmt: skip
    """What `peft-kernels predict` does, for the file `source.train` and the task `source.name`. Returns the rows."""
    out, spec = Path(out), _for_writing(Folder(Path(adapter)).spec(), beams, max_new_tokens)
    if out.exists() and (not overwrite or out.samefile(source.train)):
        raise FileExistsError(
            f"{out} " + ("is the input" if overwrite else "exists; name another file, or pass --overwrite")
        )
    task = _task(spec, source.name)
    sheet = Sheet(source.train, source, spec.tasks[task].columns).like(spec.tasks[task].columns, labelled=False)
    added = list(Answer._fields if spec.kind == "classification" else Answer._fields[:1])
    while any(map(sheet.table.find, added)):
        added = [f"new_{name}" for name in added]
    rows, count, empty = iter(sheet.table), 0, list[Row]()
    with writing(out, [*sheet.table.columns, *added]) as write:
        predictor = Predictor(Path(adapter), spec, beams=beams or 1, **options)
        while chunk := list(itertools.islice(rows, _HELD * predictor.batch_size)):
            examples = [sheet.example(row, spec.kind == "tagging") for row in chunk]
            answers = iter(predictor(task, [example for example in examples if example.text]))
            for row, example in zip(chunk, examples, strict=True):
                write(row.cells | dict(zip(added, next(answers) if example.text else (None, None), strict=False)))
                empty += [] if example.text else [Row(row.line, {})]
            advance(count := count + len(chunk))
    for note in sheet.table.notes:
        say(note)
    if empty:
        say(f"rows with no text, and so no prediction: {len(empty):,}; the first is {sheet.table.where(empty[0])}")
    predictor.codecs[task].report(source.train, say)
    return count
