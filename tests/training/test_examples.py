"""From settings and cells to a model's rows."""

from pathlib import Path

import pytest
import transformers as hf

from peft_kernels.training.codecs import CODECS, tokenising
from peft_kernels.training.examples import Example, Sheet
from peft_kernels.training.settings import Source, overridden
from peft_kernels.training.spec import Spec, TaskSpec


def test_flags_override_each_task_of_a_file():
    tasks = [{"name": "a", "train": "a", "label": "x", "eval": "e"}, {"name": "b", "train": "b"}]
    assert [task["label"] for task in overridden({"tasks": tasks}, {"label": "y"})["tasks"]] == ["y", "y"]
    assert overridden({"tasks": tasks}, {"tasks": [{"name": "a", "train": "c"}]})["tasks"] == [
        tasks[0] | {"train": "c"}
    ]


@pytest.mark.parametrize(
    "content",
    [
        "tokens,tags\nEU it's,B-ORG O\n",
        'text,label\n"[\'EU\', ""it\'s""]","[\'B-ORG\', \'O\']"\n',
        "text,label\n\"['EU' \"\"it's\"\"]\",['B-ORG' 'O']\n",
        'text,label\n"[""EU"", ""it\'s""]","[""B-ORG"", ""O""]"\n',
        "text\tlabel\nEU\tB-ORG\nit's\tO\n\nno\tO\n",
    ],
    ids=["spaces", "python", "numpy", "json", "conll under a header"],
)
def test_words_and_tags_in_a_table(content):
    Path("a.tsv").write_text(content)
    sheet = Sheet("a.tsv", Source("a.tsv"))
    assert sheet.has_lists and sheet.read("tagging", print)[0] == (["EU", "it's"], None, ["B-ORG", "O"])


def test_a_long_label_takes_no_room_from_other_rows(model_of):
    spec = Spec("", "causal", [TaskSpec(None, "", {"label": "label"}, [])], 20, 40, False, 15)
    codec = CODECS["causal"](spec, 0, hf.AutoTokenizer.from_pretrained(model_of("llama")))
    rows = codec.encode([Example("w1 " * 17, None, "w2"), Example("w1 " * 17, None, "w2 " * 14)])
    assert [len(row["input_ids"]) for row in rows] == [19, 20] and codec.cut == 1


def test_t5_keeps_an_end_marks_name_as_text_and_counts_labels_that_it_cannot_write():
    spec = Spec("", "seq2seq", [TaskSpec(None, "", {}, [])], 20, None, False)
    codec = CODECS["seq2seq"](spec, 0, hf.AutoTokenizer.from_pretrained("google-t5/t5-small"))
    first, _ = codec.encode([Example("<s>old</s> new", None, "{a}"), Example("a", None, "b")])
    assert list(first["input_ids"]).index(1) == len(first["input_ids"]) - 1 and codec.unwritable == 1


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased", "openai-community/gpt2"])
def test_a_long_text_gives_the_same_tokens_from_its_beginning_alone(name):
    tokenizer, words = hf.AutoTokenizer.from_pretrained(name), "Unbelievably long rows, " * 400
    texts, pairs = [words, " " * 3000 + words, "x" * 5000 + " a", words[:-30]], ["short", words, "y", words]
    for sides in ([texts], [texts, pairs], [pairs, texts]):
        rows, _ = tokenising.tokenised(tokenizer, 32, *sides)
        assert [row["input_ids"] for row in rows] == tokenizer(*sides, truncation=True, max_length=32).input_ids
    assert len(tokenising.beginning(tokenizer, words, 32)) < len(words) * 0.6
