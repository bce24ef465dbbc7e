"""What release 0.1.0 saved opens whole. saved/make_release.py wrote these files with that release's code."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf

import peft_kernels as pk
from peft_kernels.backends import tiles, tuning
from peft_kernels.cli import main
from peft_kernels.ops.lora_linear.api import route_key
from peft_kernels.ops.prefix_attention import vendor

SAVED = Path(__file__).parent / "saved/release-0.1.0"
BASES = {"bert": hf.BertForSequenceClassification, "llama": hf.LlamaForCausalLM, "t5": hf.T5ForConditionalGeneration}
ADAPTERS = [f"{family}-{methods}" for family in BASES for methods in ("mixed", "rest", "lora", "hypergrid")]
RUNS = ["classes", "tasks"]


def base(name):
    family = name.partition("-")[0]
    return BASES[family].from_pretrained(SAVED / family)


def assert_as_released(model, name):
    with safetensors.safe_open(path := SAVED / f"expected/{name}.safetensors", "pt") as file:
        keys, trainable = (json.loads(file.metadata()[fact]) for fact in ("keys", "trainable"))
    assert sorted(model.state_dict()) == keys
    assert sorted(key for key, parameter in model.named_parameters() if parameter.requires_grad) == trainable
    inputs = safetensors.torch.load_file(path)
    logits = inputs.pop("logits")
    # No one reads the logits of padding, which a step may leave out.
    real = inputs["attention_mask"].bool() if name.startswith("llama") else ...
    torch.testing.assert_close(model.eval()(**inputs).logits[real], logits[real], rtol=1e-4, atol=1e-5)


def weights(folder):
    return {path.name: safetensors.torch.load_file(path) for path in Path(folder).glob("*.safetensors")}


@pytest.mark.parametrize("name", [*ADAPTERS, "llama-prepared"])
def test_an_adapter_has_its_keys_and_logits_and_is_saved_again_whole(name, tmp_path):
    model = pk.load(base(name), SAVED / name)
    assert_as_released(model, name)
    pk.save(model, tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(SAVED / name))


def test_both_adapters_of_a_trainers_checkpoint_open():
    model = pk.load(pk.load(base("bert"), SAVED / "bert-two/first", "first"), SAVED / "bert-two", "second")
    for name in "second", "first":
        assert_as_released(pk.set_adapter(model, name), f"bert-two-{name}")


def test_a_trainer_finds_every_key_that_it_resumes_from():
    model = pk.adapt(pk.adapt(base("bert"), pk.Prefix(2, None), name="first"), pk.LoRA(2), name="second")
    result = model.load_state_dict(weights(SAVED / "bert-two")["model.safetensors"], strict=False)
    assert not result.unexpected_keys and set(result.missing_keys) == set(model._keys_to_ignore_on_save)
    for name in "second", "first":
        assert_as_released(pk.set_adapter(model, name), f"bert-two-{name}")


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """A run names its base and its data by relative paths."""
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "saved"))
    verbosity = hf.logging.get_verbosity()
    yield
    hf.logging.set_verbosity(verbosity)


def assert_predicts_as_released(run, folder):
    task = " --task-name blue" * (run == "tasks")
    assert main(f"predict --adapter {folder} --input train.csv --out found.jsonl --dtype float32{task}".split()) == 0
    found, expected = (Path(name).read_text().splitlines() for name in ("found.jsonl", f"expected/{run}.jsonl"))
    assert list(map(json.loads, found)) == [pytest.approx(json.loads(line), abs=2e-4) for line in expected]


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_run_predicts_the_same(run, in_a_copy):
    assert_predicts_as_released(run, f"{run}-finished")


@pytest.mark.parametrize("run", RUNS)
def test_an_unfinished_run_ends_where_the_releases_unbroken_run_did(run, in_a_copy, capsys):
    folders = resumed, unbroken = f"{run}-unfinished", f"{run}-finished"
    assert main(["train", "--resume", "--out", resumed]) == 0
    assert "resuming after step 4" in "".join(capsys.readouterr())
    found, expected = (json.loads(Path(folder, "run.json").read_text())["losses"] for folder in folders)
    assert found == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=1e-4, atol=1e-4)
    assert_predicts_as_released(run, resumed)


def test_every_tuned_route_and_tile_is_still_looked_up(monkeypatch, request):
    monkeypatch.setenv(tuning.VARIABLE, str(SAVED / "tuning.json"))
    monkeypatch.setattr(tuning, "device_name", lambda device: "Example GPU")
    tuning.table.cache_clear()
    request.addfinalizer(tuning.table.cache_clear)
    q, rows = torch.empty(1, 1, 512, 64, dtype=torch.bfloat16), torch.empty(512, 8, dtype=torch.bfloat16)
    keys = vendor.key(q, True), vendor.key(q, False), route_key(rows, 16)
    assert [tuning.route(q.device, key) for key in keys] == ["single", "vendor", "single"]
    stored = tuning.table(q.device)["tiles"]
    assert set(stored) <= {tiles.key(kernel, 64, 2) for kernel in tiles._TABLE}
    expected = tiles.Tile(rows=16, cols=32, warps=2, stages=1, depth=16)
    assert {tiles.Tile(*tile) for tile in stored.values()} == {expected}
