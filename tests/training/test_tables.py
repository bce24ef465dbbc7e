"""Files as people save them read as the clean file does, and what is ambiguous names its file, line and cause."""

import csv
import datetime
import decimal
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
    ("a.csv", "text,label\na\0,x\n", "line 2: this holds a NUL"),
    ("a.csv", "0,a,0\n1,b,0\n", "line 1: 2 columns are named '0'.*--columns"),
    ("a.csv", "\n", "is empty"),
    ("a.csv", lambda: "text,label\n" + "a" * (table.MAX_ROW + 1), "line 2: the row is longer than the limit"),
    ("a.csv", "text,label," + ",".join(map(str, range(5000))), "more columns than the limit"),
    ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b",\n', "line 2: this is not valid JSON"),
    ("a.json", "[" * 100_000, "nested deeper"),
    ("a.json", '{"text": ["a"], "label": ["x"]}', "an array for each column"),
    ("a.conll", "a\tO\nb\tO\nc\n", "line 3: the line has 1 fields"),
    ("a.parquet", "text,label\n", "is no Parquet file"),
    ("a.xlsx", "text,label\n", "is no xlsx workbook"),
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


def rows_of(name, content=None, expected=HEADER):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(open_table(name, expected=expected))


def parquet(content):
    pq.write_table(content, data := io.BytesIO())
    return data.getvalue()


def written_back(rows):
    with writing("out.jsonl", list(rows[0].cells)) as write:
        for row in rows:
            write(row.values or row.cells)
    return Path("out.jsonl").read_text("utf-8")


def test_json_values_come_back_as_they_were():
    record = {
        "text": "a\r\nb",
        "n": 2**70,
        "f": [1.0, 0.1],
        "b": False,
        "o": {"k": [None]},
        "s": "",
        "l": [],
        "z": None,
    }
    for name, content in ("a.jsonl", json_lines([record])), ("a.json", json.dumps([record])):
        assert written_back(rows := rows_of(name, content)) == json_lines([record])
        assert list(rows[0].cells.values()) == [
            "a\nb",
            str(2**70),
            ["1", "0.1"],
            "false",
            '{"k": [null]}',
            None,
            [],
            None,
        ]
    odd = '{"text": "\\ud83d", "a": [NaN, Infinity], "b": ' + "9" * 5000 + "}"
    assert json.loads(written_back(rows_of("a.jsonl", odd))) == {"text": "\ud83d", "a": [None, "inf"], "b": "9" * 5000}


def test_values_of_parquet_workbooks_and_csv():
    day = datetime.datetime(2024, 1, 2)
    kept = {"text": "a\r\n", "n": 2**62, "f": 1.0, "b": True, "l": []}
    record = kept | {"o": {"day": day, "nan": float("nan")}, "raw": b"x", "sum": decimal.Decimal("1.50")}
    as_json = kept | {"o": {"day": "2024-01-02", "nan": None}, "raw": "x", "sum": "1.50"}
    assert written_back(rows_of("a.parquet", parquet(pa.Table.from_pylist([record])))) == json_lines([as_json])
    rows = rows_of("a.xlsx", workbook(one=[[*HEADER, *"abcd"], ["007", 0, 0.1, False, day]]))
    assert written_back(rows) == json_lines(
        [{"text": "007", "label": 0, "a": 0.1, "b": False, "c": "2024-01-02", "d": None}]
    )
    assert rows_of("a.csv", "text,label\na,1\n")[0].values is None


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("column", "keys"), [("messages", ("role", "content")), ("conversations", ("from", "value"))])
def test_chats(count, column, keys):
    chats = [{column: [dict(zip(keys, turn, strict=True)) for turn in (("user", "hi"), ("assistant", "ho"))]}] * count
    files = [
        ("a.jsonl", json_lines(chats)),
        ("a.json", json_lines(chats)),
        ("a.json", json.dumps(chats)),
        ("a.json", json.dumps({"data": chats})),
        ("a.json", json.dumps({column: chats})),
        ("a.parquet", parquet(pa.Table.from_pylist(chats))),
    ] + [(name, json.dumps(chats[0], indent=1)) for name in ("a.json", "a.jsonl") if count == 1]
    for name, content in files:
        assert [row.values for row in rows_of(name, content, [*HEADER, column])] == chats, content


def test_rows_under_messages_are_no_chat():
    rows = rows_of("a.json", json.dumps({"messages": RECORDS}), [*HEADER, "messages"])
    assert [row.cells for row in rows] == RECORDS


FAULTS = [
    ("a.xlsx", lambda: workbook(one=[["text", "x"], ["a", "#N/A"]]), "#N/A", "holds the error #N/A"),
    ("a.xlsx", lambda: workbook(one=[["text", "x"], ["a", "=A2"]]), None, "a formula with no saved result"),
    ("a.jsonl", lambda: '{"text": "a", "x": 1, "x": 2}', None, "two keys"),
    ("a.jsonl", lambda: '{"text": "a", "x": 1, "X": 2}', None, "two keys"),
    ("a.jsonl", lambda: '{"text": "a", "x": ["\\ud83d"]}', None, "half of a character"),
    ("a.jsonl", lambda: '{"text": "a", "x": ' + "[" * 65 + "]" * 65 + "}", None, "nested deeper"),
    ("a.parquet", lambda: parquet(pa.table({"text": ["a"], "x": pa.array([2**30], pa.date32())})), None, "date32"),
    ("a.parquet", lambda: parquet(pa.table({"text": ["a"], "x": pa.array([b"\xff"]).view("string")})), None, "utf-8"),
]


@pytest.mark.parametrize(("name", "content", "cell", "cause"), FAULTS)
def test_a_cell_that_cannot_be_read_is_a_fault_of_its_column_alone(name, content, cell, cause):
    Path(name).write_bytes(data if isinstance(data := content(), bytes) else data.encode())
    (row,) = found = open_table(name)
    assert row.cells == {"text": "a", "x": cell}
    assert list(row.faults) == ["x"] and cause in row.faults["x"]
    assert found.notes == [f"{name}: cells that cannot be read: 1"]
    assert json.loads(written_back([row]))["text"] == "a"


def test_faults_outside_the_table_are_counted_and_a_row_of_faults_is_not_empty():
    Path("a.xlsx").write_bytes(workbook(one=[["#REF!"], HEADER, ["a", "x", "#N/A", "=A1"], ["=A3", "=B3"]]))
    found = open_table("a.xlsx")
    assert [list(row.faults) for row in found] == [[], HEADER]
    assert "a.xlsx: cells left out because their column has no name: 2" in found.notes


def test_a_name_that_is_not_expected_may_come_twice():
    names, row = ["text", "x", "x"], ["a", "b", "c"]
    files = {
        "a.csv": delimited([names, row]),
        "a.xlsx": workbook(one=[names, row]),
        "a.parquet": parquet(pa.table([[cell] for cell in row], names=names)),
    }
    for name, content in files.items():
        assert rows_of(name, content)[0].cells == {"text": "a", "x": "b", "x (2)": "c"}
        assert open_table(name).notes == [f"{name}: the name 'x' comes again, and is read as 'x (2)'"]
