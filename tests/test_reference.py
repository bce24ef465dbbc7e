"""The oracle itself, against formulas written another way."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import peft_kernels as pk
from peft_kernels.backends import rng


@pytest.fixture(autouse=True)
def _reference():
    with pk.use_backend("reference"):
        yield


def tensors(queries=5, keys=7, batch=2):
    shapes = [(batch, 4, queries, 8), (batch, 2, keys, 8), (batch, 2, keys, 8), (2, 3, 8), (2, 3, 8)]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize(("causal", "window", "softcap"), [*itertools.product([False, True], [None, 2], [None, 1.5])])
def test_attention_one_query_at_a_time(causal, window, softcap):
    q, k, v, prefix_k, prefix_v = tensors()
    mask, bias = torch.rand(2, 1, 5, 7) > 0.3, torch.randn(4, 5, 7, dtype=torch.float64)
    options = {
        "mask": mask,
        "position_bias": bias,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "scale": 0.4,
    }
    out, gate = pk.ops.prefix_attention(q, k, v, prefix_k, prefix_v, return_gate=True, **options)
    ungated = pk.ops.prefix_attention(q, k, v, prefix_k, prefix_v, gated=False, **options)

    def cap(scores):
        return softcap * torch.tanh(scores / softcap) if softcap else scores

    for b, h, i in itertools.product(range(2), range(4), range(5)):
        seen = [
            j for j in range(7) if mask[b, 0, i, j] and (not causal or j <= i + 2) and abs(i + 2 - j) < (window or 9)
        ]
        on_keys = cap(0.4 * k[b, h // 2, seen] @ q[b, h, i]) + bias[h, i, seen]
        on_prefix = cap(0.4 * prefix_k[h // 2] @ q[b, h, i])
        share = torch.sigmoid(on_prefix.logsumexp(0) - on_keys.logsumexp(0))
        plain, change = on_keys.softmax(0) @ v[b, h // 2, seen], on_prefix.softmax(0) @ prefix_v[h // 2]
        expected = ((1 - share) * plain + share * change, share, plain + change)
        torch.testing.assert_close((out[b, h, i], gate[b, h, i], ungated[b, h, i]), expected)


def test_attention_is_sdpa_over_the_concatenation():
    q, k, v, prefix_k, prefix_v = tensors()
    keys, values = (torch.cat([p.expand(2, -1, -1, -1), t], dim=2) for p, t in ((prefix_k, k), (prefix_v, v)))
    expected = F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
    torch.testing.assert_close(pk.ops.prefix_attention(q, k, v, prefix_k, prefix_v), expected)


def test_packed_sequences_equal_the_sequences_apart():
    apart = [tensors(queries, keys, batch=1) for queries, keys in ((3, 6), (0, 2), (5, 4))]
    packed = [
        torch.cat(parts, dim=2) if i < 3 else torch.stack(parts) for i, parts in enumerate(zip(*apart, strict=True))
    ]
    offsets = {"cu_seqlens": torch.tensor([0, 3, 3, 8]), "cu_seqlens_k": torch.tensor([0, 6, 8, 12])}
    expected = torch.cat([pk.ops.prefix_attention(*one, causal=True, window=3) for one in apart], dim=2)
    torch.testing.assert_close(pk.ops.prefix_attention(*packed, causal=True, window=3, **offsets), expected)


def test_shared_keys_equal_a_copy_in_each_sequence():
    q, k, v, *prefix = tensors(12, 12, batch=1)
    offsets, shared = torch.tensor([0, 5, 7, 7, 10, 12]), torch.tensor([0, 4, 6, 5, 2])
    sequences = ([0, 1, 2, 3, 4], 5), ([0, 1, 2, 3, 5, 6], 2), ([0, 1, 2, 3, 5, 7, 8, 9], 3), ([0, 1, 10, 11], 2)
    options = {"causal": True, "window": 5}
    apart = [
        pk.ops.prefix_attention(q[:, :, own[-n:]], k[:, :, own], v[:, :, own], *prefix, **options)
        for own, n in sequences
    ]
    found = pk.ops.prefix_attention(q, k, v, *prefix, cu_seqlens=offsets, shared_lengths=shared, **options)
    torch.testing.assert_close(found, torch.cat(apart, dim=2))


@pytest.mark.parametrize("hidden", [False, float("-inf"), torch.finfo(torch.float16).min])
def test_a_query_that_sees_no_key(hidden):
    q, k, v, prefix_k, prefix_v = tensors()
    mask = torch.full((7,), hidden)
    assert (
        pk.ops.prefix_attention(q, k, v, prefix_k, prefix_v, mask=mask, return_gate=True)[1] - 1
    ).abs().max() < 1e-12
    assert not pk.ops.prefix_attention(q, k, v, None, None, mask=mask).any()


def test_low_rank_formula():
    x, down, up, down_bias, up_bias = (torch.randn(s, dtype=torch.float64) for s in ((2, 5, 6), (3, 6), (6, 3), 3, 6))
    out = pk.ops.low_rank(x, down, up, residual=x, scale=4, activation="silu", down_bias=down_bias, up_bias=up_bias)
    z = x @ down.T + down_bias
    torch.testing.assert_close(out, x + 4 * ((z * z.sigmoid()) @ up.T + up_bias))


def test_dropout_zeroes_some_weights_and_rescales_the_rest():
    eye = torch.eye(200)
    q, v = torch.zeros(1, 1, 200, 200), eye[None, None]
    for weights in (
        pk.ops.prefix_attention(q, q, v, None, None, dropout=0.2) * 200,
        pk.ops.low_rank(eye * 0 + 1, eye, eye, dropout=0.2),
    ):
        torch.testing.assert_close(weights.unique(), torch.tensor([0, 1.25]))
        assert abs((weights == 0).float().mean() - 0.2) < 0.01  # five standard deviations


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_look_independent(rate):
    """Each statistic is a standard normal for a truly random mask."""
    n, index = 512, torch.arange(512)
    masks = [
        rng.keep_mask(torch.tensor([seed]), rate, stream, index[:, None], index)
        for seed, stream in ((0, 0), (0, 1), (1, 0))
    ]
    z, other_stream, other_seed = ((mask.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for mask in masks)
    squares = z[1:, 1:] * z[:-1, 1:] * z[1:, :-1] * z[:-1, :-1]
    for product in (z, z * other_stream, z * other_seed, z * z.T * (1 - torch.eye(n)) / 2**0.5, squares):
        assert abs(product.sum() / n) < 4
    for matrix in (z, z.T):
        pairs = (matrix @ matrix.T / n**0.5)[tuple(torch.triu_indices(n, n, 1))]
        assert abs(pairs.std() - 1) < 0.03
        assert pairs.abs().max() < 7
        assert abs((matrix.sum(1) / n**0.5).std() - 1) < 0.15
