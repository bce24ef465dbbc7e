"""Prefixes and prompts on every family: checkpointing, decoding, padding, a start from text, and λ."""

import copy

import pytest
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, GENERATORS, assert_same_results, batch, stirred
from harness.formulas import by_formula
from harness.state import pickled, trainable

import peft_kernels as pk

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
METHODS = pk.MAM(3, 4, 2.0, 8), pk.Prompt(2), pk.LoRA(2), pk.Pfeiffer(4)
TEXTS = [family for family in FAMILIES if family not in ("vit", "whisper")]


def adapted(family, target, *methods, **options):
    return stirred(pk.adapt(families.base(family, **options), *methods or METHODS)).to(target.device)


def close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=3e-5)


@pytest.mark.sample(3)
@pytest.mark.parametrize("family", FAMILIES)
def test_two_passes_and_one_backward_under_checkpointing(target, family):
    base, inputs = families.base(family), [batch(family, target.device, sizes) for sizes in ((9, 4, 6), (3, 7))]
    plain = stirred(pk.adapt(copy.deepcopy(base), *METHODS)).to(target.device)
    for reentrant in (False, True):
        before, after = copy.deepcopy(base), pickled(plain)
        for model in (before, after):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        pk.adapt(before, *METHODS).to(target.device).train().load_state_dict(plain.state_dict())
        for model in (before, after):
            assert_same_results(model, plain, *inputs)


@pytest.mark.sample(4)
@pytest.mark.parametrize("family", [*GENERATORS, "whisper"])
def test_cached_uncached_and_static_decoding_agree_with_beams(target, family):
    model, inputs = adapted(family, target).eval(), batch(family, target.device, left=True)
    del inputs["labels"]
    options = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    ways = ({"use_cache": False}, {}, {"cache_implementation": "static"})
    expected, *others = (hf.GenerationMixin.generate(model, **inputs, **options, **way) for way in ways)
    for other in others:
        assert torch.equal(other.sequences, expected.sequences)
        close(other.sequences_scores, expected.sequences_scores)


@pytest.mark.on("cpu")
def test_a_generation_makes_its_prefix_once(target):
    model, calls = adapted("llama", target, pk.Prefix(3, 8)).eval(), []
    model.model.self_prefix["default"].register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        model.generate(batch()["input_ids"][:1], min_new_tokens=4, max_new_tokens=4)
    assert len(calls) == 2


def states(model, **inputs):
    """Of the first stack."""
    stack = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    return stack(**inputs).last_hidden_state


@pytest.mark.sample(5)
@pytest.mark.parametrize("family", TEXTS)
def test_a_row_is_the_same_alone_padded_and_under_any_mask_wherever_the_base_models_is(target, family):
    base, ids = families.base(family).to(target.device).eval(), torch.randint(3, 50, (1, 4), device=target.device)
    model, checked = stirred(pk.adapt(copy.deepcopy(base), *METHODS)).eval(), 0
    causal = FAMILIES[family][1] == "CAUSAL_LM"
    for before, after in ((0, 0), (0, 2), (2, 0)):
        padded = torch.nn.functional.pad(ids, (before, after), value=families.PAD)
        real = padded != families.PAD
        sees = real[:, None, None] & (torch.ones(padded.shape[1], padded.shape[1]).tril() + (not causal)).bool().to(
            real
        )
        for mask in (real.long(), sees, ~sees * torch.finfo(torch.float32).min):
            inputs = {"input_ids": padded, "attention_mask": mask}
            if torch.allclose(states(base, **inputs)[real], states(base, input_ids=ids)[0], atol=1e-5):
                close(states(model, **inputs)[real], states(model, input_ids=ids)[0])
                checked += 1
    assert checked >= 4


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bert", "t5"])
def test_a_packed_row_gives_what_its_sequences_give_alone(target, family):
    causal = FAMILIES[family][1] == "CAUSAL_LM"
    model, ids = adapted(family, target, *METHODS[: 1 + causal]).eval(), torch.randint(3, 50, (1, 9)).to(target.device)
    positions = (torch.arange(9, device=target.device) % 5)[None]
    second = (positions == 0).cumsum(1)
    inputs = {"use_cache": False} if causal else {"attention_mask": (second[:, :, None] == second[:, None])[:, None]}
    inputs |= {"input_ids": ids} | ({} if family == "t5" else {"position_ids": positions})
    close(states(model, **inputs), torch.cat([states(model, input_ids=part) for part in ids.split(5, 1)], 1))
    if not causal:
        with pytest.raises(ValueError, match="an encoder takes one prompt a row"):
            states(adapted(family, target, pk.Prompt(2)), **inputs)


@pytest.mark.parametrize(("family", "room"), [("bert", 12), ("roberta", 10), ("bart", 12), ("gpt2", 12)])
def test_the_models_full_length_fits_beside_a_prefix_and_not_beside_a_prompt(target, family, room):
    inputs = batch(family, target.device, (room, 3))
    assert adapted(family, target, METHODS[0], max_position_embeddings=12)(**inputs).loss.isfinite()
    with pytest.raises(ValueError, match=f"{room} tokens and a prompt of 2 are more than the model's {room} positions"):
        adapted(family, target, pk.Prompt(2), max_position_embeddings=12)(**inputs)


@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
def test_each_kind_of_prefix_changes_the_output_on_any_one_layer(target, family):
    base, inputs = families.base(family).to(target.device).eval(), batch(family, target.device)
    outputs = [base(**inputs).logits]
    for stack, kind in (("encoder", "self"), ("decoder", "self"), ("decoder", "cross")):
        for layer in (0, 1):
            model = pk.adapt(copy.deepcopy(base), pk.Prefix(3, None, stacks=stack, attentions=kind, layers=layer))
            logits = model(**inputs).logits
            assert all((logits - other).abs().max() > 1e-3 for other in outputs)
            outputs.append(logits)
            [(name, gates)] = pk.prefix_gates(model, **inputs).items()
            assert name == f"{stack} {kind}" and (gates[layer] > 0).all() and not gates[1 - layer].any()


def test_cross_attention_that_gets_no_keywords_finds_its_prefix(target):
    model = adapted("gpt2", target, pk.Prefix(3, None, attentions="cross"), add_cross_attention=True)
    inputs = batch("gpt2", target.device) | {"encoder_hidden_states": torch.randn(3, 5, 32, device=target.device)}
    assert all(grad.any() for grad in families.results(model, inputs).values())


@pytest.mark.parametrize("family", [family for family in TEXTS if family != "mistral"])
def test_a_prompt_is_the_base_model_on_longer_embeddings(target, family):
    """The input is shorter than Gemma's window, outside which our prompt stays visible."""
    base, ids = families.base(family).to(target.device).eval(), torch.randint(3, 50, (2, 4), device=target.device)
    model = pk.adapt(copy.deepcopy(base), pk.Prompt(2))
    [prompt] = (parameter for name, parameter in trainable(model).items() if "prompt" in name)
    table = (base.get_encoder() if base.config.is_encoder_decoder else base).get_input_embeddings()
    assert (table(torch.arange(50, device=target.device))[:, None] == prompt).all(-1).any(0).all()
    ours = states(model, input_ids=ids)
    expected = states(base, inputs_embeds=torch.cat([prompt.expand(2, -1, -1), table(ids)], 1))[:, 2:]
    close(ours, expected)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, prompt, weights) for y in (ours, expected)), rtol=1e-3, atol=1e-3
    )
    outputs = model(**batch(family, target.device), output_hidden_states=True)
    assert {hidden.shape[1] for hidden in outputs.get("hidden_states") or outputs.encoder_hidden_states} == {9}


def test_a_prompt_on_patches_leaves_the_class_token_first(target):
    base, inputs = families.base("vit").to(target.device), batch("vit", target.device)
    model = stirred(pk.adapt(copy.deepcopy(base), pk.Prompt(2)))
    prompt, hidden = model.vit.layers[0].prompt["default"].embedding, base.vit.embeddings(inputs["pixel_values"])
    hidden = torch.cat([prompt.expand(3, -1, -1), hidden], 1)
    for layer in base.vit.layers:
        hidden = layer(hidden)
    close(model.vit(inputs["pixel_values"]).last_hidden_state, base.vit.layernorm(hidden)[:, 2:])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_prompt_beside_hypergrid(target, family):
    """In a decoder the prompt goes through each task's gates. In an encoder the gate reads the text's first token."""
    grid = pk.HyperGrid("LG", 4, 6, tasks=3 if family == "llama" else None)
    model, ids = adapted(family, target, grid, pk.Prompt(2)).eval(), torch.randint(3, 50, (2, 4), device=target.device)
    if family == "llama":
        tasks = torch.tensor([2, 0], device=target.device)
        close(model(ids, task_ids=tasks).logits[1], model(ids[1:], task_ids=tasks[1:]).logits[0])
        return
    ffn, seen = model.encoder.block[0].layer[1].DenseReluDense, []
    for module in (ffn, ffn.wo.hypergrid["default"]):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model.encoder(ids)
    assert torch.equal(seen[0][:, 2], seen[1])


@pytest.mark.parametrize("hidden", [None, 8])
def test_a_prefix_from_text_starts_as_that_text_before_the_input(target, hidden):
    base, ids = families.base("llama").to(target.device).eval(), torch.randint(3, 50, (1, 4), device=target.device)

    def tokenizer(text, add_special_tokens):
        return {"input_ids": [int(word) for word in text.split()]}

    model = pk.adapt(copy.deepcopy(base), pk.Prefix(3, hidden, text="7 9", tokenizer=tokenizer))
    expected = base(torch.cat([ids.new_tensor([[7, 9, 7]]), ids], 1)).logits[:, 3:]
    close(model(ids, position_ids=torch.arange(3, 7, device=target.device)[None]).logits, expected)
    both = pk.adapt(families.base("t5"), pk.Prefix(3, hidden, text="7 9", tokenizer=tokenizer))
    assert all(
        network["default"].vectors().std() > 0.1 for network in (both.encoder.self_prefix, both.decoder.cross_prefix)
    )
    for text, message in (("1 2 3 4", "text has 4 tokens"), ("50", "has the token 50, but the model has 50")):
        with pytest.raises(ValueError, match=message):
            pk.adapt(base, pk.Prefix(3, hidden, text=text, tokenizer=tokenizer))


def test_lambda_by_layer_and_head_is_the_mean_over_real_tokens(target, tmp_path):
    base, inputs = families.base("bart").to(target.device), batch("bart", target.device)
    inputs["labels"][1, 3:] = -100
    model = stirred(pk.adapt(copy.deepcopy(base), pk.Prefix(3, None)))
    gates, plain = pk.prefix_gates(model, **inputs), by_formula(model, base)
    plain(**inputs)
    assert list(gates) == ["encoder self", "decoder self", "decoder cross"] and model.training
    for name, table in gates.items():
        stack, kind = name.split()
        real = inputs["attention_mask"].bool() if stack == "encoder" else inputs["labels"] != -100
        layers = plain.model.get_submodule(stack).layers
        found = [(layer.self_attn if kind == "self" else layer.encoder_attn).gate[..., 0] for layer in layers]
        close(table, torch.stack([gate.transpose(1, 2)[real].mean(0) for gate in found]).cpu())
    figure = pk.plot_prefix_gates(gates, tmp_path / "gates.svg")
    assert (figure.axes[2].images[0].get_array() == gates["decoder cross"].numpy()).all()
    assert "<svg" in (tmp_path / "gates.svg").read_text()
