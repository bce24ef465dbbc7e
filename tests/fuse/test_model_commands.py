"""`check --model` and `bench model`, on tiny models of each kind and on three real ones."""

import json

import pytest
import transformers
from harness.families import base, with_lora, with_prefix

from peft_kernels.cli import main
from peft_kernels.ops.lora_linear import cpu as lora_cpu


@pytest.fixture
def saved(tmp_path):
    def save(family="llama"):
        base(family).save_pretrained(tmp_path / family)
        return str(tmp_path / family)

    return save


def check(name, *options):
    return main(["check", "--device", "cpu", "--model", name, "--length", "12", *options])


@pytest.mark.exhaustive
@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_models(target, capsys, name):
    assert check(name) == 0, capsys.readouterr().out
    assert {"lora_backward", "attention_backward"} <= set(target.launched)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", []),
        ("bart", ["--prefix", "3"]),
        ("vit", []),
        ("whisper", ["--targets", "q_proj", "fc1", "--rank", "2"]),
        ("llama", ["--dtype", "bfloat16"]),
    ],
)
def test_check_passes_for_each_kind_of_model(target, saved, capsys, family, options):
    assert check(saved(family), "--steps", "3", *options) == 0
    assert "3 passed, 0 failed" in capsys.readouterr().out


@pytest.mark.on("cpu")
def test_check_takes_a_saved_adapter(target, saved, tmp_path):
    with_lora(target_modules=["k_proj"]).save_pretrained(tmp_path / "adapter")
    options = ["--adapter", str(tmp_path / "adapter"), "--json", str(tmp_path / "out.json"), "--steps", "2"]
    assert check(saved(), *options) == 0
    tensors = json.loads((tmp_path / "out.json").read_text())["results"][0]["tensors"]
    assert sum("k_proj" in name for name in tensors) == len(tensors) - 3 == 4


@pytest.mark.on("cpu")
def test_pefts_adapter_may_have_a_models_config_beside_it(target, saved, tmp_path):
    (model := with_lora()).save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "adapter")
    assert check(saved(), "--adapter", str(tmp_path / "adapter"), "--steps", "2") == 0


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("family", "head", "task"),
    [
        ("roberta", "SequenceClassification", "SEQ_CLS"),
        ("t5", "SequenceClassification", "SEQ_CLS"),
        ("gpt2", "SequenceClassification", "SEQ_CLS"),
        ("bert", "TokenClassification", "TOKEN_CLS"),
        ("llama", "CausalLM", None),
    ],
)
def test_saved_adapters_with_heads_and_prefixes(target, tmp_path, family, head, task):
    model = transformers.AutoModel.from_config(base(family, eos_token_id=2).config)
    model.save_pretrained(tmp_path / "base")
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(tmp_path / "base", num_labels=5)
    (
        with_lora(family, model, task_type=task, target_modules=None) if task else with_prefix(model=model)
    ).save_pretrained(tmp_path / "adapter")
    assert check(str(tmp_path / "base"), "--adapter", str(tmp_path / "adapter"), "--steps", "2") == 0


@pytest.mark.parametrize(
    ("task", "message"), [("FEATURE_EXTRACTION", "for the task FEATURE_EXTRACTION"), (None, "does not fit")]
)
def test_an_adapter_that_would_not_load_is_refused(saved, tmp_path, capsys, task, message):
    with_lora(model=base().model, task_type=task).save_pretrained(tmp_path / "adapter")
    assert check(saved(), "--adapter", str(tmp_path / "adapter")) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("factor", "failures"), [(1.001, 1), (-1.0, 2)])
def test_check_catches_a_planted_error(monkeypatch, saved, capsys, factor, failures):
    def faulty(call, hidden, grads, *rest, original=lora_cpu.backward):
        original(call, hidden, grads, *rest)
        grads[-1].up.mul_(factor)

    monkeypatch.setattr(lora_cpu, "backward", faulty)
    assert check(saved(), "--steps", "4") == 1
    rows = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(rows) == failures
    assert "lora_B" in rows[0]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", ["--prefix", "3", "--rank", "2"], "--prefix and --rank ask for different methods"),
        ("llama", ["--targets", "nothing"], "nothing"),
        ("llama", ["--filter", "rank"], "--filter chooses among the ops"),
        ("roberta", ["--length", "39"], "more than the 38 positions"),
        ("llama", ["--length", "1"], "use 3 or more"),
        ("vit", ["--prefix", "3"], "peft has no prefix tuning"),
    ],
)
def test_a_wrong_argument_is_a_message(saved, capsys, family, options, message):
    assert check(saved(family), *options) == 2
    assert message in capsys.readouterr().err


def test_a_models_own_code_is_not_run(tmp_path, capsys):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert check(str(tmp_path)) == 2
    assert "custom code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.on("cpu")
def test_bench_model(target, saved, tmp_path):
    options = ["--device", "cpu", "--rounds", "1", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "model", saved(), *options]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    ours, peft = report["contenders"].values()
    assert report["speedup"] == peft["ms"] / ours["ms"]
    assert 0 < ours["saved_bytes"] < peft["saved_bytes"]
    assert report["limit_ms"] > 0
    assert target.launched.count("lora_backward") == 3 * 8  # a warm-up, the round and the peak: never for peft
