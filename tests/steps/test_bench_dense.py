"""`bench dense`."""

import json

import pytest
import torch

from peft_kernels.bench import dense, gpu_cases
from peft_kernels.cli import main

pytestmark = pytest.mark.on("cpu")


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setitem(gpu_cases.CONFIGS["Llama 135M"], "vocab_size", 300)
    monkeypatch.setattr(dense, "BATCH", (2, 16))


def test_both_contenders_give_the_same_gradients_and_ours_alone_runs_the_kernels(target, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda tensor, **_: torch.nn.init.eye_(tensor))
    ours, peft = dense.steps(dense.case(1), torch.float32, torch.randint(3, 300, dense.BATCH)).values()
    theirs = peft()
    assert not target.launched
    torch.testing.assert_close(ours(), theirs)
    assert {"cross_entropy_forward", "lora_backward", "rope_backward"} <= set(target.launched)


def test_the_command(target, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(dense, "dtypes", lambda: [torch.float32])
    assert main(["bench", "dense", "--layers", "1", "--rounds", "1", "--json", str(tmp_path / "out.json")]) == 0
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["share_of_limit"] == result["limit_ms"] / result["contenders"]["ours"]["ms"]
    assert f"{result['share_of_limit']:.0%}" in capsys.readouterr().out
