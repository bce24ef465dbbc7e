"""`bench precision`, small."""

import json

import pytest
import torch

from peft_kernels.backends import native
from peft_kernels.bench import precision
from peft_kernels.cli import main


@pytest.mark.exhaustive
@pytest.mark.skipif("avx2" not in native.instruction_sets()[1:], reason="needs a processor with more than AVX2")
def test_the_peers_are_held_to_our_instruction_set(tmp_path, monkeypatch):
    monkeypatch.setenv(native.ISA_VARIABLE, "avx2")
    assert main(["bench", "precision", "--parts", "matmul", "--rounds", "1", "--json", str(tmp_path / "out.json")]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["machine"]["instruction_set"], report["aten"]) == ("avx2", "AVX2")
    assert len(report["matmul"]["contenders"]) == 4 + torch.backends.mkldnn.is_available()


def test_steps_and_memory(tmp_path, monkeypatch, capsys):
    pytest.importorskip("bitsandbytes")
    small = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 99,
    }
    monkeypatch.setattr(precision, "LLAMA_3_8B", precision.LLAMA_3_8B | small)
    monkeypatch.setitem(precision.gpu_cases.CONFIGS, "Llama 135M", precision.gpu_cases.CONFIGS["Llama 135M"] | small)
    options = ["--parts", "steps", "memory", "--rounds", "1", "--layers", "1", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "precision", *options]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    wide, half, four_bit, _ = (result["ms"] for result in report["steps"]["contenders"].values())
    assert (report["steps"]["bfloat16"], report["steps"]["nf4"]) == pytest.approx((wide / half, half / four_bit))
    assert f"{report['memory']['gigabytes']:.2f} GB (target: 9 GB" in capsys.readouterr().out
