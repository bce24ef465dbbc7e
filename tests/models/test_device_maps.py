"""Models whose weights something else moves: accelerate's device maps and offloading, and ZeRO-3."""

import copy
import warnings

import accelerate
import pytest
import torch
from harness.families import assert_alike, base, batch, ran, real_logits, results, stirred, trainable, with_lora

import peft_kernels as pk
from peft_kernels.backends import choice

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
METHODS = {
    "LoRA": [pk.LoRA(2, site="all")],
    "MAM": [pk.MAM(3, 4, 2.0, None)],
    "others": [pk.Pfeiffer(4), pk.MultiHeadAdapter(2), pk.BitFit(), pk.Prompt(2)],
    "HyperGrid": [pk.HyperGrid(rows=4, cols=6, tasks=2, train_backbone=False)],
}
FAMILIES = ["llama", "bert", "t5", "gpt2"]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def device_map(model, first, second):
    """Each stack's last layer goes on the second device, and all else on the first."""

    def places(module, path):
        if path.endswith(("layers.1", "layer.1", "block.1", "h.1")):
            return {path: second}
        if not any(isinstance(inner, torch.nn.ModuleList) for inner in module.modules()) or path.endswith(".0"):
            return {path: first}
        own = {f"{path}.{name}".lstrip("."): first for name in (*module._parameters, *module._buffers)}
        found = (places(child, f"{path}.{name}".lstrip(".")) for name, child in module.named_children())
        return own | {name: device for some in found for name, device in some.items()}

    return places(model, "")


def dispatched(model, target, folder, second="disk"):
    first = 0 if target.name == "gpu" else "cpu"
    main = "cpu" if second == "cpu" else first  # the CPU then computes, and is no mere store
    return accelerate.dispatch_model(
        model, device_map(model, first, second), main, offload_dir=folder, force_hooks=True
    )


def inputs_for(family, method, target):
    tasks = {"task_ids": torch.tensor([0, 1, 0], device=target.device)} if method == "HyperGrid" else {}
    return batch(family, target.device) | tasks


def prepared(family, method):
    return pk.fuse(with_lora(family)) if method == "fuse" else stirred(pk.adapt(base(family), *METHODS[method]))


@pytest.mark.sample(6)
@pytest.mark.parametrize("method", ["fuse", *METHODS])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_an_offloaded_layer_gives_the_same_logits(target, tmp_path, family, method):
    model, inputs = prepared(family, method), inputs_for(family, method, target)
    expected = real_logits(copy.deepcopy(model).to(target.device), inputs)
    dispatched(model, target, tmp_path)
    for _ in range(2):
        torch.testing.assert_close(real_logits(model, inputs), expected, **CLOSE)
    assert any(parameter.is_meta for parameter in model.parameters())


@pytest.mark.sample(3)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_an_adapter_trains_on_an_offloaded_base(target, tmp_path, family, method):
    plain, inputs = base(family), inputs_for(family, method, target)
    whole = stirred(pk.adapt(copy.deepcopy(plain), *METHODS[method])).to(target.device)
    model = pk.adapt(dispatched(plain, target, tmp_path), *METHODS[method]).train()
    model.load_state_dict(trainable(whole), strict=False)
    assert_alike(results(model, inputs), results(whole, inputs))


@pytest.mark.parametrize("order", ["fuse first", "dispatch first", "dispatch before peft"])
def test_accelerates_hooks_leave_lora_fused_and_unfuse_undoes_it(target, tmp_path, order):
    inputs, device = batch(device=target.device), 0 if target.name == "gpu" else "cpu"
    model = dispatched(base(), target, tmp_path, device) if order == "dispatch before peft" else base()
    model = with_lora(model=model).to(target.device)
    expected = results(model, inputs)
    if order == "fuse first":
        pk.fuse(model)
    if order != "dispatch before peft":
        dispatched(model, target, tmp_path, device)
    assert_alike(results(model if order == "fuse first" else pk.fuse(model), inputs), expected)
    assert ran(target, "lora") == 8 and "positions ran packed" in pk.explain(model).last_call[0]
    target.launched.clear()
    assert_alike(results(pk.unfuse(model), inputs), expected)
    assert not target.launched
    pk.fuse(model)(**inputs)


def test_the_fused_loss_takes_an_offloaded_head_and_a_task_head_is_refused(target, tmp_path):
    model, inputs = pk.fuse(with_lora(), fused_loss=True).to(target.device), batch(device=target.device)
    expected = results(model, inputs)
    accelerate.cpu_offload(model.get_base_model().lm_head, target.device)
    assert_alike(results(model, inputs), expected)
    accelerate.cpu_offload((classifier := base("bert")).classifier, target.device)
    with pytest.raises(ValueError, match="the task head is offloaded"):
        pk.adapt(classifier, pk.LoRA())


@torch.no_grad()
def test_a_mixed_batch_reads_offloaded_adapters(target, tmp_path):
    model, inputs = base(), batch(device=target.device) | {"adapter_names": ["a", "b", "__base__"]}
    for name in "ab":
        stirred(pk.adapt(model, pk.LoRA(2), pk.ParallelAdapter(4), name=name))
    expected = real_logits(copy.deepcopy(model).to(target.device), inputs)
    torch.testing.assert_close(real_logits(dispatched(model, target, tmp_path), inputs), expected, **CLOSE)


@pytest.mark.on("gpu")
@pytest.mark.parametrize("first", ["prepared", "dispatched"])
@pytest.mark.parametrize("method", ["fuse", *METHODS])
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_on_two_devices(target, tmp_path, family, method, first):
    """On two GPUs where there are two, and else on one and the CPU."""
    second, inputs = 1 if torch.cuda.device_count() > 1 else "cpu", inputs_for(family, method, target)
    plain = base(family)
    change = (lambda m: pk.fuse(with_lora(family, m))) if method == "fuse" else lambda m: pk.adapt(m, *METHODS[method])
    whole = stirred(change(copy.deepcopy(plain)))
    if first == "prepared":
        model = dispatched(copy.deepcopy(whole), target, tmp_path, second)
    else:
        model = change(dispatched(plain, target, tmp_path, second)).train()
        model.load_state_dict(whole.state_dict())
    with pk.use_backend("auto"):
        found, expected = results(model, inputs), results(whole.to(target.device), inputs)
    assert len({parameter.device for parameter in model.parameters()}) == 2
    assert_alike({name: None if t is None else t.to(target.device) for name, t in found.items()}, expected)


@pytest.mark.parametrize("method", ["fuse", "LoRA"])
def test_zero_3_is_named_once_and_the_gradients_are_right(target, method):
    """As DeepSpeed does it: a parameter is empty but during its own module's call, and again all through backward."""
    model, inputs = prepared("llama", method).to(target.device), batch(device=target.device)
    expected, values = results(model, inputs), {parameter: parameter.data for parameter in model.parameters()}

    def gather(module, *_):
        for parameter in module.parameters(recurse=module is model):
            parameter.data = values[parameter]

    def release(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data, parameter.ds_id = parameter.new_empty(0), id(parameter)

    for module in list(model.modules())[1:]:
        module.register_forward_pre_hook(gather), module.register_forward_hook(release), release(module)
    model.register_forward_hook(gather)
    choice.warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_alike(results(model, inputs), expected)
    assert [("ZeRO-3" in str(w.message)) for w in caught if w.category is pk.FallbackWarning] == [True]
    assert "ZeRO-3" in str(pk.explain(model))
