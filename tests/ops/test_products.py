"""Our own matmul for frozen weights on a CPU: in floats, in bfloat16 pairs and in integers, dense and in 4 bits."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness.judge import DTYPES, name_of
from harness.precision import medium, multipliers

from peft_kernels.backends import native, processor
from peft_kernels.check.compare import compare_run
from peft_kernels.models.layers.dequantise import four_bit_of
from peft_kernels.ops import four_bit, products

pytestmark = [pytest.mark.sanitizers, pytest.mark.usefixtures("poisoned_memory")]
SETS = native.all_instruction_sets()
every_set = pytest.mark.parametrize("target", SETS, indirect=True)
in_integers = pytest.mark.parametrize("target", [name for name, own in SETS.items() if own.int16], indirect=True)
either_way = pytest.mark.parametrize("turned", [True, False], ids=["forward", "backward"])


@every_set
@pytest.mark.usefixtures("our_products")
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (3, 77, 51), (14, 300, 410), (17, 300, 410), (1601, 70, 40), (50, 1030, 129), (20, 6200, 33)],
    ids=str,
)
@pytest.mark.parametrize("conv1d", [False, True])
def test_our_product(target, shape, dtype, conv1d, threads):
    threads(3)
    rows, width, out = shape
    weight = target.randn(width, out, dtype=dtype).T if conv1d else target.randn(out, width, dtype=dtype)
    inputs = {"x": target.randn(rows, width, dtype=dtype), "weight": weight, "bias": target.randn(out, dtype=dtype)}

    def run(inputs, backend):
        return {"out": (F.linear if backend == "reference" else products.linear)(*inputs.values())}

    assert [verdict for verdict in compare_run(run, inputs, "cpu") if not verdict.passed] == []
    assert target.launched == ["product"] * 3


def integer_product(x, weight, turned):
    """`x weight^T` of float32 operands, so that no rounding but the kernel's shows."""
    out = x.new_empty(len(x), len(weight))
    with multipliers() as ran:
        native.run("product", (x, weight if turned else weight.T.contiguous(), None, turned, None, out, False, True))
    assert ran == {"int16": 1}
    return out


def exact(x, weight):
    return x.double() @ weight.double().T


def row_errors(found, truth):
    return (found - truth).norm(dim=1) / truth.norm(dim=1)


@in_integers
@either_way
@pytest.mark.parametrize("depth", [1, 2, 3, 31, 64, 255, 256, 257, 700])
def test_no_sum_overflows(target, depth, turned):
    """A block times itself is the largest sum that there is, and spikes are the largest values."""
    spikes = [torch.arange(depth) % depth < count for count in (1, 2, 7, 8, 9, depth)]
    rows = torch.stack([*spikes, torch.randn(depth).sign(), torch.randn(depth), torch.rand(depth)]).float()
    rows = torch.cat([rows, -rows])
    error = integer_product(rows, rows, turned) - exact(rows, rows)
    assert (error.abs() <= 2**-10 * rows.norm(dim=1)[:, None] * rows.norm(dim=1)).all()


@in_integers
@either_way
@pytest.mark.parametrize("size", [1e-30, 1e-17, 1e-8, 1, 1e14, 1e30])
def test_the_error_is_far_below_bfloat16s_at_any_size(target, size, turned):
    x, weight = torch.randn(21, 600), torch.randn(90, 600)
    for left, right in ((x * size, weight), (x, weight * size), (x * size, weight / size)):
        assert row_errors(integer_product(left, right, turned), exact(left, right)).max() < 2**-11


@in_integers
@either_way
@pytest.mark.sample(100)
@pytest.mark.parametrize("size", [8, 30, 100, 300, 1e3, 1e4, 1e12])
@pytest.mark.parametrize("count", [1, 3, 40, 128, 230])
@pytest.mark.parametrize("side", ["input", "weight"])
@pytest.mark.parametrize("partner", ["ordinary", "small", "zero"])
def test_outliers_leave_the_other_values_their_part(target, turned, size, count, side, partner):
    """Where the other operand cancels an outlier, the result is the other values' alone."""
    x, weight = torch.randn(30, 768), torch.randn(80, 768)
    spiked, other = (x, weight) if side == "input" else (weight, x)
    spiked[::2, 5 : 5 + count] = size
    other[:, 5 : 5 + count] *= {"ordinary": 1, "small": 1 / size, "zero": 0}[partner]
    assert row_errors(integer_product(x, weight, turned), exact(x, weight)).max() < 2**-8


@in_integers
@either_way
def test_zeros_infinities_and_nan_go_where_they_go_in_floats(target, turned):
    for in_x, in_weight in itertools.product([1.0, 0.0, math.inf, -math.inf, math.nan], repeat=2):
        x, weight = torch.randn(9, 300), torch.randn(70, 300)
        x[0], weight[1], x[2, 192:], weight[3, :192] = 0, 0, 0, 0
        x[4, 200], weight[65, 200], x[5, 7], weight[6, 290] = in_x, in_weight, in_x, in_weight
        found, truth = integer_product(x, weight, turned), (x[:, None].double() * weight).sum(2)
        torch.testing.assert_close(found.double(), truth, rtol=0, atol=0.02, equal_nan=True)
        assert torch.equal(found == 0, truth == 0)


@in_integers
@either_way
def test_a_rows_result_is_the_same_alone_and_in_any_batch(target, threads, turned):
    x, weight = torch.randn(1100, 300) * torch.logspace(-6, 6, 1100)[:, None], torch.randn(75, 300)
    x[3, 5], x[9, 250], x[20, 0], weight[40, 100] = 1e9, math.nan, math.inf, 1e9
    whole = integer_product(x, weight, turned)
    for count, rows in zip(itertools.cycle((1, 2, 7)), ([0], [3], [4], [9], [1099], [20, 2, 3], range(500, 700))):
        threads(count)
        torch.testing.assert_close(
            integer_product(x[rows], weight, turned), whole[rows], rtol=0, atol=0, equal_nan=True
        )


@every_set
@pytest.mark.usefixtures("our_products")
def test_float32_is_rounded_only_under_medium_and_a_weights_gradient_never(target):
    def used():
        with multipliers() as ran:
            products.linear(target.randn(20, 64), target.randn(30, 64), None).sum().backward()
        return ran

    assert used() == {"float32": 3}
    with medium("high"):
        assert used() == {"float32": 3}
    with medium():
        assert used() == ({"int16": 2, "float32": 1} if processor.current().int16 else {"float32": 3})


@pytest.mark.parametrize("target", [name for name in SETS if name != native.instruction_sets()[0]], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
def test_a_lesser_instruction_set_governs_the_choice(target, dtype):
    with multipliers() as ran:
        products.linear(torch.randn(20, 64, dtype=dtype), torch.randn(32, 64, dtype=dtype), None)
    assert ran == {"int16" if SETS[target.name].int16 else "float32": 1}


def four_bit_layer(width, out, dtype, kind="nf4", double=True, block=64, storage=torch.uint8):
    """And its weight, as bitsandbytes dequantises it."""
    bnb = pytest.importorskip("bitsandbytes")
    layer, weight = bnb.nn.Linear4bit(width, out, False, dtype), torch.randn(out, width) * torch.rand(out, 1)
    options = {"blocksize": block, "compress_statistics": double, "quant_type": kind, "quant_storage": storage}
    layer.weight = bnb.nn.Params4bit(weight.to(dtype), requires_grad=False, **options).to("cpu")
    codes = layer.weight.data.view(torch.uint8).flatten()
    codes, state = torch.stack([codes >> 4, codes & 15], 1).flatten()[: width * out].long(), layer.weight.quant_state
    scales = bnb.functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if double else state.absmax
    weight = (state.code[codes] * scales.repeat_interleave(block)[: width * out]).view(out, width).to(dtype)
    if width % block == 0:  # its own kernel goes by rows
        torch.testing.assert_close(bnb.functional.dequantize_4bit(layer.weight.data, state), weight)
    return layer, weight


@every_set
@pytest.mark.usefixtures("our_products")
@pytest.mark.sample(24)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("kind", "double", "block"), [("nf4", True, 64), ("fp4", False, 32), ("fp4", True, 256)])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 320, 70), (5, 77, 51), (40, 576, 200), (19, 300, 130), (18, 6272, 20)], ids=str
)
def test_a_4_bit_weight_gives_the_very_results_of_its_dequantised_copy(
    target, threads, shape, dtype, kind, double, block
):
    threads(3)
    rows, width, out = shape
    layer, weight = four_bit_layer(width, out, dtype, kind, double, block)
    x, bias, d_y = (
        target.randn(rows, width, dtype=dtype),
        target.randn(out, dtype=dtype),
        torch.randn(rows, out).to(dtype),
    )

    def results(linear, weight):
        with torch.no_grad():
            decoded = linear(x, weight, bias, False)
        return decoded, (y := linear(x, weight, bias, True)), *torch.autograd.grad(y, (x, bias), d_y)

    with multipliers() as ran:
        ours = results(four_bit.linear, four_bit_of(layer))
    assert ran["4-bit"] == 3 and torch.equal(torch.cat(list(four_bit.blocks(four_bit_of(layer), 37))), weight.float())
    torch.testing.assert_close(ours, results(products.linear, weight), rtol=0, atol=0)
    torch.testing.assert_close(ours[1].double(), exact(x, weight) + bias, rtol=0.01, atol=0.002 * width**0.5)


@pytest.mark.on("cpu")
def test_a_4_bit_layer_has_a_second_derivative_and_takes_any_storage(target):
    layer, weight = four_bit_layer(64, 32, torch.float32, storage=torch.bfloat16)
    x = target.randn(6, 64)

    def second(y):
        return torch.autograd.grad(torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)[0].sum(), x)

    torch.testing.assert_close(
        second(four_bit.linear(x, four_bit_of(layer), None, True)), second(x @ weight.T), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("part", ["absmax", "code", "state2.absmax", "state2.code", "blocksize", "shape", "codes"])
def test_the_kernel_gets_no_4_bit_weight_whose_parts_do_not_fit(part):
    layer, _ = four_bit_layer(256, 128, torch.float32)
    assert four_bit_of(layer) is not None
    state = layer.weight.quant_state
    owner, name = (
        (layer.weight, "data") if part == "codes" else (state.state2 if "." in part else state, part.split(".")[-1])
    )
    setattr(owner, name, {"blocksize": 48, "shape": (256, 256)}.get(name) or getattr(owner, name)[1:].clone())
    assert four_bit_of(layer) is None
