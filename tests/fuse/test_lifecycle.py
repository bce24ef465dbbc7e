"""Fusing, unfusing, copying and explaining."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from harness.families import assert_same_results, base, batch, ran, trainable, twins, with_lora, with_prefix
from harness.models import adapted
from harness.state import pickled

import peft_kernels as pk

pytestmark = pytest.mark.oldest
METHODS = [with_lora, with_prefix]


def structure(model):
    return [
        (
            path,
            type(m),
            sorted(vars(m)),
            len(m._forward_pre_hooks),
            len(m._forward_hooks),
            type(vars(m).get("_gradient_checkpointing_func")),
            getattr(vars(m).get("config"), "_attn_implementation", None),
        )
        for path, m in model.named_modules()
    ]


@pytest.mark.parametrize("family", ["llama", "t5", "roberta"])
@pytest.mark.parametrize("method", METHODS)
def test_fuse_keeps_the_parameters_and_unfuse_restores_the_rest(method, family):
    model, inputs = method(family), batch(family)
    logits = model(**inputs).logits
    model.gradient_checkpointing_enable()
    before, parameters = structure(model), list(model.parameters())
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)

    assert pk.fuse(model) is model
    once = structure(model)
    assert once != before
    assert structure(pk.fuse(model)) == once
    assert (list(model.state_dict()), inspect.signature(model.forward), type(model)) == (keys, signature, before[0][1])
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    model(**inputs).loss.backward()

    assert pk.unfuse(model) is model
    assert structure(model) == structure(pk.unfuse(model)) == before
    model.gradient_checkpointing_disable()
    assert torch.equal(model(**inputs).logits, logits)


def test_a_model_that_shares_the_configuration_is_untouched():
    first = base()
    second = type(first)(first.config)
    pk.fuse(first)
    assert (first.config._attn_implementation, second.config._attn_implementation) == ("peft_kernels_sdpa", "sdpa")
    assert first.model.config is first.config


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("method", METHODS)
def test_a_copy_is_fused_and_on_its_own(target, method, duplicate):
    model = method()
    model.get_input_embeddings()._forward_hooks.clear()  # peft's own hook cannot be pickled
    vars(model.get_base_model()).pop("_require_grads_hooks", None)
    plain, fused = twins(model, target)
    twin = duplicate(fused)
    for parameter in pk.unfuse(fused).parameters():
        parameter.detach().zero_()
    assert_same_results(twin, plain, batch(device=target.device))
    assert structure(pk.unfuse(twin)) == structure(plain)


@pytest.mark.on("cpu")
def test_to_after_fusing(target):
    plain, fused = twins(with_lora(), target)
    inputs = batch()
    with pk.use_backend("auto"):
        assert_same_results(fused.double(), plain.double(), batch(lengths=(9, 9)), share=0)
        assert not target.launched
        assert "peft: the kernels take float32, bfloat16 and float16, not torch.float64" in str(pk.explain(fused))
        assert_same_results(fused.float(), plain.float(), inputs)
        assert fused.bfloat16()(**inputs).logits.dtype == torch.bfloat16
        assert ran(target, "lora") == 16
        assert "peft: there are no kernels for the meta device" in str(pk.explain(fused.to("meta")))


@pytest.mark.on("cpu", "gpu")
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_replay_keeps_the_backend_of_its_pass(target, family):
    model = pk.fuse(with_lora(model=base(family, like="llama"))).to(target.device)
    model.gradient_checkpointing_enable()
    with pk.use_backend("reference"):
        loss = model(**batch(device=target.device)).loss
    loss.backward()
    assert not target.launched
    assert all(parameter.grad.any() for parameter in trainable(model).values())


@pytest.mark.on("cpu")
@pytest.mark.parametrize(("rows", "training", "fused"), [(3, False, False), (500, False, True), (3, True, True)])
def test_auto_leaves_small_steps_of_inference_to_peft_where_a_layer_is_not_fused_whole(target, rows, training, fused):
    model = pk.fuse(with_lora(model=base(attention_dropout=0.1), lora_dropout=0.1)).train(training)
    for layer in model.get_base_model().model.layers:
        layer.mlp.act_fn = torch.nn.Softsign()
    inputs = batch(lengths=(9,) * rows)
    with pk.use_backend("auto"), torch.no_grad():
        model(**inputs)
    assert (ran(target, "lora"), ran(target, "attention")) == ((8, 2) if fused else (0, 0))
    model(**inputs)


def test_a_backend_asked_for_by_name_does_not_fall_back():
    model = pk.fuse(with_lora()).double()
    with pk.use_backend("cpu"), pytest.raises(pk.BackendError, match="float64"):
        model(**batch())


def test_a_pass_that_fails_between_two_projections_keeps_nothing():
    model = pk.fuse(with_lora())
    attention, held = model.get_base_model().model.layers[0].self_attn, []

    def fail(module, args, out):
        held.append(weakref.ref(args[0]))
        raise MemoryError

    attention.q_proj.register_forward_hook(fail)
    with pytest.raises(MemoryError):
        model(**batch())
    gc.collect()
    assert held[0]() is None


def test_fuse_and_unfuse_leave_an_adapted_model_as_it_is():
    model, inputs = adapted(), batch("roberta")
    logits, report = model(**inputs).logits, pk.explain(model)
    for change in (pk.fuse, pk.unfuse):
        assert torch.equal(change(model)(**inputs).logits, logits)
        assert pk.explain(model) == report


def test_fusing_the_inner_model_afterwards_keeps_the_prefix():
    model = pk.fuse(with_prefix())
    before = structure(model)
    pk.fuse(model.get_base_model())
    assert structure(model) == before
    pk.unfuse(model.get_base_model())
    assert pk.explain(model).layers[-1].method == "prefix tuning"


def test_a_data_parallel_replica_makes_its_own_prefix():
    replica = pk.fuse(with_prefix())._replicate_for_data_parallel()
    replica.prompt_encoder = copy.deepcopy(replica.prompt_encoder).to("meta")
    assert replica.get_prompt(2).layers[0].keys.is_meta


def test_explain():
    model = with_lora("bert", target_modules=["query"])
    assert {layer.reason for layer in pk.explain(model).layers} == {"not fused; call pk.fuse(model)"}
    report = pk.explain(pk.fuse(model))
    path = "base_model.model.bert.encoder.layer.1.attention.self"
    assert [(layer.path, layer.method, layer.backend, layer.reason) for layer in report.layers[2:]] == [
        (path, "attention", "cpu", None),
        (f"{path}.query", "LoRA r=4", "cpu", None),
    ]
    assert (report.trainable, report.total) == model.get_nb_trainable_parameters()
    assert (report.name, report.adapter, report.head) == ("default", 2 * 2 * 4 * 32, 3 * 33)
    methods = [layer.method for layer in pk.explain(pk.fuse(with_prefix("bart"))).layers]
    assert methods == ["attention"] * 2 + ["prefix l=4", "attention"] * 2


def test_nothing_to_fuse_is_said():
    with pytest.raises(TypeError, match="not str"):
        pk.fuse("gpt2")
    with pytest.warns(pk.FallbackWarning, match="nothing was fused"):
        pk.fuse(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.register_family("new", "lama"), "^family is 'lama'"),
        (lambda: pk.register_family("new", {}), "^family must be a Family"),
        (lambda: pk.register_family(int, "llama"), "^model_type must be a string"),
        (lambda: pk.SubLayer("attention", "attn"), "^kind is 'attention'"),
        (lambda: pk.SubLayer("self", "attn", "qkv"), "^shared is 'qkv'"),
        (lambda: pk.Family(()), "^stacks must be"),
    ],
)
def test_a_wrong_family_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
