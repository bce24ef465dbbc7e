"""Rows that begin alike compute those tokens once, and get what they would get alone."""

import copy

import pytest
import torch
import transformers as hf
from harness.families import FAMILIES, assert_alike, base, batch, results, stirred, twins, with_lora, with_prefix
from harness.prompts import assert_same, distinct_beginnings, groups, padded, report, saved, tree
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations import neftune

import peft_kernels as pk
from peft_kernels.backends import choice
from peft_kernels.check.model import in_plain_layers
from peft_kernels.models.batch import packing, prompt_tree
from peft_kernels.models.batch.shared_packing import SharedPacking
from peft_kernels.ops import linear_cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
DECODERS = [name for name, (_, task, _) in FAMILIES.items() if task == "CAUSAL_LM"]
SAVED = 2 * 2 * 9  # by `groups()`
METHODS = {
    "MAM": [pk.MAM(3, 4, 2.0, 8)],
    "DoRA": [pk.LoRA(2, site="all", dora=True)],
    "ungated prefix": [pk.Delta("prefix", rank=3, site="head", insertion="parallel", composition="add")],
    "adapters": [pk.Pfeiffer(4), pk.MultiHeadAdapter(3), pk.BitFit()],
    "prompt": [pk.Prompt(2), pk.Prefix(3, None)],
    "HyperGrid": [pk.HyperGrid("L2", 4, 6, tasks=2), pk.Prompt(2)],
}


@pytest.fixture(autouse=True)
def _as_large(monkeypatch):
    monkeypatch.setattr(choice, "SMALL_INPUT", 0)


def adapted(family, *methods, **options):
    model = stirred(pk.adapt(base(family), *methods, **options))
    return model, in_plain_layers(copy.deepcopy(model))


@settings(max_examples=200)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=2, max_size=8), st.booleans())
def test_each_beginning_is_packed_once(rows, fills):
    rows = [[5] * prompt_tree.LEAST_TOKENS + row for row in rows]
    inputs = padded(rows, side="left")
    ids, real = inputs["input_ids"], inputs["attention_mask"].bool()
    own = SharedPacking(real, real, prompt_tree.find(ids[..., None].numpy(), real.numpy(), [0] * len(rows)), fills)
    beginnings = ((ids + 1) * real).cumsum(1) + (2 ** real.cumsum(1) * ids * real).cumsum(1) * 100
    assert own.count == distinct_beginnings(rows) and own.pad(own.pack(beginnings)).equal(beginnings * real)


@pytest.mark.oldest
@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("family", DECODERS)
def test_random_trees_of_prompts(target, family):
    plain, fused = twins(with_lora(family), target)

    @settings(max_examples=8)
    @given(st.integers(0, 999), st.sampled_from(["right", "left", "both"]), st.sampled_from([0, 1, 7]), st.booleans())
    def check(seed, side, labelled_from, fused_loss):
        inputs = padded(rows := tree(seed), side=side, device=target.device, labelled_from=labelled_from)
        pk.fuse(fused, fused_loss=fused_loss)
        assert_alike(results(fused, inputs), results(plain, inputs))
        most = sum(map(len, rows)) - distinct_beginnings(rows)
        assert (
            most - (prompt_tree.LEAST_TOKENS - 1) * len(rows) <= saved(fused) <= most
            or most < 0.2 * inputs["labels"].numel()
        )
        pk.fuse(fused, fused_loss=False)
        assert_same(fused, plain, inputs)

    check()


@pytest.mark.on("cpu", "gpu", "interpreter")
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("side", ["right", "left", "none"])
def test_attention_and_the_layers_see_the_distinct_tokens_alone(target, monkeypatch, family, side):
    plain, fused = twins(with_lora(family), target)
    rows = groups(own=(3, 3, 3)) if side == "none" else groups()
    inputs, padding = padded(rows, side=side.replace("none", "right"), device=target.device, labelled_from=1), []
    inputs = {name: t for name, t in inputs.items() if name != "attention_mask" or side != "none"}
    expected = results(plain, inputs | {"use_cache": False})
    fused(**inputs)
    monkeypatch.setattr(packing.Packing, "pad_heads", lambda *call: padding.append(call))
    assert_alike(results(fused, inputs | {"use_cache": False}), expected)
    assert saved(fused) == SAVED and not padding
    assert report(fused).startswith(f"model: {distinct_beginnings(rows)} of {inputs['input_ids'].numel()} positions")
    assert "whole layers: 2 of 2 fused" in str(pk.explain(fused))


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("checkpointing", [None, False, True], ids=["plain", "checkpointing", "reentrant"])
@pytest.mark.parametrize("side", ["right", "both"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method(target, monkeypatch, method, side, checkpointing):
    if side == "both":  # with filler
        monkeypatch.setattr(packing, "GPUS", (target.device.type,))
        monkeypatch.setattr(packing, "FILLER_BITS", 1)
    model, plain = (own.to(target.device) for own in adapted("qwen3", *METHODS[method]))
    inputs, expected = padded(groups(), side=side, device=target.device), SAVED
    if method == "HyperGrid":  # one row of the first group has another task
        inputs["task_ids"], expected = torch.tensor([0, 1, 1, 1, 0, 1], device=target.device), SAVED - 9
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    assert assert_same(model, plain, inputs) == expected


@pytest.mark.parametrize("use_cache", [False, True])
def test_under_pefts_prefix(use_cache):
    plain = with_prefix()
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups()) | {"use_cache": use_cache}
    assert assert_same(fused, plain, inputs) == SAVED


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_window_counts_the_padding_behind_pefts_prefix(family):
    plain = with_prefix(family)
    assert_same(pk.fuse(copy.deepcopy(plain)), plain, padded(groups(), side="left", labelled_from=1))


@pytest.mark.parametrize("side", ["right", "left"])
def test_generating_without_a_cache(side):
    model = stirred(pk.adapt(stirred(pk.adapt(base(), pk.LoRA(2), name="a")), pk.LoRA(2), name="b")).eval()
    plain, inputs = pk.fuse(copy.deepcopy(model), share_prompts=False), padded(groups(), side=side, positions=False)
    inputs |= {"adapter_names": ["a", "b", "a", "b", "a", "a"], "num_beams": 2, "max_new_tokens": 3, "labels": None}
    assert model.generate(**inputs, use_cache=False).equal(plain.generate(**inputs, use_cache=False)) and saved(model)


def test_specaugment_masks_each_row_of_equal_sound():
    plain, found = with_lora("whisper", base("whisper", apply_spec_augment=True, mask_time_length=3)), []
    fused, inputs = pk.fuse(copy.deepcopy(plain)), batch("whisper")
    inputs["input_features"][1:] = inputs["input_features"][0]
    for model in (fused, plain):
        hf.set_seed(0)
        found.append(results(model, inputs))
    assert_alike(*found)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("side", ["right", "both"])
def test_a_loss_that_reads_the_padding_gets_its_values(side, attention):
    plain = with_lora(model=base(attn_implementation=attention))
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups(), side=side)
    assert assert_same(fused, plain, inputs | {"labels": inputs["input_ids"]}) == SAVED


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "methods", [(pk.LoRA(2), pk.LoRA(4, site="all")), (pk.MAM(3, 4, 2.0, 8), pk.MAM(2, 3, 2.0, 8))]
)
def test_rows_share_with_those_of_their_own_adapter(methods, trains):
    model = stirred(pk.adapt(stirred(pk.adapt(base(), methods[0], name="a")), methods[1], name="b"))
    plain = pk.fuse(copy.deepcopy(model), share_prompts=False)
    inputs = padded(groups()) | {"adapter_names": ["a", "b", "__base__", "b", "a", "b"]}
    assert assert_same(model.train(trains), plain.train(trains), inputs) == SAVED - 9 == saved(model)
    model(**inputs | {"adapter_names": ["a", "a", "b", "b", "__base__", "__base__"]})
    assert "nothing was packed, since its rows have different adapters" in report(model)


def test_the_head_runs_once_for_a_shared_token_and_its_label(monkeypatch):
    plain, seen = with_lora(), []
    fused, inputs = pk.fuse(copy.deepcopy(plain), fused_loss=True), padded(rows := groups())
    fused(**inputs)

    def counted(x, *args, **kwargs):
        seen.append(len(x))
        return linear_cross_entropy(x, *args, **kwargs)

    monkeypatch.setattr(pk.ops, "linear_cross_entropy", counted)
    assert_alike(results(fused, inputs), results(plain, inputs))
    assert seen == [distinct_beginnings(rows) - 2]


def test_every_row_gets_its_hidden_states_and_its_cache():
    plain = with_lora()
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups())
    real, found = inputs["attention_mask"].bool(), []
    for model in (fused, plain):
        output = model(**inputs, output_hidden_states=True, use_cache=True)
        states = {f"states {index}": own[real] for index, own in enumerate(output.hidden_states)}
        cache = next(own for own in output.values() if isinstance(own, hf.Cache))
        output.hidden_states[-1].retain_grad()
        (output.loss + sum(own.square().mean() for own in states.values())).backward()
        grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        last = {"keys": cache.layers[1].keys.transpose(1, 2)[real], "last": output.hidden_states[-1].grad[real]}
        found.append(states | grads | last)
    assert_alike(*found)
    assert saved(fused) == SAVED


@pytest.mark.oldest
@pytest.mark.parametrize("how", ["autograd.grad", "retain_grad", "hook"])
def test_no_row_gets_the_gradient_of_anothers_hidden_states(how):
    def gradient(model):
        output, found = model(**inputs, output_hidden_states=True), []
        states = output.hidden_states[1]
        if how == "autograd.grad":
            return torch.autograd.grad(output.loss, states)[0]
        states.retain_grad() if how == "retain_grad" else states.register_hook(found.append)
        output.loss.backward()
        return found[0] if found else states.grad

    plain = with_lora()
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups())
    with pytest.raises(RuntimeError, match="share_prompts=False"):
        gradient(fused)
    torch.testing.assert_close(gradient(fused.eval()), gradient(plain))
    assert "the call returns hidden states" in report(fused)


def test_other_inputs_part_the_rows_from_where_they_differ():
    plain = with_lora("gpt2")
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups())
    types = torch.zeros_like(inputs["input_ids"])
    types[0, 6:] = 1
    assert assert_same(fused, plain, inputs | {"token_type_ids": types}) == SAVED - 3
    positions = torch.arange(types.shape[1]) + (torch.arange(6) == 1)[:, None]
    assert assert_same(fused, plain, inputs | {"position_ids": positions}) == SAVED - 9
    embeds = plain.get_input_embeddings()(inputs.pop("input_ids")).detach()
    embeds[2, 5, 3] = embeds[2, 5, 3].nextafter(torch.tensor(9.0))
    assert assert_same(fused, plain, inputs | {"inputs_embeds": embeds}) == SAVED - 4
    given = inputs | {"inputs_embeds": embeds.requires_grad_()}
    torch.testing.assert_close(*(torch.autograd.grad(model(**given).loss, embeds) for model in (fused, plain)))
    assert "inputs_embeds takes a gradient" in report(fused)


def test_left_padding_without_position_ids_moves_the_tokens_apart():
    plain = with_lora("gpt2")
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups(), side="left", positions=False, labelled_from=1)
    assert assert_same(fused, plain, inputs) == 0 and "in the same columns" in report(fused)


def test_holes_in_a_mask_count_towards_a_window():
    plain = with_lora("mistral")
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups(), labelled_from=7, positions=True)
    inputs["attention_mask"][:, 3:5] = 0
    assert assert_same(fused, plain, inputs) == 2 * 2 * 7


def test_rows_that_hold_several_sequences_share_nothing():
    plain = with_lora()
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups(own=(3, 3, 3)))
    del inputs["attention_mask"]
    inputs |= {"position_ids": (torch.arange(12) % 6).expand(6, -1), "use_cache": False}
    assert assert_same(fused, plain, inputs) == 0 and "several sequences" in report(fused)


@pytest.mark.parametrize("kind", ["NEFTune", "user"])
def test_a_hook_on_the_embeddings_may_make_the_rows_differ(kind):
    plain, found = with_lora(), []
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups())
    for model in (fused, plain):
        if kind == "NEFTune":
            neftune.activate_neftune(model, 5.0)
        else:
            model.get_input_embeddings().register_forward_hook(lambda *call: call[2] + torch.randn_like(call[2]))
        torch.manual_seed(1)
        found.append(results(model, inputs))
    assert_alike(*found)
    assert "the rows shared nothing" in report(fused) and "hook" in report(fused)


def test_a_decoder_that_is_told_to_see_ahead_shares_nothing():
    plain = with_lora(model=base("gemma3_text", use_bidirectional_attention=True))
    assert assert_same(pk.fuse(copy.deepcopy(plain)), plain, padded(groups())) == 0


def test_the_last_logits_alone_and_a_reward_model():
    plain, inputs = with_lora(), padded(groups(own=(3, 3, 3)), side="both")
    fused, _ = pk.fuse(copy.deepcopy(plain)), inputs.pop("labels")
    found = [model(**inputs, logits_to_keep=5).logits for model in (fused, plain)]  # padded positions too
    torch.testing.assert_close(*found, rtol=0, atol=2e-5)
    assert saved(fused) == SAVED
    plain = with_lora(model=hf.LlamaForSequenceClassification(base().config), task_type="SEQ_CLS")
    fused, inputs = pk.fuse(copy.deepcopy(plain)), padded(groups()) | {"labels": torch.arange(6) % 2}
    assert_alike(results(fused, inputs), results(plain, inputs))
    assert saved(fused) == SAVED


def test_shared_tokens_have_one_dropout_mask_and_a_replay_has_it_too():
    model = stirred(pk.adapt(base(attention_dropout=0.3), pk.LoRA(2, site="all", dropout=0.3)))
    inputs, found = padded(groups()), []
    logits = model(**inputs).logits
    assert logits[0, :9].equal(logits[2, :9]) and not logits.equal(model(**inputs).logits)
    for _ in range(2):
        torch.manual_seed(1)
        found.append(results(model, inputs))
        model.gradient_checkpointing_enable()
    assert_alike(*found)
    logits = pk.fuse(model, share_prompts=False)(**inputs).logits
    assert not logits[0, :9].equal(logits[2, :9]) and "shar" not in report(model)


def test_the_option(tmp_path):
    inputs, model = padded(groups()), pk.adapt(base(), pk.LoRA(2), share_prompts=False)
    pk.save(model, tmp_path)
    for changed, expected in (
        (lambda: pk.fuse(model), 0),
        (lambda: pk.fuse(model, share_prompts=True), SAVED),
        (lambda: pk.fuse(model, unpad=False), 0),
        (lambda: pk.load(base(), tmp_path, check_base=False), SAVED),
        (lambda: pk.load(base(), tmp_path, check_base=False, share_prompts=False), 0),
    ):
        (own := changed())(**inputs)
        assert saved(own) == expected
    with pytest.warns(pk.FallbackWarning, match="share_prompts does nothing"):
        pk.fuse(model, share_prompts=True)
    with pytest.raises(TypeError, match="share_prompts must be True or False"):
        pk.fuse(model, share_prompts="yes")


def test_too_little_in_common_and_an_encoders_equal_rows_are_left_alone():
    model = pk.fuse(with_lora())
    model(**padded(groups(1, 2, 4, (30, 30))))
    assert "shar" not in report(model)
    model(**padded([*groups(1, 2, 6, (20, 20)), list(range(3, 40))]))
    assert "only 6 of 89 tokens in common" in report(model)
    model = pk.fuse(with_lora("bert"))
    model(input_ids=torch.full((4, 9), 5))
    assert "shar" not in report(model)


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("methods", [None, "MAM", "prompt", "HyperGrid"])
@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
def test_an_encoder_runs_once_for_a_source(target, family, methods):
    if methods is None:
        plain, model = twins(with_lora(family), target)
    else:
        model, plain = (own.to(target.device) for own in adapted(family, *METHODS[methods]))
    inputs, rows = batch(family, target.device, (9, 4, 6, 9, 5)), [0, 1, 0, 0, 1]
    inputs |= {name: inputs[name][rows] for name in inputs if name != "labels"}
    if methods == "HyperGrid":
        inputs["task_ids"] = torch.tensor([0, 1, 1, 0, 1], device=target.device)
    assert_alike(results(model, inputs), results(plain, inputs))
    assert saved(model) == (2 if methods == "HyperGrid" else 3)
    with torch.no_grad():
        found = [own(**inputs, output_hidden_states=True).encoder_hidden_states for own in (model, plain)]
    real = inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
    assert_alike(*({index: states[real] for index, states in enumerate(own)} for own in found))
    assert saved(model)
