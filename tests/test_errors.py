"""Bad input is a Python error that names its cause, on every backend and before any kernel runs."""

import pytest
import torch

import peft_kernels as pk

z = torch.zeros
SHARED = {"cu_seqlens": torch.tensor([0, 2, 5]), "causal": True}
ATTENTION = {"q": z(1, 4, 5, 8), "k": z(1, 2, 5, 8), "v": z(1, 2, 5, 8), "prefix_k": z(2, 3, 8), "prefix_v": z(2, 3, 8)}
LOW_RANK = {"x": z(5, 6), "down": z(3, 6), "up": z(7, 3)}


def offsets(*values):
    return torch.tensor(values)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": z(4, 5, 8)}, r"^q has shape \[4, 5, 8\]"),
        ({"q": z(1, 4, 5, 0)}, "^q has shape"),
        ({"q": [1.0]}, "^q must be a tensor, not list"),
        ({"q": z(1, 4, 5, 8).long()}, "^q has dtype torch.int64"),
        ({"q": z(1, 4, 5, 8).to_sparse()}, "^q must be a dense tensor"),
        ({"k": z(2, 2, 5, 8)}, "^k has shape"),
        ({"k": z(1, 2, 5, 9)}, "^k has shape"),
        ({"k": z(1, 3, 5, 8), "v": z(1, 3, 5, 8)}, "^k has 3 heads"),
        ({"k": z(1, 2, 5, 8).half()}, "^k has dtype torch.float16"),
        ({"v": z(1, 2, 6, 8)}, "^v has shape"),
        ({"v": z(1, 2, 5, 8, device="meta")}, "^v is on device meta"),
        ({"prefix_k": z(4, 3, 8)}, "^prefix_k has shape"),
        ({"prefix_k": z(2, 2, 3, 8)}, "^prefix_k has shape"),
        ({"prefix_k": None}, "^prefix_k must be a tensor"),
        ({"prefix_v": z(2, 4, 8)}, "^prefix_v has shape"),
        ({"prefix_v": z(2, 3, 8).double()}, "^prefix_v has dtype"),
        ({"mask": z(1, 1, 5, 8)}, "^mask has shape .* real keys only"),
        ({"mask": z(1, 1, 1, 5, 5)}, "^mask has shape"),
        ({"mask": z(5).long()}, "^mask has dtype torch.int64"),
        ({"mask": z(5, device="meta")}, "^mask is on device"),
        ({"position_bias": z(3, 5, 5)}, "^position_bias has shape"),
        ({"position_bias": z(5, 5).bool()}, "^position_bias has dtype"),
        ({"dropout": 1.0}, "^dropout is 1.0"),
        ({"dropout": "0.1"}, "^dropout must be a number"),
        ({"scale": float("nan")}, "^scale is nan"),
        ({"window": 0}, "^window is 0"),
        ({"softcap": -1.0}, "^softcap is -1.0"),
        ({"cu_seqlens": offsets(0, 2, 6)}, "^cu_seqlens runs from 0 to 6"),
        ({"cu_seqlens": offsets(0, 2**32 + 2, 5)}, "^cu_seqlens falls"),
        ({"cu_seqlens": offsets(0.0, 5.0)}, "^cu_seqlens has dtype"),
        ({"cu_seqlens": offsets(5)}, "^cu_seqlens has shape"),
        ({"cu_seqlens": offsets(0, 5), "cu_seqlens_k": offsets(0, 2, 5)}, "^cu_seqlens_k has shape"),
        ({"cu_seqlens": offsets(0, 4), "q": z(1, 4, 4, 8)}, "cu_seqlens_k is needed"),
        ({"cu_seqlens_k": offsets(0, 5)}, "^cu_seqlens_k is given without"),
        ({"cu_seqlens": offsets(0, 5), "q": z(2, 4, 5, 8), "k": z(2, 2, 5, 8), "v": z(2, 2, 5, 8)}, "a batch of 2"),
        ({"shared_lengths": offsets(0), "causal": True}, "^shared_lengths needs cu_seqlens"),
        ({"cu_seqlens": offsets(0, 2, 5), "shared_lengths": offsets(0, 1)}, "^shared_lengths needs .* causal=True"),
        (SHARED | {"shared_lengths": offsets(0, 1), "mask": z(5)}, "takes no mask"),
        (SHARED | {"shared_lengths": offsets(0)}, "^shared_lengths has shape"),
        (SHARED | {"shared_lengths": offsets(0.0, 1.0)}, "^shared_lengths has dtype"),
        (SHARED | {"shared_lengths": offsets(1, 1)}, r"^shared_lengths\[0\] is 1"),
        (SHARED | {"shared_lengths": offsets(0, 3)}, r"^shared_lengths\[1\] is 3, but the sequence before has 2"),
        ({"backend": "gpu"}, "^backend is 'gpu'"),
    ],
)
def test_attention(change, message, backend):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.ops.prefix_attention(**ATTENTION | {"backend": backend} | change)


def test_a_compiled_graph_checks_its_shared_lengths():
    compiled = torch.compile(pk.ops.prefix_attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"shared_lengths\[1\] is 900"):
        compiled(**ATTENTION | SHARED, shared_lengths=offsets(0, 900), backend="cpu")


def test_a_compiled_graph_checks_its_offsets_too():
    compiled = torch.compile(pk.ops.prefix_attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="cu_seqlens runs from 0 to 900"):
        compiled(**ATTENTION, cu_seqlens=offsets(0, 2, 900))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": z(())}, "^x has shape"),
        ({"x": z(5, 6).int()}, "^x has dtype"),
        ({"down": z(6, 3)}, r"^down has shape \[6, 3\]; it must be \[rank, in\] = \[\*, 6\]"),
        ({"down": z(0, 6)}, "rank must be at least 1"),
        ({"down": z(3, 6).bfloat16()}, "^down has dtype torch.bfloat16.*autocast"),
        ({"up": z(3, 7)}, "^up has shape"),
        ({"up": z(7, 3, device="meta")}, "^up is on device"),
        ({"down_bias": z(7)}, "^down_bias has shape"),
        ({"up_bias": z(3)}, "^up_bias has shape"),
        ({"residual": z(5, 6)}, "^residual has shape"),
        ({"residual": z(5, 7).half()}, "^residual has dtype"),
        ({"activation": "tanh"}, "^activation is 'tanh'"),
        ({"dropout": -0.1}, "^dropout is -0.1"),
        ({"scale": z(2)}, "^scale has shape"),
        ({"scale": "learned"}, "^scale must be a number"),
    ],
)
def test_low_rank(change, message, backend):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.ops.low_rank(**LOW_RANK | change, backend=backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": z(5, 0)}, "^x has shape"),
        ({"weight": None}, "^weight must be a tensor"),
        ({"weight": z(6, 7)}, "^weight has shape"),
        ({"weight": z(7, 6).half()}, "^weight has dtype"),
        ({"bias": z(6)}, "^bias has shape"),
        ({"down": z(6, 3)}, "^down has shape"),
        ({"down": z(0, 6)}, "rank must be at least 1"),
        ({"down": z(3, 6).half()}, "^down has dtype"),
        ({"up": z(8, 3)}, r"^up has shape \[8, 3\]; it must be \[out, rank\] = \[7, 3\]"),
        ({"up": z(7, 3, device="meta")}, "^up is on device"),
        (
            {"x": z(5, 6).half(), "weight": z(7, 6).half(), "up": z(7, 3).half()},
            "^up has dtype torch.float16, but down",
        ),
        ({"scale": z(1)}, "^scale must be a number"),
        ({"dropout": 1}, "^dropout is 1"),
        ({"route": "cublas"}, "^route is 'cublas'"),
        ({"route": "single"}, "only the triton backend"),
    ],
)
def test_lora_linear(change, message, backend):
    with pytest.raises((TypeError, ValueError, pk.BackendError), match=message):
        pk.ops.lora_linear(**LOW_RANK | {"weight": z(7, 6), "bias": None} | change, backend=backend)


@pytest.mark.parametrize(
    ("change", "count", "message"),
    [
        ({}, 0, "^projections has 0"),
        ({}, 4, "^projections has 4"),
        ({"base": z(5, 7)}, 1, "^base is given beside weight"),
        ({"weight": None, "base": z(4, 7)}, 1, "^base has shape"),
        ({"weight": None, "base": z(5, 7).double()}, 1, "^base has dtype"),
    ],
)
def test_lora_linears(change, count, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.ops.lora_linears(z(5, 6), [pk.ops.Projection(z(7, 6), None, z(3, 6), z(7, 3))._replace(**change)] * count)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": z(5, 3072)}, r"^x has shape \[5, 3072\]; it must be \[B, S, in\]"),
        ({"weight": z(3072, 768)}, "^weight has shape"),
        ({"bias": z(7)}, "^bias has shape"),
        ({"gate": z(3, 32, 128)}, "^gate has shape"),
        ({"gate": z(2, 32, 128).half()}, "^gate has dtype torch.float16; it must be torch.float32$"),
        ({"gate": z(2, 30, 128)}, "30 × 128 does not divide the 768 × 3072 weight; for rows.* are 16, 24, 32, 48$"),
        ({"gate": z(2, 32, 100)}, "for cols, nearby sizes that divide 3072 are 64, 96, 128, 192$"),
        ({"gate": z(2, 0, 128)}, "divide 768 are 1, 2$"),
        ({"cu_seqlens": torch.tensor([0, 3, 9])}, "^cu_seqlens runs from 0 to 9"),
        ({"cu_seqlens": torch.tensor([0, 10])}, r"^gate has shape.*\[sequences, rows, cols\] = \[1,"),
    ],
)
def test_hypergrid_linear(change, message):
    good = {"x": z(2, 5, 3072), "weight": z(768, 3072), "bias": None, "gate": z(2, 32, 128)}
    with pytest.raises((TypeError, ValueError), match=message):
        pk.ops.hypergrid_linear(**good | change)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.MAM(prefix_length=0), "^prefix_length is 0"),
        (lambda: pk.MAM(prefix_hidden=0), "^prefix_hidden is 0"),
        (lambda: pk.MAM(rank=2.5), "^rank is 2.5"),
        (lambda: pk.MAM(scale="learnt"), "^scale is 'learnt'"),
        (lambda: pk.Prefix(length=True), "^length is True"),
        (lambda: pk.ParallelAdapter(site="mlp"), "site is 'mlp'; use one of 'attention', 'ffn'"),
        (lambda: pk.Delta("prefix", "sequential", "head", "gated", 4), "prefix form's insertion is 'sequential'"),
        (lambda: pk.Delta("prefix", "parallel", "head", "gated", 4, dropout=0.1), "prefix form has no such option"),
        (lambda: pk.Delta("adapter", "parallel", "ffn", "add", 4, scale=2.0), "needs composition='scaled'"),
        (lambda: pk.HyperGrid("lg"), "^variant is 'lg'; use one of 'L2'"),
        (lambda: pk.HyperGrid(tasks=0), "^tasks is 0"),
        (lambda: pk.nn.Adapter(8, 2, init="zeros"), "^init is 'zeros'"),
        (lambda: pk.nn.PrefixAttention(0, 8, 3), "is 0"),
    ],
)
def test_methods_and_modules(make, message):
    with pytest.raises(ValueError, match=message):
        make()
