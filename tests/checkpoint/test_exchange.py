"""Where an adapter goes next: the hub, peft and vLLM, and the same base under another head."""

import copy
import inspect
import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from harness import families
from harness.families import batch, real, real_logits, stirred
from harness.state import snapshot
from huggingface_hub import HfApi, ModelCard

import peft_kernels as pk

pytestmark = pytest.mark.oldest
ADAPTERS = Path(__file__).parent / "saved" / "adapters"


def assert_same_logits(first, second, inputs):
    torch.testing.assert_close(real_logits(first, inputs), real_logits(second, inputs), rtol=0, atol=2e-5)


@pytest.fixture
def hub(tmp_path):
    """The folder that a mock of the hub's client commits to."""

    def receive(*_, operations, **options):
        for operation in operations:
            (path := tmp_path / "hub" / operation.path_in_repo).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(operation.path_or_fileobj, path)

    with (
        mock.patch.object(HfApi, "create_repo", return_value=mock.Mock(repo_id="someone/tiny")),
        mock.patch.object(HfApi, "create_commit", side_effect=receive),
        mock.patch.object(ModelCard, "load", return_value=ModelCard("---\ntags: []\n---\nA tiny model.")),
    ):
        yield tmp_path / "hub"


@pytest.mark.parametrize("while_saving", [False, True])
def test_every_adapter_reaches_the_hub(while_saving, hub, tmp_path):
    base, inputs = families.base(), batch()
    model = stirred(pk.adapt(pk.adapt(copy.deepcopy(base), pk.LoRA(2), name="first"), pk.Houlsby(4)))
    (tmp_path / "notes.txt").write_text("the user's")
    if while_saving:
        model.save_pretrained(tmp_path, push_to_hub=True, repo_id="someone/tiny", private=True)
    else:
        model.push_to_hub("someone/tiny", private=True)
    assert HfApi.create_repo.call_args.kwargs["private"] and not (hub / "notes.txt").exists()
    assert_same_logits(pk.load(copy.deepcopy(base), hub), model, inputs)
    assert_same_logits(pk.load(base, hub / "first"), pk.set_adapter(model, "first"), inputs)


def test_save_pretrained_takes_transformers_arguments_and_ignores_none(tmp_path):
    base = families.base()
    model, found = (
        stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(2))),
        inspect.signature(base.save_pretrained).parameters,
    )
    defaults = {name: one.default for name, one in found.items() if one.default is not one.empty}
    model.save_pretrained(tmp_path / "by name", **defaults)
    model.save_pretrained(tmp_path / "by place", *defaults.values())
    with pytest.warns(UserWarning, match="larger than max_shard_size='1KB'"):
        model.save_pretrained(tmp_path / "large", max_shard_size="1KB")
    for folder in tmp_path.iterdir():
        assert_same_logits(pk.load(copy.deepcopy(base), folder), model, batch())
    for name, value in {"variant": "fp16", "distributed_checkpoint": True, "repo_id": "a/b", "colour": 1}.items():
        with pytest.raises((ValueError, TypeError), match=name):
            model.save_pretrained(tmp_path / "refused", **{name: value})
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("method", [pk.LoRA(2), pk.Houlsby(4)])
def test_a_config_beside_the_adapter_does_not_stop_the_next_save(method, tmp_path):
    base = families.base()
    model = pk.adapt(pk.adapt(copy.deepcopy(base), pk.LoRA(2), name="other"), method)
    for save in (pk.save, pk.save, lambda m, f: m.save_pretrained(f), lambda m, f: m.save_pretrained(f), pk.save):
        save(stirred(model), tmp_path)
        model.config.save_pretrained(tmp_path)
    assert_same_logits(pk.load(base, tmp_path), model, batch())


@pytest.mark.parametrize(
    ("family", "method", "expected"),
    [
        ("llama", pk.LoRA(2), ["q_proj", "v_proj"]),
        ("llama", pk.LoRA(2, site="all"), [f"{name}_proj" for name in ("down", "gate", "k", "o", "q", "up", "v")]),
        ("llama", pk.LoRA(2, targets="o_proj", layers=1), ["layers.1.self_attn.o_proj"]),
        ("gpt2", pk.LoRA(2, site="ffn"), ["c_fc", "mlp.c_proj"]),
    ],
)
def test_targets_have_the_shortest_names_that_select_them(family, method, expected, tmp_path):
    base = families.base(family)
    pk.save(model := stirred(pk.adapt(copy.deepcopy(base), method)), tmp_path)
    assert sorted(json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]) == expected
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    assert set(theirs.targeted_module_names) == {path for path, m in model.named_modules() if hasattr(m, "lora")}
    assert_same_logits(theirs, model, batch(family))


@pytest.mark.parametrize(
    ("family", "targets", "dora"),
    [("bert", ["query", "classifier", "pooler.dense"], False), ("roberta", ["query", "out_proj"], True),
     ("distilbert", ["q_lin", "pre_classifier"], False), ("vit", ["classifier"], False)],
)  # fmt: skip
def test_peft_reads_a_lora_on_a_head_or_gets_no_file(family, targets, dora, tmp_path):
    base, inputs = families.base(family, num_labels=7), batch(family)
    pk.save(model := stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(2, targets=targets, dora=dora))), tmp_path)
    assert torch.equal(real_logits(pk.load(copy.deepcopy(base), tmp_path), inputs), real_logits(model, inputs))
    assert (tmp_path / "adapter_config.json").exists() == (len(targets) > 1)
    if len(targets) > 1:
        assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), model, inputs)


def states(model, inputs):
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    return real(model.eval()(**inputs, output_hidden_states=True).hidden_states[-1], inputs)


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
@pytest.mark.parametrize("saver", ["ours", "config", "peft"])
def test_an_adapter_moves_between_a_classifier_and_its_bare_base(family, saver, tmp_path):
    def fresh(auto):
        return auto.from_pretrained(tmp_path / "base")

    def trained(auto):
        config = peft.LoraConfig(task_type=None if auto is hf.AutoModel else "SEQ_CLS", target_modules="all-linear")
        methods = [config] if saver == "config" else [pk.MAM(3, 4, 2.0, 8), pk.Prompt(2), pk.BitFit(), pk.LoRA(2)]
        model = peft.get_peft_model(fresh(auto), config) if saver == "peft" else pk.adapt(fresh(auto), *methods)
        stirred(model).save_pretrained(tmp_path / auto.__name__)
        return states(model, inputs), tmp_path / auto.__name__

    families.base(family).save_pretrained(tmp_path / "base")
    inputs = batch(family)
    expected, folder = trained(hf.AutoModelForSequenceClassification)
    with pytest.warns(UserWarning, match="Model has no head for the adapter's (classifier|score).*head=False"):
        torch.testing.assert_close(states(pk.load(fresh(hf.AutoModel), folder), inputs), expected)
    with warnings.catch_warnings(action="error", category=UserWarning):
        torch.testing.assert_close(states(pk.load(fresh(hf.AutoModel), folder, head=False), inputs), expected)
    tagger = pk.load(fresh(hf.AutoModelForTokenClassification), folder, head=False)
    torch.testing.assert_close(states(tagger, inputs), expected)
    expected, folder = trained(hf.AutoModel)
    torch.testing.assert_close(states(pk.load(fresh(hf.AutoModelForSequenceClassification), folder), inputs), expected)


def test_another_head_is_named_with_the_way_out(tmp_path):
    families.base("roberta").save_pretrained(tmp_path / "base")
    pk.save(pk.adapt(hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base"), pk.LoRA(2)), tmp_path)
    model = hf.AutoModelForMaskedLM.from_pretrained(tmp_path / "base")
    before = snapshot(model)
    with pytest.raises(pk.CheckpointError, match=r"has classifier.*RobertaForMaskedLM does not; pass head=False"):
        pk.load(model, tmp_path)
    assert snapshot(model) == before


@pytest.mark.parametrize("holder", ["text_task_adapters", "text_lang_adapters"])
def test_adapterhubs_first_files(holder, tmp_path):
    def load(folder):
        return pk.load(hf.AutoModelForSequenceClassification.from_pretrained(ADAPTERS / "bert"), folder).eval()

    folder, ids = shutil.copytree(ADAPTERS / "bert-pfeiffer", tmp_path / "early"), torch.tensor([[5, 6, 7]])
    about, weights = json.loads((folder / "adapter_config.json").read_text()), folder / "pytorch_adapter.bin"
    kept = ("mh_adapter", "output_adapter", "non_linearity", "original_ln_before", "reduction_factor")
    about["config"] = {name: about["config"][name] for name in kept} | {"leave_out": None, "invertible_adapter": None}
    (folder / "adapter_config.json").write_text(json.dumps(about))
    torch.save({key.replace(".adapters.", f".layer_{holder}."): t for key, t in torch.load(weights).items()}, weights)
    assert torch.equal(load(folder)(ids).logits, load(ADAPTERS / "bert-pfeiffer")(ids).logits)
    about["config"]["invertible_adapter"] = {"block_type": "nice"}
    (folder / "adapter_config.json").write_text(json.dumps(about))
    with pytest.raises(pk.CheckpointError, match=r"invertible_adapter=.*which no method here has"):
        load(folder)


@pytest.mark.parametrize(("preset", "hosts"), [("pfeiffer", ["output"]), ("houlsby", ["output", "attention.output"])])
def test_a_configuration_that_adapterhub_only_names(preset, hosts, tmp_path):
    shapes = {"down.0.weight": (2, 32), "down.0.bias": (2,), "up.weight": (32, 2), "up.bias": (32,)}
    paths = [f"bert.encoder.layer.{layer}.{host}.adapters.task" for layer in range(2) for host in hosts]
    tensors = {f"{path}.adapter_{name}": torch.randn(shape) for path in paths for name, shape in shapes.items()}
    torch.save(tensors, tmp_path / "pytorch_adapter.bin")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"config": preset, "name": "task"}))
    methods = pk.load(families.base("bert"), tmp_path).adapter_record.methods
    expected = ("relu", True) if preset == "pfeiffer" else ("silu", False)
    assert [(method.activation, method.after_norm) for method in methods] == [expected] * len(hosts)
