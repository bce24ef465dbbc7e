"""Sequences that are flattened into one row stay apart wherever the base model's own attention keeps them apart."""

import pytest
import torch
import torch.nn.functional as F
from harness.families import base, stirred, trainable
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import peft_kernels as pk

pytestmark = [
    pytest.mark.on("cpu", "gpu"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`"),
    pytest.mark.oldest,
]
LENGTHS = (4, 9, 3)
METHODS = {
    "LoRA": [pk.LoRA(2)],
    "MAM": [pk.MAM(3, 4, 2.0, 8)],
    "HyperGrid": [pk.HyperGrid(rows=4, cols=6, tasks=3, train_backbone=False)],
}


def varlen(module, q, k, v, mask, scaling=None, position_ids=None, cu_seq_lens_q=None, **_):
    """As FlashAttention, which needs a GPU and its own package. The tests' rows have no padding."""
    token = torch.arange(q.shape[2], device=q.device)
    starts = torch.isin(token, cu_seq_lens_q) if cu_seq_lens_q is not None else position_ids[0] == position_ids.min()
    sees = starts.cumsum(0)[:, None] == starts.cumsum(0)
    sees = sees.tril() if module.is_causal else sees
    return F.scaled_dot_product_attention(q, k, v, sees, scale=scaling, enable_gqa=True).transpose(1, 2), None


AttentionInterface.register("varlen", varlen)
AttentionMaskInterface.register("varlen", masking_utils.flash_attention_mask)


def adapted(family, method, target):
    return stirred(pk.adapt(base(family, attn_implementation="varlen"), *METHODS[method])).to(target.device)


def tasks(method, ids, target):
    return {"task_ids": torch.tensor(ids, device=target.device)} if method == "HyperGrid" else {}


@pytest.mark.parametrize("how", ["positions", "a cache", "a mask of ones", "cu_seq_lens", "checkpointing"])
@pytest.mark.parametrize(
    ("family", "method"), [("llama", "LoRA"), ("mistral", "MAM"), ("gpt2", "HyperGrid"), ("bert", "MAM")]
)
def test_each_sequence_gets_what_it_gets_alone(target, family, method, how):
    model, rows = adapted(family, method, target), [torch.randint(3, 50, (1, n), device=target.device) for n in LENGTHS]
    positions = torch.cat([torch.arange(n, device=target.device) for n in LENGTHS])[None]
    offsets = torch.tensor([0, 4, 13, 16], dtype=torch.int32, device=target.device)
    options = {"position_ids": positions, "use_cache": how == "a cache", **tasks(method, [0, 1, 2], target)}
    options |= {"attention_mask": torch.ones_like(positions)} if how == "a mask of ones" else {}
    options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets} if how == "cu_seq_lens" else {}
    alone = [model.base_model(row, **tasks(method, [i], target))[0] for i, row in enumerate(rows)]
    if how == "checkpointing":
        model.gradient_checkpointing_enable()
    found, weights = [], torch.randn(1, 16, 32, device=target.device)
    for states in (model.base_model(torch.cat(rows, 1), **options)[0], torch.cat(alone, 1)):
        found.append((states, torch.autograd.grad(states, [*trainable(model.base_model).values()], weights)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_offsets_into_several_rows(target):
    model, ids = adapted("llama", "MAM", target), torch.randint(3, 50, (2, 8), device=target.device)
    offsets = torch.tensor([0, 3, 8, 16], dtype=torch.int32, device=target.device)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], list(range(8))], device=target.device)
    together = model(ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    alone = torch.cat([model(row[None]).logits[0] for row in ids.flatten().split([3, 5, 8])])
    torch.testing.assert_close(together.flatten(0, 1), alone, rtol=1e-4, atol=1e-4)


def test_padding_on_the_left_is_no_second_sequence(target):
    model, ids = adapted("llama", "MAM", target).eval(), torch.randint(3, 50, (1, 6), device=target.device)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1]], device=target.device)
    padded, alone = (
        model.generate(ids[:, n:], attention_mask=mask[:, n:], max_new_tokens=3, min_new_tokens=3) for n in (0, 2)
    )
    assert torch.equal(padded[:, 2:], alone)


def test_a_classifiers_first_token_sees_its_own_sequence(target):
    model, ids = adapted("bert", "LoRA", target), torch.randint(3, 50, (1, 7), device=target.device)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2]], device=target.device)
    torch.testing.assert_close(model(ids, position_ids=positions).logits, model(ids[:, :4]).logits)


def test_what_cannot_be_kept_apart_is_refused(target):
    model, ids = adapted("llama", "HyperGrid", target), torch.randint(3, 50, (1, 4), device=target.device)
    positions, one = torch.tensor([[0, 1, 0, 1]], device=target.device), tasks("HyperGrid", [0], target)
    with pytest.raises(ValueError, match="task_ids has 3 entries, for 2 sequences"):
        model(ids, position_ids=positions, **tasks("HyperGrid", [0, 1, 2], target))
    cache = model(ids, use_cache=True, **one).past_key_values
    with pytest.raises(ValueError, match="cannot go on from one cache"):
        model(ids, position_ids=positions, past_key_values=cache, **one)


def test_a_function_of_the_users_that_is_a_plain_softmax_takes_a_prefix(target, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "maskless", varlen)
    model = stirred(pk.adapt(base(attn_implementation="maskless"), *METHODS["MAM"])).to(target.device)
    ids, positions = torch.arange(5, 12, device=target.device)[None], torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    together = model(ids, position_ids=positions.to(target.device)).logits[:, 3:]
    torch.testing.assert_close(together, model(ids[:, 3:]).logits, rtol=1e-4, atol=1e-4)
