"""`from_pretrained`: every kind of folder, with its base, its class, its labels and its tokenizer."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from harness import families
from harness.families import batch, real_logits, stirred
from harness.state import trainable

import peft_kernels as pk
from peft_kernels.cli import main
from peft_kernels.training.folder import Folder
from peft_kernels.training.predicting import Predictor

pytestmark = pytest.mark.oldest
SAVED = Path(__file__).parent / "saved"
LABELS = dict(enumerate("abcde"))


def base_in(folder, family, auto=None, **options):
    """The model, as loaded from a folder that has a tokenizer or a processor."""
    families.base(family).save_pretrained(folder)
    (hf.ViTImageProcessorPil() if family == "vit" else families.tokenizer()).save_pretrained(folder)
    return (auto or families.FAMILIES[family][0]).from_pretrained(folder, ignore_mismatched_sizes=True, **options)


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("family", "method", "labels"),
    [("bert", pk.MAM(3, 4, 2.0, 8), LABELS), ("llama", pk.LoRA(2), None), ("t5", pk.Prompt(2), None),
     ("vit", pk.BitFit(), LABELS), ("roberta", pk.HyperGrid("L2", 4, 6), {0: "score"})],
)  # fmt: skip
def test_our_adapter_opens_as_it_was_saved(family, method, labels, tmp_path):
    model = stirred(pk.adapt(base_in(tmp_path / "base", family, **{"id2label": labels} if labels else {}), method))
    pk.save(model, tmp_path / "adapter")
    opened, tokenizer = pk.from_pretrained(tmp_path / "adapter")
    assert type(opened) is type(model) and opened.config.id2label == model.config.id2label
    assert not any(module.training for module in opened.modules())
    assert list(trainable(opened)) == list(trainable(model))
    inputs = {name: value for name, value in batch(family).items() if name != "labels" or not labels}
    assert torch.equal(real_logits(opened, inputs), real_logits(model, inputs))
    assert "ImageProcessor" in type(tokenizer).__name__ if family == "vit" else tokenizer("7 9").input_ids == [7, 9]


@pytest.mark.parametrize(("family", "named"), [("bert", True), ("roberta", False), ("vit", False), ("gpt2", False)])
def test_pefts_adapter_opens_with_a_head_of_its_size(family, named, tmp_path):
    base = base_in(tmp_path / "base", family, id2label=LABELS)
    theirs = families.with_lora(family, base, modules_to_save=["classifier"] if family == "vit" else None)
    theirs.save_pretrained(tmp_path / "adapter")
    if named:
        base.config.save_pretrained(tmp_path / "adapter")
    opened, inputs = pk.from_pretrained(tmp_path / "adapter")[0], batch(family)
    torch.testing.assert_close(real_logits(opened, inputs), real_logits(theirs, inputs), rtol=0, atol=2e-5)
    assert (opened.config.id2label == LABELS) == named


@pytest.mark.parametrize("name", sorted(path.name for path in (SAVED / "adapters").glob("*-*")))
def test_the_adapters_librarys_files_open(name, monkeypatch):
    monkeypatch.chdir(SAVED / "adapters")  # they name their bases from there
    expected = safetensors.torch.load_file("logits.safetensors")
    with pytest.warns(UserWarning, match="has a tokenizer or a processor, so None is returned"):
        model, tokenizer = pk.from_pretrained(name, unpad=False)
    logits = model(input_ids=expected["input_ids"], attention_mask=(expected["input_ids"] != 1).long()).logits
    torch.testing.assert_close(logits, expected[name], rtol=0, atol=1e-5)
    assert tokenizer is None


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_opens_as_predict_opens_it(method, tmp_path):
    base_in(tmp_path / "base", "llama")
    (tmp_path / "rows.csv").write_text("text,label\n" + "5 6 7,yes\n8 9,no\n" * 4)
    arguments = ["--model", tmp_path / "base", "--train", tmp_path / "rows.csv", "--out", tmp_path / "run"]
    assert (
        main(["train", *map(str, arguments), "--method", method, "--max-steps", "2", "--task", "classification"]) == 0
    )
    model, tokenizer = pk.from_pretrained(tmp_path / "run")
    model.config.save_pretrained(tmp_path / "run")  # which makes no whole model of an adapter
    expected = Predictor(tmp_path / "run", Folder(tmp_path / "run").spec(), dtype="float32").model.cpu()
    inputs = tokenizer(["5 6 7", "8"], padding=True, return_tensors="pt")
    assert torch.equal(model(**inputs).logits, expected(**inputs).logits)
    assert model.config.id2label == {0: "no", 1: "yes"}


def test_a_decoders_classifier_keeps_its_padding_token(tmp_path):
    model = base_in(tmp_path / "base", "llama", hf.AutoModelForSequenceClassification, pad_token_id=9)
    pk.save(stirred(pk.adapt(model, pk.LoRA(2))), tmp_path / "adapter")
    opened, tokenizer = pk.from_pretrained(tmp_path / "adapter")
    logits = opened(**tokenizer(["5 6 7", "8"], padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(logits[1:], model.eval()(torch.tensor([[8]])).logits)
    assert opened.config.pad_token_id == tokenizer.pad_token_id == 9


def test_a_table_that_was_resized_under_peft_is_resized_again(tmp_path):
    base = base_in(tmp_path / "base", "llama")
    base.resize_token_embeddings(53, mean_resizing=False)
    theirs = families.with_lora(model=base)
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    opened, inputs = pk.from_pretrained(tmp_path / "adapter")[0], batch()
    torch.testing.assert_close(real_logits(opened, inputs), real_logits(theirs, inputs), rtol=0, atol=2e-5)


def test_a_base_that_has_moved_and_transformers_options(tmp_path):
    pk.save(pk.adapt(base_in(tmp_path / "base", "llama"), pk.LoRA(2)), tmp_path / "adapter")
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(pk.CheckpointError, match=r"cannot be opened.*base="):
        pk.from_pretrained(tmp_path / "adapter")
    assert (
        pk.from_pretrained(tmp_path / "adapter", base=tmp_path / "moved", dtype="bfloat16")[0].dtype == torch.bfloat16
    )
    pk.save(pk.adapt(families.base(), pk.LoRA(2)), tmp_path / "nameless")
    with pytest.raises(pk.CheckpointError, match="does not name its base model"):
        pk.from_pretrained(tmp_path / "nameless")
    with pytest.raises(pk.CheckpointError, match="holds no adapter"):
        pk.from_pretrained(tmp_path / "moved")


def test_no_code_that_a_file_names_is_run(tmp_path, monkeypatch):
    base, ours, theirs = tmp_path / "base", tmp_path / "ours", tmp_path / "theirs"
    pk.save(pk.adapt(base_in(base, "llama"), pk.LoRA(2)), ours)
    peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig()).save_pretrained(theirs)
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(base)
    for kind in ("own.Model", "Trainer", "pipeline", "AutoTokenizer", "PreTrainedModel"):
        edit(ours / "peft_kernels.json", lambda config, kind=kind: config["base"].update({"class": kind}))
        with pytest.raises(pk.CheckpointError, match=r"is no model of transformers.*model_class="):
            pk.from_pretrained(ours)
    assert type(pk.from_pretrained(ours, model_class=hf.LlamaForCausalLM)[0]) is hf.LlamaForCausalLM
    edit(theirs / "adapter_config.json", lambda config: config["auto_mapping"].update(parent_library="own"))
    assert type(pk.from_pretrained(theirs)[0]) is hf.LlamaForCausalLM
    edit(base / "config.json", lambda config: config.update(attn_implementation="someone/kernel"))
    with (
        mock.patch.object(hf.LlamaForCausalLM, "from_pretrained"),
        pytest.raises(pk.CheckpointError, match="from a hub"),
    ):
        pk.from_pretrained(theirs)
    edit(base / "config.json", lambda config: config.update(model_type="own", auto_map={"AutoConfig": "own.Config"}))
    with pytest.raises(pk.CheckpointError, match="cannot be opened"):
        pk.from_pretrained(theirs)
    with pytest.raises(ValueError, match="runs no code"):
        pk.from_pretrained(theirs, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()
