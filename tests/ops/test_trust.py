"""The check at a kernel's first use, the vendor route, and tuning. The cpu backend stands in for a GPU's."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness.judge import DTYPES, name_of
from harness.tiers import quick
from torch.utils.checkpoint import checkpoint

import peft_kernels as pk
from peft_kernels.backends import choice, tiles, trust, tuning
from peft_kernels.bench import tune
from peft_kernels.check import cases, first_use
from peft_kernels.check.compare import Verdict, compare, compare_run
from peft_kernels.check.problems import Attention, Lora, LowRank
from peft_kernels.cli import main
from peft_kernels.ops.prefix_attention import vendor
from peft_kernels.ops.prefix_attention.call import Call, Upstream
from peft_kernels.ops.registration import launcher

CPU = torch.device("cpu")
ADAPTER, ATTENTION = LowRank("", dropout=0.1), Attention("", queries=48, causal=True)
on_cpu = pytest.mark.on("cpu")


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(trust, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(trust, "verdicts", {})
    choice.warn_once.cache_clear()
    with pk.use_backend("auto"):
        yield


@pytest.fixture
def allow_tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "folder" / "tuning.json"))
    tuning.table.cache_clear()
    yield tuning.path()
    tuning.table.cache_clear()


def run(problem, backend=None):
    return problem.run(problem.inputs(CPU, torch.float32), backend)["out"]


@pytest.mark.sample(interpreter=0)
@pytest.mark.on("cpu", "gpu", "interpreter")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name_of)
def test_every_sound_kernel_passes(target, dtype):
    for kernel in first_use._CASES:
        if not (target.device.type == "cuda" and dtype == torch.float32 and "vendor" in kernel):
            assert first_use.probe(kernel, target.backend, target.device, dtype) is None


@on_cpu
def test_the_check_runs_once_and_draws_nothing_from_the_users_stream(target, checked):
    results = []
    for _ in range(2):
        target.launched.clear()
        torch.manual_seed(5)
        out = checkpoint(run, ADAPTER, use_reentrant=False)
        results.append((out, torch.rand(3), len(target.launched)))
        out.sum().backward()
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=0, atol=0)
    assert [count for *_, count in results] == [3, 1]  # the check goes forward and backward


@on_cpu
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(("fault", "words"), [("a wrong gradient", "d_x is off by"), ("no code", "OSError: no ptxas")])
def test_a_kernel_that_fails_is_named_once_and_left_out(target, checked, monkeypatch, fault, words):
    kernels = launcher("low_rank", "cpu")

    def backward(*args, original=kernels.backward):
        if fault == "no code":
            raise OSError("no ptxas")
        original(*args)
        args[-1].x.mul_(1.01)

    monkeypatch.setattr(kernels, "backward", backward)
    with pytest.warns(pk.FallbackWarning, match=f"the cpu kernel of low_rank failed its first check .*{words}"):
        run(ADAPTER)
    target.launched.clear()
    with warnings.catch_warnings(action="error"):
        run(ADAPTER).sum().backward()
    assert target.launched == [] and len(trust.faults()) == 1
    with pytest.raises(pk.BackendError, match="failed its first check"):
        run(ADAPTER, "cpu")


@on_cpu
def test_the_check_has_the_calls_own_widths_and_options_and_no_length(target, checked, monkeypatch):
    seen = []
    monkeypatch.setattr(first_use, "compare", lambda problem, *rest: seen.append(problem) or [])
    for changes in ({"rows": 5}, {"rows": 900, "dropout": 0.3}, {"rank": 102}, {"dropout": 0.0}):
        run(replace(ADAPTER, **changes))
    assert [(p.width, p.rank, p.dropout) for p in seen] == [(96, 16, 0.1), (96, 102, 0.1), (96, 16, 0.0)]


@pytest.mark.on("cpu", "gpu")
@pytest.mark.may_launch_nothing
@pytest.mark.sample(40)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name_of)
@pytest.mark.parametrize("problem", cases.SMALL, ids=name_of)
def test_no_sound_call_is_turned_away(target, monkeypatch, problem, dtype):
    monkeypatch.setattr(trust, "CHECKED_DEVICES", (target.device.type,))
    monkeypatch.setattr(trust, "verdicts", {})
    if cases.can_run(problem, target.device, dtype):
        problem.run(problem.inputs(target.device, dtype), target.backend)
        assert trust.verdicts and not trust.faults()


@pytest.mark.on("gpu", "interpreter")
@pytest.mark.parametrize(
    "kernel", quick(["low_rank"], ["low_rank", "lora_linear", "prefix_attention", "hypergrid_linear"])
)
def test_the_tolerance_follows_tf32(target, allow_tf32, kernel):
    """TF32 is off by more than float32's allowance, passes where it is allowed, and hides no wrong kernel."""
    allow_tf32()
    problem = first_use._CASES[kernel][0]
    assert max(verdict.error for verdict in compare(problem, "triton", target.device, torch.float32)) > 1e-4
    assert first_use.probe(kernel, "triton", target.device, torch.float32) is None

    def spoilt(inputs, backend):
        return {
            name: out * (1 if backend == "reference" else 1.1) for name, out in problem.run(inputs, backend).items()
        }

    verdicts = compare_run(spoilt, problem.inputs(target.device, torch.float32), "triton")
    assert max(verdict.share for verdict in verdicts) > first_use.GROSS


def test_an_allowance_that_underflows_passes_an_exact_result_alone():
    assert [Verdict("out", error, 0.0, 0.0).share for error in (0.0, 5e-324, torch.nan)] == [0, torch.inf, torch.inf]


@on_cpu
def test_a_change_of_precision_is_checked_anew(target, checked, allow_tf32):
    run(ADAPTER)
    allow_tf32()
    run(ADAPTER)
    assert list(trust.verdicts.values()) == [None, None]


@on_cpu
def test_no_check_runs_while_a_graph_is_captured(target, checked, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trust, "is_capturing", lambda device: True)
        run(ADAPTER)
    assert (target.launched, trust.verdicts) == (["low_rank_forward"], {})
    run(ADAPTER)
    assert list(trust.verdicts.values()) == [None]


@on_cpu
def test_where_the_vendor_route_is_the_default_it_applies_or_gives_way(target, checked, monkeypatch):
    calls = []
    monkeypatch.setitem(vendor.DEFAULTS, "cpu", "vendor")
    monkeypatch.setattr(vendor, "over_keys", lambda call, own=vendor.over_keys: calls.append(call) or own(call))
    run(ATTENTION)
    for other in ({"dropout": 0.1}, {"mask": "right"}, {"keys": 60}, {"route": "single"}, {"return_gate": True}):
        run(replace(ATTENTION, **other))
    assert len(calls) == 2  # the check, and the first call
    with pytest.raises(pk.BackendError, match=r"route 'vendor' cannot run this call: .* no mask"):
        run(replace(ATTENTION, mask="right", route="vendor"))

    monkeypatch.setattr(vendor, "grads_over_keys", None)
    trust.verdicts.clear()
    with pytest.warns(pk.FallbackWarning, match="runs its own attention.*by the vendor route failed"):
        out = run(ATTENTION)
    torch.testing.assert_close(out, run(ATTENTION, "reference"))
    out.sum().backward()


def test_the_gpus_vendor_kernels_take_our_arguments():
    q, k = (torch.empty(2, 9, heads, 64, device="meta", dtype=torch.bfloat16).transpose(1, 2) for heads in (4, 2))
    call = Call(q, k, k, k, k, None, None, None, None, None, None, True, 0, 0.1, 0.0, 0.0)
    out, lse = vendor.over_keys(call)
    grads = vendor.grads_over_keys(call, Upstream(q, out, lse, None, None))
    assert [tensor.shape for tensor in (out, lse, *grads)] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]


@on_cpu
@pytest.mark.parametrize("winner", ["vendor", "single"])
def test_tune_stores_the_faster_route_and_calls_then_take_it(target, tuned, monkeypatch, capsys, winner):
    def interleave(steps, device, rounds):
        return {name: [1.0 if name == winner else 2.0] for name in steps}

    calls, options = [], ["tune", "--device", "cpu", "--suite", "smoke"]
    monkeypatch.setattr(vendor, "over_keys", lambda call, own=vendor.over_keys: calls.append(call) or own(call))
    run(ATTENTION)
    assert not calls and not tuned.exists()
    assert main([*options, "--rounds", "1"]) == 0  # with real timings
    monkeypatch.setattr(tune.timing, "interleave", interleave)
    assert main(options) == 0 and str(tuned) in capsys.readouterr().out
    [table] = json.loads(tuned.read_text())["devices"].values()
    assert list(table["routes"].values()) == [winner]
    calls.clear()
    run(ATTENTION), run(replace(ATTENTION, queries=4))
    assert len(calls) == (winner == "vendor")
    assert main(["info"]) == 0 and "tuned: 1 routes and 0 tiles" in capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.on("interpreter")
def test_tune_times_tiles_and_launches_then_take_the_stored_one(target, tuned, monkeypatch):
    from peft_kernels.backends import triton_runtime
    from peft_kernels.bench import tile_sweep

    rival = tiles.Tile(16, 32, 4, 1, 16)
    monkeypatch.setattr(tile_sweep, "candidates", lambda *args: [rival])
    monkeypatch.setattr(tune.Race, "winner", property(lambda race: list(race.seconds)[-1]))
    assert main(["tune", "--device", "cpu", "--suite", "smoke", "--filter", "lora", "--rounds", "1"]) == 0
    assert triton_runtime.launch("lora_up", 8, torch.empty(0), lambda tile: tile) == rival
    target.launched.clear()
    problem = Lora("", rows=20, route=None)
    torch.testing.assert_close(run(problem), run(problem, "reference"))
    assert list(tuning.table(CPU)["routes"].values()) == ["single"]


def test_tuning_format_1_still_opens_and_a_damaged_file_is_named(tuned, monkeypatch, capsys):
    tuned.parent.mkdir()
    tuned.write_bytes((Path(__file__).parent / "tuning-format-1.json").read_bytes())
    monkeypatch.setattr(tuning, "device_name", lambda device: "Example GPU")
    assert tuning.route(CPU, vendor.key(torch.empty(1, 1, 512, 64, dtype=torch.bfloat16), False)) == "single"
    assert tuning.table(CPU)["tiles"][tiles.key("attention_forward", 64, 2)] == [64, 64, 4, 3, 0]
    for content, words in (
        ("{", "Expecting"),
        ('{"format": 2}', "newer format 2"),
        ('{"format": 1, "devices": {"a": 1}}', ""),
    ):
        tuned.write_text(content)
        tuning.table.cache_clear()
        with pytest.raises(ValueError, match=f"cannot read .*tuning.json .*{words}.*delete it"):
            tuning.table(CPU)
        assert main(["tune", "--device", "cpu", "--backend", "reference"]) == 2 and main(["info"]) == 0
        assert "delete it" in capsys.readouterr().out and tuned.read_text() == content


def test_info_says_why_a_backend_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(choice.native, "fault", lambda: "no compiler was there")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"torch: {torch.__version__}" in printed and "  cpu: missing: no compiler was there" in printed
    assert "  reference: available" in printed and "  cuda: missing: it needs a GPU" in printed


@on_cpu
def test_the_vendor_route_passes_its_check_where_it_takes_half_precision_alone(target, monkeypatch):
    monkeypatch.setattr(vendor, "obstacle", lambda call, *_: None if call.q.itemsize == 2 else "as on a GPU")
    assert first_use.probe("prefix_attention by the vendor route", "cpu", CPU, torch.bfloat16) is None
