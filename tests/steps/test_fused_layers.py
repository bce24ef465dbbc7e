"""Whole layers as two autograd nodes: their results, when they run, and that they notice every change between steps."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext
from functools import partial
from types import MethodType

import pytest
import torch
from harness.families import (
    assert_alike,
    base,
    batch,
    lora_config,
    results,
    stirred,
    trainable,
    twins,
    with_lora,
)
from transformers.models.llama import modeling_llama

import peft_kernels as pk
from peft_kernels.backends import rng, trust
from peft_kernels.check.block import Block
from peft_kernels.check.compare import compare
from peft_kernels.models.fused_layer import layer as fused_layer
from peft_kernels.models.fused_layer import planning
from peft_kernels.ops import recipes
from peft_kernels.ops.blocks import before_attention, node, whole_layer

pytestmark = pytest.mark.oldest
ONCE = pytest.mark.on("cpu", "gpu")
FUSED = ["bert", "roberta", "xlm-roberta", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"]
HALF = torch.bfloat16


def nodes(loss):
    found, waiting = set(), [loss.grad_fn]
    while waiting:
        if (one := waiting.pop()) is not None and one not in found:
            found.add(one)
            waiting += [other for other, _ in one.next_functions]
    return [type(one).__name__ for one in found if type(one).__name__ != "AccumulateGrad"]


def fused_count(model, inputs):
    return sum(name.startswith(("AfterAttention", "WholeLayer")) for name in nodes(model(**inputs).loss))


def layers(model):
    return [module for module in model.modules() if isinstance(module, fused_layer.FusedLayer)]


def with_norms_stirred(model):
    for name, parameter in model.named_parameters():
        if "norm" in name.lower() or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@ONCE
@pytest.mark.parametrize("lengths", [(9, 4, 6), (7, 7)])
@pytest.mark.parametrize("family", FUSED)
def test_a_fused_layer_gives_pefts_loss_and_gradients(target, family, lengths):
    plain, fused = twins(with_lora(family, with_norms_stirred(base(family))), target)
    for _ in range(2):  # from the second step on, the last residual add joins the next layer's norm
        inputs = batch(family, target.device, lengths)
        assert_alike(results(fused, inputs), results(plain, inputs))
    assert fused_count(fused, inputs) == 2
    assert type(layers(fused)[0]).__name__ in plain.get_base_model()._no_split_modules


@ONCE
@pytest.mark.parametrize("targets", [["k_proj"], ["q_proj", "v_proj"], ["o_proj"], ["up_proj"], ["down_proj"]])
@pytest.mark.parametrize("frozen", ["lora_A", "lora_B", "nothing"])
def test_any_choice_of_matrices(target, targets, frozen):
    model = with_lora("qwen3", base("qwen3", attention_bias=True), target_modules=targets)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= frozen not in name
    plain, fused = twins(model, target)
    assert_alike(results(fused, inputs := batch("qwen3", target.device)), results(plain, inputs))
    assert fused_count(fused, inputs) == 2


@ONCE
def test_a_further_layer_is_one_node(target):
    def count(depth):
        model = pk.fuse(with_lora("llama", base(num_hidden_layers=depth, use_cache=False)).to(target.device))
        return len(nodes(model(**batch("llama", target.device, (7, 7))).loss))

    assert count(3) - count(2) == 1


@ONCE
def test_the_residual_add_joins_the_next_layers_norm(target, monkeypatch):
    _, fused = twins(with_lora("llama", base(num_hidden_layers=3)), target)
    given, inputs, before = [], batch("llama", target.device), before_attention.forward
    monkeypatch.setattr(before_attention, "forward", lambda *args: given.append(args[5]) or before(*args))
    first, second = results(fused, inputs), results(fused, inputs)
    assert [normed is not None for normed in given] == [False, False, False, False, True, True]
    assert_alike(second, first, share=1e-6)


@pytest.mark.on("cpu", "gpu", "interpreter")
@pytest.mark.sample(8, interpreter=1)
@pytest.mark.parametrize("lengths", [(9, 4, 6), (7, 7)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["bert", "qwen3", "gemma2"])
@pytest.mark.parametrize(
    "methods",
    [(pk.LoRA(4, dropout=0.1, site="all"),), (pk.MAM(3, 4, 2.0, None, dropout=0.1),)],
    ids=["LoRA", "MAM"],
)
def test_one_node_gives_the_same_bits_as_three(target, monkeypatch, family, methods, autocast, lengths):
    options = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.1} if family == "bert" else {}
    options |= {"layer_types": ["sliding_attention", "full_attention"] * 2} if family == "gemma2" else {}
    model = stirred(pk.adapt(base(family, num_hidden_layers=4, use_cache=False, **options), *methods)).to(target.device)
    inputs, found = batch(family, target.device, lengths), []
    with torch.autocast(target.device.type, HALF, enabled=autocast):
        assert "WholeLayerNodeBackward" in nodes(model.train()(**inputs).loss)
        for _ in range(2):
            torch.manual_seed(1)
            found.append(results(model, inputs))
            monkeypatch.setattr(whole_layer, "takes", lambda *args: False)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def blocks_of(model, monkeypatch, autocast=False):
    """The problems with which a GPU checks this model's blocks at their first use."""
    found = {}

    def note(kernel, backend, device, dtype, named, instead, variant):
        if kernel == Block.op:
            found[Block("", **dict(variant))] = dtype
        return True

    with monkeypatch.context() as patch:
        patch.setattr(trust, "CHECKED_DEVICES", ("cpu", "cuda"))
        patch.setattr(planning.choice, "is_trusted", lambda *args: len(args) < 7 or note(*args))
        layer, x = layers(model)[0], model.get_input_embeddings().weight
        with torch.autocast(x.device.type, HALF, enabled=autocast):
            assert not isinstance(reason := fused_layer.planned(layer, x.device, x.dtype, 9, "default"), str), reason
    assert len(found) == 2
    return found


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.sample(6, interpreter=3)
@pytest.mark.parametrize("precision", ["float32", "float32 adapters", "bfloat16", "autocast"])
@pytest.mark.parametrize("family", ["bert", "llama", "qwen3", "gemma3_text"])
@pytest.mark.parametrize(
    "methods",
    [(pk.LoRA(4, dropout=0.1, site="all"),), (pk.LoRA(8), pk.ParallelAdapter(5, 2.0, dropout=0.2))],
    ids=["LoRA", "both"],
)
def test_the_blocks_keep_the_tolerance_rule(target, monkeypatch, family, precision, methods):
    model = base(family, **{"hidden_dropout_prob": 0.1} if family == "bert" else {}).to(target.device)
    model = pk.adapt(model if precision in ("float32", "autocast") else model.to(HALF), *methods).train()
    model = model.to(HALF) if precision == "bfloat16" else model
    for problem, dtype in blocks_of(model, monkeypatch, precision == "autocast").items():
        verdicts = compare(problem, target.backend, target.device, dtype)
        assert len(verdicts) >= 3 and [verdict for verdict in verdicts if not verdict.passed] == []


@ONCE
@pytest.mark.parametrize("family", ["bert", "llama", "gemma2"])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_with_dropout_it_agrees_with_its_modules_in_plain_pytorch(target, monkeypatch, family, reentrant):
    monkeypatch.setattr(rng, "draw_seeds", lambda device, count: map(rng.draw_seed, [device] * count))
    model = base(family, **{"hidden_dropout_prob": 0.2} if family == "bert" else {})
    methods = pk.LoRA(2, dropout=0.1, site="all"), pk.MAM(3, 4, 2.0, None, dropout=0.1)
    model, inputs, found = stirred(pk.adapt(model, *methods)).to(target.device), batch(family, target.device), []
    assert fused_count(model, inputs) == 2
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for backend in (target.backend, "reference"):
        with pk.use_backend(backend):
            torch.manual_seed(1)
            found.append(results(model, inputs))
    assert_alike(*found)


@pytest.mark.on("cpu", "gpu", "interpreter")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_a_replay_runs_as_its_forward_did_though_a_hook_came_or_went(target, reentrant, hooked_in):
    model = pk.fuse(with_lora("llama", base(num_hidden_layers=1), lora_dropout=0.1).to(target.device))
    inputs, found = batch("llama", target.device, (6, 6)), []
    for checkpoints in (False, True):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.zero_grad()
        hook = partial(layers(model)[0].mlp.register_forward_hook, lambda *args: None)
        with hook() if hooked_in == "forward" else nullcontext(), torch.autograd.graph.save_on_cpu():
            torch.manual_seed(1)
            loss = model(**inputs).loss
        with hook() if hooked_in == "backward" else nullcontext():
            loss.backward()
        found.append({name: parameter.grad for name, parameter in trainable(model).items()})
    assert_alike(*found)


@ONCE
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_a_checkpointed_layer_keeps_its_input_and_nothing_that_it_was_made_of(target):
    model, kept = pk.fuse(with_lora("bert", base("bert", num_hidden_layers=3)).to(target.device)), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with pytest.MonkeyPatch.context() as patch:
        attach = recipes.attach
        patch.setattr(recipes, "attach", lambda out, *rest, **more: kept.append(out) or attach(out, *rest, **more))
        model(**batch("bert", target.device))
    assert ["recipe" in vars(out) for out in kept[-3:-1]] == [False, False]


def test_a_gpu_draws_a_layers_seeds_at_once_and_they_differ():
    seeds = [seed for block in node.seeds("triton", torch.device("cpu"), 1, 3) for seed in block]
    assert len({int(seed) for seed in seeds}) == 4 and len({seed.untyped_storage().data_ptr() for seed in seeds}) == 1
    assert all(seed.shape == (1,) and seed.data_ptr() % 16 == 0 for seed in seeds)


def second(model):
    return model.get_base_model().model.layers[1]


def with_another_adapter(model):
    torch.manual_seed(2)
    model.add_adapter("other", lora_config(r=2, init_lora_weights=False, target_modules=["v_proj", "up_proj"]))
    model.set_adapter("other")


def with_other_values(model):
    weight = second(model).mlp.up_proj.base_layer.weight
    weight.data = weight.data.flip(0)


def with_a_transposed_weight(model):
    weight = second(model).self_attn.o_proj.base_layer.weight
    weight.data = weight.data.T.contiguous().T


def with_a_bias(model):
    linear = second(model).mlp.down_proj.base_layer
    linear.bias = torch.nn.Parameter(linear.weight[:, 0].clone(), requires_grad=False)


CHANGES = {  # and how many of the two layers are still fused
    "a hook": (lambda m: second(m).mlp.act_fn.register_forward_hook(lambda _, x, y: 2 * y), 1),
    "a hook on lora_A": (lambda m: second(m).mlp.up_proj.lora_A.default.register_forward_hook(lambda _, x, y: -y), 1),
    "a backward hook": (lambda m: second(m).mlp.register_full_backward_hook(lambda _, x, y: (3 * x[0],)), 1),
    "a hook on the layer": (lambda m: second(m).register_forward_hook(lambda _, x, y: 2 * y.tanh()), 2),
    "a forward": (lambda m: setattr(second(m).mlp, "forward", torch.sin), 1),
    "another activation": (lambda m: setattr(second(m).mlp, "act_fn", torch.nn.ReLU()), 2),
    "an unknown activation": (lambda m: setattr(second(m).mlp, "act_fn", torch.nn.Softsign()), 1),
    "another adapter": (with_another_adapter, 2),
    "a scaling": (lambda m: second(m).self_attn.v_proj.scale_layer(3.0), 2),
    "the attention's scale": (lambda m: setattr(second(m).self_attn, "scaling", 0.9), 2),
    "an eps": (lambda m: setattr(second(m).input_layernorm, "variance_epsilon", 0.5), 2),
    "merging": (lambda m: second(m).mlp.gate_proj.merge(), 2),
    "disabling": (lambda m: second(m).mlp.gate_proj.enable_adapters(False), 2),
    "a norm that trains": (lambda m: second(m).input_layernorm.requires_grad_(), 1),
    "other values": (with_other_values, 2),
    "a transposed weight": (with_a_transposed_weight, 1),
    "a bias": (with_a_bias, 2),
    "layers in another order": (lambda m: (own := m.get_base_model().model.layers).insert(0, own.pop(1)), 2),
}


@ONCE
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_noticed(target, change):
    plain, fused = twins(with_lora("llama", with_norms_stirred(base(use_cache=False))), target)
    inputs = batch("llama", target.device)
    assert [fused_count(fused, inputs) for _ in range(2)] == [2, 2]
    for model in (plain, fused):
        CHANGES[change][0](model)
    assert_alike(results(fused, inputs), results(plain, inputs))
    assert fused_count(fused, inputs) == CHANGES[change][1]


@ONCE
def test_a_change_of_dtype_is_noticed(target):
    plain, fused = twins(with_lora("llama"), target)
    inputs = batch("llama", target.device)
    for dtype, share in ((torch.float32, 5e-5), (torch.float16, 2e-2), (torch.float32, 5e-5)):
        assert_alike(results(fused.to(dtype), inputs), results(plain.to(dtype), inputs), share)
        assert fused_count(fused, inputs) == 2


@ONCE
def test_a_method_that_is_replaced_on_one_layer_runs(target):
    plain, fused = twins(with_lora("bert"), target)
    inputs = batch("bert", target.device)
    assert fused_count(fused, inputs) == 2
    for model in (plain, fused):
        layer = model.get_base_model().bert.encoder.layer[0]
        layer.feed_forward_chunk = MethodType(lambda self, x: self.output(2 * self.intermediate(x), x), layer)
    assert_alike(results(fused, inputs), results(plain, inputs))
    assert fused_count(fused, inputs) == 1


def rotated_back(q, k, cos, sin, own=modeling_llama.apply_rotary_pos_emb):
    return own(q, k, cos, -sin)


@ONCE
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (modeling_llama, "apply_rotary_pos_emb", rotated_back),
        (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
        (modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x) + self.gate_proj(x))),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x.tanh()),
    ],
    ids=["RoPE", "its helper", "an MLP", "a norm"],
)
def test_a_patch_of_transformers_between_steps_is_noticed(target, monkeypatch, owner, name, value):
    plain, fused = twins(with_lora("llama"), target)
    inputs = batch("llama", target.device)
    assert fused_count(fused, inputs) == 2
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        assert_alike(results(fused, inputs), results(plain, inputs))
        assert fused_count(fused, inputs) == 0
    assert fused_count(fused, inputs) == 2


@ONCE
@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}, 1),
        ("granite", {"residual_multiplier": 0.5}, 0),
        ("helium", {"head_dim": 8}, 0),  # its RoPE pairs neighbours
        ("seed_oss", {"residual_dropout": 0.1}, 0),
        ("seed_oss", {"residual_dropout": 0.0}, 2),
    ],
)
def test_the_probe_tells_a_layer_that_only_looks_like_llamas(target, monkeypatch, kind, options, count):
    monkeypatch.setitem(pk.models.spec.families.FAMILIES, kind, pk.models.spec.families.FAMILIES["llama"])
    model = base(kind, like="llama", attention_dropout=0.0, **options)
    plain, fused = twins(with_lora("llama", model), target)
    inputs = batch("llama", target.device)
    assert fused_count(fused, inputs) == count
    assert_alike(results(fused.eval(), inputs), results(plain.eval(), inputs))


@ONCE
def test_a_step_plans_nothing_again(target, monkeypatch):
    _, fused = twins(with_lora("llama"), target)
    inputs = batch("llama", target.device)

    def steps():
        for mode in (True, False):
            fused.train(mode)(**inputs)
            with fused.disable_adapter():
                fused(**inputs)

    steps()
    monkeypatch.setattr(fused_layer, "plan_layer", None)
    monkeypatch.setattr(pk.models.patch.snapshot, "Snapshot", None)
    steps()
    assert fused_count(fused, inputs) == 2


@ONCE
def test_a_second_derivative_is_refused(target):
    _, fused = twins(with_lora("llama"), target)
    parameter = second(fused).mlp.down_proj.lora_B.default.weight
    linear = fused(**batch("llama", target.device, (7, 7))).logits.sum()  # whose own gradient has no history
    [gradient] = torch.autograd.grad(linear, parameter, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


@ONCE
def test_backward_twice_and_a_weight_changed_in_between(target):
    _, fused = twins(with_lora("bert"), target)
    loss, leaves = fused(**batch("bert", target.device)).loss, [p for p in fused.parameters() if p.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)), rtol=0, atol=0
    )
    with torch.no_grad():
        layers(fused)[0].output.dense.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@ONCE
def test_plans_keep_no_model_alive_and_are_not_copied(target):
    model, inputs = stirred(pk.adapt(base().to(target.device), pk.LoRA(4, site="all"))), batch("llama", target.device)
    expected = results(model, inputs)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_alike(results(twin, inputs), expected)
        assert fused_count(twin, inputs) == 2
    weight = weakref.ref(model.model.layers[1].input_layernorm.weight)
    gc.disable()
    try:
        del model, expected
        assert weight() is None
    finally:
        gc.enable()


@ONCE
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_generation_runs_fused_layers(target, family, cache):
    plain, fused = twins(with_lora(family), target)
    inputs = {name: tensor for name, tensor in batch(family, target.device, left=True).items() if name != "labels"}
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    with pk.use_backend("auto"):
        ours, theirs = (model.eval().generate(**inputs, **options).logits for model in (fused, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert target.launched.count("rope_forward") == 2 * 4


@ONCE
def test_under_autocast_the_cache_gets_keys_in_the_models_own_dtype(target):
    with torch.no_grad(), torch.autocast(target.device.type, HALF):
        outputs = [model.eval()(**batch("llama", target.device, (7, 7))) for model in twins(with_lora(), target)]
    theirs, ours = (output.past_key_values.layers[1] for output in outputs)
    assert (ours.keys.dtype, ours.values.dtype) == (theirs.keys.dtype, theirs.values.dtype)


@ONCE
def test_explain_says_which_layers_are_fused_and_why_not(target):
    _, fused = twins(with_lora("llama"), target)
    fused(**batch("llama", target.device))
    assert "whole layers: 2 of 2 fused" in str(pk.explain(fused))
    second(fused).input_layernorm.requires_grad_()
    fused(**batch("llama", target.device))
    assert "1 of 2 fused in the last call; not the others: a weight of the base model trains" in str(pk.explain(fused))
