"""Knowing that a run worked: evaluation during it, and after it."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness.runs import QUICK, break_after, lines, predictions, record, weights

import peft_kernels as pk
from peft_kernels.training import losses
from peft_kernels.training.examples import Example
from peft_kernels.training.settings import Settings, Source
from peft_kernels.training.spec import Spec, TaskSpec
from peft_kernels.training.splitting import split


def test_a_split_keeps_the_classes_shares_and_a_texts_rows_together():
    examples = [Example(f"text {i // 2}", None, "ab"[i >= 160]) for i in range(200)] + [Example("once", None, "c")]
    kept, held = split(examples, "classification", Settings("", [Source("")], eval_split=0.2), "a.csv")
    assert Counter(one.label for one in held) == {"a": 32, "b": 8} and len(kept) == 161 and not set(kept) & set(held)


@pytest.fixture
def worsening(model_of, colours, write):
    """Training makes the held-out rows' score worse, since their labels are swapped."""
    write("swapped.csv", "text,label", [(text, {"NA": "007"}.get(label, "NA")) for text, label in colours])
    options = "--eval swapped.csv --eval-steps 4 --patience 3 --save-steps 3"
    return f"train --model {model_of('bert', hidden_dropout_prob=0.1)} --train train.csv {options} {QUICK} --out"


def test_patience_stops_a_run_and_the_best_step_is_kept(worsening, command, monkeypatch):
    printed, run = command(f"{worsening} run"), record()
    best = max(run["evaluations"], key=lambda found: found["rank"])
    assert len(run["losses"]) == best["step"] + 12 < 60 and f"kept the best, step {best['step']}" in printed
    assert run["metrics"]["eval"]["macro F1"] == best["scores"]["eval"]["macro F1"]
    assert best["scores"] != run["evaluations"][-1]["scores"]
    for step in (best["step"] + 7, len(run["losses"])):
        with monkeypatch.context() as patch:
            break_after(patch, step)
            command(f"{worsening} broken --overwrite", 130)
        command("train --resume --out broken")
        torch.testing.assert_close(weights("broken"), weights("run"), rtol=0, atol=0)
        assert record("broken")["evaluations"] == run["evaluations"]


def test_evaluation_changes_no_step_and_is_reported(model_of, colours, command, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    line = f"train --model {model_of('bert', hidden_dropout_prob=0.1)} --train train.csv --eval test.csv --max-steps 6"
    command(f"{line} --out plain")
    with monkeypatch.context() as patch:
        break_after(patch, 4)
        command(f"{line} --eval-steps 3 --save-steps 4 --report-to tensorboard --out run", 130)
    command("train --resume --out run")
    assert record()["losses"] == record("plain")["losses"] and not record("plain")["evaluations"]
    found = [events.EventAccumulator(str(path)).Reload() for path in Path("run").rglob("events*")]
    steps = {
        tag: sorted(e.step for own in found if tag in own.Tags()["scalars"] for e in own.Scalars(tag))
        for tag in ("train/loss", "eval/accuracy")
    }
    assert steps == {"train/loss": [1, 2, 3, 4, 5, 6], "eval/accuracy": [3, 6]}


@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("t5", "seq2seq")])
def test_a_split_is_scored_where_no_file_is_held_out(family, task, model_of, colours, command):
    command(
        f"train --model {model_of(family)} --task {task} --train train.csv --eval-split 0.25 --max-steps 4 --out run"
    )
    assert len(record()["evaluations"]) == 4 and record()["rows"][0] < 90 and record()["metrics"]["eval"]


def test_balanced_weights_let_a_rare_class_win(model_of, write, command):
    """A text is of the common class three times in four, and all of the rare class's rows have it."""
    write("a.csv", "text,label", [("red", "rare")] + [("red", "common")] * 3 + [("blue", "common")] * 28)
    line = f"train --model {model_of('bert')} --train a.csv --eval a.csv --out run --overwrite {QUICK}"
    assert "predicts 'common' for everything" in command(line)
    assert "for everything" in command("predict --adapter run --input a.csv --out a.jsonl")
    assert "for everything" not in command(f"{line} --class-weights balanced")
    assert predictions(command, "a.csv")[3:5] == ["rare", "common"]
    spec = Spec("", "multilabel", [TaskSpec(None, "", {}, ["a", "b"])], 9, None, False)
    examples = [Example("", None, own) for own in (["a", "b"], ["a"], [], [], [])]
    assert losses.balanced(spec, [examples]).tolist() == [1.5, 4]


def test_evaluate_and_ranked_predictions(model_of, colours, write, command):
    command(f"train --model {model_of('bert')} --train train.csv --out run {QUICK}")
    write("a.csv", "text,label", [("red", "NA")] * 3 + [("green", "007"), ("green", "NA")])
    printed = command("evaluate --adapter run --input a.csv --json a.json")
    report = json.loads(Path("a.json").read_text())
    assert report["classes"] == {
        "007": pytest.approx({"precision": 0.5, "recall": 1, "F1": 2 / 3, "baseline F1": 0, "rows": 1}),
        "NA": pytest.approx({"precision": 1, "recall": 0.75, "F1": 6 / 7, "baseline F1": 8 / 9, "rows": 4}),
    }
    assert "accuracy 0.8 (majority baseline: 0.8)" in printed and "0.857" in printed
    assert Path("run/confusion.png").read_bytes().startswith(b"\x89PNG")
    assert "must end in" in command("evaluate --adapter run --input a.csv --plot a.csv", 2)
    predictions(command, "a.csv", "--top-k 2 --probabilities")
    row = lines()[0]
    assert row["top"][0] == {"label": "NA", "score": row["score"]} and row["top"][1]["score"] < row["score"]
    assert sum(row["probabilities"].values()) == pytest.approx(1, abs=1e-3) and len(row["top"]) == 2
    command("predict --adapter run --input a.csv --out a_.csv --top-k 9 --probabilities")
    with open("a_.csv") as file:
        flat = next(csv.DictReader(file))
    assert (flat["label_1"], float(flat["probability_NA"])) == ("NA", row["score"]) and "label_4" not in flat


def test_a_run_goes_on_from_an_adapter(model_of, colours, write, command):
    command(f"train --model {model_of('bert')} --method lora --noisytune --train train.csv --out first {QUICK}")
    line = "train --from-adapter first --out run --overwrite --max-steps 1 --learning-rate 1e-6 --train"
    command(f"{line} {write('two.csv', 'text,label', [('red', 'NA'), ('green', '007')])}")
    assert predictions(command) == [label for _, label in colours]
    assert "with a new head" in command(f"{line} {write('new.csv', 'text,label', [('red', 'x'), ('green', 'y')])}")
    assert set(predictions(command)) <= {"x", "y"} and record()["settings"]["method"] == ["lora"]
    assert "from_adapter brings" in command(f"{line} two.csv --method mam", 2)
    assert "would be lost" in command("train --from-adapter first --out first --overwrite --train two.csv", 2)


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_4_bit_base(family, model_of, colours, command):
    pytest.importorskip("bitsandbytes")
    line = f"train --model {model_of(family)} --train train.csv --quantize 4bit --out run"
    assert "accuracy 1," in command(f"{line} --method lora:site=all --eval test.csv --eval-steps 30 {QUICK}")
    model = pk.from_pretrained("run")[0]
    packed = [name for name, parameter in model.named_parameters() if parameter.dtype == torch.uint8]
    assert len(packed) >= 12 and all("layer" in name for name in packed)
    assert "freezes the base" in command(f"{line} --overwrite --method full", 2)


def test_a_run_goes_on_in_the_form_of_the_earlier_one(model_of, write, command):
    write("a.csv", "text,label", [("red", "w1|w2"), ("green", "w2")] * 2)
    command(f"train --model {model_of('t5')} --train a=a.csv --train b=a.csv --max-length 16 --max-steps 1 --out two")
    command("train --from-adapter two --train b=a.csv --max-steps 1 --out run")
    spec = record()["spec"]
    assert (spec["kind"], spec["max_length"], spec["tasks"][0]["prefix"]) == ("seq2seq", 16, "b: ")
    command(f"train --model {model_of('bert')} --train a.csv --label-separator | --max-steps 1 --out sets")
    assert "multilabel, 4 rows, 2 labels" in command("train --from-adapter sets --train a.csv --max-steps 1 --out next")
