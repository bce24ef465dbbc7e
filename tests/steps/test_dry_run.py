"""Whole training steps down the GPU path at real widths, against the stub driver: what they launch and compile."""

import collections
import json
import logging
import threading
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton
from harness.tiers import quick

import peft_kernels as pk
from peft_kernels.backends import compiling, trust
from peft_kernels.bench import dry_run, gpu_cases
from peft_kernels.bench.stub_driver import stub_driver
from peft_kernels.check.problems import Activate
from peft_kernels.cli import main

LAYERS = 3
ROBERTA, MAM, _, PADDED, DENSE, AUTOCAST, *_ = (replace(step, layers=LAYERS) for step in gpu_cases.STEPS)


def adapted(method):
    return lambda step, model: pk.adapt(model, method, fused_loss=step.generates).train()


def checkpointed(step, model):
    model.gradient_checkpointing_enable()
    return gpu_cases.ours(step, model)


def in_bfloat16(step, model):
    return gpu_cases.ours(step, model).to(torch.bfloat16)


def qlora(step, model):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    for layer in model.model.layers:
        for path, linear in list(layer.named_modules()):
            if isinstance(linear, torch.nn.Linear):
                four = bitsandbytes.nn.Linear4bit(linear.in_features, linear.out_features, False, linear.weight.dtype)
                layer.set_submodule(path, four.to("cpu"))
    model.is_loaded_in_4bit = True
    return gpu_cases.ours(step, model)


LLAMA = {"lora_down": 4 * LAYERS, "lora_up": 4 * LAYERS, "add_norm_backward": 2 * LAYERS, "rope_backward": LAYERS}
BERT = {"add_norm_backward": 2 * LAYERS, "activate_backward": LAYERS}
CASES = {  # the step, how it is prepared, kernels with their launches, and the most that its first step may compile
    "fuse, padded": (PADDED, gpu_cases.ours, LLAMA, 28),
    "fuse, no padding": (DENSE, gpu_cases.ours, LLAMA, 28),
    "fuse, autocast": (AUTOCAST, gpu_cases.ours, LLAMA, 28),
    "fuse, bfloat16 adapters": (DENSE, in_bfloat16, LLAMA, 28),
    "fuse, checkpointing": (PADDED, checkpointed, {"lora_down": 8 * LAYERS, "lora_up": 8 * LAYERS}, 28),
    "fuse, QLoRA": (PADDED, qlora, LLAMA, 28),
    "fuse, RoBERTa": (ROBERTA, gpu_cases.ours, BERT | {"lora_down": LAYERS + 1}, 20),
    "fuse, RoBERTa, autocast": (replace(ROBERTA, autocast=True), gpu_cases.ours, BERT, 23),
    "LoRA": (PADDED, adapted(pk.LoRA(16, site="all")), LLAMA | {"_flash_attention_backward.default": LAYERS}, 28),
    "MAM": (MAM, gpu_cases.ours, BERT | {"attention_prefix_grad": LAYERS, "low_rank_down_grad": LAYERS}, 18),
    "HyperGrid": (ROBERTA, adapted(pk.HyperGrid(train_backbone=False)), {"hypergrid_weight_grad": LAYERS}, 20),
}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("name", quick(["fuse, RoBERTa", "MAM"], CASES))
def test_a_step_launches_its_kernels_and_compiles_few(name):
    step, prepare, kernels, most = CASES[name]
    found = dry_run.counts(step, prepare, compiles=False)
    assert {kernel: found["launches"].get(kernel) for kernel in kernels} == kernels
    assert not [name for name in found["launches"] if name.startswith(("native_layer_norm", "rsqrt", "silu", "gelu"))]
    assert 0 < found["kernels_compiled"] <= most and found["kernels_compiled_later"] == 0
    assert found["waits"] <= 1 + (2 if step is PADDED else 1)  # ours, and transformers' own as it makes the mask


@pytest.mark.parametrize("step", quick([DENSE], [DENSE, AUTOCAST, PADDED, ROBERTA]), ids=lambda step: step.name)
def test_a_further_layer_launches_no_more_than_the_target(step):
    two, three = (dry_run.counts(replace(step, layers=n), gpu_cases.ours, compiles=False)["launches"] for n in (2, 3))
    assert 20 < sum(three.values()) - sum(two.values()) <= (60 if step.generates else 32)


def test_a_step_moves_fewer_bytes_than_pefts():
    ours, theirs = (dry_run.counts(ROBERTA, prepare, compiles=False) for prepare in dry_run.CONTENDERS.values())
    assert ours["bytes_a_layer"] < theirs["bytes_a_layer"] / 2 and theirs["kernels_compiled"] == 0


def test_a_fallback_is_an_error():
    def hooked(step, model):
        model = gpu_cases.ours(step, model)
        model.base_model.model.roberta.encoder.layer[1].attention.self.query.lora_A.default.register_forward_hook(print)
        return model

    with pytest.raises(RuntimeError, match=r"query falls back to peft: its lora_A has hooks"):
        dry_run.counts(replace(ROBERTA, narrow=True), hooked, compiles=False)


@pytest.mark.oldest
def test_forward_and_backward_compile_at_once_and_the_wait_is_explained(monkeypatch, caplog):
    """Each of the two compilations waits for the other to begin, so one after the other they would time out."""
    both, compiled, problem = threading.Barrier(2, timeout=60), collections.Counter(), Activate("", width=48)

    def listener(*, src, **_):
        compiled[src.name] += 1
        both.wait()

    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    monkeypatch.setattr(compiling, "PATIENCE", 0)
    monkeypatch.setattr(trust, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(trust, "verdicts", {})
    monkeypatch.setattr(trust, "probe", lambda *key, probe=trust.probe: probe(*key) and None)  # the stub runs nothing
    compiling._announce.cache_clear()
    with stub_driver("sm_80", fresh=True), caplog.at_level(logging.WARNING):
        problem.run(problem.inputs(torch.device("cpu"), torch.bfloat16), "triton")["out"].sum().backward()
    assert compiled == {"activate_forward": 1, "activate_backward": 1} and not both.broken
    assert caplog.text.count("is compiling Triton kernels") == 1 and triton.knobs.cache.dir in caplog.text


@pytest.mark.exhaustive
def test_the_command(tmp_path, capsys):
    options = ["--filter", "LoRA, Banking77, 32", "--rounds", "1", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "dry-run", *options]) == 0
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    ours, theirs = result["contenders"].values()
    assert f"{ours['launches_a_layer']:.0f} / {theirs['launches_a_layer']:.0f}" in capsys.readouterr().out
    assert min(ours["host_ms"], theirs["host_ms"], ours["kernels_compiled"]) > 0
