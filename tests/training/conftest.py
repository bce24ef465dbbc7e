"""Tiny models with a tokenizer of whole words, and files that they can learn."""

import csv
import functools
import random

import pytest
import tokenizers
import torch
import transformers as hf
from harness import families

from peft_kernels.cli import main

SPECIAL, LETTERS = ["<s>", "<pad>", "</s>", "<unk>"], list("abcdefgh")
COLOURS, FILLERS = ["red", "green", "blue"], [f"w{i}" for i in range(20)]
NAMES = {"red": "NA", "green": "007", "blue": "=1+1"}  # labels that a careless reader or writer would change


def make_tokenizer(family):
    words = [*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS), *COLOURS, *FILLERS, "one", "two", ":"]
    own = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    own.pre_tokenizer, own.decoder = tokenizers.pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    named = {"unk_token": "<unk>", "eos_token": "</s>"}
    if family not in ("gpt2", "llama"):
        ends = [("<s>", 0), ("</s>", 2)]
        own.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", ends)
        named |= {"bos_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, **named)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def saved(family, **options):
        torch.manual_seed(0)
        model, folder = families.base(family, **options), tmp_path_factory.mktemp(family)
        (model if model.can_generate() else model.base_model).save_pretrained(folder)
        make_tokenizer(family).save_pretrained(folder)
        return folder

    return saved


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verbosity = hf.logging.get_verbosity()
    yield
    hf.logging.set_verbosity(verbosity)


@pytest.fixture
def sentences():
    """Each has one colour among other words."""

    def make(count, seed=0):
        generator, found = random.Random(seed), []
        for _ in range(count):
            words, colour = generator.choices(FILLERS[:4], k=generator.randint(0, 3)), generator.choice(COLOURS)
            words.insert(generator.randint(0, len(words)), colour)
            found.append((" ".join(words), colour))
        return found

    return make


@pytest.fixture
def write():
    def table(name, header, rows):
        with open(name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return name

    return table


@pytest.fixture
def coloured(write, sentences):
    def table(name, count):
        write(name, "text,label", rows := [(text, NAMES[colour]) for text, colour in sentences(count, count)])
        return rows

    return table


@pytest.fixture
def colours(coloured):
    """train.csv and test.csv; the rows of the second."""
    coloured("train.csv", 96)
    return coloured("test.csv", 20)


@pytest.fixture
def command(capsys):
    """Runs one in this process, and returns what it printed."""

    def run(line, status=0):
        found = main(line.split())
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run
