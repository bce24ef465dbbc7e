"""`bench host`."""

import json

import pytest
import torch

from peft_kernels.bench import host
from peft_kernels.cli import main

pytestmark = pytest.mark.on("cpu")


@pytest.mark.parametrize("case", host.CASES, ids=lambda case: case.name)
def test_ours_runs_on_the_kernels_and_peft_does_not(target, case):
    ours, peft = host.steps(case).values()
    theirs = peft()
    assert not target.launched
    grads = ours()
    assert target.launched.count("attention_backward") == host.LAYERS
    assert ("low_rank_backward" if case.mam else "lora_backward") in target.launched
    if case.generates:  # it has no dropout
        torch.testing.assert_close(grads, theirs)


def test_the_command(target, tmp_path, capsys):
    threads = torch.get_num_threads()
    assert main(["bench", "host", "--filter", "q and v", "--rounds", "1", "--json", str(tmp_path / "out.json")]) == 0
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    ours, peft = result["contenders"].values()
    assert result["speedup"] == peft["ms"] / ours["ms"]
    assert f"{ours['calls']:,} / {peft['calls']:,}" in capsys.readouterr().out
    assert min(ours["calls"], peft["calls"]) > 100 * host.LAYERS
    assert torch.get_num_threads() == threads
