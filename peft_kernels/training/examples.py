"""From a table's rows to examples."""

import ast
import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from peft_kernels.training import conversations, labels
from peft_kernels.training.conversations import ASSISTANT, Chat, is_conversation, messages_in
from peft_kernels.training.settings import Source
from peft_kernels.training.tables import Cell, DataError, Row, Table, open_table

Say = Callable[[str], None]
_CHATS = ("messages", "conversations")
_USUAL = {"text": ("text", "tokens", *_CHATS, "prompt"), "pair": ("pair", "text_pair"), "label": ("label", "tags")}
_COMPLETION = "completion"  # the label of a column named prompt
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++"""
_LIST = re.compile(rf"\s*+\[\s*+(?:(?:{_ITEM})\s*+,?\s*+)*+\]\s*+")
_BRACKETED = re.compile(r"\s*(?:[\[{]([^][{}]*)[]}]|set\(\))\s*")  # a set, or a list without quotes


class Example(NamedTuple):
    text: Any  # a string, a list of words for tagging, or a `Chat`
    pair: str | None
    label: Any  # a string, a number, a list of tags or labels, a chat's last answer, or None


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
        self.names, self.source = names, source
        self.columns = {role: next(filter(None, map(self.table.find, own)), None) for role, own in names.items()}
        self.need("text", *(["pair"] if source.pair else []))
        if (label := self.columns["label"]) is not None and label in (self.columns["text"], self.columns["pair"]):
            if source.label is not None:
                raise DataError(f"{path}: the column {label!r} cannot be both a text and the label")
            self.columns["label"] = None
        elif source.label is None and self.columns["text"] == self.table.find("prompt"):
            self.columns["label"] = label or self.table.find(_COMPLETION)

    def need(self, *roles: str) -> None:
        for role in (role for role in roles if self.columns[role] is None):
            found = ", ".join(f"{name:.40}" for name in self.table.columns[:20])
            raise DataError(
                f"{self.table.path} has no column {self.names[role][0]!r}, only {found}; name the one to use with "
                f"--{role}, or if the file has no header, name them all with --columns"
            )

    def like(self, trained: dict[str, str | None], labelled: bool, kind: str) -> "Sheet":
        """With the roles that the training file had, and no others. Conversations come in any form."""
        if kind == "chat":
            self.columns["label"] = self.columns["label"] if labelled else None
            self.prefer_conversations()
            self.need(*["label"] * (labelled and not self.has_conversations))
            return self
        roles = [role for role, column in trained.items() if column and (labelled or role != "label")]
        if self.source.pair is not None and "pair" not in roles:
            raise DataError("--pair is given, but the model was trained on single texts")
        self.need(*roles)
        self.columns = {role: column if role in roles else None for role, column in self.columns.items()}
        return self

    def _first(self, column: str | None) -> Cell:
        return next(filter(None, (row.cells.get(str(column)) for row in self.table)), "")

    @property
    def has_lists(self) -> bool:
        """Whether its texts are lists of words: by their column's name, or by the first of them."""
        named = self.columns["text"] == self.table.find("tokens") and self.table.find("tags") is not None
        return named or is_list(self._first(self.columns["text"]))

    def _holds_conversations(self, column: str | None) -> bool:
        """By its first cell; or, where its name says so, by any list of objects."""
        if column is None or column not in map(self.table.find, _CHATS):
            return is_conversation(self._first(column))
        return any(conversations.OBJECTS.match(str(row.cells.get(column))) for row in self.table)

    @property
    def has_conversations(self) -> bool:
        return self._holds_conversations(self.columns["text"])

    def prefer_conversations(self) -> None:
        """Data sets often hold the same rows as plain text too, or have a label about a whole conversation."""
        own = next(filter(None, map(self.table.find, _CHATS)), None)
        if self.source.text is None and own is not None and self._holds_conversations(own):
            self.columns["text"] = own
        if self.source.label is None and self.has_conversations and self.columns["text"] == own:
            self.columns["label"] = None

    def _cell(self, row: Row, column: str | None) -> Cell:
        """One that is empty, or holds only spaces, is None."""
        if column is not None and column in row.faults:
            raise DataError(f"{self.table.where(row)}: {column} {row.faults[column]}")
        cell = None if column is None else row.cells.get(column)
        return cell if isinstance(cell, list) or (cell and cell.strip()) else None

    def _chat(self, row: Row, text: Any, pair: Any, label: Any) -> Example:
        system, tools = (self._cell(row, self.table.find(name)) for name in ("system", "tools"))
        text = text if pair is None or text is None or is_conversation(text) else f"{text}\n{pair}"
        try:
            if not text:
                return Example(None, None, None)
            named = self.columns["text"] in map(self.table.find, _CHATS)
            if named and conversations.OBJECTS.match(text) and not is_conversation(text):
                raise ValueError("has turns with no role; give each a role and a content")
            messages = [*messages_in(text, "user"), *(messages_in(label, ASSISTANT) if label else ())]
            if isinstance(system, str) and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            chat = Chat(messages, conversations.tools_in(tools))
            if str(self.table.path).lower().endswith(".parquet"):
                chat = Chat(*map(conversations.without_nulls, chat))
        except ValueError as error:
            raise DataError(f"{self.table.where(row)}: the conversation {error}") from error
        lacks_label = self.columns["label"] is not None and not label
        return Example(chat, None, None if lacks_label else chat.answer)

    def _set_of_labels(self, row: Row, cell: Any) -> list[str] | None:
        separator = self.source.label_separator
        if is_list(cell):
            found = items(cell) or []
        elif inside := _BRACKETED.fullmatch(cell or ""):
            parts = [own.strip() for own in (inside[1] or "").split(separator or ",")]
            if {"null", "None", "nan"} & set(parts):
                raise DataError(f"{self.table.where(row)}: the labels {cell!r:.40} have a missing value among them")
            found = [own.strip("'\"") for own in parts]
        elif cell is None and not separator:
            return None
        else:
            found = (cell or "").split(separator) if separator else [cell]
        return sorted({own.strip() for own in found} - {""})

    def _label(self, row: Row, cell: Any, kind: str | None) -> Any:
        if kind == "multilabel":
            return self._set_of_labels(row, cell)
        if kind != "regression" or cell is None:
            return cell.strip() if isinstance(cell, str) else cell
        if (value := labels.number(cell.strip(), comma=True)) is None:
            raise DataError(
                f"{self.table.where(row)}: the label {cell!r:.40} is no plain number; "
                "write it as in 1234.5, or pass --task classification"
            )
        return value

    def example(self, row: Row, kind: str | None) -> Example:
        """While the kind of task is not known, a label may be a list."""
        cells: list[Any] = [self._cell(row, column) for column in self.columns.values()]
        if kind == "tagging":
            return Example(items(cells[0]), None, items(cells[2]))
        for (role, column), cell in zip(self.columns.items(), cells, strict=True):
            if (
                isinstance(cell, list)
                and (cell or kind != "chat")
                and (role != "label" or kind not in (None, "multilabel"))
            ):
                taker = "the tasks 'multilabel' and 'tagging' take" if role == "label" else "the task 'tagging' takes"
                raise DataError(f"{self.table.where(row)}: {column} holds a list, which only {taker}")
        text, pair, label = cells
        if kind == "chat":
            return self._chat(row, text, pair, label)
        return Example(text, pair if self.columns["pair"] is None else pair or "", self._label(row, label, kind))

    def _has_error(self, row: Row) -> bool:
        """A workbook marks such a cell itself. In JSON it can only be text, unless it is a label."""
        roles = ("label",) if row.values is not None else self.columns
        columns = (column for role in roles if (column := self.columns[role]) and column not in row.faults)
        return any(labels.is_error(row.cells.get(column)) for column in columns)

    def read(self, kind: str | None, say: Say, keeps_errors: bool = False) -> list[Example]:
        examples, left_out = list[Example](), defaultdict[str, list[int]](list)
        labelled = self.columns["label"] is not None or kind == "chat"
        for row in self.table:
            one = None if not keeps_errors and self._has_error(row) else self.example(row, kind)
            if one is None or (kind == "multilabel" and any(map(labels.is_error, one.label or ()))):
                left_out["a spreadsheet's error, such as #N/A"].append(row.line)
            elif not one.text or (labelled and one.label in (None, *[[]] * (kind == "tagging"))):
                left_out["no answer of the assistant" if kind == "chat" else "an empty text or label"].append(row.line)
            elif kind == "tagging" and len(one.text) != len(one.label):
                raise DataError(f"{self.table.where(row)}: {len(one.text)} words have {len(one.label)} tags")
            else:
                examples.append(one)
        for note in self.table.notes:
            say(note)
        for cause, lines in left_out.items():
            say(f"rows left out for {cause}: {len(lines):,}; the first is {self.table.where(Row(lines[0], {}))}")
        if not examples:
            wanted = (
                "a conversation in which the assistant answers"
                if kind == "chat"
                else "a text" + " and a label" * labelled
            )
            raise DataError(f"{self.table.path} has no row with {wanted}")
        return examples

    def has_typed_labels(self, column: str | None) -> bool | None:
        """Whether the first in that column is a number or a boolean, and not text. None where it has none."""
        found = ((row.values or row.cells).get(str(column)) for row in self.table)
        first = next((value for value in found if value not in (None, "", [])), None) if column else None
        return None if first is None else not isinstance(first[0] if isinstance(first, list) else first, str)


def is_list(cell: Cell) -> bool:
    return isinstance(cell, list) or (cell is not None and bool(_LIST.fullmatch(cell)))


def items(cell: Cell) -> list[str] | None:
    """In a text cell, they have spaces between them, or are a list as JSON, Python or NumPy writes it."""
    if not isinstance(cell, str):
        return cell
    if _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError):
            return [str(item) for item in json.loads(cell)]
        with contextlib.suppress(ValueError, SyntaxError):
            return [str(ast.literal_eval(item)) for item in re.findall(_ITEM, cell)]
    return cell.split()
