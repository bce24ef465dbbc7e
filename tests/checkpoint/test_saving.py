"""Our own checkpoints: what they hold, what they refuse, and what a kill leaves."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, batch, stirred
from harness.state import snapshot, trainable

import peft_kernels as pk

pytestmark = pytest.mark.oldest
EVERYTHING = (
    pk.MAM(3, 4, "learned", 8),
    pk.LoRA(2, "learned", 0.1, "all", layers=-1),
    pk.Houlsby(4, layers=0),
    pk.Pfeiffer(4, layers=1),
    pk.MultiHeadAdapter(3),
    pk.Prompt(2),
    pk.BitFit(),
)
FIXTURES = Path(__file__).parent / "saved"


def logits(model, inputs):
    return model.eval()(**inputs).logits


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_method_comes_back_under_another_name_and_trains_on(family, tmp_path):
    base, inputs = families.base(family), batch(family)
    model = stirred(pk.adapt(copy.deepcopy(base), *EVERYTHING))
    pk.save(model, tmp_path)
    assert {key for key in stored(tmp_path) if "pooler.dense" not in key or "bitfit" in key} == set(trainable(model))
    seed = torch.get_rng_state()
    assert pk.load(base, str(tmp_path), "other") is base
    assert torch.equal(seed, torch.get_rng_state())
    assert torch.equal(logits(base, inputs), logits(model, inputs))
    assert [name.replace(".other.", ".default.") for name in trainable(base)] == list(trainable(model))


@pytest.mark.parametrize("train_backbone", [True, False])
@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_hypergrids_backbone_is_saved_when_it_trains(family, train_backbone, tmp_path):
    base, inputs = families.base(family), batch(family) | {"task_ids": torch.tensor([1, 0, 1])}
    model = stirred(pk.adapt(copy.deepcopy(base), pk.HyperGrid("L2", 4, 6, tasks=2, train_backbone=train_backbone)))
    pk.save(model, tmp_path)
    assert set(stored(tmp_path)) == set(dict(model.named_parameters()) if train_backbone else trainable(model))
    fresh = pk.load(families.base(family).bfloat16() if train_backbone else base, tmp_path)
    assert torch.equal(logits(fresh, inputs), logits(model, inputs))
    assert list(trainable(fresh)) == list(trainable(model))


def test_a_prefix_from_text_and_weights_that_the_user_unfroze_come_back(tmp_path):
    base, inputs = families.base("llama"), batch()
    prefix = pk.Delta("prefix", "parallel", "head", "gated", 3, hidden=8, tokens=[7, 9])
    model = pk.adapt(copy.deepcopy(base), prefix)
    model.model.norm.requires_grad_(True)
    pk.save(stirred(model), tmp_path)
    assert torch.equal(logits(pk.load(base, tmp_path), inputs), logits(model, inputs))
    assert base.model.norm.weight.requires_grad


LOAD = """
import sys, torch, transformers as hf, peft_kernels as pk
torch.manual_seed(99)
model = pk.load(hf.AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=2), sys.argv[2])
print(model(torch.tensor([[5, 6, 7]])).logits.tolist(), model.config.id2label)
"""


@pytest.mark.exhaustive
def test_a_fresh_process_with_another_seed_has_the_head_the_pooler_and_the_labels(tmp_path):
    config = families.config("bert")
    for kind, has_pooler in ((hf.BertModel, True), (hf.BertForMaskedLM, False)):
        kind(config).save_pretrained(tmp_path / "base")
        model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", id2label={0: "nö", 1: "007"})
        pk.save(stirred(pk.adapt(model, pk.MAM(3, 4, 2.0, 8))), tmp_path / "adapter")
        assert any("pooler" in key for key in stored(tmp_path / "adapter")) != has_pooler
    command = [sys.executable, "-X", "utf8", "-c", LOAD, tmp_path / "base", tmp_path / "adapter"]
    printed = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    assert printed == f"{model.eval()(torch.tensor([[5, 6, 7]])).logits.tolist()} {{0: 'nö', 1: '007'}}\n"


def test_a_compiled_model_or_layer_writes_the_plain_keys(tmp_path):
    model = pk.adapt(families.base("llama"), *EVERYTHING)
    expected = set(trainable(model))
    model.model.layers[1] = torch.compile(model.model.layers[1])
    pk.save(torch.compile(model), tmp_path)
    assert set(stored(tmp_path)) == expected


def test_an_empty_or_partial_save_raises(tmp_path):
    with pytest.raises(ValueError, match="nothing to save: LlamaForCausalLM has no adapter"):
        pk.save(families.base(), tmp_path / "a")
    with pytest.raises(ValueError, match=r"nothing to save.*meta device"):
        pk.save(pk.adapt(families.base().to("meta"), pk.LoRA()), tmp_path / "a")
    with pytest.raises(ValueError, match="call its save_pretrained"):
        pk.save(pk.fuse(families.with_lora()), tmp_path / "a")
    assert not (tmp_path / "a").exists()
    model = pk.adapt(families.base(), pk.LoRA(targets=["lm_head", "q_proj"]))
    model.lm_head = torch.nn.Linear(32, 60)
    with pytest.raises(ValueError, match="a layer was replaced after adapt"):
        pk.save(model, tmp_path / "a")


@pytest.mark.parametrize("earlier", [None, pk.LoRA(), pk.Houlsby(4)])
@pytest.mark.parametrize("other", ["whole", "sharded", "peft"])
def test_what_others_saved_in_the_folder_is_not_overwritten(earlier, other, tmp_path):
    if earlier:
        pk.save(pk.adapt(families.base(), earlier), tmp_path)
    theirs = families.with_lora() if other == "peft" else families.base()
    theirs.save_pretrained(tmp_path, **{"max_shard_size": 20_000} if other == "sharded" else {})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="no adapter of ours"):
        pk.save(pk.adapt(families.base(), pk.LoRA()), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("change", ["q_proj", "lm_head", "resize", "peft"])
def test_a_base_that_was_changed_before_adapting_is_told_from_the_original(change, tmp_path):
    base = families.base()
    changed = copy.deepcopy(base)
    if change == "resize":
        changed.resize_token_embeddings(52, mean_resizing=False)
    elif change == "peft":
        changed.add_adapter(families.lora_config(target_modules=["up_proj"]))
    for name, parameter in changed.named_parameters():
        parameter.data.mul_(1.1 if change in name else 1)
    pk.save(pk.adapt(changed, pk.LoRA()), tmp_path)
    with pytest.raises(pk.CheckpointError, match="wrong base"):
        pk.load(base, tmp_path)


def edit_config(**changes):
    def edit(folder):
        path = folder / "peft_kernels.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def truncate(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size - 9)


def drop(word):
    def edit(folder):
        kept = {key: tensor.clone() for key, tensor in stored(folder).items() if word not in key}
        safetensors.torch.save_file(kept, folder / "model.safetensors")

    return edit


HUGE = {"type": "Delta", "form": "adapter", "insertion": "parallel", "site": "ffn", "composition": "add", "rank": 2**40}


@pytest.mark.parametrize(
    ("damage", "other", "message"),
    [
        (truncate("model.safetensors"), {}, "model.safetensors is truncated"),
        (truncate("peft_kernels.json"), {}, "peft_kernels.json is damaged"),
        (drop("layer.1.output"), {}, r"the tensor roberta.encoder.layer.1.output.\S+ is missing"),
        (drop("classifier"), {}, "the tensor classifier.* is missing"),
        (edit_config(format=2), {}, "the newer format 2, and this reads 1; upgrade"),
        (edit_config(methods=None), {}, "its 'methods' is None"),
        (edit_config(methods=[{"type": "os.system"}]), {}, "a method that is not valid"),
        (edit_config(methods=[HUGE]), {}, "in the file, and .1099511627776, 32. here"),
        (lambda folder: (folder / "model.safetensors").unlink(), {}, "has no model.safetensors"),
        (lambda folder: (folder / "peft_kernels.json").unlink(), {}, "holds no adapter"),
        (None, {"family": "bert"}, "wrong base.* model_type 'roberta', and this model has 'bert'"),
        (None, {"num_hidden_layers": 3}, r"wrong base.* layers \[2\], and this model has \[3\]"),
        (None, {"num_attention_heads": 2}, "wrong base.* num_attention_heads 4"),
        (None, {"initializer_range": 0.21}, "wrong base.* has other values.*check_base=False"),
        (None, {"num_labels": 5}, "load the model with num_labels=3, or pass head=False"),
    ],
)
def test_a_bad_checkpoint_or_base_is_named_and_the_model_is_untouched(tmp_path, damage, other, message):
    pk.save(pk.adapt(families.base("roberta"), pk.MAM(3, 4, 2.0, 8)), tmp_path)
    torch.manual_seed(0)
    model = families.base(**{"family": "roberta"} | other).bfloat16()
    before, values = snapshot(model), copy.deepcopy(model.state_dict())
    if damage:
        damage(tmp_path)
    with pytest.raises(pk.CheckpointError, match=message):
        pk.load(model, tmp_path)
    assert snapshot(model) == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    if "pass" in message or "check_base" in message:
        pk.load(model, tmp_path, **{"head" if "pass" in message else "check_base": False})
        assert pk.explain(model).name == "default"


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    """The folder is copied before each change to it, as a kill would leave it. The two saves have different files."""
    base, inputs, folder, left = families.base(), batch(), tmp_path / "adapter", []
    old, new = (stirred(pk.adapt(copy.deepcopy(base), method)) for method in (pk.LoRA(2), pk.Houlsby(4)))
    pk.save(old, folder)
    (folder / "notes.txt").write_text("the user's")
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir", "fsync"):

            def step(*args, original=getattr(os, name), **kwargs):  # noqa: B008
                left.append(shutil.copytree(folder, tmp_path / str(len(left))))
                return original(*args, **kwargs)

            patch.setattr(os, name, step)
        pk.save(new, folder)
    found = []
    for killed in left:
        ours = logits(pk.load(copy.deepcopy(base), killed), inputs)
        found.append([torch.equal(ours, logits(model, inputs)) for model in (old, new)].index(True))
        pk.save(new, killed)
        assert sorted(path.name for path in killed.iterdir()) == ["model.safetensors", "notes.txt", "peft_kernels.json"]
    assert found == sorted(found) and set(found) == {0, 1}


@pytest.mark.parametrize("name", ["every-method", "lora"])
def test_format_1_still_opens(name):
    folder = FIXTURES / "format-1"
    expected = safetensors.torch.load_file(folder / "logits.safetensors")
    model = pk.load(hf.AutoModelForSequenceClassification.from_pretrained(FIXTURES / "adapters/bart"), folder / name)
    ids = expected["input_ids"]
    torch.testing.assert_close(logits(model, {"input_ids": ids, "attention_mask": ids != 1}), expected[name])
