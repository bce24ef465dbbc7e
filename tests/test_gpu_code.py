"""The code that Triton makes for GPUs that are not here: shared memory, tensor cores, loads and spills."""

import itertools
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton
from harness import sass
from harness.compiler import compiling_for, inspect_code
from harness.judge import name_of
from harness.tiers import TRITON_KERNELS, quick

from peft_kernels.backends import tiles
from peft_kernels.bench.cases import GPU
from peft_kernels.bench.stub_driver import TARGETS
from peft_kernels.check.problems import Activate, AddNorm, Attention, Gathered, Grid, Lora, Loss, LowRank, Rope
from peft_kernels.ops.lora_linear.call import FROZEN_LAYERS

# Large products must use the architecture's best instruction; a thin one may use an older one.
BEST = {"sm_80": "HMMA", "sm_89": "HMMA", "sm_90": "HGMMA", "sm_100": "UTCHMMA", "gfx942": "v_mfma"}
THIN = (
    "attention_prefix_grad",
    "low_rank_forward",
    "low_rank_up_grad",
    "low_rank_down_grad",
    "lora_down",
    "lora_down_grad",
)


def launch(problem, target, dtype=torch.bfloat16, fresh=False):
    """The kernels of a training step. Nothing runs, so the values do not matter."""
    with compiling_for(target, fresh) as launched:
        inputs = problem.inputs(torch.device("cpu"), dtype)
        outputs = list(problem.run(inputs, "triton").values())
        torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])
    return launched


def shortened(problem):
    """Batch size and row count are no part of what is compiled."""
    return replace(problem, batch=2) if isinstance(problem, (Attention, Grid)) else replace(problem, rows=64)


_PEFT = {"float32_update": True, "frozen": FROZEN_LAYERS}
SHAPES = [shortened(benchmark.problem) for benchmark in GPU]
SHAPES += [
    replace(p, name=f"{p.name}, single", route="single") for p in SHAPES if isinstance(p, Lora) and p.dropouts[0]
]
SHAPES += [
    Attention(f"shared prompts, head size {size}", heads=8, kv_heads=2, size=size, prefix=prefix, causal=True,
              packed=(576, 64, 64), shared=(0, 512, 512))
    for size, prefix in ((64, 0), (128, 30))
]  # fmt: skip
SHAPES += [  # as peft keeps its adapters
    Lora(f"{width} → {outs}, float32 rank {r}", 64, width, outs, (r,) * len(outs), (0.1,) * len(outs), **_PEFT)
    for width, outs, r in [
        (768, (768, 768), 8), (2048, (2048, 512, 512), 16), (2048, (8192, 8192), 32), (8192, (2048,), 16),
        (4096, (4096,), 64), (4096, (4096,), 128),
    ]
]  # fmt: skip


def named(*words):
    return [problem for problem in SHAPES if any(name_of(problem).endswith(word) for word in words)]


QUICK = named("padded", "32003×1024, rank 30", "rank 102", "→ 4096, rank 16", "768, grid 32×128")
QUICK += named("768), float32 rank 8", "float32 rank 128")
WITHOUT_A_PRODUCT = [Activate("", width=11008, dropout=0.1), AddNorm("", width=4096, dropout=0.1)]
OTHERS = [Gathered("", width=4096, out=4096, dropout=0.1), Attention("", size=128, prefix=30, route="vendor")]
QUICK_TARGETS = quick(["sm_90"], TARGETS)


def on_targets(problems):
    for problem, target in itertools.product(problems, TARGETS):
        marks = [] if target == "sm_90" and problem in QUICK else [pytest.mark.exhaustive]
        marks += [pytest.mark.oldest] * (target == "sm_90")
        yield pytest.param(problem, target, id=f"{name_of(problem)}-{target}", marks=marks)


def test_the_quick_shapes_meet_every_kernel(monkeypatch):
    asked = set()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda *, fn, **_: asked.add(fn.name) or True)
    for problem in (*QUICK, *WITHOUT_A_PRODUCT, *OTHERS, Rope(""), Loss("")):  # the last two compile in another file
        launch(problem, "sm_90", fresh=True)
    assert {name.rpartition(".")[2] for name in asked} == TRITON_KERNELS


@pytest.mark.parametrize(("problem", "target"), list(on_targets(SHAPES)))
def test_benchmark_shapes(problem, target):
    kernels = launch(problem, target)
    assert len(kernels) >= 3
    for kernel in kernels:
        code = inspect_code(kernel)
        assert code.shared <= TARGETS[target][1], kernel.name
        assert (code.spilled, code.races) == (0, []), kernel.name
        assert code.wide_loads, kernel.name
        if kernel.name != "low_rank_sum_parts":
            assert code.tensor_cores if kernel.name in THIN else BEST[target] in code.tensor_cores, kernel.name


@pytest.mark.oldest
@pytest.mark.parametrize("target", QUICK_TARGETS)
@pytest.mark.parametrize("problem", WITHOUT_A_PRODUCT, ids=name_of)
def test_kernels_without_a_product(problem, target):
    codes = [inspect_code(kernel) for kernel in launch(problem, target)]
    assert [(code.spilled, code.wide_loads) for code in codes] == [(0, True)] * 2


@pytest.mark.oldest
@pytest.mark.parametrize("target", QUICK_TARGETS)
@pytest.mark.parametrize("problem", OTHERS, ids=name_of)
def test_the_gathered_kernels_and_the_vendor_routes(problem, target):
    kernels = launch(problem, target)
    assert len(kernels) >= 2
    for kernel, code in zip(kernels, map(inspect_code, kernels), strict=True):
        assert (code.spilled, code.races, code.wide_loads, bool(code.tensor_cores)) == (0, [], True, True), kernel.name


@pytest.mark.oldest
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "problem",
    [
        *(Grid(str(n), length=n, width=3072, out=768, grid=(32, 128), float32_gate=True) for n in (10, 60)),
        Lora("", width=768, outs=(768, 768), ranks=(64, 8), dropouts=(0.1, 0.1)),
        LowRank("narrow", width=768, rank=64, residual="float32"),
        LowRank("wide", width=768, rank=512, residual="float32"),
        Gathered("", width=768, out=768, ranks=(64, 128), dropout=0.1),
        Attention("vendor", size=64, prefix=64, route="vendor"),
        Attention("vendor, long", size=64, prefix=200, route="vendor"),
        Attention("packed", size=64, prefix=30, packed=(150, 9), causal=True, dropout=0.1),
    ],
    ids=name_of,
)
def test_no_operand_is_overwritten_while_its_product_runs(problem):
    assert {kernel.name: races for kernel in launch(problem, "sm_90") if (races := inspect_code(kernel).races)} == {}


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, ["0: MOV R6, R1"])])
def test_a_race_across_the_turns_of_a_loop_is_found(pending, found):
    product, wait = "HGMMA.64x8x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0", f"WARPGROUP.DEPBAR.LE gsb0, 0x{pending}"
    loop = "MOV R6, R1", product, "MOV R8, R1", wait, "@P0 BRA 0x0", "EXIT"
    assert sass.races("".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(loop))) == found


@pytest.mark.exhaustive
@pytest.mark.parametrize("problem", [Attention("40", size=40, prefix=30), LowRank("8", rank=8, width=776)], ids=name_of)
def test_sizes_that_are_no_multiple_of_16_keep_wide_loads(problem):
    assert all(inspect_code(kernel).wide_loads for kernel in launch(problem, "sm_80"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_89", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    "problem",
    [
        Attention("", size=256, prefix=1024),
        LowRank("", rank=1024),
        Lora("", outs=(96,) * 3, ranks=(1024,) * 3, dropouts=(0.1,) * 3, route="single"),
        Grid("", length=300, width=77, out=51, grid=(51, 77)),
    ],
    ids=name_of,
)
def test_the_largest_sizes_fit_the_smallest_shared_memory(problem, dtype, target):
    kernels = launch(problem, target, dtype)
    assert len(kernels) >= 3
    assert all(kernel.metadata.shared <= TARGETS[target][1] for kernel in kernels)


@pytest.mark.exhaustive
def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one(monkeypatch):
    monkeypatch.setattr(tiles, "preferred", lambda *args: tiles.Tile(128, 128, 8, 4, 128))  # 192 KB
    with compiling_for("sm_89") as kernels, torch.no_grad():
        problem = LowRank("", rank=512, width=1024)
        problem.run(problem.inputs(torch.device("cpu"), torch.bfloat16), "triton")
    assert [(kernel.metadata.num_stages, kernel.metadata.shared <= 99 * 1024) for kernel in kernels] == [(2, True)] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_option_at_once_compiles_to_the_same_four_kernels(target):
    problem = Attention(
        "", packed=(40, 9), heads=4, kv_heads=2, own_prefixes=True, mask="additive", bias="hqk", causal=True, window=9,
        softcap=5.0, dropout=0.1, return_gate=True,
    )  # fmt: skip
    names = [kernel.name.removeprefix("attention_") for kernel in launch(problem, target)]
    assert names == ["forward", "query_grad", "key_grad", "prefix_grad"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("make", "most"),
    [
        # Four kernels, each for up to 16 queries or more, and for mask rows that are aligned or not.
        (lambda n: Attention("", queries=n, size=64, prefix=30, mask="right", dropout=0.1), 16),
        (lambda n: LowRank("", rows=n, dropout=0.1), 4),
        (lambda n: Lora("", rows=n, dropouts=(0.1,)), 5),
        (lambda n: Grid("", length=n), 8),  # short, middling and long sequences have tiles of their own
        (lambda n: Activate("", rows=n), 2),
        (lambda n: AddNorm("", rows=n), 2),
    ],
    ids=["attention", "low_rank", "lora_linear", "hypergrid_linear", "activate", "add_norm"],
)
def test_fifty_lengths_cause_a_few_compilations(make, most):
    assert len({kernel.hash for n in range(2, 350, 7) for kernel in launch(make(n), "sm_80")}) <= most
