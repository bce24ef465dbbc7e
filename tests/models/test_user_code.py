"""Whatever the user put into a model, replaced in it or reused sees the values that it would see without us."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from harness.families import batch
from harness.pairs import HOWS, assert_same_step, build, pair, step, was_packed
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

import peft_kernels as pk

pytestmark = [pytest.mark.on("cpu"), pytest.mark.oldest]
both_calls = pytest.mark.parametrize("how", HOWS)
either_side = pytest.mark.parametrize("when", ["before", "after"])
CLOSE = {"rtol": 1e-4, "atol": 3e-5}


def after_a_step(change, inputs):
    """So that whatever the first call finds out is stale."""
    return lambda model: (model(**inputs), change(model))


def changed_pair(how, family, when, change, inputs, **options):
    return pair(how, family, **{when: change if when == "before" else after_a_step(change, inputs)}, **options)


class LastPosition(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(32, 3)

    def forward(self, states):
        return self.out(states[:, -1])


def pooled(*modules):
    return nn.Sequential(*modules, nn.Flatten(), nn.Linear(32, 3))


POOLING_HEADS = {
    "last position": LastPosition,
    "mean": lambda: pooled(nn.AdaptiveAvgPool2d((1, None))),
    "max": lambda: pooled(nn.AdaptiveMaxPool2d((1, None))),
    "every eighth token": lambda: pooled(nn.AvgPool2d(1, (8, 1)), nn.AdaptiveAvgPool2d((1, None))),
    "flattened": lambda: nn.Sequential(nn.Flatten(), nn.Linear(9 * 32, 3)),
}


@pytest.mark.sample(3)
@both_calls
@either_side
@pytest.mark.parametrize("lengths", [(9, 4, 6), (9, 9, 9)], ids=["padded", "full"])
@pytest.mark.parametrize("head", POOLING_HEADS)
def test_a_head_that_pools_gets_every_position(target, head, lengths, when, how):
    inputs = batch("roberta", lengths=lengths)

    def change(model):
        model.classifier = POOLING_HEADS[head]()

    assert_same_step(*changed_pair(how, "roberta", when, change, inputs), inputs)


TOKEN_MIXERS = {
    "neighbours": lambda: nn.AvgPool2d((3, 1), 1, (1, 0)),
    "softmax over tokens": lambda: nn.Softmax(1),
    "softmax over rows": lambda: nn.Softmax(0),
    "encoder layer": lambda: nn.TransformerEncoderLayer(32, 2, 8, 0.0, batch_first=True),
    "convolution": lambda: nn.Conv1d(9, 9, 1),
}


@pytest.mark.sample(3)
@both_calls
@either_side
@pytest.mark.parametrize("place", ["in the head", "in a layer"])
@pytest.mark.parametrize("mixer", TOKEN_MIXERS)
def test_stock_modules_that_mix_tokens(target, mixer, place, when, how):
    inputs = batch("bert")
    inputs["labels"] = (inputs["input_ids"] % 3).masked_fill(inputs["attention_mask"] == 0, -100)

    def change(model):
        holder = model if place == "in the head" else model.bert.encoder.layer[0].output
        holder.dropout = TOKEN_MIXERS[mixer]()

    assert_same_step(*changed_pair(how, "bert", when, change, inputs, make=hf.BertForTokenClassification), inputs)


class MeanOfAll(hf.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.classifier(self.bert(input_ids, attention_mask)[0].mean(1))
        return hf.modeling_outputs.SequenceClassifierOutput(F.cross_entropy(logits, labels), logits)


@pytest.mark.sample(1)
@both_calls
def test_a_subclass_with_its_own_forward(target, how):
    assert_same_step(*pair(how, "bert", make=MeanOfAll), batch("bert"))


def centred(states):
    return states - states.mean(1, keepdim=True)


def wrap_forward(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda *args, **kwargs: centred(forward(*args, **kwargs)))


class Centred(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return centred(self.inner(*args, **kwargs))


def subclass(module):
    class Own(type(module)):
        def forward(self, *args, **kwargs):
            return centred(super().forward(*args, **kwargs))

    module.__class__ = Own


def wrap_module(model, path):
    model.set_submodule(path, Centred(model.get_submodule(path)))


PARTS = ["model.layers.0", "model.layers.1.input_layernorm", "model.layers.0.mlp", "model.layers.0.mlp.act_fn"]
PARTS += ["model.layers.1.self_attn.o_proj", "model.norm", "lm_head"]


@pytest.mark.sample(3)
@both_calls
@either_side
@pytest.mark.parametrize("replace", [wrap_forward, subclass])
@pytest.mark.parametrize("path", PARTS)
def test_a_replaced_forward(target, path, replace, when, how):
    inputs = batch()
    assert_same_step(*changed_pair(how, "llama", when, lambda m: replace(m.get_submodule(path)), inputs), inputs)


@pytest.mark.sample(3)
@both_calls
@pytest.mark.parametrize("path", PARTS)
def test_a_module_wrapped_afterwards(target, path, how):
    inputs = batch()
    assert_same_step(*changed_pair(how, "llama", "after", lambda model: wrap_module(model, path), inputs), inputs)


@pytest.mark.sample(3)
@both_calls
@pytest.mark.parametrize("path", ["model.layers.0.mlp", "model.norm", "model.layers.0.self_attn.q_proj"])
@pytest.mark.parametrize("replace", [wrap_forward, subclass])
def test_a_replaced_forward_outlives_the_next_call_of_ours(target, replace, path, how):
    ours, plain = pair(how, after=lambda model: replace(model.get_submodule(path)))
    assert_same_step(ours, plain, batch())
    assert_same_step(pk.unfuse(ours) if how == "fuse" else pk.fuse(ours), plain, batch())


@pytest.mark.sample(3)
@both_calls
@either_side
@pytest.mark.parametrize("path", ["model.layers.0", "model.layers.0.mlp", "model.norm", "model.layers.0.mlp.act_fn"])
def test_a_forward_replaced_on_the_class(target, path, when, how, monkeypatch):
    plain = build("plain")
    ours = build(how) if when == "after" else None
    kind = type(plain.get_submodule(path))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *a, **k: centred(forward(*a, **k))))
    assert_same_step(ours or build(how), plain, batch())


def attend_to_all(kwargs):
    return kwargs | {"attention_mask": torch.ones_like(kwargs["attention_mask"])}


def by_pre_hook(model):
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, attend_to_all(kwargs)), with_kwargs=True)


def by_decorator(model):
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda **kwargs: forward(**attend_to_all(kwargs)))


@pytest.mark.sample(1)
@both_calls
@either_side
@pytest.mark.parametrize("change", [by_pre_hook, by_decorator])
def test_the_users_code_changes_the_models_mask(target, change, when, how):
    assert_same_step(*pair(how, "bert", **{when: change}), batch("bert"))


@pytest.mark.sample(1)
@both_calls
@either_side
def test_a_pre_hook_changes_the_labels_of_a_fused_loss(target, when, how):
    def hide_the_prompt(module, args, kwargs):
        return args, kwargs | {"labels": kwargs["labels"].index_fill(1, torch.arange(3), -100)}

    change = {when: lambda model: model.register_forward_pre_hook(hide_the_prompt, with_kwargs=True)}
    (ours, plain), inputs = pair(how, options={"fused_loss": True}, **change), batch()
    torch.testing.assert_close(ours(**inputs).loss, plain(**inputs).loss, **CLOSE)


def tensors_in(*values):
    for value in values:
        if isinstance(value, (tuple, list, dict)):
            yield from tensors_in(*value.values() if isinstance(value, dict) else value)
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            yield value.detach().clone()


HOOKS = {
    "forward": "register_forward_hook",
    "pre": "register_forward_pre_hook",
    "backward": "register_full_backward_hook",
    "backward pre": "register_full_backward_pre_hook",
}
HOOKED = [("llama", path) for path in (*PARTS[1:], "model.layers.1", "model.layers.1.self_attn.k_proj")]
HOOKED += [("bert", f"bert.encoder.layer.1{p}") for p in ("", ".output.LayerNorm", ".output.dropout", ".intermediate")]
HOOKED += [("bert", "bert.pooler"), ("t5", "decoder.block.1.layer.1.EncDecAttention.v"), ("bart", "lm_head")]


@pytest.mark.sample(3)
@both_calls
@either_side
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(("family", "path"), HOOKED)
def test_a_hook_sees_what_it_would_see(target, family, path, hook, when, how):
    inputs = batch(family)

    def seen_under(how):
        seen = []

        def change(model):
            getattr(model.get_submodule(path), HOOKS[hook])(lambda _, *values: seen.extend(tensors_in(values)))

        model = build(how, family, **{when: change})
        model(**inputs).loss.backward()
        return seen

    expected = seen_under("plain")
    assert expected
    torch.testing.assert_close(seen_under(how), expected, **CLOSE)


@pytest.mark.sample(1)
@both_calls
def test_padding_is_taken_out_again_once_the_hook_is_gone(target, how):
    (ours, plain), inputs = pair(how), batch()
    with ours.model.layers[0].register_forward_hook(lambda *_: None):
        ours(**inputs)
        assert not was_packed(ours)
    assert_same_step(ours, plain, inputs)
    assert was_packed(ours)


@pytest.mark.sample(1)
@both_calls
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_global_hook_changes_what_it_would_change(target, family, how):
    ours, plain = pair(how, family)

    def hook(module, args, output):
        return centred(output) if type(module).__name__.endswith(("Norm", "Activation")) else None

    with every_module.register_module_forward_hook(hook):
        assert_same_step(ours, plain, batch(family))


@pytest.mark.sample(1)
@both_calls
def test_fusing_and_adapting_trigger_no_global_hook(how):
    called = []
    with every_module.register_module_forward_pre_hook(lambda module, _: called.append(type(module).__name__)):
        build(how)
    assert called == []


@pytest.mark.sample(1)
@both_calls
@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_hook_reuses_the_lm_head(target, fused_loss, how):
    inputs, seen = batch(), []

    def lens(model):
        model.model.layers[0].register_forward_hook(lambda *call: seen.append(model.lm_head(model.model.norm(call[2]))))

    losses = [model(**inputs).loss for model in pair(how, after=lens, options={"fused_loss": fused_loss})]
    torch.testing.assert_close((losses[0], seen[0]), (losses[1], seen[1]), **CLOSE)


ORDERS = {"first twice": [0, 0, 1], "first again last": [0, 1, 0], "swapped": [1, 0], "first dropped": [1]}


@pytest.mark.sample(3)
@both_calls
@either_side
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_layers_that_are_reused_or_moved(target, family, order, when, how):
    inputs = batch(family) | {"use_cache": False}

    def change(model):
        stack, name = (model.model, "layers") if family == "llama" else (model.bert.encoder, "layer")
        setattr(stack, name, nn.ModuleList(getattr(stack, name)[index] for index in ORDERS[order]))
        model.config.num_hidden_layers = len(ORDERS[order])

    ours, plain = changed_pair(how, family, when, change, inputs)
    assert_same_step(ours, plain, inputs)
    real = inputs["attention_mask"].bool()
    states = [model(**inputs, output_hidden_states=True).hidden_states for model in (ours, plain)]
    assert [each.shape for each in states[0]] == [each.shape for each in states[1]]
    torch.testing.assert_close(*([each[real] for each in own] for own in states), **CLOSE)


@pytest.mark.sample(1)
@both_calls
def test_a_copy_of_a_layer_is_added(target, how):
    def deepen(model):
        model.bert.encoder.layer.append(copy.deepcopy(model.bert.encoder.layer[0]))

    assert_same_step(*pair(how, "bert", after=deepen), batch("bert"))


@pytest.mark.sample(3)
@both_calls
@either_side
@pytest.mark.parametrize("tool", ["prune", "parametrize"])
def test_a_weight_that_is_computed(target, tool, when, how):
    def change(model):
        for module in (model.model.layers[0].mlp.up_proj, model.model.norm):
            if tool == "prune":
                prune.random_unstructured(module, "weight", 0.3)
            else:
                parametrize.register_parametrization(module, "weight", nn.Tanh())

    (ours, plain), inputs = pair(how, **{when: change}), batch()
    assert_same_step(ours, plain, inputs)
    assert_same_step(pk.unfuse(ours), plain, inputs)


def loss_on_all_positions(logits, labels, **_):
    return F.cross_entropy(logits.flatten(0, 1), labels.clamp(min=0).flatten())


@pytest.mark.sample(1)
@both_calls
@either_side
def test_a_loss_function_of_the_users(target, when, how):
    inputs = batch()

    def change(model):
        model.loss_function = loss_on_all_positions

    assert_same_step(*changed_pair(how, "llama", when, change, inputs), inputs)


@pytest.mark.sample(1)
@both_calls
@either_side
def test_a_loss_function_replaced_in_transformers_table(target, when, how, monkeypatch):
    from transformers.loss.loss_utils import LOSS_MAPPING

    (ours, plain), inputs = pair(how), batch()
    if when == "after":
        ours(**inputs)
    monkeypatch.setitem(LOSS_MAPPING, "ForCausalLM", loss_on_all_positions)
    try:
        assert_same_step(ours, plain, inputs)
    except RuntimeError as error:
        assert "unpad=False" in str(error)


@pytest.mark.sample(3)
@both_calls
@pytest.mark.parametrize("family", ["llama", "bert", "gpt2", "t5"])
def test_weights_edited_through_data_between_steps(target, family, how):
    (ours, plain), inputs = pair(how, family), batch(family)
    for model in (ours, plain):
        step(model, inputs)
        for parameter in model.parameters():
            parameter.data.mul_(0.8).add_(0.01)
    assert_same_step(ours, plain, inputs)


EDITED = [("llama", f"model.layers.1.{name}") for name in ("input_layernorm", "mlp.gate_proj", "self_attn.q_proj")]
EDITED += [("llama", "model.layers.0"), ("llama", "model.embed_tokens"), ("bert", "bert.embeddings.LayerNorm")]
EDITED += [("bert", "bert.embeddings"), ("bert", "bert.encoder.layer.0.output"), ("gpt2", "transformer.h.1.ln_1")]


@pytest.mark.sample(3)
@both_calls
@pytest.mark.parametrize("lengths", [(9, 4, 6), (9, 9)], ids=["padded", "full"])
@pytest.mark.parametrize(("family", "path"), EDITED)
def test_activations_edited_through_data_in_a_hook(target, family, path, lengths, how):
    def steer(module, args, output):
        output.data[..., ::2] *= 1.5

    ours, plain = pair(how, family, after=lambda model: model.get_submodule(path).register_forward_hook(steer))
    assert_same_step(ours, plain, batch(family, lengths=lengths))
