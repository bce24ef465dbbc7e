"""Our own matmul for frozen weights on a CPU."""

import pytest
import torch.nn.functional as F
from harness.judge import DTYPES, name_of

from peft_kernels.backends import native
from peft_kernels.check.compare import compare_run
from peft_kernels.ops import products

pytestmark = pytest.mark.sanitizers


@pytest.mark.on(*native.instruction_sets())
@pytest.mark.usefixtures("our_products", "poisoned_memory")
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
