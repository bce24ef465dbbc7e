"""NoisyTune, and the checkpoints that record it."""

import copy
import json

import pytest
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, batch, stirred
from harness.state import snapshot, trainable
from torch.utils._python_dispatch import TorchDispatchMode

import peft_kernels as pk
from peft_kernels.prepare import noise as noise_module
from peft_kernels.prepare.noise import Noise


def change(model, **options):
    noisy = pk.noisytune(copy.deepcopy(model), **options)
    return {key: tensor - model.state_dict()[key] for key, tensor in noisy.state_dict().items()}


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def two_layers():
    model = torch.nn.Sequential(torch.nn.Linear(300, 400), torch.nn.Linear(400, 1))
    model[0].weight.data *= 30
    return model


def test_the_noise_is_uniform_and_follows_each_tensors_spread():
    model, state = two_layers(), torch.get_rng_state()
    found = change(model, strength=0.2)
    unit = found["0.weight"] / (0.2 * model[0].weight.detach().std())
    assert unit.abs().max() == pytest.approx(0.5, abs=1e-3) and abs(unit.mean()) < 3e-3
    assert torch.histc(unit, 10, -0.5, 0.5).tolist() == pytest.approx([12000] * 10, rel=0.04)
    assert (found["1.weight"].abs().max() / model[1].weight.std()).item() == pytest.approx(0.1, rel=0.02)
    assert not found["1.bias"].any() and torch.equal(state, torch.get_rng_state())


def test_gaussian_and_global_noise():
    model = two_layers()
    unit = change(model, strength=0.2, distribution="gaussian")["0.weight"] / (0.2 * model[0].weight.std()) * 12**0.5
    assert (unit.std().item(), (unit**4).mean().item()) == pytest.approx((1, 3), rel=0.03)
    overall = torch.cat([p.flatten() for p in model.parameters() if p.numel() > 1]).std().item()
    assert change(model, strength=0.2, scale="global")["1.weight"].abs().max().item() == pytest.approx(
        0.1 * overall, rel=0.02
    )


def test_the_values_never_change():
    noise = Noise(1.0, 0, "uniform", "tensor", None, None, {"w": 1.0})
    assert noise.values("w", 0, 3).tolist() == [0.19426673650741577, 0.4330219626426697, 0.3244120478630066]
    assert torch.equal(noise.values("w", 13, 20), noise.values("w", 0, 40)[13:33])


def test_it_depends_on_the_seed_and_the_name_alone(monkeypatch):
    model = families.base("bert")
    found = change(model)
    key, other = "bert.encoder.layer.0.output.dense.weight", "bert.encoder.layer.1.output.dense.weight"
    assert not torch.equal(found[key], change(model, seed=1)[key])
    assert torch.corrcoef(torch.stack([found[key].flatten(), found[other].flatten()]))[0, 1].abs() < 0.1
    assert torch.equal(found[key], change(model.bert)[key.removeprefix("bert.")])
    monkeypatch.setattr(noise_module, "_CHUNK", 7)
    weight = model.get_parameter(key)
    weight.data = weight.data.T.contiguous().T
    assert torch.equal(found[key], change(model, include="layer.0.output")[key])


def test_no_temporary_is_as_large_as_a_tensor():
    class Largest(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.most = max(self.most, result.numel())
            return result

    model = torch.nn.Linear(2000, 2000)
    address = model.weight.data_ptr()
    with Largest() as seen:
        pk.noisytune(model)
    assert 0 < seen.most < 300_000 and model.weight.data_ptr() == address


def test_patterns_and_tied_weights():
    model = families.base("gpt2")
    found = change(model, include=["*.mlp.*.weight", "lm_head"], exclude="h.0.")
    tied = {"lm_head.weight", "transformer.wte.weight"}
    assert {k for k, t in found.items() if t.any()} == tied | {
        f"transformer.h.1.mlp.{n}.weight" for n in ("c_fc", "c_proj")
    }
    assert found["lm_head.weight"].abs().max() <= 0.07501 * model.lm_head.weight.std()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_noised_in_float32(dtype):
    model = two_layers().to(dtype)
    assert_same_weights(pk.noisytune(copy.deepcopy(model).float()).to(dtype), pk.noisytune(model))


def test_adapters_get_none_and_their_base_gets_the_same():
    base = families.base("llama")
    noisy = pk.noisytune(copy.deepcopy(base)).state_dict()
    for model in stirred(pk.adapt(copy.deepcopy(base), pk.MAM(3, 4, 2.0, 8))), pk.fuse(families.with_lora(model=base)):
        before = copy.deepcopy(trainable(model))
        torch.testing.assert_close(trainable(pk.noisytune(model)), before, rtol=0, atol=0)
        state = {
            k.removeprefix("base_model.model.").replace(".base_layer", ""): t for k, t in model.state_dict().items()
        }
        assert all(torch.equal(state[key], tensor) for key, tensor in noisy.items())


def quantised():
    import bitsandbytes as bnb

    return torch.nn.Sequential(torch.nn.Linear(8, 8), bnb.nn.Linear4bit(64, 64).to("cpu"))


def infinite():
    model = two_layers()
    model[1].weight.data[0, 0] = torch.inf
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (quantised, {}, "1.weight is quantised"),
        (infinite, {}, "1.weight holds a value that is not finite"),
        (two_layers, {"include": "dense"}, "'dense', which matches no"),
        (two_layers, {"exclude": "*"}, "no pretrained tensor that is included"),
        (two_layers, {"strength": -1}, "must not be negative"),
        (two_layers, {"distribution": "normal"}, "use one of 'uniform', 'gaussian'"),
    ],
)
def test_a_refusal_changes_nothing(make, options, message):
    model = make()
    before = model[0].weight.clone()
    with pytest.raises(ValueError, match=message):
        pk.noisytune(model, **options)
    assert torch.equal(model[0].weight, before)


@pytest.mark.sample(5)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("first", [True, False])
def test_an_adapter_brings_its_noise_to_a_clean_base_once(family, first, tmp_path):
    base, inputs = families.base(family), batch(family)
    model = copy.deepcopy(base)
    model = (
        pk.adapt(pk.noisytune(model, seed=3), pk.LoRA(2))
        if first
        else pk.noisytune(pk.adapt(model, pk.LoRA(2)), seed=3)
    )
    pk.save(stirred(model), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "peft_kernels.json"]
    noisy, unrecorded = pk.noisytune(copy.deepcopy(base), seed=3), copy.deepcopy(base)
    unrecorded.load_state_dict(noisy.state_dict())
    for other in base, noisy, unrecorded:
        pk.noisytune(pk.load(other, tmp_path), seed=3)
        assert torch.equal(other.eval()(**inputs).logits, model.eval()(**inputs).logits)


@pytest.mark.parametrize("options", [{"strength": 0.002}, {"include": "position_embeddings"}])
def test_noise_that_is_faint_or_rare_is_added_once_too(options, tmp_path):
    base = families.base("roberta")
    pk.noisytune(noisy := copy.deepcopy(base), **options).save_pretrained(tmp_path / "base")
    pk.save(pk.adapt(noisy, pk.BitFit()), tmp_path / "adapter")
    for other in base, hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base"):
        assert_same_weights(pk.load(other, tmp_path / "adapter"), noisy)


@pytest.mark.exhaustive
def test_a_resumed_trainer_ends_where_an_unbroken_one_does(tmp_path):
    base, inputs = families.base("roberta"), batch("roberta")
    rows = [{name: tensor[i] for name, tensor in inputs.items()} for i in range(3)]

    def train(model, checkpoint=None):
        arguments = hf.TrainingArguments(tmp_path, max_steps=4, save_steps=2, use_cpu=True, disable_tqdm=True)
        hf.Trainer(pk.noisytune(model), arguments, train_dataset=rows).train(checkpoint)
        return model

    unbroken, checkpoint = train(pk.adapt(copy.deepcopy(base), pk.LoRA(2))), str(tmp_path / "checkpoint-2")
    assert_same_weights(train(pk.load(base, checkpoint), checkpoint), unbroken)


def test_removing_the_adapter_leaves_the_noisy_base():
    base = families.base("bert")
    model = pk.remove_adapter(pk.noisytune(pk.adapt(copy.deepcopy(base), pk.LoRA(2))), "default")
    assert_same_weights(model.bert, pk.noisytune(base).bert)


def test_a_load_that_cannot_add_the_noise_changes_nothing(tmp_path):
    base = families.base("roberta")
    pk.save(pk.adapt(pk.noisytune(copy.deepcopy(base)), pk.LoRA(2)), tmp_path)
    for model, message in (
        (pk.noisytune(copy.deepcopy(base), seed=1), "wrong base"),
        (pk.adapt(copy.deepcopy(base), pk.BitFit(), name="other"), "would change the other adapters"),
    ):
        before = copy.deepcopy(model)
        with pytest.raises(pk.CheckpointError, match=message):
            pk.load(model, tmp_path)
        assert snapshot(model) == snapshot(before)
        assert_same_weights(model, before)
    config = json.loads((path := tmp_path / "peft_kernels.json").read_text())
    path.write_text(json.dumps(config | {"noise": [{"seed": 0}]}))
    with pytest.raises(pk.CheckpointError, match="its noise or its vocabulary is not valid"):
        pk.load(base, tmp_path)


def test_the_order_of_patterns_does_not_make_another_call():
    once = pk.noisytune(families.base("bert"), exclude=["bias", "classifier"])
    assert_same_weights(pk.noisytune(copy.deepcopy(once), exclude=["classifier", "bias"]), once)


def test_noise_that_an_adapter_never_had_is_a_wrong_base(tmp_path):
    base = families.base("bert")
    pk.save(pk.adapt(copy.deepcopy(base), pk.LoRA(2)), tmp_path)
    with pytest.raises(pk.CheckpointError, match="without this model's noise"):
        pk.load(pk.noisytune(base, include="position_embeddings"), tmp_path)
