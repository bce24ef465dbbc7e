"""`export`: each format opens in its own tool, agrees with `predict`, and refuses what it cannot hold."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf

import peft_kernels as pk
from peft_kernels.training import exporting
from peft_kernels.training.exporting import checking, to_onnx

ALL = ["merged", "peft", "onnx"]
GRID = "hypergrid:rows=4,cols=6"
slow = pytest.mark.exhaustive


@pytest.fixture
def train(model_of, colours, command, write, sentences):
    """Into the folder "run", on a copy of the base in "base"."""
    rows = sentences(48)
    write("tags.csv", "tokens,tags", [(t, " ".join("C" if w == c else "O" for w in t.split())) for t, c in rows])
    write("words.csv", "text,label", [(f"abc {text} fed", colour) for text, colour in rows])

    def run(family, options, data="--train train.csv", steps=4, **sizes):
        shutil.copytree(model_of(family, **sizes), "base")
        command(f"train --model base {data} --out run --max-steps {steps} --learning-rate 0.01 --method {options}")

    return run


@pytest.fixture
def export(command):
    return lambda to, options="", status=0: command(f"export --adapter run --to {to} --out {to} {options}", status)


def by_the_card(folder):
    """What the card's own code defines."""
    code = re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]
    assert "peft_kernels" not in code
    exec(code.replace("THIS_FOLDER", folder), names := {})
    return names


def predicted(command, file="test.csv"):
    command(f"predict --adapter run --input {file} --out out.jsonl --overwrite")
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def logits_in(folder, *texts, **more):
    names = by_the_card(folder)
    inputs = dict(names["tokenizer"](*texts, padding=True, truncation=True, return_tensors="pt")) | more
    if "session" in names:
        return torch.from_numpy(names["session"].run(None, {k: t.numpy() for k, t in inputs.items()})[0])
    return names["model"](**inputs).logits.detach()


def assert_no_paths(folder):
    for path in Path(folder).iterdir():
        for secret in (Path.cwd().parent, Path(pk.__file__).parent, Path(torch.__file__).parent):
            assert os.fsencode(secret) not in path.read_bytes(), path
        assert path.stat().st_mode == Path(folder, "README.md").stat().st_mode


def assert_classifies_as_predict(folder, command):
    rows = predicted(command)
    chances, best = logits_in(folder, [row["text"] for row in rows]).softmax(-1).max(-1)
    labels = hf.AutoConfig.from_pretrained(folder).id2label
    assert [labels[int(index)] for index in best] == [row["prediction"] for row in rows]
    assert chances.tolist() == pytest.approx([row["score"] for row in rows], abs=2e-4)
    assert_no_paths(folder)


def assert_refused(export, held):
    """`formats` and `export` agree."""
    assert exporting.formats(Path("run")) == held
    for to in (to for to in ALL if to not in held):
        printed = export(to, status=2)
        assert f"cannot be exported as {to}" in printed and printed.count("\n") == 1 and not Path(to).exists()
        assert re.findall(r"--to (\w+)", printed) == held and ("pk.from_pretrained" in printed) == (not held)


@pytest.mark.parametrize(
    ("family", "options", "held"),
    [
        ("bert", "lora", ALL),
        pytest.param("gpt2", "dora:site=all", ALL, marks=slow),
        ("roberta", "lora --noisytune", ["merged", "onnx"]),
        pytest.param("roberta", "full", ["merged", "onnx"], marks=slow),
        pytest.param("distilbert", "lora:scale=learned", ALL, marks=slow),
        pytest.param("llama", "lora --dtype bfloat16", ALL, marks=slow),
        pytest.param("bert", "bitfit --method lora", ["merged", "onnx"], marks=slow),
        pytest.param("qwen2", "bitfit", ["merged", "onnx"], marks=slow),
        pytest.param("llama", "bitfit", ["onnx"], marks=slow),
        pytest.param("t5", "lora", ALL, marks=slow),
        pytest.param("bart", "mam", ["onnx"], marks=slow),
    ],
)
def test_a_classifier_opens_in_transformers_and_peft(family, options, held, train, export, command):
    train(family, options)
    assert_refused(export, held)
    for to in (to for to in held if to != "onnx"):
        assert "Checked in" in export(to)
        assert_classifies_as_predict(to, command)


METHODS = ["lora", "dora", "prefix", "prompt:length=4", "bitfit", "parallel", "sequential", "houlsby", "pfeiffer"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", "mam"),
        *(
            pytest.param(family, method, marks=slow)
            for family in ("roberta", "llama")
            for method in (GRID, "mam", "multi-head", "full", *METHODS)
        ),
        *(
            pytest.param(family, "mam", marks=slow)
            for family in ("gpt2", "distilbert", "mistral", "gemma2", "t5", "bart")
        ),
    ],
)
def test_a_classifier_opens_in_onnxruntime(family, options, train, export, command):
    train(family, options)
    assert export("onnx").count("\n") == 2
    session = by_the_card("onnx")["session"]
    assert session.get_inputs()[0].shape == ["batch", "length"] and not Path("onnx/model.onnx.data").exists()
    if options != GRID:
        assert_classifies_as_predict("onnx", command)


@slow
def test_onnx_takes_pairs_with_token_types_and_keeps_large_weights_apart(train, export, monkeypatch):
    train("bert", "mam")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    hf.AutoTokenizer.from_pretrained("run", model_input_names=names).save_pretrained("run")
    monkeypatch.setattr(to_onnx, "_MOST_INSIDE", 1000)
    export("onnx")
    assert Path("onnx/model.onnx.data").stat().st_size > 50_000
    model, tokenizer = pk.from_pretrained("run")
    inputs = tokenizer(["red w1"], ["blue"], return_tensors="pt")
    types = torch.tensor([[0, 0, 0, 0, 1, 1]])
    found = logits_in("onnx", ["red w1"], ["blue"], token_type_ids=types)
    torch.testing.assert_close(found, model(**inputs | {"token_type_ids": types}).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(found, model(**inputs).logits, atol=1e-3)
    assert_no_paths("onnx")


@slow
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_onnx_takes_the_ids_of_several_tasks(family, train, export):
    train(family, GRID, "--task classification --train one=train.csv --train two=words.csv")
    export("onnx")
    one, two = logits_in("onnx", ["red"] * 2, task_ids=torch.tensor([0, 1]))
    assert len(one) == 6 and not torch.allclose(one, two, atol=1e-4)


@slow
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_a_tagger_opens_everywhere(family, train, export):
    train(family, "lora", "--train tags.csv")
    model, tokenizer = pk.from_pretrained("run")
    for to in ALL:
        export(to)
        wanted = model(**tokenizer(["w1 red w2"], return_tensors="pt")).logits
        torch.testing.assert_close(logits_in(to, ["w1 red w2"]), wanted, atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize(
    ("family", "options", "held"),
    [
        ("bert", "lora", ["merged", "onnx"]),
        ("bert", "full", ["merged", "onnx"]),
        ("llama", "lora --task causal", ["merged"]),
        ("gpt2", "lora --task causal", ["merged"]),
    ],
)
def test_new_words_go_along(family, options, held, train, export):
    words = [*(f"w{i}" for i in range(20)), "red", "green", "blue", *"abcdefgh", "one", "two", "abc", "fed"]
    vectors = torch.randn(len(words), 4, generator=torch.Generator().manual_seed(0)).tolist()
    Path("vectors.txt").write_text(
        "".join(f"{w} {' '.join(map(str, v))}\n" for w, v in zip(words, vectors, strict=True))
    )
    train(family, f"{options} --vocab vectors.txt", "--train words.csv")
    assert_refused(export, held)
    for to in held:
        export(to)
        assert by_the_card(to)["tokenizer"].tokenize("abc fed") == ["abc", "fed"]
        assert_no_paths(to)


@pytest.mark.parametrize("family", ["llama", pytest.param("t5", marks=slow), pytest.param("gpt2", marks=slow)])
def test_plain_generate_writes_what_predict_does(family, train, export, command):
    train(family, f"lora:site=all --task {'seq2seq' if family == 't5' else 'causal'}", "--train words.csv", 20)
    hf.GenerationConfig.from_pretrained("base", eos_token_id=7, repetition_penalty=9.0).save_pretrained("base")
    assert_refused(export, ["merged", "peft"])
    rows = predicted(command)
    for to in "merged", "peft":
        export(to)
        names = by_the_card(to)
        inputs = names["tokenizer"]([row["text"] for row in rows], padding=True, return_tensors="pt")
        tokens = names["model"].generate(**inputs)[:, 1 if family == "t5" else inputs["input_ids"].shape[1] :]
        assert names["tokenizer"].batch_decode(tokens, skip_special_tokens=True) == [row["prediction"] for row in rows]
        assert names["model"].generation_config.eos_token_id in (2, [2])
        assert_no_paths(to)


@slow
def test_a_chat_model_answers_through_its_template(train, export, command, model_of, sentences):
    shutil.copytree(model_of("llama"), "chat")
    template = "{% for m in messages %}{{ 'one' if m.role == 'user' else 'two' }} : {{ m.content }} <s> {% endfor %}"
    template += "{% if add_generation_prompt %}two :{% endif %}"  # a turn ends with another token than a text does
    hf.AutoTokenizer.from_pretrained("chat", chat_template=template, bos_token="<s>").save_pretrained("chat")
    chats = [[{"role": "user", "content": t}, {"role": "assistant", "content": c}] for t, c in sentences(48)]
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    Path("ask.jsonl").write_text("".join(json.dumps({"messages": chat[:1]}) + "\n" for chat in chats[:8]))
    command("train --model chat --train chat.jsonl --out run --max-steps 30 --learning-rate 0.01")
    assert_refused(export, ["merged", "peft"])
    wanted = [row["prediction"] for row in predicted(command, "ask.jsonl")]
    for to in "merged", "peft":
        export(to)
        tokenizer, model = map(by_the_card(to).get, ("tokenizer", "model"))
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template([chat[:1] for chat in chats[:8]], **options)
        tokens = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
        assert tokenizer.batch_decode(tokens, skip_special_tokens=True) == wanted
        assert model.generation_config.eos_token_id == [0, 2]


@slow
@pytest.mark.parametrize(
    ("family", "mean", "held"), [("bert", 5000, ALL), ("llama", 5000, ["onnx"]), ("bert", 1.7e9, ["onnx"])]
)
def test_a_regression_gives_the_labels_own_scale(family, mean, held, train, export, command, write, sentences):
    write("values.csv", "text,label", [(text, mean + 30.5 * len(colour)) for text, colour in sentences(48)])
    train(family, "lora --task regression", "--train values.csv")
    assert_refused(export, held)
    rows = predicted(command)
    for to in held:
        export(to)
        found = logits_in(to, [row["text"] for row in rows])[:, 0].tolist()
        assert found == pytest.approx([row["prediction"] for row in rows], abs=0.05, rel=0)
        assert "Add " not in Path(to, "README.md").read_text()


@slow
def test_several_labels_for_a_text(train, export, command, write, sentences):
    write("lists.csv", "text,label", [(text, f"{colour}|{len(text) % 2}") for text, colour in sentences(48)])
    train("roberta", "lora --task multilabel --label-separator |", "--train lists.csv")
    rows = predicted(command)
    for to in ALL:
        export(to)
        config, logits = hf.AutoConfig.from_pretrained(to), logits_in(to, [row["text"] for row in rows])
        found = [{config.id2label[index] for index, logit in enumerate(own) if logit > 0} for own in logits]
        assert found == [set(row["prediction"]) for row in rows] and config.problem_type == "multi_label_classification"


@slow
@pytest.mark.parametrize(("family", "task", "held"), [("bert", "classification", ALL), ("llama", "causal", ALL[:2])])
def test_a_4_bit_base_keeps_its_rounding(family, task, held, train, export, command):
    pytest.importorskip("bitsandbytes")
    train(family, f"lora --quantize 4bit --task {task}", hidden_size=64, intermediate_size=64)
    assert_refused(export, held)
    model, tokenizer = pk.from_pretrained("run")
    inputs = tokenizer(["w1 red w2"], return_tensors="pt")
    unrounded = pk.from_pretrained("run", quantization_config=None)[0](**inputs).logits
    rounding = (unrounded - (wanted := model(**inputs).logits)).norm()
    for to in held:
        export(to)
        assert (logits_in(to, ["w1 red w2"]) - wanted).norm() < rounding / 4
        assert (
            "quantization_config" not in Path(to, "config.json" if to != "peft" else "adapter_config.json").read_text()
        )
        assert_no_paths(to)


@pytest.mark.parametrize(
    ("options", "held"), [("mam", []), pytest.param("lora:targets=lm_head+c_attn", ["peft"], marks=slow)]
)
def test_what_cannot_be_folded_is_refused(options, held, train, export):
    train("gpt2", f"{options} --task causal", "--train words.csv")
    assert_refused(export, held)
    for to in held:
        export(to)


def spoil_weights(folder):
    [path] = folder.glob("*.safetensors")
    tensors = safetensors.torch.load_file(path)
    tensors[min(key for key in tensors if "value" in key and key.endswith("weight"))] *= 0.8
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def spoil_labels(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("007", "7"))


def spoil_file(folder):
    next(folder.glob("*model.*")).write_bytes(b"half")


@pytest.mark.sample(2)
@pytest.mark.parametrize("to", ["merged", "peft"])
@pytest.mark.parametrize(
    ("spoil", "message"), [(spoil_weights, "from the run's"), (spoil_labels, "id2label"), (spoil_file, "cannot run it")]
)
def test_a_wrong_export_fails_its_check_and_leaves_the_earlier_one(
    to, spoil, message, train, export, command, monkeypatch
):
    train("bert", "lora")
    export("merged")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    write = exporting.FORMATS[to].write
    monkeypatch.setattr(exporting.FORMATS[to], "write", lambda *args: (write(*args), spoil(args[-1])))
    printed = command(f"export --adapter run --to {to} --out {'new/peft' if to == 'peft' else to} --overwrite", 2)
    assert message in printed and "nothing was written" in printed and printed.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    assert not Path("new").exists()


@pytest.mark.parametrize("wrong", [5.0, torch.nan])
def test_outputs_far_from_zero_hide_no_error(wrong):
    wanted = [({"input_ids": torch.zeros(2, 3)}, values := torch.tensor([[100_000.0], [100_020.0]]))]
    assert checking.compare(lambda batch: values + 0.01, wanted) < 0.02
    with pytest.raises(checking.CheckError):
        checking.compare(lambda batch: values + wrong, wanted)


@slow
def test_a_graph_that_ignores_the_padding_fails_its_check(train, export, monkeypatch):
    def forward(self, batch):
        return self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"].clamp(min=1)).logits

    train("bert", "mam")
    monkeypatch.setattr(to_onnx._Logits, "forward", forward)
    assert "from the run's" in export("onnx", status=2) and not Path("onnx").exists()


def test_only_an_earlier_export_is_replaced(train, export, command):
    train("bert", "lora")
    Path("mine").mkdir(), Path("mine/notes.txt").write_text("keep"), Path("link").symlink_to("run")
    refused = {"run": "is the run", "link": "is the run", "base": "is the base", "mine": "no earlier export"}
    for out, message in (refused | {".": "working directory", "train.csv": "a file", "train.csv/a": "a file"}).items():
        assert message in command(f"export --adapter run --to peft --out {out} --overwrite", 2)
    Path("peft").mkdir()
    export("peft")
    assert "pass --overwrite" in export("peft", status=2)
    command("export --adapter run --to merged --out peft --overwrite")
    assert not Path("peft/adapter_config.json").exists()
    Path("peft/notes.txt").write_text("keep")
    assert "holds notes.txt" in export("peft", "--overwrite", 2)


def test_a_moved_base_is_named_without_its_full_path(train, export):
    train("bert", "lora")
    config = json.loads((path := Path("run/tokenizer_config.json")).read_text())
    path.write_text(json.dumps(config | {"special_tokens_map_file": os.path.abspath("base/map.json")}))
    os.renames("base", "models/moved")
    assert "with --model" in export("peft", status=2)
    export("peft", f"--model {os.path.abspath('models/moved')}")
    assert json.loads(Path("peft/adapter_config.json").read_text())["base_model_name_or_path"] == "./models/moved"
    assert_no_paths("peft")


@pytest.mark.parametrize(("to", "room"), [("merged", 20_000), ("peft", 1500), pytest.param("onnx", 20_000, marks=slow)])
def test_a_full_disk_is_one_line(to, room, train, export):
    """A limit on a file's size makes the libraries' own writes fail, each in its own way."""
    resource = pytest.importorskip("resource")
    train("bert", "lora")
    before, limits = set(Path().iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        printed = export(to, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {to}: File too large" in printed and printed.count("\n") == 1
    assert set(Path().iterdir()) == before


def test_a_missing_library_is_named(train, export, monkeypatch):
    train("bert", "mam")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'peft-kernels[onnx]'" in export("onnx", status=2)
