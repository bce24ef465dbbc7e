"""`expand_vocab` on models: the rows, their training, and their checkpoints."""

import copy
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, batch, stirred
from harness.state import pickled, snapshot, trainable
from harness.words import NEW, OLD, table, tokenizer, vectors

import peft_kernels as pk
from peft_kernels.cli import main
from peft_kernels.prepare import align, expand_table

pytestmark = pytest.mark.oldest
TEXT = [name for name in FAMILIES if name not in ("vit", "whisper")]
BUILDS = {name: (name, FAMILIES[name][0], {}) for name in TEXT} | {
    "bert masked": ("bert", hf.AutoModelForMaskedLM, {}),
    "bert untied": ("bert", hf.AutoModelForMaskedLM, {"tie_word_embeddings": False}),
    "roberta masked": ("roberta", hf.AutoModelForMaskedLM, {}),
    "distilbert masked": ("distilbert", hf.AutoModelForMaskedLM, {}),
    "bart scaled": ("bart", hf.AutoModelForSeq2SeqLM, {"scale_embedding": True}),
}
FIXTURES = Path(__file__).parents[1] / "checkpoint" / "saved"


def expand(model, **options):
    return pk.expand_vocab(model, tokenizer(), vectors(), **options)


def built(name):
    family, auto, options = BUILDS[name]
    model, inputs = auto.from_config(families.config(family, **options)), batch(family)
    inputs["input_ids"][0, 1:6] = torch.arange(47, 52)
    if FAMILIES[family][1] == "SEQ_2_SEQ_LM":
        inputs["labels"][0, :5] = torch.arange(47, 52)
    elif model.get_output_embeddings() is not None:
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return model, inputs


def test_an_exactly_linear_relation_is_recovered():
    model, given, matrix = families.base("bert"), vectors(), torch.randn(4, 32)
    exact = dict(zip(given.words, torch.from_numpy(given.vectors) @ matrix, strict=True))
    table(model)[[i for i, word in enumerate(OLD) if word in exact]] = torch.stack(
        [exact[w] for w in OLD if w in exact]
    )
    report = pk.expand_vocab(model, tokenizer(), given)
    torch.testing.assert_close(table(model)[list(report.ids)], torch.stack([exact[word] for word in report.added]))
    assert (report.alignment.ridge, report.alignment.shared, report.unfit) == (0, 35, 1)
    assert report.alignment.held_out_r2 == pytest.approx(1)
    assert report.tokenizer(" ".join(report.added))["input_ids"] == [47, 48, 49, 50, 51]
    assert "5 words added" in str(report) and len(report.neighbours["cafe"]) == 5


def test_the_ridge_is_chosen_on_held_out_words():
    x = torch.randn(30, 20, dtype=torch.float64)
    y = x @ torch.randn(20, 3, dtype=torch.float64) + 4 * torch.randn(30, 3) + 7
    fit = align(x, y)
    penalty = fit.ridge * (x - x.mean(0)).square().sum() / 20

    def left_out(i):
        a, b = x[torch.arange(30) != i], y[torch.arange(30) != i]
        centred = a - a.mean(0)
        matrix = torch.linalg.solve(centred.T @ centred + penalty * torch.eye(20), centred.T @ b)
        return (x[i] - a.mean(0)) @ matrix + b.mean(0) - y[i]

    total = (y - y.mean(0)).square().sum()
    assert fit.ridge > 0.01 and fit.r2 == pytest.approx(1 - (fit(x) - y).square().sum() / total)
    assert fit.held_out_r2 == pytest.approx(1 - sum(left_out(i).square().sum() for i in range(30)) / total)


def test_words_are_chosen_by_count_and_by_tokens_saved():
    corpus = ["de de de de de de abc abc abc abc badge badge badge cafe w1 a"]
    for options, added in ({"min_count": 1}, ["badge", "abc", "de", "cafe"]), ({"min_count": 4}, ["abc", "de"]):
        assert expand(families.base("bert"), corpus=corpus, **options).added == added
    report = pk.expand_vocab(families.base("bert"), tokenizer(), None, 1, corpus=corpus, min_count=1, init="pieces")
    counted = [len(one(corpus[0])["input_ids"]) / 16 for one in (tokenizer(), report.tokenizer)]
    assert report.added == ["badge"] and list(report.tokens_per_word) == counted


def test_vectors_are_trained_on_a_corpus():
    model, words = families.base("bert"), [*NEW, *OLD[20:]]
    corpus = [" ".join(words[i] for i in torch.randint(len(words), (20,))) for _ in range(20)]
    with pytest.raises(ValueError, match="share only 27 words with the vocabulary, and a map from 100 dimensions"):
        pk.expand_vocab(model, tokenizer(), corpus=corpus)
    trained = pk.prepare.train_vectors(corpus, str.split, size=4)
    assert sorted(pk.expand_vocab(model, tokenizer(), trained, min_count=2).added) == sorted(NEW)


def test_the_baselines_and_the_blend():
    base = families.base("bert")
    old = table(base)
    report = expand(model := copy.deepcopy(base), init="pieces")
    torch.testing.assert_close(table(model)[47 + report.added.index("de")], (old[7] + old[16]) / 2)
    drawn = [expand(model := copy.deepcopy(base), init="random", seed=seed) and table(model) for seed in (0, 0, 1)]
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])
    assert torch.equal(drawn[0][:47], old[:47]) and 0.3 < drawn[0][47:].std() / old.std() < 0.7
    report = expand(model := copy.deepcopy(base), blend=True)
    mapped = report.alignment(torch.from_numpy(vectors().vectors[5:13])).float()
    torch.testing.assert_close(table(model)[4:12], (old[4:12] + mapped) / 2)
    assert torch.equal(table(model)[12:20], old[12:20]) and report.blended == 35


def test_the_core_takes_any_table_and_word_list():
    words, given = [f"w{i}" for i in range(27)], vectors()
    old = torch.from_numpy(given.vectors[13:40]) @ (matrix := torch.randn(4, 4))
    longer = expand_table(old, words, given, 2)
    assert longer.words == [*words, "abc", "badge"] and torch.equal(longer.table[:27], old)
    torch.testing.assert_close(longer.table[27:], torch.from_numpy(given.vectors[:2]) @ matrix)
    assert expand_table(old, words, given, 1, init="unaligned").table[27].tolist() == given.vectors[0].tolist()


@pytest.mark.parametrize("name", BUILDS)
def test_tables_and_biases_grow_ties_hold_and_the_config_is_true(name, tmp_path):
    model, inputs = built(name)
    before, shared = copy.deepcopy(model).eval(), model.config
    expand(model)
    assert (shared.vocab_size, model.config.vocab_size, len(list(model.parameters()))) == (
        50,
        52,
        len(list(before.parameters())),
    )
    old = inputs | {"input_ids": inputs["input_ids"] % 47, "labels": inputs["labels"].clamp(max=46)}
    ours, theirs = (one.eval()(**old).logits[..., :47] for one in (model, before))
    torch.testing.assert_close(ours, theirs)
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, attn_implementation=model.config._attn_implementation)
    torch.testing.assert_close(again(**inputs).logits, model(**inputs).logits)


def test_a_table_that_is_longer_than_the_tokenizer_is_filled_and_not_shrunk():
    model = families.base("t5")
    old = table(model).clone()
    assert expand(model, max_new=2).ids == range(47, 49) and model.config.vocab_size == 50
    assert (table(model) != old).any(1).nonzero().flatten().tolist() == [47, 48]


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("first", [True, False])
def test_the_new_rows_alone_train_and_one_load_restores_everything(name, first, tmp_path):
    base, inputs = built(name)
    model, steps = (
        copy.deepcopy(base),
        [pk.noisytune, lambda m: expand(m, blend=True), lambda m: pk.adapt(m, pk.LoRA(2))],
    )
    for step in steps if first else reversed(steps):
        step(model)
    frozen = {key: p.clone() for key, p in model.named_parameters() if not p.requires_grad}
    rows = {key: p.clone() for key, p in trainable(model).items() if ".new_" in key}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    model.train()(**inputs).loss.backward()
    optimizer.step()
    assert rows and all(len(p) == 5 and (model.get_parameter(key) != p).all() for key, p in rows.items())
    assert all(torch.equal(model.get_parameter(key), p) for key, p in frozen.items())

    pk.save(model, tmp_path)
    assert all(
        len(t) not in (50, 52)
        for file in tmp_path.glob("*.safetensors")
        for t in safetensors.torch.load_file(file).values()
    )
    expected = model.eval()(**inputs).logits
    assert torch.equal(pk.load(base, tmp_path).eval()(**inputs).logits, expected)
    assert list(trainable(base)) == list(trainable(model))
    assert sorted(hf.AutoTokenizer.from_pretrained(tmp_path)(" ".join(NEW))["input_ids"]) == [47, 48, 49, 50, 51]
    merged = families.real_logits(pk.merge(pickled(model)), inputs)
    torch.testing.assert_close(merged, families.real(expected, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["bert masked", "bart scaled", "gemma2", "llama", "t5"])
@pytest.mark.parametrize("fused_loss", [False, True])
def test_the_rows_gradients_are_the_plain_models(name, fused_loss):
    plain, inputs = built(name)
    expand(plain)
    model = pk.adapt(copy.deepcopy(plain), pk.LoRA(2), fused_loss=fused_loss)
    ours, theirs = families.results(model.train(), inputs), families.results(plain.train(), inputs)
    keys = {
        key.replace("new_rows", "weight").replace("decoder.new_bias", "bias"): key for key in ours if ".new_" in key
    }
    expected = {"loss": theirs["loss"]} | {key: theirs[whole][47:] for whole, key in keys.items()}
    families.assert_alike({key: ours[key] for key in expected}, expected)


def test_a_half_precision_base_a_trained_backbone_and_a_second_expansion(tmp_path):
    for dtype, method in (torch.bfloat16, pk.MAM(3, 4, 2.0, 8)), (torch.float32, pk.HyperGrid("LG", 4, 6)):
        base, inputs = built("t5")
        model = stirred(pk.adapt(copy.deepcopy(base.to(dtype)), method))
        first = expand(model, max_new=2)
        kept = stirred(model).get_input_embeddings()(torch.tensor([47, 48]))
        assert pk.expand_vocab(model, first.tokenizer, vectors()).ids == range(49, 52)
        assert torch.equal(model.get_input_embeddings()(torch.tensor([47, 48])), kept)
        assert {p.dtype for p in trainable(model).values()} == {torch.float32}
        pk.save(stirred(model), tmp_path)
        assert torch.equal(pk.load(base, tmp_path).eval()(**inputs).logits, model.eval()(**inputs).logits)
    pk.save(pk.adapt(families.base("t5"), pk.BitFit()), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "peft_kernels.json"]


def test_a_trainer_resumes_with_the_new_rows(tmp_path):
    base, inputs = built("gpt2")
    rows = [{name: tensor[i] for name, tensor in inputs.items()} for i in range(3)]

    def train(checkpoint):
        torch.manual_seed(0)
        expand(model := copy.deepcopy(base), blend=True)
        arguments = hf.TrainingArguments(tmp_path, max_steps=4, save_steps=2, use_cpu=True, disable_tqdm=True)
        hf.Trainer(pk.adapt(model, pk.LoRA(2)), arguments, train_dataset=rows).train(checkpoint)
        return model.state_dict()

    torch.testing.assert_close(train(None), train(str(tmp_path / "checkpoint-2")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": "unaligned"}, "vectors are 4 wide, and the table 32"),
        ({"min_count": 2}, "these vectors have no counts"),
        ({"corpus": ["a b"]}, "there is nothing to add"),
        ({"max_new": 0}, "max_new is 0"),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = families.base("gpt2")
    before = table(model).clone()
    with pytest.raises(ValueError, match=message):
        expand(model, **options)
    assert torch.equal(table(model), before) and model.config.vocab_size == 50


def test_a_load_that_fails_leaves_the_tables_as_they_were(tmp_path):
    base = families.base("roberta")
    expand(model := copy.deepcopy(base))
    pk.save(pk.adapt(model, pk.LoRA(2)), tmp_path)
    other = families.base("roberta", num_labels=5)
    other.roberta.load_state_dict(base.roberta.state_dict())
    before = copy.deepcopy(other)
    with pytest.raises(pk.CheckpointError, match="num_labels=3"):
        pk.load(other, tmp_path)
    assert snapshot(other) == snapshot(before) and torch.equal(table(other), table(before))
    assert other.config.vocab_size == other.get_input_embeddings().num_embeddings == 50
    with pytest.raises(ValueError, match="cannot share a base with another"):
        pk.adapt(model, pk.BitFit(), name="second")
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(pk.CheckpointError, match=r"has no tokenizer\.json"):
        pk.load(base, tmp_path)


def test_the_command_writes_what_loads_under_any_head(tmp_path, capsys):
    base, given = families.base("llama"), vectors()
    base.save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    lines = (" ".join([word, *map(str, row)]) for word, row in zip(given.words, given.vectors, strict=True))
    (tmp_path / "glove.txt").write_text("\n".join(lines))
    command = [
        "vocab",
        *(f"--{o}={tmp_path / n}" for o, n in (("model", "base"), ("vectors", "glove.txt"), ("out", "out"))),
    ]
    assert main([*command, "--blend"]) == 0 and "tokens per word" in capsys.readouterr().out
    assert main(command) == 2 and "pass --overwrite" in capsys.readouterr().err
    expand(expected := copy.deepcopy(base), blend=True)
    torch.testing.assert_close(pk.load(base, tmp_path / "out").state_dict(), expected.state_dict())
    with pytest.raises(pk.CheckpointError, match="wrong base"):
        pk.load(families.base("llama"), tmp_path / "out")
    with pytest.warns(UserWarning, match="only its new words are saved"):
        pk.save(expected, tmp_path / "out")


def test_a_format_1_checkpoint_with_noise_and_new_words_still_opens():
    expected = safetensors.torch.load_file(FIXTURES / "format-1/prepared-logits.safetensors")
    model = pk.load(
        hf.AutoModelForSequenceClassification.from_pretrained(FIXTURES / "adapters/bart"),
        FIXTURES / "format-1/prepared",
    )
    torch.testing.assert_close(model.eval()(expected["input_ids"]).logits, expected["logits"])


needs_data = pytest.mark.skipif("PEFT_KERNELS_DATA" not in os.environ, reason="PEFT_KERNELS_DATA is not set")


@pytest.mark.exhaustive
@needs_data
def test_new_tokens_do_not_take_over_a_real_models_generation():
    name, path = "distilbert/distilgpt2", Path(os.environ["PEFT_KERNELS_DATA"], "medical_abstracts/medical_tc_test.csv")
    base, old = hf.AutoModelForCausalLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    trained = pk.prepare.train_vectors(path, pk.prepare.Lexicon(old).split, size=50, epochs=2)
    ids = old(
        "The weather was fine, so we walked to the old harbour and watched the boats come in.", return_tensors="pt"
    )
    for init in "aligned", "pieces", "random":
        model = copy.deepcopy(base)
        assert len(pk.expand_vocab(model, old, trained, init=init).added) > 2000
        chances = model(**ids).logits.softmax(-1)
        assert chances.argmax(-1).max() < len(old) and chances[..., len(old) :].sum(-1).mean() < 0.1


def test_a_frozen_model_saves_its_trained_rows_and_the_tokenizer_as_it_is_now(tmp_path):
    base, inputs = built("llama")
    new = expand(model := copy.deepcopy(base)).tokenizer
    new.padding_side = "left"
    pk.save(stirred(pk.adapt(model, pk.LoRA(2))).requires_grad_(False), tmp_path)
    assert torch.equal(pk.load(copy.deepcopy(base), tmp_path)(**inputs).logits, model(**inputs).logits)
    assert hf.AutoTokenizer.from_pretrained(tmp_path).padding_side == "left"
    with pytest.raises(ValueError, match="cannot be undone"):
        pk.remove_adapter(model, "default")
    new.add_tokens(["<more>"])
    with pytest.raises(ValueError, match="added after expand_vocab"):
        pk.save(model, tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="lacks the new words"):
        pk.load(base, tmp_path)


def test_rows_that_cannot_take_new_words_are_refused():
    with pytest.raises(ValueError, match="the LM head has an adapter"):
        expand(pk.adapt(families.base("llama"), pk.LoRA(2, targets=["lm_head"])))
    with pytest.raises(ValueError, match="eos_token_id is 48, which the tokenizer lacks"):
        expand(families.base("llama", eos_token_id=48))
    with pytest.warns(UserWarning, match="4,953 more rows"):
        expand(families.base("llama", vocab_size=5000))


def test_noise_reaches_an_expanded_table_under_pefts_trainable_tokens():
    ids = expand(base := families.base("llama")).ids
    expected = table(pk.noisytune(copy.deepcopy(base)))
    weight = base.get_input_embeddings().weight
    pk.noisytune(families.with_lora(model=base, trainable_token_indices=list(ids)))
    assert torch.equal(weight, expected)


def test_punctuation_is_no_new_word_where_tokens_mark_spaces():
    model, old = families.base("t5", vocab_size=32128), hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    assert pk.expand_vocab(model, old, corpus=["the fibrosis, (the fibrosis)."] * 5, init="pieces").added == [
        "fibrosis",
        "(the",
    ]
