"""The studies behind docs/choosing.md: their statistics, their resuming, and that the page shows the stored results."""

import importlib
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf
from harness import families

ROOT = Path(__file__).parents[2]
FOLDER, RESULTS = ROOT / "examples" / "studies", ROOT / "benchmarks" / "results" / "methods.jsonl"


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield [importlib.import_module(name) for name in ("plans", "tables", "trials")]
    for name in ("plans", "tables", "trials", "sources"):
        del sys.modules[name]


def test_the_page_shows_the_stored_results(modules):
    plans, tables, trials = modules
    shown = dict(re.findall(r"(?s)<!-- (\w+) -->\n(.*?)\n<!-- end -->", (ROOT / "docs/choosing.md").read_text("utf-8")))
    assert shown and shown == {
        name: tables.table(plans.STUDIES[name](), trials.read_results(RESULTS)) for name in shown
    }


def test_differences_are_paired_by_seed_and_what_is_missing_is_said(modules):
    plans, tables, trials = modules
    study = plans.Study("", {name: {"F1": plans.seeds(3, name, "ncbi")} for name in "abcd"})
    found = [{"scores": [score]} for score in (70, 80, 90, 71, 82, 93, 75)] + [None, None, {"diverged": 100}]
    results = {trials.key_of(trial): own for trial, own in zip(study.trials, found, strict=False) if own}
    assert tables.table(study, results).splitlines()[2:] == [
        "| a | 80.0 ± 24.8 |  |",
        "| b | 82.0 ± 27.3 | +2.0 ± 2.5 |",
        "| c | 75.0 (1 of 3 seeds) | +5.0 |",
        "| d | diverged by step 100 |  |",
    ]


@pytest.mark.exhaustive
@pytest.mark.newest
@pytest.mark.skipif("PEFT_KERNELS_DATA" not in os.environ, reason="PEFT_KERNELS_DATA is not set")
def test_a_stopped_study_goes_on_and_a_finished_one_runs_nothing(modules, monkeypatch, capsys):
    plans, _, trials = modules
    families.base("bert", vocab_size=30522, max_position_embeddings=512).bert.save_pretrained("base")
    hf.AutoTokenizer.from_pretrained(plans.MINILM).save_pretrained("base")
    options = {"model": os.path.abspath("base"), "max_steps": 4, "save_steps": 2}
    trial = plans.trial("hypergrid:rows=4,cols=6", "snli:40", "poems:40", split="dev", **options)
    data = Path(os.environ["PEFT_KERNELS_DATA"])
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("peft_kernels.training.running.Watcher.step", lambda _, done, *rest: done < 3 or interrupt())
        trials.run(trial, data, Path("out").absolute())
    assert len(list(Path("out").rglob("checkpoint.safetensors"))) == 1

    monkeypatch.setattr(plans, "STUDIES", {"tiny": lambda: plans.Study("", {"a": {"Mean": [[trial]]}})})
    monkeypatch.setattr(sys, "argv", ["studies", "tiny", "--out", "out", "--jobs", "1"])
    for runs in True, False:
        runpy.run_path(str(FOLDER / "__main__.py"), run_name="__main__")
        assert ("1/1" in capsys.readouterr().out) == runs
    [result] = trials.read_results(Path("out", trials.RESULTS)).values()
    assert len(result["scores"]) == 2 and "gate difference" in result and not list(Path("out/unfinished").iterdir())


def interrupt():
    raise KeyboardInterrupt
