"""From a table's rows to examples, and from examples to the kind of task."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from peft_kernels.training.settings import Source
from peft_kernels.training.tables import Cell, DataError, Row, Table, open_table

Say = Callable[[str], None]
_USUAL = {"text": ("text", "tokens"), "pair": ("pair", "text_pair"), "label": ("label", "tags")}
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++"""
_LIST = re.compile(rf"\s*+\[\s*+(?:(?:{_ITEM})\s*+,?\s*+)*+\]\s*+")


class Example(NamedTuple):
    text: Any  # a string, or for tagging a list of words
    pair: str | None
    label: Any  # a string, a list of tags, or None


class Sheet:
    """A table, and the columns that hold each role."""

    def __init__(self, path: str, source: Source, usual: dict[str, str | None] | None = None) -> None:
        """`usual` has names to look for first where the source gives none, such as those of the training file."""
        names = {
            role: [given] if (given := getattr(source, role)) else list(filter(None, [(usual or {}).get(role), *own]))
            for role, own in _USUAL.items()
        }
        options = {name: getattr(source, name) for name in ("columns", "encoding", "separator", "sheet")}
        self.table: Table = open_table(path, expected=[name for own in names.values() for name in own], **options)
        self.names, self.has_pair = names, source.pair is not None
        self.columns = {role: next(filter(None, map(self.table.find, own)), None) for role, own in names.items()}
        self.need("text", *(["pair"] if source.pair else []))
        if (label := self.columns["label"]) is not None and label in (self.columns["text"], self.columns["pair"]):
            if source.label is not None:
                raise DataError(f"{path}: the column {label!r} cannot be both a text and the label")
            self.columns["label"] = None

    def need(self, *roles: str) -> None:
        for role in (role for role in roles if self.columns[role] is None):
            found = ", ".join(f"{name:.40}" for name in self.table.columns[:20])
            raise DataError(
                f"{self.table.path} has no column {self.names[role][0]!r}, only {found}; name the one to use with "
                f"--{role}, or if the file has no header, name them all with --columns"
            )

    def like(self, trained: dict[str, str | None], labelled: bool) -> "Sheet":
        """With the roles that the training file had, and no others."""
        roles = [role for role, column in trained.items() if column and (labelled or role != "label")]
        if self.has_pair and "pair" not in roles:
            raise DataError("--pair is given, but the model was trained on single texts")
        self.need(*roles)
        self.columns = {role: column if role in roles else None for role, column in self.columns.items()}
        return self

    def example(self, row: Row, tagging: bool) -> Example:
        """A cell that is empty, or holds only spaces, is None."""
        cells: list[Any] = [None if column is None else row.cells.get(column) for column in self.columns.values()]
        cells = [cell if isinstance(cell, list) or (cell and cell.strip()) else None for cell in cells]
        if tagging:
            return Example(_items(cells[0]), None, _items(cells[2]))
        for column in (column for column, cell in zip(self.columns.values(), cells, strict=True) if type(cell) is list):
            raise DataError(f"{self.table.where(row)}: {column} holds a list, which only the task 'tagging' takes")
        text, pair, label = cells
        return Example(text, pair if self.columns["pair"] is None else pair or "", label and label.strip())

    @property
    def has_lists(self) -> bool:
        """Whether its texts are lists of words: by their column's name, or by the first of them."""
        cells = (row.cells.get(str(self.columns["text"])) for row in self.table)
        first = next(filter(None, cells), "")
        named = self.columns["text"] == self.table.find("tokens") and self.table.find("tags") is not None
        return named or isinstance(first, list) or bool(_LIST.fullmatch(first))

    def _whole(self, tagging: bool, dropped: list[Row]) -> Iterator[Example]:
        for row in self.table:
            example = self.example(row, tagging)
            if not example.text or (self.columns["label"] is not None and not example.label):
                dropped.append(Row(row.line, {}))
            elif tagging and len(example.text) != len(example.label):
                raise DataError(f"{self.table.where(row)}: {len(example.text)} words have {len(example.label)} tags")
            else:
                yield example

    def read(self, tagging: bool, say: Say) -> list[Example]:
        dropped: list[Row] = []
        examples = list(self._whole(tagging, dropped))
        for note in self.table.notes:
            say(note)
        if dropped:
            first = self.table.where(dropped[0])
            say(f"rows left out for an empty text or label: {len(dropped):,}; the first is {first}")
        if not examples:
            raise DataError(f"{self.table.path} has no row with a text{' and a label' * bool(self.columns['label'])}")
        return examples


def _items(cell: Cell) -> list[str] | None:
    """In a text cell, they have spaces between them, or are a list as JSON, Python or NumPy writes it."""
    if not isinstance(cell, str):
        return cell
    if _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError):
            return [str(item) for item in json.loads(cell)]
        with contextlib.suppress(ValueError, SyntaxError):
            return [str(ast.literal_eval(item)) for item in re.findall(_ITEM, cell)]
    return cell.split()


def infer_kind(tasks: Sequence[Sequence[Example]], generator: str | None) -> str:
    """Of tasks with no lists. `generator` is the kind in which the model writes text, if it does."""
    labels = [[example.label for example in examples] for examples in tasks]
    repeat = all(own[0] is not None and len(set(own)) <= len(own) / 2 for own in labels)
    if generator is not None and (len(tasks) > 1 or not repeat):
        return generator
    if not repeat and any(len(set(own)) > max(100, len(own) / 2) for own in labels):
        raise DataError(
            "most labels occur only once, so they hardly name classes, and this model writes no text; "
            "use a model that does, or pass --task classification"
        )
    return "classification"
