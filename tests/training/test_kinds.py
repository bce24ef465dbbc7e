"""What a file's labels are taken for, and regression and sets of labels from end to end."""

import csv
import json
from pathlib import Path

import openpyxl
import pytest
import torch
from harness.runs import QUICK, jsonl, lines, predictions, record

import peft_kernels as pk
from peft_kernels.training import kinds, metrics
from peft_kernels.training.data import Data
from peft_kernels.training.examples import Example, Sheet
from peft_kernels.training.settings import Settings, Source

VALUES, SETS = {"red": 1.5, "green": 2.25, "blue": 4.0}, {"red": ["hot"], "green": [], "blue": ["cold", "sky"]}


@pytest.mark.parametrize(
    ("labels", "generator", "kind", "flag"),
    [
        ([f"{i / 7}" for i in range(40)], None, "regression", None),
        ([f"{i / 7}" for i in range(40)], "causal", "regression", "--task causal"),
        ([f"{i}.5" for i in range(169)] * 5, None, "regression", "--task classification"),
        ([f"{i},5" for i in range(40)], None, "regression", None),
        ([f"{i * 1000}" for i in range(200)], None, "regression", None),
        ([f"{i * 1000}" for i in range(200)], "seq2seq", "seq2seq", "--task regression"),
        (["0.5", "1.0", "1.5"] * 9, None, "regression", "--task classification"),
        (list("12345") * 9, None, "classification", "--task regression"),
        ([f"{i}" for i in range(77)] * 3, None, "classification", "--task regression"),
        (["1.1", "1.10", "1.2", "2"] * 9, None, "classification", "--task regression"),
        ([f"{a}.{b}" for a in "123" for b in range(1, 12)] * 3, None, "classification", "--task regression"),
        ([f"${i}.5" for i in range(30)] * 3, None, "classification", "--task regression"),
        ([f"{i} kg" for i in range(30)] * 3, None, "classification", "--task regression"),
        (["0", "1.0", "1"] * 9, None, "classification", None),
        (["a|b", "a", "c"] * 9, None, "classification", "--label-separator '|'"),
        (["a, b", "a", "b"] * 9, None, "classification", "--label-separator ','"),
        (["Paris, France", "Rome"] * 9, None, "classification", None),
        ([["a"], [], "b"] * 9, "causal", "multilabel", None),
        (["['a', 'b']", "[]"] * 9, None, "multilabel", None),
        ([f'["w{i}"]' for i in range(20)], "seq2seq", "seq2seq", "--task multilabel"),
        ([["O", "O"], ["O", "B-x"]] * 9, None, "tagging", "--task multilabel"),
    ],
)
def test_the_kind_and_the_flag_that_changes_it(labels, generator, kind, flag):
    found = kinds.infer([[Example("two words", None, label) for label in labels]], generator)
    assert found.kind == kind and (found.doubt is None if flag is None else flag in found.doubt)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("family", "method", "factor", "offset"),
    [
        ("bert", "mam", 1e4, 3e5),
        ("llama", "lora:site=all", 1e-3, 2.0),
        ("roberta", "full", 1, 0),
        ("bert", "mam", 1, 1e9),
    ],
)
def test_a_regression_predicts_on_the_labels_own_scale(family, method, factor, offset, model_of, sentences, command):
    rows = [{"text": text, "label": VALUES[colour] * factor + offset} for text, colour in sentences(96)]
    line = f"train --model {model_of(family)} --train {jsonl('a.jsonl', rows)} --task regression --eval a.jsonl"
    assert "RMSE" in command(f"{line} --method {method} --out run {QUICK}")
    assert predictions(command, "a.jsonl") == pytest.approx([row["label"] for row in rows], abs=0.3 * factor)
    scores, (model, tokenizer) = record()["metrics"]["eval"], pk.from_pretrained("run")
    assert scores["RMSE"] < 0.15 * factor and scores["Pearson"] > 0.98 and scores["Spearman"] > 0.9
    rest = record()["spec"]["tasks"][0]["offset"]
    assert bool(rest) == (family == "llama" or offset == 1e9) == (f"Add {rest}" in Path("run/README.md").read_text())
    with torch.no_grad():
        value = float(model(**tokenizer(rows[0]["text"], return_tensors="pt")).logits) + rest
    assert value == pytest.approx(lines()[0]["prediction"], abs=1e-3 * factor)
    if method != "full":  # a run that goes on from it starts with its values
        command(
            "train --from-adapter run --train a.jsonl --task regression --out next --max-steps 1 --learning-rate 1e-9"
        )
        command("predict --adapter next --input a.jsonl --out next.jsonl")
        assert lines("next.jsonl")[0]["prediction"] == pytest.approx(value, abs=1e-3 * factor)


@pytest.mark.parametrize("form", ["lists", "separator"])
def test_sets_of_labels(form, model_of, sentences, write, command):
    rows = [(text, SETS[colour]) for text, colour in sentences(96)]
    if form == "lists":
        file, flag = jsonl("a.jsonl", ({"text": text, "label": own} for text, own in rows)), ""
    else:
        file, flag = write("a.csv", "text,label", [(t, " | ".join(own)) for t, own in rows]), "--label-separator |"
    printed = command(f"train --model {model_of('bert')} --train {file} --eval {file} {flag} --out run {QUICK}")
    assert "multilabel, 96 rows, 3 labels" in printed and "micro F1 1, macro F1 1" in printed
    assert predictions(command, file, "--probabilities") == [own for _, own in rows]
    assert list(lines()[0]["probabilities"]) == ["cold", "hot", "sky"]
    command(f"predict --adapter run --input {file} --out out.csv")
    with open("out.csv") as table:
        assert ("cold|sky" if flag else '["cold", "sky"]') in {row["prediction"] for row in csv.DictReader(table)}
    assert "micro F1 1 (majority baseline: 0)" in command(f"evaluate --adapter run --input {file}")


def test_several_regressions_share_a_head(model_of, sentences, command):
    for name, sign in ("one", 1), ("two", -100):
        jsonl(f"{name}.jsonl", ({"text": text, "label": sign * VALUES[colour] + 0.1} for text, colour in sentences(48)))
    command(f"train --model {model_of('bert')} --train one=one.jsonl --train two=two.jsonl --out run {QUICK}")
    Path("new.txt").write_text("blue\n")
    found = [predictions(command, "new.txt", f"--task-name {name}")[0] for name in ("one", "two")]
    assert found == pytest.approx([4.1, -400], rel=0.15)


def test_scores_of_numbers_and_sets():
    assert metrics.of_numbers([1, 2, 6], [1, 3, 4]) == pytest.approx(
        {"RMSE": (5 / 3) ** 0.5, "Pearson": 0.866, "Spearman": 1}, 1e-3
    )
    found = metrics.of_label_sets([["a"], ["a", "b"], []], [["a"], ["a"], ["b"]])
    assert found == pytest.approx({"micro F1": 2 / 3, "macro F1": 0.5, "exact match": 1 / 3})
    assert metrics.of_label_sets([[], [], ["a"]], [[], ["a"], []])["micro F1"] == 0


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([i / 7 for i in range(40)] + ["n/a"], "", "line 41: the label 'n/a' is no plain number"),
        (["1,234", "2.5"], "--task regression", "the label '1,234' is no plain number"),
        ([2.5, 2.5], "", "has only the label 2.5"),
        ([[0, 1, 0], [1, 1, 0]], "", "list the names of each row's labels"),
        ([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]], "", "regression takes one number a row"),
        ([["a"], ["b"]], "--task classification", "only the tasks 'multilabel' and 'tagging' take"),
        (["a", "b"], "--task classification --label-separator |", "only 'multilabel' takes it"),
        ([1.5, 2.5], "--class-weights balanced", "which has no classes"),
    ],
)
def test_labels_that_fit_no_task_are_refused(labels, options, message, model_of, command):
    jsonl("a.jsonl", ({"text": "red w1", "label": label} for label in labels))
    assert message in command(f"train --model {model_of('bert')} --train a.jsonl --out run {options}", 2)


def read(model, file):
    return Data(Settings(str(model), [Source(file)]), (said := []).append), "\n".join(said)


@pytest.mark.parametrize(
    ("one", "other", "merged"),
    [
        ("caf\u00e9", "cafe\u0301", True), ("1", "1.0", True), ("card lost", "card\u00a0lost", True),
        ("spam", "spam\u200b", True), ("good", "Good", False), ("a_b", "a b", False), ("7", "007", False),
    ],
)  # fmt: skip
def test_labels_that_look_alike_are_merged_or_named(one, other, merged, model_of, write):
    data, said = read(
        model_of("bert"), write("a.csv", "text,label", [("a", one), ("b", one), ("c", other), ("d", "z")])
    )
    assert set(data.tasks[0].labels) == {one, "z", one if merged else other}
    assert ascii(other) in said and ("taken as one" if merged else "kept apart") in said


def test_a_spreadsheets_errors(model_of, write):
    rows = [("a", "x"), ("b", "#N/A"), ("#REF!", "x"), ("d", "#DIV/0!"), ("e", "#WIN!"), ("f", "NA"), ("g", "#WERT!")]
    data, said = read(model_of("bert"), write("a.csv", "text,label", rows))
    assert data.tasks[0].labels == ["#WIN!", "NA", "x"] and "such as #N/A: 4; the first is a.csv, line 3" in said
    for column, name in enumerate(("label", "lookup"), 2):
        book = openpyxl.Workbook()
        for row in (("text", "label", "lookup"), ("a", "x", 1), ("b", "y", 2)):
            book.active.append(row)
        book.active.cell(3, column, "#N/A")
        book.save(f"{name}.xlsx")
    assert read(model_of("bert"), "lookup.xlsx")[0].tasks[0].labels == ["x", "y"]
    with pytest.raises(ValueError, match="row 3: label holds the error #N/A"):
        read(model_of("bert"), "label.xlsx")


def test_the_held_out_files_labels_are_checked_before_training(model_of, write, command):
    write("a.csv", "text,label", [("red", "Hot"), ("blue", "1")] * 2)
    write("b.csv", "text,label", [("red", "hot"), ("blue", "1.0"), ("green", "new")])
    printed = command(f"train --model {model_of('bert')} --train a.csv --eval b.csv --out run {QUICK}")
    assert (
        printed.index("read as training spelt them: 2") < printed.index("never saw") < printed.index("parameters train")
    )
    assert record()["metrics"]["eval"]["accuracy"] == pytest.approx(2 / 3)


def test_json_values_come_back_with_their_types(model_of, write, command):
    others = {
        "id": 2**70,
        "weight": 1.0,
        "ok": False,
        "none": None,
        "code": "007",
        "more": {"a": [1, None]},
        "empty": "",
    }
    rows = [{"text": text, "label": label, **others} for text, label in (("red", 3), ("blue", 10))] * 2
    command(f"train --model {model_of('bert')} --train {jsonl('a.jsonl', rows)} --out run {QUICK}")
    assert predictions(command, "a.jsonl", "--top-k 2") == [3, 10] * 2 and lines()[0]["top"][1]["label"] == 10
    assert [json.dumps({name: found[name] for name in rows[0]}) for found in lines()] == list(map(json.dumps, rows))
    assert predictions(command, write("a.csv", "text,label", [("red", "3")])) == ["3"] == [lines()[0]["label"]]


@pytest.mark.parametrize(
    ("cell", "separator"),
    [("[a, b]", None), ("[a, b]", ","), ("{'b', 'a'}", None), ("[a|b]", "|"), ("['a', 'b']", "|"), ("b; a", ";")],
)
def test_the_forms_of_a_set_of_labels(cell, separator, write):
    path = write("a.csv", "text,label", [("x", cell), ("y", "set()"), ("z", '["a", "#N/A"]')])
    found = Sheet(path, Source(path, label_separator=separator)).read("multilabel", (said := []).append)
    assert [one.label for one in found] == [["a", "b"], []] and "such as #N/A: 1" in said[0]


def test_doubtful_sets_of_labels_are_named(model_of, write, command):
    line = f"train --model {model_of('bert')} --task multilabel --max-steps 1 --out run --overwrite --train"
    assert "--label-separator '|' parts it" in command(f"{line} {write('a.csv', 'text,label', [('x', 'a|b')])}")
    assert "a missing value" in command(f"{line} {jsonl('a.jsonl', [{'text': 'x', 'label': ['a', None]}])}", 2)
