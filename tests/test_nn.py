"""The modules, alone."""

import pytest
import torch

import peft_kernels as pk
from peft_kernels.bench.peers import plain_attention


def test_an_adapter_learns_a_function():
    adapter, x = pk.nn.Adapter(8, 16, scale="learned"), torch.randn(64, 8)
    optimizer = torch.optim.Adam(adapter.parameters(), lr=0.02)
    for _ in range(200):
        optimizer.zero_grad()
        loss = (adapter(x, residual=x) - x.abs()).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.01
    assert adapter.scale != 1


def test_initialisations():
    lora, bert = pk.nn.Adapter(400, 100), pk.nn.Adapter(400, 100, init="bert")
    assert 0.049 < lora.down.abs().max() <= 400**-0.5
    assert not any(p.any() for p in (lora.up, lora.down_bias, lora.up_bias, bert.down_bias, bert.up_bias))
    assert [weight.std().item() for weight in (bert.down, bert.up)] == pytest.approx([0.02, 0.02], rel=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_is_for_training_only_and_the_input_sets_the_dtype(dtype):
    x = torch.randn(2, 2, 9, 8, dtype=dtype)
    for module, args in (
        (pk.nn.Adapter(8, 4, dropout=0.5, init="bert"), [x]),
        (pk.nn.PrefixAttention(2, 8, 3, dropout=0.5), [x] * 3),
    ):
        assert not torch.equal(module(*args), module(*args))
        assert torch.equal(module.eval()(*args), module(*args))
        assert module(*args).dtype == dtype


def test_prefix_attention_attends_to_its_networks_output():
    module, (q, k, v) = pk.nn.PrefixAttention(2, 8, 3, hidden=5), torch.randn(3, 2, 2, 6, 8)
    torch.testing.assert_close(module(q, k, v, causal=True), plain_attention(q, k, v, *module.prefix()[0], causal=True))


def test_each_layer_gets_a_prefix_of_its_own_shape():
    prefixes = pk.nn.PrefixNetwork([(4, 8), (1, 20)], length=3, width=16, hidden=None)()
    assert [tuple(t.shape) for pair in prefixes for t in pair] == [(4, 3, 8)] * 2 + [(1, 3, 20)] * 2
    assert torch.cat([t.flatten() for pair in prefixes for t in pair]).unique().numel() == 2 * 3 * (32 + 20)
