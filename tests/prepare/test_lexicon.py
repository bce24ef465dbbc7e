"""Lexicon and MixedTokenizer, on real tokenizers and on small ones built with the tokenizers library."""

import copy
import csv
import itertools
import os
import pickle
import time
from functools import cache
from pathlib import Path

import pytest
import transformers as hf
from harness import sentencepiece_bpe
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from peft_kernels.prepare.lexicon import Entry, Lexicon
from peft_kernels.prepare.mixed import MixedTokenizer

BERT, CASED = "google-bert/bert-base-uncased", "google-bert/bert-base-cased"
ROBERTA, GPT2, SMOL = "FacebookAI/roberta-base", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, XLMR = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
SMALL = ["wordpiece", "bytes", "bpe", "unigram", "wordlevel", *sentencepiece_bpe.KINDS]
MODEL_TYPES = {BERT: "bert", CASED: "bert", ROBERTA: "roberta", GPT2: "gpt2", SMOL: "llama", T5: "t5"}
ALL = [*MODEL_TYPES, XLMR, *SMALL]

WORDS = ["thrombocyt", "thrombocytopenia", "thrombocytopenias", "osteolysis", "Sjögren", "ménière", "ꙮꙮ"]
TEXTS = [
    "The patient had myeloosteolysis, and (rarely) a pseudothrombocytopenia.",
    "Two  spaces,\ta tab\nand a naïve café in 東京 cost 1333333333 or 1000000.",
    "ggggg ------- annnnn madeupword0000 don't",  # the first three tie between two Unigram cuts
]


def build(kind):
    if kind in sentencepiece_bpe.KINDS:
        return sentencepiece_bpe.build(kind, TEXTS, 90)
    model, cutter, decoder, trainer = {
        "wordpiece": (
            models.WordPiece(unk_token="<unk>"),
            pre_tokenizers.Whitespace(),
            decoders.WordPiece(),
            trainers.WordPieceTrainer,
        ),
        "bytes": (models.BPE(), pre_tokenizers.ByteLevel(), decoders.ByteLevel(), trainers.BpeTrainer),
        "bpe": (models.BPE(unk_token="<unk>"), pre_tokenizers.Metaspace(), decoders.Metaspace(), trainers.BpeTrainer),
        "unigram": (models.Unigram(), pre_tokenizers.Metaspace(), decoders.Metaspace(), trainers.UnigramTrainer),
        "wordlevel": (
            models.WordLevel(unk_token="<unk>"),
            pre_tokenizers.Whitespace(),
            None,
            trainers.WordLevelTrainer,
        ),
    }[kind]
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = cutter, decoder
    options = {"vocab_size": 90, "special_tokens": ["<pad>", "<unk>"], "show_progress": False}
    backend.train_from_iterator(TEXTS, trainer(**options, **({"unk_token": "<unk>"} if kind == "unigram" else {})))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")
    tokenizer.add_special_tokens({"eos_token": "<eos>"})  # past the model's own vocabulary
    return tokenizer


def wrap(model, cutter):
    backend = Tokenizer(model)
    backend.pre_tokenizer = cutter
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend)


def addable(lexicon, words):
    entries = [entry for entry in lexicon.look_up(words) if entry and (entry.unknown or len(entry.pieces) > 1)]
    return list(dict.fromkeys(entry.word for entry in entries))


@cache
def expanded(name):
    old = build(name) if name in SMALL else hf.AutoTokenizer.from_pretrained(name)
    lexicon = Lexicon(old)
    words = addable(lexicon, WORDS)
    assert len(words) == len(WORDS)
    return old, lexicon, words, lexicon.with_words(words)


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def behaviour(tokenizer, texts):
    options = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    batches = [
        tokenizer(texts, **options),
        tokenizer(texts, texts[::-1], truncation=True, max_length=24, padding=bool(tokenizer.pad_token), **options),
        tokenizer([text.split() for text in texts], is_split_into_words=True, **options),
    ]
    names = ["special_tokens_map", "padding_side", "truncation_side", "model_max_length", "model_input_names"]
    return {
        "batches": [(dict(batch), [batch.word_ids(row) for row in range(len(texts))]) for batch in batches],
        "decoded": [tokenizer.decode(batches[0]["input_ids"], skip_special_tokens=skip) for skip in (False, True)],
        "added": {index: repr(token) for index, token in tokenizer.added_tokens_decoder.items()},
        "special": sorted(tokenizer.all_special_ids),
        **{name: getattr(tokenizer, name) for name in [*names, "chat_template"]},
        "add_prefix_space": bool(tokenizer.add_prefix_space),
    }


def load(files, folder):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return hf.AutoTokenizer.from_pretrained(folder)


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", ALL)
def test_a_new_word_is_one_token_and_decodes(name):
    old, lexicon, words, new = expanded(name)
    assert len(old) == lexicon.size == len(new) - len(words)
    text = " ".join(["a", *words])
    assert ids(new, text) == [*ids(old, "a"), *range(lexicon.size, len(new))]
    assert new.decode(ids(new, text)) == old.decode(ids(old, "a")) + text[1:]
    assert max(ids(old, text)) < lexicon.size


@pytest.mark.parametrize("name", ALL)
def test_everything_else_stays(name):
    old, _, _, new = expanded(name)
    texts = [*TEXTS, " x ".join(old.all_special_tokens[:9])]
    assert behaviour(new, texts) == behaviour(old, texts)
    every = list(range(len(old)))
    assert new.convert_ids_to_tokens(every) == old.convert_ids_to_tokens(every)


@pytest.mark.parametrize("name", [BERT, CASED, T5, XLMR])
def test_suffix_pieces_follow_a_new_word(name):
    _, lexicon, words, new = expanded(name)
    first, *rest = ids(new, "osteolysisology")
    assert first == lexicon.size + words.index("osteolysis") and rest
    assert new.decode([first, *rest]) == "osteolysisology"


def test_bpe_matches_whole_words_after_a_space():
    old, _, _, new = expanded(GPT2)
    for text in ("osteolysis", "(osteolysis)", "a osteolysisology"):
        assert ids(new, text) == ids(old, text)
    assert new.tokenize("a osteolysis,") == ["a", "Ġosteolysis", ","]


def test_a_new_unigram_word_does_not_cut_a_known_one():
    old, lexicon, _, _ = expanded(T5)
    assert old.tokenize("hospital") == ["▁hospital"]
    assert lexicon.with_words(["hospita"]).tokenize("hospita hospital") == ["▁hospita", "▁hospital"]


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_real_text_keeps_its_ids(name):
    if "PEFT_KERNELS_DATA" not in os.environ:
        pytest.skip("PEFT_KERNELS_DATA does not name the folder that holds medical_abstracts")
    with Path(os.environ["PEFT_KERNELS_DATA"], "medical_abstracts/medical_tc_test.csv").open(encoding="utf-8") as file:
        texts = [row["medical_abstract"] for row in itertools.islice(csv.DictReader(file), 100)]
    old, lexicon, _, _ = expanded(name)
    seen = sorted({word for text in texts for word in lexicon.split(text)})
    words = tuple(addable(lexicon, seen)[::4])
    new = lexicon.with_words(words)
    others = " ".join(word for word in seen if not word.startswith(words))
    assert len(words) > 150 and len(others) > 10_000
    assert ids(new, others) == ids(old, others)
    before, after = old(texts)["input_ids"], new(texts)["input_ids"]
    assert sum(map(len, after)) < 0.97 * sum(map(len, before))
    for was, now in zip(before, after, strict=True):
        assert old.unk_token_id in was or new.decode(now) == old.decode(was)


@pytest.mark.parametrize("name", [CASED, SMOL, T5, *SMALL])
def test_copies_and_reloads_behave_alike(name, tmp_path):
    _, _, words, new = expanded(name)
    texts = [*TEXTS, " ".join(words)]
    wanted = behaviour(new, texts)
    new.save_pretrained(tmp_path)
    copies = [copy.deepcopy(new), pickle.loads(pickle.dumps(new)), hf.AutoTokenizer.from_pretrained(tmp_path)]
    hf.AutoConfig.for_model((MODEL_TYPES | sentencepiece_bpe.KINDS).get(name, "gpt2")).save_pretrained(tmp_path)
    for other in [*copies, hf.AutoTokenizer.from_pretrained(tmp_path)]:
        assert behaviour(other, texts) == wanted


@pytest.mark.parametrize("name", ["bytes", "unigram", "wordpiece"])
def test_files_load(name, tmp_path):
    _, _, words, new = expanded(name)
    files = Lexicon(new).files()
    assert set(files) == {"tokenizer.json", "tokenizer_config.json"}
    loaded, texts = load(files, tmp_path), [*TEXTS, " ".join(words)]
    assert behaviour(loaded, texts) == behaviour(new, texts)
    assert Lexicon(loaded).files() == files


def test_a_model_type_that_overrules_the_saved_class(tmp_path):
    hf.Qwen2Config().save_pretrained(tmp_path)
    lexicon = Lexicon(build("bytes"), model_type="qwen2")
    loaded = load(Lexicon(lexicon.with_words(["osteolysis"])).files(), tmp_path)
    loaded.save_pretrained(tmp_path)
    for tokenizer in (loaded, hf.AutoTokenizer.from_pretrained(tmp_path)):
        assert ids(tokenizer, " osteolysis") == [lexicon.size]
    assert b"auto_map" not in Lexicon(build("bytes"), model_type="qwen3").files()["tokenizer_config.json"]


def test_settings_made_after_loading_stay(tmp_path):
    vocab = {piece: index for index, piece in enumerate(["<s>", "<pad>", "</s>", *pre_tokenizers.ByteLevel.alphabet()])}
    old = hf.RobertaTokenizer(vocab=vocab, merges=[], add_prefix_space=True, extra_special_tokens={"image": "<img>"})
    old.add_tokens(["<ent>", "zzyzx"])
    old.padding_side, old.truncation_side, old.model_max_length = "left", "left", 77
    old.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "tools"}
    lexicon = Lexicon(old)
    new, texts = lexicon.with_words(["osteolysis"]), [*TEXTS, "a <ent> zzyzx<img>"]
    assert new(["osteolysis"], is_split_into_words=True)["input_ids"] == [0, lexicon.size, 2]
    for tokenizer in (new, load(Lexicon(new).files(), tmp_path)):
        assert behaviour(tokenizer, texts) == behaviour(old, texts)


@pytest.mark.parametrize("name", SMALL)
def test_expanding_twice(name):
    _, first, words, new = expanded(name)
    lexicon = Lexicon(new)
    assert lexicon.look_up(words[:1]) == [Entry(words[0], (first.size,), False)]
    again = lexicon.with_words(["thrombo", "osteolysises"])
    text = " ".join(["a", *words, "thrombo", "osteolysises"])
    assert ids(again, text) == [*ids(new, "a"), *range(first.size, len(again))]


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", [BERT, GPT2, T5])
def test_twenty_thousand_words_take_seconds(name, tmp_path):
    lexicon = expanded(name)[1]
    words = ["zq" + "".join(letters) for letters in itertools.product("abcdefghijkl", repeat=4)][:20_000]
    start = time.process_time()
    lexicon.with_words(words).save_pretrained(tmp_path)
    loaded = hf.AutoTokenizer.from_pretrained(tmp_path)
    assert time.process_time() - start < 10
    assert ids(loaded, " " + " ".join(words)) == list(range(lexicon.size, lexicon.size + 20_000))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (BERT, ["the", "naive", "ﬁt", ",", "x", "-", "ray"]),
        (GPT2, ["The", "naïve", "ﬁt", ",", "x", "-", "ray"]),
        (T5, ["The", "naïve", "fit", ",", "x-ray"]),
    ],
)
def test_split(name, words):
    old, lexicon, _, _ = expanded(name)
    assert lexicon.split(f" The  naïve\nﬁt,{old.unk_token}x-ray\t") == words
    assert [entry.word for entry in lexicon.look_up(words)] == words
    assert lexicon.split("the fit, the fit.") == ["the", "fit", ",", "the", "fit", "."]
    assert lexicon.split("") == lexicon.split(" \n") == []


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_look_up(name):
    old, lexicon, _, _ = expanded(name)
    hopeless = ["", " ", "two words", "caf\ufffd", "\udc80", "x" * 101, old.pad_token, f"x{old.unk_token}"]
    assert lexicon.look_up(hopeless) == [None] * len(hopeless)
    words = ["the", "Ménière", "ꙮ"]
    for word, entry in zip(words, lexicon.look_up(words), strict=True):
        assert list(entry.pieces) == ids(old, f"a {word}")[len(ids(old, "a")) :]
        assert entry.unknown == (word == "ꙮ" and name != ROBERTA)
    assert (lexicon.look_up(["x-ray"]) == [None]) == (name != T5)


def test_entries_that_the_model_never_reaches():
    vocab = {piece: index for index, piece in enumerate(["▁", "a", "b", "c", "▁a", "bc", "▁ab", "▁abc", "▁b", "▁bc"])}
    merges = [("b", "c"), ("▁", "a"), ("▁a", "b"), ("▁ab", "c"), ("▁", "b")]
    scores = [("▁", -1.0), ("a", -1.0), ("b", -1.0), ("c", -1.0), ("▁abc", -9.0), ("▁bc", -9.0)]
    for model in (models.BPE(vocab, merges), models.Unigram(scores)):
        old = wrap(model, pre_tokenizers.Metaspace())
        lexicon = Lexicon(old)
        assert lexicon.look_up(["abc", "bc"]) == [None, None]
        new = lexicon.with_words(["cab"])
        assert ids(new, "abc bc ab cab") == [*ids(old, "abc bc ab"), lexicon.size]
        assert new.decode(list(range(lexicon.size))) == old.decode(list(range(lexicon.size)))
    assert lexicon.look_up(["z"]) == [None]  # this Unigram has no unknown token


def test_a_suffix_piece_is_no_word():
    old = wrap(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}), pre_tokenizers.WhitespaceSplit())
    assert Lexicon(old).look_up(["##b", "aa"]) == [None, Entry("aa", (1, 2), False)]


@pytest.mark.parametrize(
    ("words", "error", "message"),
    [
        ("osteolysis", TypeError, "give a list"),
        ([3], TypeError, "give strings"),
        (["x-ray"], ValueError, "cannot make one token"),
        (["Osteolysis"], ValueError, "give 'osteolysis'"),
        (["the"], ValueError, "already the token 1996"),
        (["osteolysis"] * 2, ValueError, "twice"),
    ],
)
def test_bad_words(words, error, message):
    with pytest.raises(error, match=message):
        expanded(BERT)[1].with_words(words)


def test_a_wrong_result_is_not_returned():
    old = wrap(models.Unigram([("▁", -1.0), ("a", -1.0), ("b", -2.0), ("c", 1.0)]), pre_tokenizers.Metaspace())
    with pytest.raises(RuntimeError, match="'bbcc' became the tokens"):
        Lexicon(old).with_words(["bb", "bbcc"])
    old = build("wordpiece")
    old.add_tokens([AddedToken("pat", single_word=True)])
    with pytest.raises(ValueError, match="would then match in 'pats'"):
        Lexicon(old).with_words(["osteolysis"])


def test_unsupported_tokenizers():
    with pytest.raises(TypeError, match="ByT5Tokenizer; it must be a fast"):
        Lexicon(hf.ByT5Tokenizer())
    for tokenizer, message in [
        (wrap(models.Unigram([("a", -1.0)]), pre_tokenizers.Metaspace(split=False)), "does not cut text into words"),
        (hf.MBartTokenizer(), "_switch_to_target_mode"),
        (wrap(models.Unigram([("a", -1.0)]), pre_tokenizers.Whitespace()), "does not mark the start"),
        (wrap(models.BPE(end_of_word_suffix="</w>"), pre_tokenizers.Whitespace()), "end_of_word_suffix"),
        (wrap(models.BPE(dropout=0.1), pre_tokenizers.ByteLevel()), "dropout"),
    ]:
        with pytest.raises(ValueError, match=message):
            Lexicon(tokenizer)


ROWS = ["a" + " osteolysis" * count for count in (3, 1, 5, 2, 4, 1, 2, 6)]


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ({"text": ROWS}, {"return_length": True}),
        ({"text": ROWS, "text_pair": ROWS[::-1]}, {"padding": True, "return_offsets_mapping": True}),
        ({"text": ROWS}, {"padding": True, "padding_side": "left", "pad_to_multiple_of": 8}),
        ({"text": ROWS}, {"padding": "max_length", "truncation": True, "max_length": 7}),
        ({"text": ROWS, "text_target": ROWS[::-1]}, {"truncation": True, "max_length": 9, "max_target_length": 5}),
        ({"text_target": ROWS}, {"padding": "longest", "return_special_tokens_mask": True}),
        ({"text": [row.split() for row in ROWS]}, {"is_split_into_words": True, "padding": True}),
    ],
)
def test_each_mixed_row_is_one_tokenizer_s(inputs, options):
    old, lexicon, _, new = expanded(BERT)
    batch = MixedTokenizer(old, new)(**inputs, **options)
    use_new = [max(row) >= lexicon.size for row in batch["input_ids"]]
    assert len(set(use_new)) == 2
    if options.get("padding") in (True, "longest"):
        step = options.get("pad_to_multiple_of", 1)
        longest = max(map(sum, batch["attention_mask"]))
        options = options | {"padding": "max_length", "max_length": -(-longest // step) * step}
    for row, choice in enumerate(use_new):
        wanted = (new if choice else old)(**{name: column[row : row + 1] for name, column in inputs.items()}, **options)
        assert {key: rows[row : row + 1] for key, rows in batch.items()} == dict(wanted)
        assert batch.word_ids(row) == wanted.word_ids(0)


def test_mixed_overflow_and_tensors():
    old, _, _, new = expanded(BERT)
    options = {"truncation": True, "max_length": 6, "padding": True, "return_overflowing_tokens": True}
    assert dict(MixedTokenizer(old, new, share=0)(ROWS, **options)) == dict(old(ROWS, **options))
    batch = MixedTokenizer(old, new)(ROWS, return_tensors="pt", **options)
    for row, text in enumerate(ROWS):
        windows = batch["input_ids"][batch["overflow_to_sample_mapping"] == row]
        assert new.decode(windows.flatten(), skip_special_tokens=True) == text


def test_mixed_share_seed_and_pickle():
    old, lexicon, _, new = expanded("wordpiece")

    def draws(mixed):
        return [lexicon.size + 3 in mixed("osteolysis")["input_ids"] for _ in range(200)]

    assert sum(draws(MixedTokenizer(old, new, share=0))) == 0
    assert sum(draws(MixedTokenizer(old, new, share=1))) == 200
    assert 25 < sum(draws(MixedTokenizer(old, new, share=0.2))) < 55
    mixed = MixedTokenizer(old, new, seed=1)
    assert draws(mixed) == draws(MixedTokenizer(old, new, seed=1)) != draws(MixedTokenizer(old, new))
    restored = pickle.loads(pickle.dumps(mixed))
    assert draws(restored) == draws(mixed)
    assert len(restored) == len(new) and restored.decode([lexicon.size]) == WORDS[0]
    restored.padding_side = "left"
    assert restored.old.padding_side == restored.new.padding_side == "left"


def test_mixed_refuses_bad_input():
    old, _, _, new = expanded("wordpiece")
    with pytest.raises(ValueError, match="between 0 and 1"):
        MixedTokenizer(old, new, share=50)
    with pytest.raises(ValueError, match="expansion of old"):
        MixedTokenizer(new, old)
    with pytest.raises(TypeError, match="old is a str"):
        MixedTokenizer(BERT, new)
    with pytest.raises(ValueError, match="text_pair must be a list with one item for each of the 8 rows"):
        MixedTokenizer(old, new)(ROWS, ROWS[1:])
