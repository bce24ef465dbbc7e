"""`check` on what `train` wrote, and `bench model` on a user's file."""

import json
from pathlib import Path

import pytest
import torch
from harness.families import base, batch
from transformers import AutoModelForCausalLM

import peft_kernels as pk
from peft_kernels.bench import model as bench_model
from peft_kernels.check import model as check_model
from peft_kernels.nn import Adapter, HeadAdapter
from peft_kernels.ops.low_rank import cpu as low_rank_cpu

pytestmark = pytest.mark.on("cpu")
CHECK, BENCH = "check --device cpu --length 12 --steps 2", "bench model --device cpu --rounds 2 --json out.json"


def report():
    return json.loads(Path("out.json").read_text())


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("family", "options", "kernel", "trained"),
    [
        ("roberta", "--method mam", "low_rank_backward", "prefix"),
        ("llama", "--method lora --task causal", "lora_backward", "lora"),
        ("gpt2", "--method pfeiffer --method prompt:length=3", "low_rank_backward", "prompt"),
        ("t5", "--method hypergrid:rows=4,cols=4 --task seq2seq", "hypergrid_backward", "shared"),
        ("t5", "--method multi-head --method prompt:length=3 --task seq2seq", "low_rank_backward", "head_adapter"),
    ],
)
def test_check_takes_what_train_wrote(target, model_of, colours, command, family, options, kernel, trained):
    command(f"train --model {model_of(family)} --train train.csv --out run --max-steps 4 --max-length 16 {options}")
    written = {path: path.read_bytes() for path in Path("run").iterdir()}
    target.launched.clear()
    assert "3 passed, 0 failed" in command(f"{CHECK} --adapter run --json out.json")
    assert kernel in target.launched
    assert any(trained in name for name in report()["results"][0]["tensors"])
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == written


def test_check_catches_a_planted_error_in_a_method_of_ours(target, model_of, command, monkeypatch):
    def faulty(call, *rest, original=low_rank_cpu.backward):
        original(call, *rest)
        rest[-1].up.mul_(1.001)

    line = f"{CHECK} --model {model_of('roberta')} --method mam"
    command(line)
    monkeypatch.setattr(low_rank_cpu, "backward", faulty)
    [row] = [row for row in command(line, status=1).splitlines() if "FAILED" in row]
    assert ".up" in row


@pytest.mark.parametrize("method", [pk.ParallelAdapter(4), pk.MultiHeadAdapter(4)], ids=str)
def test_no_input_of_an_adapters_relu_stays_next_to_zero(target, method):
    model, inputs, seen = pk.adapt(base("llama"), method, unpad=False).eval(), batch("llama", target.device), []
    adapter = next(module for module in model.modules() if isinstance(module, (Adapter, HeadAdapter)))
    with adapter.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(**inputs)
    x, rows = seen[0].flatten(0, -2)[0], adapter.down.detach().flatten(0, -2)
    rows[0] -= rows[0] @ x / (x @ x) * x
    before = rows.clone()
    check_model._clear_of_zero(model, inputs)
    assert (before[0] @ x).abs() < 1e-6 * (before[:4] @ x).abs().max()
    assert (rows[0] @ x).abs() > 1e-4 * (rows[:4] @ x).abs().max()
    torch.testing.assert_close(rows, before, rtol=0.1, atol=0)


def test_a_run_without_an_adapter_is_refused(target, model_of, colours, command):
    command(f"train --model {model_of('bert')} --train train.csv --out run --max-steps 1 --method full")
    assert "holds a whole model" in command(f"{CHECK} --adapter run", status=2)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("family", "options", "peer"),
    [
        ("roberta", "", None),
        ("roberta", "--method mam --dtype bfloat16", "no such method"),
        ("llama", "--method lora:site=all --task causal", "the same LoRA"),
        ("gpt2", "--prefix 3 --task causal", None),
        ("t5", "--method hypergrid:rows=4,cols=4 --task seq2seq", "no such method"),
    ],
)
def test_bench_model_on_a_file(target, model_of, write, sentences, command, family, options, peer):
    write("rows.csv", "words,colour", sentences(32))
    printed = command(f"{BENCH} {model_of(family)} --data rows.csv --text words --label colour --batch 8 {options}")
    found = report()
    ms = {name: result["ms"] for name, result in found["contenders"].items()}
    assert found["speedup"] == ms["peft"] / ms["ours"]
    assert found["speedup_over_grouped"] == ms["peft, grouped by length"] / ms["ours"]
    assert 0 <= found["grouped_padding"] < found["padding"] < 1
    assert f"Padding is {found['padding']:.0%}" in printed
    assert found["peer"] is None if peer is None else peer in printed
    assert "attention_backward" in target.launched


def test_the_peer_of_our_lora_is_pefts_on_the_same_matrices(target, model_of):
    ours = AutoModelForCausalLM.from_pretrained(model_of("llama"))
    pk.adapt(ours, pk.LoRA(3, dropout=0.25, targets=["k_proj", "down_proj"]))
    shapes = [parameter.shape for parameter in ours.parameters() if parameter.requires_grad]
    peer, _ = bench_model._peer_of(ours)
    for model in ours, peer:
        assert [parameter.shape for parameter in model.parameters() if parameter.requires_grad] == shapes
    assert peer.active_peft_config.lora_dropout == 0.25
    peer.train()(**batch("llama", target.device)).loss.backward()
    assert not target.launched
    ours.train()(**batch("llama", target.device)).loss.backward()
    assert "lora_backward" in target.launched


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text words", "--text needs --data"),
        ("--data train.csv --text words", "has no column 'words'"),
        ("--data gone.csv", "gone.csv"),
        ("--data train.csv --adapter run", "--adapter brings its own task"),
        ("--method mam --rank 2", "--method and --rank ask for different methods"),
        ("--method full", "adds nothing"),
        ("--method mamm", "use mam, lora"),
    ],
)
def test_a_wrong_argument_is_a_message(model_of, colours, command, options, message):
    assert message in command(f"{BENCH} {model_of('roberta')} {options}", status=2)
