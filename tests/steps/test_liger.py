"""Liger-Kernel as a peer of the whole steps: its kernels run in its own model, and in no other."""

import importlib.util
from dataclasses import replace

import pytest

pytest.importorskip("triton")

from transformers.models.llama import modeling_llama

from peft_kernels.bench import dry_run, gpu_cases, liger
from peft_kernels.cli import bench_dry_run

LAYERS = 2
ROBERTA, _, LLAMA = (replace(step, layers=LAYERS, narrow=True) for step in gpu_cases.STEPS[:3])


def test_its_kernels_run_and_leak_into_no_other_model():
    pytest.importorskip("liger_kernel")
    before = dict(vars(modeling_llama)), modeling_llama.LlamaForCausalLM.forward
    contenders, absent = gpu_cases.contenders(LLAMA)
    theirs, plain = (dry_run.counts(LLAMA, contenders[name], compiles=False) for name in (liger.NAME, "peft"))
    kernels = {"_rms_norm_forward_kernel": 2 * LAYERS + 1, "_triton_rope": 2 * LAYERS, "_swiglu_forward_kernel": LAYERS}
    assert {name: theirs["launches"].get(name) for name in kernels} == kernels and not absent
    assert set(dry_run._LIGER_REWRITES) <= set(theirs["launches"]) and theirs["kernels_compiled"] > 0
    assert plain["kernels_compiled"] == 0 and not set(kernels) & set(plain["launches"])
    assert before == (dict(vars(modeling_llama)), modeling_llama.LlamaForCausalLM.forward)


def test_it_is_reported_as_absent(monkeypatch):
    assert gpu_cases.contenders(ROBERTA)[1] == {liger.NAME: "Liger-Kernel has nothing for roberta"}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    contenders, absent = gpu_cases.contenders(LLAMA)
    assert list(contenders) == ["ours", "peft"] and absent == {liger.NAME: "liger-kernel is not installed"}


@pytest.mark.parametrize(
    ("launches", "ms", "missed"), [(60, 20, []), (61, 20, ["launches_a_layer"]), (60, 21, ["host_speedup"])]
)
def test_a_missed_target_is_named(monkeypatch, launches, ms, missed):
    monkeypatch.setattr(liger, "absence", lambda model_type: None)
    monkeypatch.setattr(dry_run, "host_ms", lambda *_: {"ours": ms, "peft": 30, liger.NAME: 25})
    monkeypatch.setattr(dry_run, "counts", lambda *_: dict.fromkeys(bench_dry_run.COLUMNS, launches))
    result = dry_run.run(LLAMA, 1)
    assert result["missed"] == missed and result["host_speedup_over_faster"] == 25 / ms
    assert sum("MISSED" in cell for cell in bench_dry_run.row(result)) == len(missed)
