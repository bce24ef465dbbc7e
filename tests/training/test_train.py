"""`train` and `predict`, on each kind of task and with each method."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from harness.runs import QUICK, break_after, lines, predictions, record, weights
from huggingface_hub import ModelCard

import peft_kernels as pk
from peft_kernels.training import metrics
from peft_kernels.training.folder import Folder
from peft_kernels.training.recipes import recipe_of

FIXTURES = Path(__file__).parents[1] / "checkpoint" / "saved"


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", ["roberta", "distilbert", "gpt2", "t5"])
def test_a_classifier_learns_and_predicts_label_names_in_order(family, model_of, colours, coloured, command):
    coloured("train.csv", 960)  # few rows are learnt by heart, and new ones are then right by luck
    printed = command(
        f"train --model {model_of(family)} --method mam --train train.csv --eval test.csv --out run {QUICK}"
    )
    assert "classification, 960 rows, 3 labels" in printed and "tokens/s" in printed and "accuracy 1," in printed
    assert "It opens in peft-kernels predict and pk.from_pretrained." in printed and "--to onnx --out" in printed
    assert predictions(command) == [label for _, label in colours]
    assert [row["text"] for row in lines()] == [text for text, _ in colours] and 1 / 3 < lines()[0]["score"] <= 1
    card = ModelCard.load("run/README.md")
    assert card.data.pipeline_tag == "text-classification" and "| accuracy | 1 |" in card.text
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG") and not Path("run/checkpoint.safetensors").exists()


def test_the_result_is_an_ordinary_adapter_and_csv_keeps_formulas_as_text(model_of, colours, command):
    command(f"train --model {model_of('bert')} --train train.csv --out run {QUICK}")
    model = pk.load(hf.AutoModelForSequenceClassification.from_pretrained(model_of("bert"), num_labels=3), "run")
    best = model(**hf.AutoTokenizer.from_pretrained("run")("w1 green", return_tensors="pt")).logits.argmax()
    assert model.config.id2label[int(best)] == "007"
    Path("new.csv").write_text("id,Text\n1,blue\n2,\n3,red " + "w1 " * 50 + "\n")
    printed = command("predict --adapter run --input new.csv --out out.csv")
    assert "no prediction: 1; the first is" in printed and "line 3" in printed and "to fit 40 tokens" in printed
    with open("out.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["1", "2", "3"] and [row["prediction"] for row in rows[:2]] == ["'=1+1", ""]
    assert "pass --overwrite" in command("predict --adapter run --input new.csv --out out.csv", 2)
    assert "is the input" in command("predict --adapter run --input new.csv --out new.csv --overwrite", 2)
    assert "for a model that writes text" in command("predict --adapter run --input new.csv --out b.csv --beams 2", 2)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "method",
    [
        *("lora", "prefix", "prompt:length=4", "bitfit", "parallel", "sequential", "houlsby", "pfeiffer", "multi-head"),
        "hypergrid:rows=4,cols=6",
        "full --dtype bfloat16",
        "delta:form=adapter,insertion=parallel,site=attention,composition=add,rank=4",
        "prefix:hidden=none --method lora:site=ffn,layers=0+1 --gradient-checkpointing --dtype bfloat16",
    ],
)
def test_every_method_trains_and_comes_back(method, model_of, colours, command):
    command(
        f"train --model {model_of('bert')} --method {method} --train train.csv --eval test.csv --out run --max-steps 3"
    )
    right = sum(
        found == label
        for found, (_, label) in zip(predictions(command, options="--dtype " + record()["dtype"]), colours, strict=True)
    )
    assert len(record()["losses"]) == 3 and record()["metrics"]["eval"]["accuracy"] == right / 20


def test_options_reach_the_methods():
    recipe = recipe_of(["lora:rank=4,targets=q+v,scale=1e+1", "ParallelAdapter:scale=learned"], 1)
    assert recipe.methods == [pk.LoRA(4, 10.0, targets=("q", "v")), pk.ParallelAdapter(32, "learned")]


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_pairs(family, model_of, write, sentences, command):
    write("train.csv", "a,b,gold", rows := [("w1 w2", *row) for row in sentences(64)])
    command(f"train --model {model_of(family)} --train train.csv --text a --pair b --label gold --out run {QUICK}")
    assert predictions(command, "train.csv") == [row[2] for row in rows]
    assert "no column 'b'" in command(f"predict --adapter run --input {write('one.csv', 'a', [['w1']])} --out o.csv", 2)


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_tagging_gives_each_word_a_tag_however_long_the_sentence(family, model_of, sentences, command):
    tag = {"red": "B-hot", "blue": "B-cold", "abc": "B-new"}
    texts = [[*text.split(), "abc"] for text, _ in sentences(64)]
    texts.append([word for words in texts[:20] for word in words])
    blocks = ("".join(f"{word}\t{tag.get(word, 'O')}\n" for word in words) for words in texts)
    Path("train.conll").write_text("\n".join(blocks))
    printed = command(
        f"train --model {model_of(family)} --train train.conll --eval train.conll --out run --max-length 12 {QUICK}"
    )
    assert "tagging" in printed and "entity F1 1" in printed and "cut short" not in printed
    assert predictions(command, "train.conll") == [[tag.get(word, "O") for word in words] for words in texts]


@pytest.mark.sample(1)
@pytest.mark.parametrize(("family", "kind"), [("t5", "seq2seq"), ("bart", "seq2seq"), ("llama", "causal")])
def test_a_model_learns_to_write(family, kind, model_of, write, command):
    write("train.csv", "text,label", rows := [("red", "w1 w2"), ("green w5", "w3"), ("blue", "w4 w6 w7 w8")])
    options = "--method full --max-steps 80 --learning-rate 0.005 --batch-size 3"
    printed = command(f"train --model {model_of(family)} --train train.csv --eval train.csv --out run {options}")
    assert kind in printed and "exact match 1, BLEU 100" in printed
    assert predictions(command, "train.csv", "--beams 2") == [label for _, label in rows]
    room = 2 + (kind == "seq2seq")  # for the shortest label, with its marks
    printed = command(f"predict --adapter run --input train.csv --out o.csv --max-new-tokens {room}")
    assert f"stopped at {room} tokens (--max-new-tokens): 2" in printed


def test_plain_text_trains_a_language_model(model_of, command):
    Path("train.txt").write_text("red w1 w2 w3\n" * 8)
    command(f"train --model {model_of('gpt2')} --train train.txt --eval train.txt --out run {QUICK}")
    assert record()["spec"]["kind"] == "causal" and 1 <= record()["metrics"]["eval"]["perplexity"] < 10
    Path("new.txt").write_text("red w1\n")
    assert predictions(command, "new.txt") == ["w2 w3"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["bert", "t5", "llama"])
def test_hypergrid_learns_named_tasks_that_contradict_each_other(family, model_of, write, command):
    answers = {"one": ["w1", "w2"], "two": ["w2", "w1"]}
    for name, own in answers.items():
        write(f"{name}.csv", "text,answer", zip(["red", "blue"], own, strict=True))
    tasks = "".join(
        f'[[tasks]]\nname = "{name}"\ntrain = "../{name}.csv"\neval = "../{name}.csv"\n' for name in answers
    )
    Path("setup").mkdir()
    Path("setup/run.toml").write_text(
        f'model = "{model_of(family)}"\nmethod = "hypergrid:rows=4,cols=6"\nout = "../run"\nlabel = "answer"\n'
        f"epochs = 1\nlearning-rate = 3e-3\nbatch_size = 8\n{tasks}"
    )
    command("train --config setup/run.toml --max-steps 80")
    assert list(record()["metrics"]) == ["one", "two"]
    assert {name: predictions(command, "one.csv", f"--task-name {name}") for name in answers} == answers
    assert "the tasks are one, two" in command("predict --adapter run --input one.csv --out o.csv", 2)


@pytest.mark.exhaustive
def test_noise_and_new_words_come_back_for_prediction(model_of, write, command):
    write("train.csv", "text,label", rows := [("w1 abc", "x"), ("w1 cab", "y")] * 4)
    words = ["abc", "cab", *(f"w{i}" for i in range(20))]
    Path("vectors.txt").write_text("".join(f"{word} {i % 5} {i % 3}\n" for i, word in enumerate(words)))
    base = model_of("bert")
    command(f"vocab --model {base} --vectors vectors.txt --out words")
    for vocab in "vectors.txt", "words":
        command(f"train --model {base} --train train.csv --out run --noisytune --vocab {vocab} --overwrite {QUICK}")
        saved = json.loads(Path("run/peft_kernels.json").read_text())
        assert saved["noise"][0]["strength"] == 0.15 and saved["vocabulary"]["words"] == ["abc", "cab"]
        assert predictions(command, "train.csv") == [label for _, label in rows]


@pytest.mark.parametrize("noise", ["", "--noisytune"])
def test_distilled_words_come_back_and_a_resumed_run_has_them(noise, model_of, write, command, monkeypatch):
    write("train.csv", "text,label", rows := [("w1 abc", "x"), ("w1 cab", "y")] * 8)
    base = model_of("bert", vocab_size=64)  # the new words fill spare rows, which the noise's scale counts
    line = f"train --model {base} --train train.csv {noise} --vocab --distill {QUICK} --save-steps 2 --out"
    assert "distilled on 16 passages" in command(f"{line} run")
    assert predictions(command, "train.csv") == [label for _, label in rows]
    with monkeypatch.context() as patch:
        break_after(patch, 3)
        command(f"{line} broken", 130)
    assert ("distilled" in command("train --resume --out broken")) == bool(noise)
    torch.testing.assert_close(weights("broken"), weights("run"), rtol=0, atol=0)


def test_what_is_left_out_or_cut_is_counted(model_of, write, command):
    write("train.csv", "text,label", [("red", "a"), ("", "a"), ("blue", ""), ("w1 " * 60, "b")])
    write("test.csv", "text,label", [("red", "c")])
    printed = command(f"train --model {model_of('bert')} --train train.csv --eval test.csv --out run --max-steps 1")
    assert (
        "empty text or label: 2; the first is" in printed and "to fit 40 tokens (--max-length of train): 1" in printed
    )
    assert "labels that training never saw, which count as errors: 1" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--label category", "has no column 'category', only text, label"),
        ("--method vera", "use mam, lora"),
        ("--method lora:r=4", "its options, as NAME=VALUE, are"),
        ("--method lora:rank=0", "rank is 0"),
        ("--task causal", "writes no text"),
        ("--epochs 1 --max-steps 2", "give one of them"),
        ("--eval absent.csv", "absent.csv"),
        ("--train train.csv", "needs a name of its own"),
        ("--max-length 100", "the model's room, 40"),
        ("--batch-size 5 --accumulate 2", "a multiple of 2"),
        ("--fsdp", "torchrun"),
        ("--distill", "is given without vocab"),
        ("--temperature 1", "there is only one"),
        ("--text label --label label", "both a text and the label"),
        ("--max-steps 100000000000", "pass the limit"),
        ("--learning-rate -1", "must be positive"),
        ("--learning-rate 1e30", "lower the learning rate"),
        ("--config bad.toml", "unknown setting 'epoch'; did you mean epochs?"),
        ("--config train.csv", "not valid TOML"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_result(options, message, model_of, colours, command):
    Path("bad.toml").write_text("epoch = 2")
    assert message in command(f"train --model {model_of('bert')} --train train.csv --out run {options}", 2)
    assert not list(Path().glob("run/*"))


def test_a_result_is_never_overwritten_unasked(model_of, colours, command):
    line = f"train --model {model_of('bert')} --train train.csv --max-steps 1 --out"
    command(f"{line} run")
    before = Path("run/model.safetensors").read_bytes()
    assert "pass --overwrite" in command(f"{line} run --seed 1", 2)
    assert "finished already" in command(f"{line} run --resume")
    assert "no column" in command(f"{line} run --overwrite --text other", 2)
    assert Path("run/model.safetensors").read_bytes() == before
    command(f"{line} run --overwrite --method full")
    assert not Path("run/peft_kernels.json").exists() and len(predictions(command)) == 20
    assert "that no run wrote" in command(f"{line} {model_of('gpt2')} --overwrite", 2)


def test_what_is_not_ours_or_is_in_use_is_never_replaced(model_of, colours, command):
    line = "train --train train.csv --max-steps 1 --overwrite"
    command(f"{line} --model {model_of('bert')} --method full --out run")
    before = Path("run/model.safetensors").read_bytes()
    assert "would be lost" in command(f"{line} --model run --out run/", 2)
    with Folder(Path("run")).claimed():
        assert "another run is writing" in command(f"{line} --model {model_of('bert')} --out run", 2)
    assert "scored on other files" in command("train --resume --out run --eval test.csv", 2)
    Path("run/run.json").write_text('{"lr": 1}')
    assert "not written by" in command(f"{line} --model {model_of('bert')} --out run", 2)
    assert Path("run/model.safetensors").read_bytes() == before


def test_a_damaged_base_is_refused(model_of, colours, command):
    shutil.copytree(model_of("bert"), "base")
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    assert "that its config calls for" in command("train --model base --train train.csv --out run", 2)
    Path("base/model.safetensors").write_bytes(b"short")
    assert "base cannot be loaded" in command("train --model base --train train.csv --out run", 2)


def test_scores():
    true = [["B-a", "I-a", "O", "B-b"], ["I-a", "O"]]
    scores = metrics.of_tags([["B-a", "O", "O", "B-b"], ["B-a", "O"]], true)
    assert (scores["accuracy"], scores["entity F1"]) == pytest.approx((4 / 6, 2 / 3))
    assert metrics.of_texts(["a b c d", "x"], [["e", "a b c d"], ["y"]])["exact match"] == 0.5


def test_a_format_1_run_still_resumes_and_predicts(command):
    shutil.copytree(FIXTURES / "format-1/run", ".", dirs_exist_ok=True)
    assert "resuming after step 4" in command("train --resume --out unfinished")
    for name in "unfinished", "finished":
        command(f"predict --adapter {name} --input train.csv --out {name}.jsonl")
        assert lines(f"{name}.jsonl") == [pytest.approx(row, abs=2e-4) for row in lines("expected.jsonl")]
    Path("finished/run.json").write_text(json.dumps(record("finished") | {"format": 3}))
    assert "newer format 3" in command("predict --adapter finished --input train.csv --out o.csv", 2)


def test_weights_that_the_base_lacks_come_back(model_of, colours, command):
    """A masked language model has no pooler, and each loading makes up another."""
    hf.AutoModelForMaskedLM.from_pretrained(model_of("bert")).save_pretrained("base")
    hf.AutoTokenizer.from_pretrained(model_of("bert")).save_pretrained("base")
    command(f"train --model base --train train.csv --out run {QUICK}")
    assert predictions(command) == [label for _, label in colours]
