"""A run ends with the same weights whether it is broken or not, and however many processes share it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers as hf
from harness.runs import break_after, lines, record, weights

import peft_kernels as pk
from peft_kernels import atomic, plots
from peft_kernels.training import running

ROOT = Path(__file__).parents[2]


@pytest.mark.sample(1)
@pytest.mark.oldest
@pytest.mark.parametrize("method", ["mam:dropout=0.1 --noisytune", "full --accumulate 2"])
def test_ctrl_c_and_a_resume_end_where_an_unbroken_run_does(method, model_of, colours, command, monkeypatch):
    model = model_of("roberta", hidden_dropout_prob=0.1)
    line = f"train --model {model} --method {method} --train train.csv --max-steps 7 --save-steps 2 --out"
    command(f"{line} unbroken")
    with monkeypatch.context() as patch:
        break_after(patch, 1)
        assert "No checkpoint" in command(f"{line} broken", 130)
        break_after(patch, 5)
        assert "--resume" in command(f"{line} broken", 130)
    assert "unfinished run" in command(f"{line} broken", 2)
    assert "unfinished" in command("predict --adapter broken --input test.csv --out o.csv", 2)
    assert "seed is 1, and in" in command(f"{line} broken --resume --seed 1", 2)
    assert "training data is not" in command(f"{line.replace('train.csv', 'test.csv')} broken --resume", 2)
    assert "resuming after step 4" in command("train --resume --out broken --save-steps 3")
    torch.testing.assert_close(weights("broken"), weights("unbroken"), rtol=0, atol=0)
    assert len({str(json.loads(Path(name, "run.json").read_text())["losses"]) for name in ("broken", "unbroken")}) == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("owner", ["write_checkpoint", "finish"])
def test_a_death_while_writing_loses_nothing_earlier(owner, model_of, colours, command, monkeypatch):
    line = f"train --model {model_of('bert')} --train train.csv --max-steps 4 --save-steps 2 --out"
    command(f"{line} unbroken")
    flush, calls = atomic.flush, []

    def die(path):
        calls.extend([path] * (path.name == {"finish": "run.json"}.get(owner, "checkpoint.safetensors")))
        if len(calls) == (1 if owner == "finish" else 2):
            path.write_bytes(b"half")
            raise KeyboardInterrupt
        flush(path)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "flush", die)
        command(f"{line} broken", 130)
    assert f"after step {4 if owner == 'finish' else 2}" in command(f"{line} broken --resume")
    torch.testing.assert_close(weights("broken"), weights("unbroken"), rtol=0, atol=0)
    assert sorted(os.listdir("broken")) == sorted(os.listdir("unbroken"))


@pytest.mark.exhaustive
def test_two_processes_under_ddp_and_fsdp2_end_where_one_does(model_of, write, sentences, command, monkeypatch):
    """The labels' lengths differ, so a mean of the processes' means would not do. One run resumes one process's."""
    write("train.csv", "text,label", [(text, text) for text, _ in sentences(30)])
    common = "--train train.csv --eval train.csv --max-steps 4 --batch-size 8 --save-steps 2"
    runs = {
        "ddp": (f"--model {model_of('llama')} --task causal --method mam", "--accumulate 2"),
        "fsdp": (f"--model {model_of('llama')} --task causal --method mam --noisytune", "--fsdp --resume"),
        "whole": (f"--model {model_of('t5')} --task seq2seq --method full --learning-rate 0.001", "--fsdp"),
    }
    for name, (options, _) in runs.items():
        command(f"train {options} {common} --out one-{name}")
    with monkeypatch.context() as patch:
        break_after(patch, 2)
        command(f"train {runs['fsdp'][0]} {common} --out fsdp", 130)
    lines = [f"train {options} {more} {common} --out {name}".split() for name, (options, more) in runs.items()]
    Path("all.py").write_text(  # one start-up for the three, which share its process group
        "from unittest import mock\nfrom peft_kernels.cli import main\n"
        f"with mock.patch('torch.distributed.destroy_process_group'):\n    assert not any(map(main, {lines[:-1]}))\n"
        f"assert not main({lines[-1]})"
    )
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    done = subprocess.run([*launcher, "all.py"], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("Saved in") == 3, done.stderr
    assert "resuming after step 2" in done.stderr
    for name in runs:
        torch.testing.assert_close(weights(name), weights(f"one-{name}"), rtol=0, atol=2e-5)
        found, expected = (json.loads(Path(run, "run.json").read_text()) for run in (name, f"one-{name}"))
        assert found["losses"] == pytest.approx(expected["losses"], rel=1e-4) and found["metrics"]


@pytest.fixture
def unfinished(model_of, colours, command, monkeypatch):
    shutil.copytree(model_of("bert"), "base")
    with monkeypatch.context() as patch:
        break_after(patch, 3)
        command("train --model base --train train.csv --max-steps 4 --save-steps 2 --out run", 130)


def replace_in(path, old, new):
    content = Path(path).read_bytes()
    assert old in content
    Path(path).write_bytes(content.replace(old, new, 1))


def other_weights():
    tensors = weights("base")
    tensors["encoder.layer.0.output.dense.bias"][5] += 1
    safetensors.torch.save_file(tensors, "base/model.safetensors", {"format": "pt"})


CHECKPOINT = Path("run/checkpoint.safetensors")
CHANGES = {
    "a zeroed block": (lambda: CHECKPOINT.write_bytes(CHECKPOINT.read_bytes()[:-512] + bytes(512)), "is damaged"),
    "its record": (lambda: replace_in(CHECKPOINT, b'seed\\": 0', b'seed\\": 1'), "is damaged"),
    "its format": (lambda: replace_in(CHECKPOINT, b'format\\": 2', b'format\\": 1'), "is damaged"),
    "a tensor's name": (lambda: replace_in(CHECKPOINT, b"/step", b"/stop"), "is damaged"),
    "the base's weights": (other_weights, "the base model's weights"),
    "the base's settings": (lambda: replace_in("base/config.json", b'"gelu"', b'"relu"'), "hidden_act is 'relu'"),
    "the tokenizer": (lambda: replace_in("base/tokenizer.json", b'"red"', b'"rod"'), "the tokenizer"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_resumes_from_other_than_what_was_saved(change, unfinished, command):
    CHANGES[change][0]()
    assert CHANGES[change][1] in command("train --resume --out run", 2) and CHECKPOINT.exists()
    command("train --model base --train train.csv --max-steps 1 --out run --overwrite")


def test_no_file_holds_a_full_path_and_a_project_can_move(unfinished, command, tmp_path, monkeypatch):
    def holding():
        return [path.name for path in Path("run").rglob("*") if str(tmp_path).encode() in path.read_bytes()]

    assert not holding()
    shutil.copytree(".", moved := tmp_path.with_name(f"{tmp_path.name}_moved"))
    shutil.rmtree("base")
    monkeypatch.chdir(moved / "base")
    assert "resuming after step 2" in command("train --resume --out ../run")
    assert "finished already" in command("train --resume --out ../run")
    monkeypatch.chdir(moved)
    assert not holding() and pk.from_pretrained("run")[0].config.num_labels == 3
    Path("base").rename("elsewhere")
    assert "say where it is with --model" in command("predict --adapter run --input test.csv --out a.csv", 2)
    command("predict --adapter run --input test.csv --out a.csv --model elsewhere")


@pytest.mark.parametrize("where", ["checkpoint", "tokenizer", "card"])
def test_a_full_disk_is_one_line_and_costs_no_earlier_result(where, model_of, colours, command, monkeypatch):
    line = f"train --model {model_of('bert')} --train train.csv --max-steps 2 --out run --overwrite"
    command(line)
    before = {path.name: path.read_bytes() for path in Path("run").iterdir()}
    owner, name, error = {
        "checkpoint": (
            safetensors.torch,
            "save_file",
            safetensors.SafetensorError("I/O error: No space (os error 28)"),
        ),
        "tokenizer": (
            hf.PreTrainedTokenizerBase,
            "save_pretrained",
            Exception("No space left on device (os error 28)"),
        ),
        "card": (plots, "losses", OSError(28, "No space left on device")),
    }[where]
    with mock.patch.object(owner, name, side_effect=error):
        last = command(f"{line} --seed 1", 2).splitlines()[-1]
    assert "No space" in last and ("same command again" if where == "checkpoint" else "--resume --out run") in last
    assert {path.name: path.read_bytes() for path in Path("run").iterdir() if path != CHECKPOINT} == before
    if where != "checkpoint":
        command("train --resume --out run")
        assert Path("run/model.safetensors").read_bytes() != before["model.safetensors"]


def test_runs_of_format_2_open_and_resume(command):
    for name in "format-2", "release-0.1.0/bert":
        shutil.copytree(ROOT / "tests/checkpoint/saved" / name, name)
    assert "resuming after step 4" in command("train --resume --out format-2/unfinished")
    for name in "unfinished", "finished":
        command(f"predict --adapter format-2/{name} --input format-2/train.csv --out {name}.jsonl --dtype float32")
        assert lines(f"{name}.jsonl") == [pytest.approx(row, abs=2e-4) for row in lines("format-2/expected.jsonl")]


def test_a_run_of_format_1_goes_on_with_the_labels_that_it_began_with(model_of, write, command, monkeypatch):
    """Today these would be a regression's, and two of them one."""
    write("train.csv", "text,label", [("red", "1.5"), ("green", "2"), ("blue", "2.0")] * 2)
    with monkeypatch.context() as patch:
        patch.setattr(running, "Data", lambda *given, format_1, own=running.Data: own(*given, format_1=True))
        break_after(patch, 3)
        command(f"train --model {model_of('bert')} --train train.csv --max-steps 4 --save-steps 2 --out run", 130)
    run = running.Folder(Path("run")).earlier()
    kept = {name: run[name] for name in ("settings", "data", "losses", "seconds")} | {"format": 1}
    safetensors.torch.save_file(safetensors.torch.load(CHECKPOINT.read_bytes()), CHECKPOINT, {"run": json.dumps(kept)})
    assert "resuming after step 2" in command("train --resume --out run")
    assert record()["spec"]["tasks"][0]["labels"] == ["1.5", "2", "2.0"]
