"""New words in a BPE that does not cut at spaces. test_lexicon.py has what holds for every tokenizer."""

import itertools
from functools import cache

import pytest
from harness import sentencepiece_bpe
from hypothesis import given, settings
from hypothesis import strategies as st

from peft_kernels.prepare.lexicon import Lexicon

TEXTS = ["the cat, the dog  and the   bird sat in the <b> tree </b> of the (old) town.\n\n  A tea, a café"] * 3
WORDS = ["thrombo", "thrombosis", "catheter", "Sjögren", "हिन्दी"]
PARTS = [*sentencepiece_bpe.UNREACHED, "<0x41>", "<s>", "<bos>", " ", "  ", "\n", "the", "of", ",", "東", "é", "1", "("]
pytestmark = pytest.mark.parametrize("kind", sentencepiece_bpe.KINDS)


@cache
def expanded(kind):
    old = sentencepiece_bpe.build(kind, TEXTS, 70)
    assert any("▁" in entry.strip("▁") for entry in old.get_vocab())  # a merge crosses a space
    return old, Lexicon(old).with_words(WORDS)


def ids(tokenizer, text, **options):
    return tokenizer.encode(text, add_special_tokens=False, **options)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(parts=st.lists(st.sampled_from([*PARTS, " thrombos", "-catheter", " cathetersis"]), max_size=5))
def test_text_without_a_new_word_keeps_its_ids(kind, parts):
    (old, new), text = expanded(kind), "".join(parts)
    for split in (False, True):
        assert ids(new, text, split_special_tokens=split) == ids(old, text, split_special_tokens=split)


def test_an_entry_that_no_merge_reaches_stays_text_alone_and_after_a_new_word(kind):
    old, new = expanded(kind)
    for text in [*sentencepiece_bpe.UNREACHED, "<0x41>", "<unk>"]:
        assert ids(new, text, split_special_tokens=True) == ids(old, text, split_special_tokens=True)
        found = ids(new, f"a catheter{text}", split_special_tokens=True)
        assert len(found) - found.index(len(old) + 2) > 2
        assert new.decode(found) == f"a catheter{text}".replace("▁", " ")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(parts=st.lists(st.sampled_from([*PARTS, *(f" {word}" for word in WORDS)]), max_size=6))
def test_decoding_gives_what_it_gave(kind, parts):
    (old, new), text = expanded(kind), "".join(parts)
    assert new.decode(ids(new, text)) == old.decode(ids(old, text))


def test_a_new_word_is_whole_and_follows_a_space(kind):
    old, new = expanded(kind)
    tokens = new.tokenize("a thrombo, thrombosis.  catheter1 (catheter) catheters हिन्दी")
    assert [token for token in tokens if token not in old.get_vocab()] == [
        *("▁thrombo", "▁thrombosis", "▁catheter", "▁हिन्दी")
    ]
    lexicon = Lexicon(new)
    assert lexicon.split("A thrombo-catheter, 12  cats") == ["A", "thrombo", "-", "catheter", ",", "12", "cats"]
    assert lexicon.look_up(["12", "x-ray", "a1"]) == [None] * 3


@pytest.mark.sample(1)
def test_twenty_thousand_words(kind):
    lexicon = Lexicon(expanded(kind)[0])
    words = ["zq" + "".join(letters) for letters in itertools.product("abcdefghijkl", repeat=4)][:20_000]
    assert ids(lexicon.with_words(words), "a " + " ".join(words))[-20_000:] == [
        *range(lexicon.size, lexicon.size + 20_000)
    ]
