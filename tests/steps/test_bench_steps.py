"""`bench steps`, on a tiny model and a few texts, and the docs that its results feed."""

import json
import runpy
from pathlib import Path

import pytest
import transformers as hf
from harness import families

from peft_kernels.bench import step_cases
from peft_kernels.cli import main


@pytest.fixture
def options(tmp_path):
    (tmp_path / "banking77").mkdir()
    (tmp_path / "banking77" / "train.csv").write_text("text,category\ncard,a\ncard card card card card,b\n")
    families.base("roberta", num_labels=2).save_pretrained(tmp_path / "model")
    vocabulary = {word: i for i, word in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "card"])}
    hf.BertTokenizer(vocabulary).save_pretrained(tmp_path / "model")
    return [
        "bench",
        "steps",
        "--data",
        str(tmp_path),
        "--model",
        str(tmp_path / "model"),
        "--no-compile",
        "--no-breakdown",
    ]


@pytest.mark.exhaustive
def test_each_contender_runs_in_a_process_of_its_own(options, tmp_path, capsys):
    assert main([*options, "--filter", "LoRA, Banking77, 32", "--batches", "2", "--json", str(tmp_path / "out")]) == 0
    [report] = json.loads((tmp_path / "out").read_text())["results"]
    ours, peer, grouped = report["contenders"].values()
    assert ours["saved_bytes"] < grouped["saved_bytes"] < peer["saved_bytes"] and 0.2 < report["padding"] < 0.4
    assert report["speedup"] == pytest.approx(peer["seconds"] / ours["seconds"])
    assert "target: 3×" in capsys.readouterr().out


def test_missing_data_is_named(options, capsys):
    assert main([*options, "--filter", "abstracts"]) == 2
    assert "medical_tc_test.csv" in capsys.readouterr().err


def test_the_limit_counts_two_products_a_matrix_and_none_for_unread_rows():
    config, tokens = hf.RobertaConfig(), 100
    flops = step_cases.necessary_flops(step_cases.STEPS[1], config, [([0] * tokens, 0)])
    matrices = 4 * 768 * 768 * ((11 * 12 + 2) * tokens + 10) - 2 * 3 * 768 * 768 * tokens
    assert flops == matrices + 14 * 768 * (11 * tokens + 1) * tokens


def test_the_docs_tables_are_those_of_the_results_file():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "report.py"))
    assert script["page"](script["reports"]()) == script["PAGE"].read_text()
