"""The cases of `peft-kernels check`, and random ones, on every backend."""

import pytest
import torch
from harness.judge import DTYPES, assert_passes, name_of
from harness.tiers import TRITON_KERNELS
from hypothesis import given, settings
from hypothesis import strategies as st

from peft_kernels.backends import native
from peft_kernels.check import cases
from peft_kernels.check.compare import evaluate
from peft_kernels.check.problems import Activate, AddNorm, Attention, Gathered, Grid, Lora, Loss, LowRank, Rope

pytestmark = [pytest.mark.usefixtures("poisoned_memory"), pytest.mark.sanitizers]
LOSSES = [problem for problem in cases.SMALL if isinstance(problem, Loss)]
NATIVE = native.instruction_sets()


def small(problem):
    on_oldest = any(word in problem.name for word in ("plain", "packed", "adapter", "route"))
    return pytest.param(problem, marks=[pytest.mark.oldest] * on_oldest)


@pytest.mark.oldest
def test_every_kernel_is_met(target):
    """So that no sample of the other tests' cases leaves one out."""
    for problem in (
        Attention("", batch=1, heads=1, queries=20, mask="right", dropout=0.1),
        Attention("", batch=1, heads=1, queries=20, route="vendor"),
        *(LowRank("", rows=20, rank=rank, activation="gelu", dropout=0.1) for rank in (16, 72)),
        *(Lora("", rows=20, ranks=(rank,), dropouts=(0.1,)) for rank in (16, 72)),
        Grid("", batch=2, length=20),
        Gathered("", ids=(1, 0), length=5, ranks=(8, 20)),
        Activate("", rows=5),
        AddNorm("", rows=5),
        Rope("", length=5, norm=True),
        Loss("", rows=5),
    ):
        assert_passes(problem, target, torch.bfloat16)
    every = {name for name in dir(native.extension()) if name.endswith(("ward", "through", "_grad"))}
    assert set(target.launched) - {"product"} == (TRITON_KERNELS if target.backend == "triton" else every)


@pytest.mark.sample(interpreter=12, oldest=1, sanitizers=100)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("problem", [small(problem) for problem in cases.SMALL if problem not in LOSSES], ids=name_of)
def test_small(target, problem, dtype, request):
    request.node.add_marker("may_launch_nothing")  # the count is below
    if not cases.can_run(problem, target.device, dtype):
        pytest.skip("the vendor's attention takes half precision alone")
    assert_passes(problem, target, dtype)
    assert len(target.launched) >= 2 or problem.name == "vendor route, no prefix"  # forward and backward


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("problem", LOSSES, ids=name_of)
def test_the_loss(target, problem, dtype):
    assert_passes(problem, target, dtype)
    assert "cross_entropy_forward" in target.launched
    assert ("cross_entropy_backward" in target.launched) == ("weight" not in problem.frozen)


@pytest.mark.sample(2)
@pytest.mark.on(*NATIVE, "gpu")
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("problem", cases.LARGE, ids=name_of)
def test_large(target, problem, dtype):
    assert_passes(problem, target, dtype)


@pytest.mark.exhaustive
@pytest.mark.on(*NATIVE)
@pytest.mark.parametrize("count", [2, 7])
def test_any_number_of_threads(target, threads, count):
    threads(count)
    for problem in cases.SMALL:
        assert_passes(problem, target)


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("problem", cases.LARGE, ids=name_of)
def test_results_repeat_bit_for_bit(target, threads, problem):
    threads(3)
    inputs = problem.inputs(target.device, torch.float32)
    first, second = (evaluate(problem.run, inputs, target.backend, torch.float32) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@st.composite
def shared_prompts(draw):
    lengths, shared = draw(st.lists(st.integers(0, 150), min_size=2, max_size=5)), [0]
    lengths[0] += 2
    for length in lengths[:-1]:
        shared.append(draw(st.sampled_from([shared[-1], shared[-1] + length]) | st.integers(0, shared[-1] + length)))
    return Attention(
        "random tree",
        kv_heads=draw(st.integers(1, 2)),
        size=draw(st.sampled_from([8, 20, 32])),
        prefix=draw(st.sampled_from([0, 17])),
        packed=tuple(lengths),
        shared=tuple(shared),
        causal=True,
        window=draw(st.none() | st.integers(2, 200)),
        dropout=draw(st.sampled_from([0.0, 0.2])),
    )


@pytest.mark.on("cpu", "gpu", "interpreter")
def test_random_trees_of_shared_prompts(target, threads):
    @settings(max_examples=4 if target.name == "interpreter" else 8 if target.name == "gpu" else 60)
    @given(shared_prompts(), st.sampled_from([1, 2, 7]))
    def check(problem, count):
        threads(count)
        assert_passes(problem, target)

    check()


@st.composite
def attention_problems(draw):
    kv_heads = draw(st.integers(1, 2))
    lengths = draw(st.none() | st.lists(st.tuples(st.integers(1, 70), st.integers(0, 70)), min_size=1, max_size=3))
    return Attention(
        "random",
        batch=draw(st.integers(1, 2)),
        heads=kv_heads * draw(st.integers(1, 2)),
        kv_heads=kv_heads,
        queries=draw(st.integers(1, 140)),
        keys=draw(st.integers(2, 280)),
        size=draw(st.sampled_from([8, 20, 32])),
        prefix=draw(st.sampled_from([0, 3, 17, 70])),
        packed=lengths and tuple(q for q, _ in lengths),
        packed_keys=lengths and (lengths[0][1] + 2, *(k for _, k in lengths[1:])),
        own_prefixes=draw(st.booleans()),
        mask=draw(st.sampled_from([None, "right", "left", "holes", "random", "blocks", "additive"])),
        bias=draw(st.sampled_from([None, None, "hqk", "bhk", "qk"])),
        causal=draw(st.booleans()),
        window=draw(st.none() | st.integers(2, 200)),
        softcap=draw(st.sampled_from([None, None, 3.0])),
        dropout=draw(st.sampled_from([0.0, 0.25])),
        gated=draw(st.booleans()),
        return_gate=draw(st.booleans()),
    )


low_rank_problems = st.builds(
    LowRank,
    name=st.just("random"),
    rows=st.integers(1, 200),
    width=st.integers(2, 150),
    out=st.integers(2, 150),
    rank=st.integers(1, 140),
    activation=st.sampled_from([None, "relu", "gelu", "silu"]),
    biases=st.booleans(),
    residual=st.sampled_from(["own", None]),
    dropout=st.sampled_from([0.0, 0.25]),
    frozen=st.sets(st.sampled_from(["x", "down", "up", "down_bias"]), max_size=2).map(tuple),
)


@st.composite
def lora_problems(draw):
    count = draw(st.integers(1, 3))
    return Lora(
        "random",
        rows=draw(st.integers(1, 200)),
        width=draw(st.integers(2, 150)),
        outs=draw(st.tuples(*[st.integers(2, 150)] * count)),
        ranks=draw(st.tuples(*[st.integers(1, 140)] * count)),
        dropouts=draw(st.tuples(*[st.sampled_from([0.0, 0.25])] * count)),
        biases=draw(st.booleans()),
        given_base=draw(st.booleans()),
        conv1d=draw(st.booleans()),
        route=draw(st.sampled_from(["vendor", "single"])),
        frozen=tuple(draw(st.sets(st.sampled_from(["x", "weight", "down", "down1", "up1", "up2"])))),
    )


@st.composite
def grid_problems(draw):
    blocks = [draw(st.integers(1, 40) | st.sampled_from([64, 130, 200])) for _ in range(2)]
    grid = tuple(draw(st.integers(1 + (size == 1), max(1, 200 // size))) for size in blocks)
    lengths = st.integers(0, 5) | st.integers(0, 140)
    return Grid(
        "random",
        batch=draw(st.integers(1, 3)),
        length=draw(lengths) + 1,
        out=blocks[0] * grid[0],
        width=blocks[1] * grid[1],
        grid=grid,
        bias=draw(st.booleans()),
        packed=draw(st.none() | st.tuples(lengths, st.integers(1, 20), lengths)),
        frozen=tuple(draw(st.sets(st.sampled_from(["x", "weight", "gate"]), max_size=2))),
    )


@pytest.mark.sample(interpreter=0, sanitizers=0)
@pytest.mark.parametrize(
    "problems",
    [attention_problems(), low_rank_problems, lora_problems(), grid_problems()],
    ids=["attention", "low_rank", "lora_linear", "hypergrid_linear"],
)
def test_random_combinations(target, problems):
    @settings(max_examples={"interpreter": 12, "gpu": 6}.get(target.name, 100))
    @given(problems)
    def check(problem):
        assert_passes(problem, target)

    check()
