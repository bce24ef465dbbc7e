"""Embedding distillation: the new rows come to stand for their old pieces, and nothing else changes."""

import copy
import random
import warnings

import pytest
import torch
import transformers as hf
from harness import families, sentencepiece_bpe
from harness.words import NEW, OLD, table, tokenizer, vectors

import peft_kernels as pk
from peft_kernels.cli import main
from peft_kernels.models.domain import distillation
from peft_kernels.prepare import Lexicon, contexts

pytestmark = pytest.mark.oldest


def corpus(count=200, seed=0):
    generator = random.Random(seed)
    return [
        " ".join(generator.sample([*generator.sample(OLD[20:], 4), generator.choice(NEW)], 5)) for _ in range(count)
    ]


def expand(model, **options):
    return pk.expand_vocab(model, tokenizer(), **{"corpus": corpus(), "init": "pieces"} | options)


@torch.no_grad()
def error(model, report, causal):
    """At the new word of texts that were not trained on, by the definition."""
    stack, old, total = distillation.stack_of(model.eval()), tokenizer(), 0.0
    for text in corpus(30, seed=1):
        was, now = (own(text, return_tensors="pt")["input_ids"] for own in (old, report.tokenizer))
        at = int(now[0].argmax())
        pieces = stack(input_ids=was)[0][0, at : at + was.shape[1] - now.shape[1] + 1]
        total += float((stack(input_ids=now)[0][0, at] - (pieces[-1] if causal else pieces.mean(0))).square().sum())
    return total


@pytest.mark.sample(3)
@pytest.mark.parametrize("init", ["pieces", "random"])
@pytest.mark.parametrize("family", ["bert", "llama", "gemma2", "t5", "bart"])
def test_the_hidden_states_come_nearer_and_only_the_new_rows_change(family, init):
    base, causal = families.base(family).train(), family in ("llama", "gemma2")
    plain, distilled = copy.deepcopy(base), copy.deepcopy(base)
    start, report = expand(plain, init=init), expand(distilled, init=init, distill=40)
    assert distilled.training and all(p.grad is None and p.requires_grad for p in distilled.parameters())
    assert distillation.is_causal(distilled, len(OLD)) == causal
    assert error(distilled, report, causal) < 0.9 * error(plain, start, causal)
    assert report.distillation.error_after < report.distillation.error_before and "distilled on" in str(report)
    table(plain)[list(report.ids)] = table(distilled)[list(report.ids)]
    torch.testing.assert_close(distilled.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_it_is_the_same_from_an_iterator_without_gradients_and_under_an_adapter():
    base, tables = families.base("bert"), []
    for model, texts, mode in (
        (copy.deepcopy(base), corpus(), torch.enable_grad()),
        (copy.deepcopy(base), iter(corpus()), torch.no_grad()),
        (pk.adapt(copy.deepcopy(base), pk.LoRA(2)), corpus(), torch.enable_grad()),
    ):
        with mode:
            expand(model, corpus=texts, distill=True)
        tables.append(table(model))
    assert tables[0].equal(tables[1])
    torch.testing.assert_close(tables[0], tables[2], rtol=0, atol=2e-3)


def test_a_failure_changes_nothing(monkeypatch):
    model = families.base("bert")
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(torch.optim.SparseAdam, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        expand(model, distill=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"corpus": None, "vectors": vectors(), "distill": True}, "give a corpus"), ({"distill": -1}, "distill is -1")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        expand(families.base("bert"), **options)


def test_passages_give_each_word_its_share_and_stop_there():
    texts = ["abc w1", "abc w2", "w3 w4", "abc de", "abc w5", "w6 " * 24 + "de w7", "de w8"]
    assert contexts.passages(texts, str.split, ["abc", "de"], 2, lambda text: True) == [
        "abc w1",
        "abc w2",
        "abc de",
        " de w7",
    ]


@pytest.mark.parametrize("text", ["w1," * 100 + "abc", "badge cafe " * 12], ids=["no spaces", "many pieces"])
def test_a_long_passage_is_cut_to_the_models_positions_and_the_tokenizers_cut_nothing_afterwards(text):
    old = tokenizer()
    report = pk.expand_vocab(families.base("bert"), old, corpus=[text] * 9, init="pieces", distill=True)
    assert not report.distillation.unseen and report.distillation.error_after < report.distillation.error_before
    assert old.backend_tokenizer.truncation is report.tokenizer.backend_tokenizer.truncation is None


def test_gates_by_task_are_refused():
    with pytest.raises(ValueError, match="expand the vocabulary first"):
        expand(pk.adapt(families.base("bert"), pk.HyperGrid("LG", 4, 6, tasks=2)), distill=True)


@pytest.mark.parametrize("kind", ["llama", "gemma", "openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_each_position_is_paired_with_the_old_ones_of_the_same_text(kind):
    text = "a 東 cat had osteolysis, a cat"
    old = hf.AutoTokenizer.from_pretrained(kind) if "/" in kind else sentencepiece_bpe.build(kind, ["a cat had"], 12)
    new = Lexicon(old).with_words(["osteolysis"])
    [both], [last] = (contexts.contexts([text, "a cat"], old, new, len(old), causal) for causal in (False, True))
    assert sorted(place for own in both.sources for place in own) == list(range(len(both.old)))
    for index, own, end in zip(both.new, both.sources, last.sources, strict=True):
        assert old.decode([both.old[place] for place in own]) == new.decode([index]) and end == own[-1:]


def test_a_poor_fit_is_warned_of_unless_distillation_follows():
    with pytest.warns(UserWarning, match=r'R² is -?0\.\d\d on held-out words.*"pieces", distill=True') as caught:
        pk.expand_vocab(families.base("bert"), tokenizer(), vectors())
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expand(families.base("bert"), vectors=vectors(), init="aligned", distill=1)
        model, given = families.base("bert"), vectors()
        table(model)[20:47] = torch.from_numpy(given.vectors[13:40]) @ torch.randn(4, 32)
        assert pk.expand_vocab(model, tokenizer(), given).alignment.held_out_r2 > 0.5


def test_the_vocab_command_saves_the_distilled_rows(tmp_path, capsys):
    (base := families.base("bert").bert).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "corpus.txt").write_text("\n".join(corpus()))
    line = (
        f"vocab --model {tmp_path}/base --corpus {tmp_path}/corpus.txt --init pieces --distill 3 --out {tmp_path}/out"
    )
    assert main(line.split()) == 0 and "distilled on" in capsys.readouterr().out
    expand(expected := copy.deepcopy(base), distill=3)
    torch.testing.assert_close(table(pk.load(base, tmp_path / "out")), table(expected))
