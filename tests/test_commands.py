"""The `peft-kernels` command, the benchmarks' peers, and the GPU script."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness.judge import name_of

from peft_kernels.bench import cases, limits, peers
from peft_kernels.check.problems import Attention, Grid, Lora
from peft_kernels.cli import main
from peft_kernels.ops.low_rank import cpu as low_rank_cpu
from peft_kernels.ops.prefix_attention import cpu as attention_cpu

ROOT = Path(__file__).parents[1]
CHECK = ["check", "--device", "cpu"]


def test_check_passes_and_leaves_the_random_stream_alone(capsys, tmp_path):
    state = torch.get_rng_state()
    assert main([*CHECK, "--filter", "gate with dropout", "--json", str(tmp_path / "out.json")]) == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert "3 passed, 0 failed" in capsys.readouterr().out
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["machine"]["backend"] == "cpu"
    assert set(report["results"][0]["tensors"]) == {"out", "gate", "d_q", "d_k", "d_v", "d_prefix_k", "d_prefix_v"}


@pytest.mark.parametrize(
    ("launcher", "function", "case", "dtype", "spoil", "tensor"),
    [
        (attention_cpu, "backward", "attention plain", "float32", lambda args: args[5].mul_(1.00002), "d_prefix_k"),
        (attention_cpu, "backward", "attention plain", "bfloat16", lambda args: args[3][0, 0, -1].zero_(), "d_k"),
        (
            attention_cpu,
            "backward",
            "attention plain",
            "float16",
            lambda args: args[2][0, 0, 0].fill_(torch.nan),
            "d_q",
        ),
        (low_rank_cpu, "forward", "low_rank adapter", "float32", lambda args: args[1][7, 7].add_(1e-4), "out"),
        (
            low_rank_cpu,
            "backward",
            "low_rank adapter",
            "bfloat16",
            lambda args: args[3].up_bias.mul_(0.95),
            "d_up_bias",
        ),
    ],
)
def test_check_catches_a_planted_error(monkeypatch, capsys, launcher, function, case, dtype, spoil, tensor):
    def faulty(*args, original=getattr(launcher, function)):  # noqa: B008
        original(*args)
        spoil(args)

    monkeypatch.setattr(launcher, function, faulty)
    assert main([*CHECK, "--filter", case, "--dtype", dtype]) == 1
    [row] = [line.split() for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert tensor in row


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--filter", "nothing at all"], "no case's name contains"),
        (["--backend", "cuda"], "backend 'cuda' cannot run"),
        (["--device", "abacus"], "cannot use 'abacus'"),
        (["--device", "meta"], "float64"),
        (["--rank", "4"], "--rank needs --model"),
        (["--json", "no/such/folder/out.json"], "cannot write"),
    ],
)
def test_a_wrong_argument_is_a_message(capsys, arguments, message):
    with pytest.raises(SystemExit) as exit_:
        sys.exit(main([*CHECK, *arguments]))
    assert exit_.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("problem", [benchmark.problem for benchmark in cases.CPU + cases.GPU], ids=name_of)
def test_the_peer_computes_what_we_do(problem):
    small = {"batch": 2, "queries": 20} if isinstance(problem, Attention) else {"rows": 9}
    still = {"dropouts": (0.0,) * len(problem.outs)} if isinstance(problem, Lora) else {"dropout": 0.0}
    problem = replace(problem, **{"batch": 2, "length": 3} if isinstance(problem, Grid) else small | still)
    inputs = problem.inputs(torch.device("cpu"), torch.float32)
    torch.testing.assert_close(peers.plain(problem)(inputs), peers.ours(problem, "cpu")(inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("causal", [False, True])
def test_flex_attention_computes_what_we_do(causal):
    problem, cpu = Attention("", heads=4, kv_heads=2, queries=20, causal=causal), torch.device("cpu")
    inputs = {name: tensor.detach() for name, tensor in problem.inputs(cpu, torch.float32).items()}
    torch.testing.assert_close(peers.flex(problem, cpu, compiled=False)(inputs), peers.ours(problem, "cpu")(inputs))


def test_limits_count_seven_products_and_six():
    attention, low_rank = cases.CPU[0].problem, cases.CPU[4].problem
    flops = [limits.necessary_flops(p, p.inputs(torch.device("cpu"), torch.float32)) for p in (attention, low_rank)]
    assert flops == [7 * 2 * 4 * 12 * 512 * 542 * 64, 6 * 2 * 2048 * 768 * 16]


@pytest.mark.exhaustive
def test_the_gpu_script_runs_from_a_bare_copy(tmp_path):
    """On the CPU, which also takes `bench ops` and the pytest-benchmark suite from end to end."""
    tree = shutil.copytree(ROOT, tmp_path / "tree", ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment |= {
        "DEVICE": "cpu",
        "PYTHON": sys.executable,
        "PEFT_KERNELS_BENCH_SUITE": "smoke",
        "OMP_NUM_THREADS": "1",
        "CXXFLAGS": "-O1",
        "NVCC": "none",
    }
    for command in (
        ["bash", "scripts/gpu.sh", tmp_path / "first"],
        ["bash", "scripts/gpu.sh", tmp_path, "bfloat16", "check", "lora_linear"],
        [
            sys.executable,
            "-m",
            "pytest",
            "benchmarks",
            "-k",
            "not compiled",
            "--benchmark-json",
            tmp_path / "suite.json",
        ],
    ):
        result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    first = [json.loads(line) for line in (tmp_path / "first" / "first.jsonl").read_text().splitlines()]
    assert list(dict.fromkeys(line["stage"] for line in first)) == ["check", "steps", "ops", "tests"]
    assert all(line["passed"] for line in first) and len(list((tmp_path / "first").iterdir())) <= 8
    assert 'failures="0"' in (tmp_path / "bfloat16.xml").read_text()
    assert json.loads((tmp_path / "check.json").read_text())["results"]
    assert len(json.loads((tmp_path / "suite.json").read_text())["benchmarks"]) == 2 * len(cases.SMOKE)
    for measured in json.loads((tmp_path / "lora_linear.json").read_text())["results"]:
        times = {name: contender["ms"] for name, contender in measured["contenders"].items()}
        assert measured["speedup"] == min(times["eager"], times["compiled"]) / times["ours"]
        assert (
            min(measured["limit_ms"], *(measured["contenders"]["ours"][key] for key in ("saved_bytes", "peak_bytes")))
            > 0
        )
