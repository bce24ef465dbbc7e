"""CoNLL: a token and its tag on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice

from peft_kernels.training.tables.table import MAX_ROW, TOO_LONG, Cell, DataError, Row, Table, fold
from peft_kernels.training.tables.text import TextFile

_HEAD = 500  # lines that the layout is told from
_SPAN_TAG = re.compile(r"[OBI]|[BIESLUM][-_]\S+")
_METADATA = re.compile(r"# ?[\w.:\- ]+ = |# new(doc|par)\b")
_CONLL_U = 10  # fields; the second is the word, and the fourth its part of speech


def _fields(line: str) -> list[str]:
    """Not str.split(), since a no-break space may be a token."""
    line = line.rstrip(" \t\n")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.findall("[^ ]+", line)


def _token_lines(lines: Sequence[str]) -> list[list[str]]:
    """Those that are surely no comment."""
    return [_fields(line) for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]


def _header(lines: Sequence[str], expected: Sequence[str]) -> list[str]:
    """The names of the first and the last field, if the first line has them."""
    fields = _fields(lines[0]) if lines else []
    names = [fields[0], fields[-1]] if len(fields) > 1 else []
    return names if len(set(map(fold, names)) & set(map(fold, expected))) == 2 else []


def looks_like_conll(file: TextFile, expected: Sequence[str]) -> bool:
    """For the extensions that other formats have too. Under a header, it also takes gaps and a B- tag to tell."""
    lines = file.head(_HEAD)
    headed, gaps = bool(_header(lines, expected)), not all(map(str.strip, "\n".join(lines).strip().split("\n")))
    rows = _token_lines(lines[headed:])
    if headed and not (gaps and any(row[-1].startswith("B-") for row in rows)):
        return False
    if not rows:
        return False
    if all(len(row) == 1 for row in rows):
        wanted = set(map(fold, expected))
        return "tokens" in wanted and gaps and fold(rows[0][0]) not in wanted
    tags = [row[-1] for row in rows if len(row) == len(rows[0]) > 1 and " " not in row[0]]
    tagged = sum(bool(_SPAN_TAG.fullmatch(tag)) for tag in tags)
    # A few damaged lines should be reported as such, and not turn the file into another format.
    return "O" in tags and bool(_SPAN_TAG.fullmatch(rows[0][-1])) and tagged >= 0.8 * len(rows)


def read_conll(file: TextFile, expected: Sequence[str]) -> Table:
    source, lines = file.source, file.head(_HEAD)
    header = _header(lines, expected)
    lines = lines[bool(header) :]
    rows = _token_lines(lines) or [_fields(line) for line in lines if line.strip()]
    if not rows:
        raise DataError(f"{source.path} is empty")
    widths = Counter(map(len, rows))
    width = widths.most_common(1)[0][0]
    tabs = any("\t" in line.strip() for line in lines if not line.startswith("#"))
    spans = all(_SPAN_TAG.fullmatch(row[-1]) for row in rows)
    numbered = width > 2 and len(rows) > 1 and all(re.fullmatch(r"\d+([-.]\d+)?", row[0]) for row in rows)
    token, tag = int(numbered), 3 if numbered and width == _CONLL_U else width - 1
    columns = header or ["tokens", "tags"][:width]

    def is_comment(line: str, fields: list[str]) -> bool:
        if not line.startswith("#"):
            return False
        if numbered or _METADATA.match(line):
            return True
        if width == 1:
            return line.startswith("# ") and len(fields) > 1
        if len(fields) == width and "\t" in line.strip():
            return False
        return len(fields) != width or ((tabs or spans) and not _SPAN_TAG.fullmatch(fields[-1]))

    def sentence(start: int, words: list[list[str]]) -> Row:
        cells: dict[str, Cell] = {name: [w[at] for w in words] for name, at in zip(columns, (token, tag), strict=False)}
        return Row(start, cells)

    def read(counts: Counter[str]) -> Iterator[Row]:
        start, size, words = 0, 0, list[list[str]]()
        for number, line in islice(dropwhile(lambda pair: not pair[1].strip(), file), bool(header), None):
            fields = _fields(line)
            if not fields or fields[0] == "-DOCSTART-":
                counts["-DOCSTART- lines skipped"] += bool(fields)
                if words:
                    yield sentence(start, words)
                words = []
            elif (not words or _METADATA.match(line)) and is_comment(line, fields):
                counts["comment lines skipped"] += 1
            elif len(fields) != width or not fields[token]:
                found = sum(map(bool, fields))
                raise source.error(number, f"the line has {found} fields, but the others have {width}: {line[:80]!r}")
            elif numbered and not fields[0].isdigit():
                counts["lines skipped that are numbered as a range or an empty node"] += 1
            else:
                if not words:
                    start, size = number, 0
                if (size := size + len(line)) > MAX_ROW:
                    raise source.error(start, f"{TOO_LONG}; put a blank line after each sentence")
                words.append(fields)
        if words:
            yield sentence(start, words)

    notes = [f"read as CoNLL, with tokens from field {token + 1} and tags from field {tag + 1}"] * (width > 2)
    return Table(source, columns, read, [*file.notes, *notes])
