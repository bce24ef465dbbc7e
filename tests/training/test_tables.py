"""Files as people save them read as the clean file does, and what is ambiguous names its file, line and cause."""

import csv
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peft_kernels.training.tables import DataError, open_table, table, writing

ROWS = [["Où est ma carte? It’s late", "NA"], ['a, b; "c"\td', "007"], ["two\nlines", "null"], ["=1+1", "1.50"]]
HEADER = ["text", "label"]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SENTENCES = [[["EU", "#", "naïve"], ["B-ORG", "O", "O"]], [["NA", '"'], ["B-LOC", "O"]]]
CONLL = 'EU\tB-ORG\n#\tO\nnaïve\tO\n\nNA\tB-LOC\n"\tO\n'


def read(name, content=None, names=HEADER, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = open_table(name, expected=names, **options)
    return [[row.cells[found.find(column)] for column in names] for row in found]


def delimited(rows=(HEADER, *ROWS), **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.value == "=1+1"):
            cell.data_type = "s"
    book.save(data := io.BytesIO())
    return data.getvalue()


def json_lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


UNTIDY = [["Messages, March"], [], [" Text ", "LABEL"], ROWS[0], [], ["", ""], *ROWS[1:], []]
TEXTS = {
    "clean.csv": delimited(),
    "semicolons.csv": delimited(delimiter=";"),
    "bars.csv": delimited(delimiter="|"),
    "tabs.csv": delimited(delimiter="\t"),
    "hint.csv": "sep=;\n" + delimited(delimiter=";"),
    "quoted.CSV": delimited(quoting=csv.QUOTE_ALL),
    "untidy.csv": delimited(UNTIDY),
    "indexed.csv": delimited([["", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]),
    "swapped.csv": delimited(row[::-1] for row in (HEADER, *ROWS)),
    "clean.tsv": delimited(delimiter="\t"),
    "untidy.tsv": delimited(UNTIDY, delimiter="\t"),
    "commas.txt": delimited(),
    "excel.txt": delimited(delimiter="\t"),
    "clean.jsonl": json_lines(),
    "untidy.jsonl": json_lines({" Text": text, "LABEL": label} for text, label in ROWS).replace("}\n", "}\n\n"),
    "lines.json": json_lines(),
    "clean.json": json.dumps(RECORDS, ensure_ascii=False, indent=1),
    "array.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_files_in_each_encoding_and_with_each_line_end(name):
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252":
        for end in "\n", "\r\n", "\r":
            assert read(name, TEXTS[name].replace("\n", end).encode(encoding)) == ROWS, (encoding, end)


@pytest.mark.parametrize("text", ["é", "€ °C", "a\xa0b", "—", "ÀÉÎ", "\x1b[0m µ", "OTTO é", "<meta charset=cp1252>é"])
def test_short_western_texts(text):
    for encoding in "utf-8", "utf-8-sig", "utf-16", "cp1252":
        assert read("a.txt", text.encode(encoding), ["text"]) == [[text]], encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
def test_the_only_accent_comes_late(encoding):
    text = "text,label\n" + f"{'word ' * 400},x\n" * 600 + "a,café"
    assert read("a.csv", text.encode(encoding))[-1] == ["a", "café"]


def test_workbooks():
    assert read("a.xlsx", workbook(one=[HEADER, *ROWS])) == ROWS
    assert read("a.xlsx", workbook(notes=[["Read me"]], one=UNTIDY)) == ROWS
    assert read("a.xlsx", workbook(one=[HEADER, ["a", 7.0]], two=[HEADER, *ROWS]), sheet="ONE") == [["a", "7"]]


def test_parquet():
    pq.write_table(pa.Table.from_pylist(RECORDS).rename_columns([" Text", "LABEL"]), "a.parquet", row_group_size=3)
    assert read("a.parquet") == ROWS
    pq.write_table(pa.table({"text": [["a", "b"]], "label": pa.array([0.1], pa.float32())}), "a.parquet")
    assert read("a.parquet") == [[["a", "b"], "0.1"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", CONLL),
        ("a.tsv", CONLL),
        ("a.txt", CONLL.replace("\t", " ").replace("\n", "\r\n")),
        ("a.conll", "-DOCSTART- -X- O\n\n" + CONLL.replace("\t", " NN ").replace("\n\n", "\n \n\n")),
        ("a.iob", "\ufeff# id = 1\n" + CONLL.rstrip()),
    ],
)
def test_conll(name, text):
    assert read(name, text, ["tokens", "tags"]) == SENTENCES


def test_options_and_bare_quotes():
    assert read("a.csv", delimited(ROWS, delimiter="~"), columns=HEADER, separator="~") == ROWS
    assert read("a.csv", "text,label\nпривет,a\n".encode("cp1251"), encoding="cp1251") == [["привет", "a"]]
    assert read("a.tsv", 'text\tlabel\n"so he\ta\nsaid"\tb\n') == [['"so he', "a"], ['said"', "b"]]


def test_what_is_skipped_is_counted():
    Path("a.csv").write_text(delimited([*UNTIDY, HEADER, ["short"]]), encoding="utf-8")
    found = open_table("a.csv")
    assert [row.line for row in found] == [4, 7, 8, 10, 13]
    assert sorted(note.removeprefix("a.csv: ") for note in found.notes) == [
        "empty rows skipped: 4",
        "rows skipped that repeat the column names: 1",
        "rows that lack their last cells, read as empty: 1",
        "title lines skipped above the header: 1",
    ]


def _bomb():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(40 << 20))
    return data.getvalue()


MISTAKES = [
    ("a.csv", "text,label\na,x\nb, c,x\n", "line 3: the row has 3 cells"),
    ("a.csv", 'text,label\na,x\n"b,x\nc,x\n', "line 3: a quote is opened and never closed"),
    ("a.csv", 'text,label\na,x\n"b,x\nc,x\nd",x\n', "line 3: a quote is opened and swallows the rows up to line 5"),
    ("a.csv", "text,label,label\na,x,y\n", "line 1: 2 columns are named 'label'"),
    ("a.csv", "text,label,Label\na,x,y\n", "could be column 'label' or 'Label'"),
    ("a.csv", "text,label\né,x\n".encode() + "é,x\n".encode("cp1252"), "line 3: this is not utf-8 text"),
    ("a.csv", "\n", "is empty"),
    ("a.csv", lambda: "text,label\n" + "a" * (table.MAX_ROW + 1), "line 2: the row is longer than the limit"),
    ("a.csv", "text,label," + ",".join(map(str, range(5000))), "more columns than the limit"),
    ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b",\n', "line 2: this is not valid JSON"),
    ("a.jsonl", '{"text": "a", "label": 1, "label": 2}\n', "line 1: two keys are named 'label'"),
    ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "line 1: .* is half of a character"),
    ("a.jsonl", '{"label": 1, "text": ' + "[" * 70 + "]" * 70 + "}", "line 1: values are nested deeper"),
    ("a.json", "[" * 100_000, "nested deeper"),
    ("a.json", '{"text": ["a"], "label": ["x"]}', "an array for each column"),
    ("a.conll", "a\tO\nb\tO\nc\n", "line 3: the line has 1 fields"),
    ("a.parquet", "text,label\n", "is no Parquet file"),
    ("a.xlsx", "text,label\n", "is no xlsx workbook"),
    ("a.xlsx", lambda: workbook(one=[HEADER, ["a", "=B1"]]), "row 2: cell B2 holds a formula with no saved result"),
    ("a.xlsx", lambda: workbook(one=[HEADER, ["#REF!", "x"]]), "row 2: cell A2 holds the error #REF!"),
    ("a.xlsx", lambda: workbook(one=[HEADER], two=[HEADER]), "choose one with --sheet"),
    ("a.xlsx", _bomb, "past the limit"),
    ("a.pkl", "", "names no format"),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[f"{n} {m}" for n, _, m in MISTAKES])
def test_a_mistake_names_its_place_and_cause(name, content, message):
    with pytest.raises(DataError, match=f"^{name}.*{message}"):
        read(name, content() if callable(content) else content)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_memory_does_not_grow_with_the_file(name):
    def peak(count):
        with writing(name, HEADER) as write:
            for index in range(count):
                write({"text": f"{index} {'word ' * 400}", "label": "x"})
        tracemalloc.start()
        try:
            assert sum(1 for _ in open_table(name)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) * 1.5 > peak(4000)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(*[st.text('ab1 ,;"\t\né€', max_size=8).map("x{}".format)] * 2), min_size=1, max_size=5))
def test_what_is_written_is_read_back(rows):
    for name in "a.csv", "a.jsonl":
        with writing(name, HEADER) as write:
            for row in rows:
                write(dict(zip(HEADER, row, strict=True)))
        assert read(name) == list(map(list, rows))


def test_formulas_stay_text_and_a_failure_keeps_the_earlier_file():
    with writing("a.csv", ["=a"]) as write:
        for cell in "=1", "+a", "-a", "@a", "-1.5":
            write({"=a": cell})
    with pytest.raises(KeyboardInterrupt), writing("a.csv", ["b"]):
        raise KeyboardInterrupt
    assert Path("a.csv").read_text().split() == ["'=a", "'=1", "'+a", "'-a", "'@a", "-1.5"]
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


def test_any_json_value_is_written():
    row = {"a": 2**70, "b": -1.0, "c": True, "d": None, "e": [], "f": {"é": [1, None]}}
    for name in "a.csv", "a.jsonl":
        with writing(name, list(row)) as write:
            write(row)
    assert Path("a.jsonl").read_text("utf-8") == json_lines([row])
    assert read("a.csv", names=list(row)) == [[str(2**70), "-1.0", "true", None, "[]", '{"é": [1, null]}']]


def test_a_failure_to_write_names_the_file_and_one_of_the_caller_does_not():
    Path("file").touch()
    with pytest.raises(DataError, match=r"a\.csv cannot be written"), writing("file/a.csv", HEADER):
        pass
    with pytest.raises(FileNotFoundError), writing("a.csv", HEADER):
        Path("absent").read_text()
