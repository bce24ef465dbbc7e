"""What we rely on in the private names of torch and transformers, and that only two files use them."""

import ast
import copy
import functools
from pathlib import Path

import pytest
import torch
import transformers as hf
from harness.families import base, batch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from peft_kernels.models.patch import hf_compat, torch_compat

pytestmark = pytest.mark.oldest
OURS = {"_registry", "_site", "_kept", "_replace", "_dora"}
OURS |= {"_add_to_residual", "_add_to_result", "_note_residual", "_change_result", "_begin_sharing"}  # hooks
OF_OTHER_LIBRARIES = {"_hf_hook", "_old_forward", "_buffer_dict"}


def private_names(source):
    """Attributes of anything but `self`, imports, and strings that could be given to `getattr`."""
    nodes = list(ast.walk(ast.parse(source)))
    pieces = {piece for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
    for node in (node for node in nodes if node not in pieces):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(name.name for name in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value[1:].isidentifier():
            yield node.value


def foreign(source):
    found = {name for name in private_names(source) if name.startswith("_") and not name.startswith("__")}
    return found - OURS - OF_OTHER_LIBRARIES


def test_no_other_file_uses_a_private_name():
    files = Path(torch_compat.__file__).parents[1].rglob("*.py")
    found = {file.name for file in files if foreign(file.read_text(encoding="utf-8"))}
    assert found == {"torch_compat.py", "hf_compat.py"}
    assert foreign("from a._b import c; x._d; getattr(x, '_e'); self._f") == {"_b", "_d", "_e"}


@pytest.mark.parametrize("how", ["backward", "to a leaf", "retained", "hooked", "to itself"])
def test_a_backward_pass_shows_whether_a_gradient_is_read(how):
    x, found = torch.ones(2, requires_grad=True), []
    y = x.exp().exp()
    y.register_hook(lambda grad: found.append(torch_compat.is_gradient_read(y, 1)))
    assert torch_compat.tensor_hooks(y) == 1
    {"retained": y.retain_grad, "hooked": lambda: y.register_hook(torch.clone)}.get(how, tuple)()
    torch.autograd.grad(y.sum(), x if how == "to a leaf" else y) if how.startswith("to") else y.sum().backward()
    assert found == [how not in ("backward", "to a leaf")]


def test_a_module_keeps_its_parts_in_dictionaries():
    norm = nn.BatchNorm1d(2, affine=False)
    assert torch_compat.children(nn.Sequential(norm)) == {"0": norm}
    parameters, buffers = torch_compat.own_tensors(norm)
    assert parameters == {"weight": None, "bias": None} and buffers["running_mean"] is norm.running_mean
    torch_compat.add_own_state(norm, state := {}, "a.")
    assert list(state) == list(norm.state_dict(prefix="a."))


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_of_hook_is_seen(kind):
    with getattr(module := nn.ReLU(), f"register_{kind}_hook")(print):
        assert torch_compat.hooks(module) == [print]
        parts, hooks, rest = torch_compat.attribute_names(module)
        assert [hook for name in hooks for hook in vars(module)[name].values()] == [print]
        assert vars(module)[parts] is torch_compat.children(module) and {"training", "inplace"} < set(rest)
        assert torch_compat.plain_attributes(module) == [module.inplace]
        assert torch_compat.pre_hooks(module) == [print] * (kind == "forward_pre")
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert torch_compat.has_global_hooks()
    assert not torch_compat.hooks(module) and not torch_compat.has_global_hooks()


def test_an_instance_can_override_its_call_and_its_replication():
    replica = getattr(module := nn.ReLU(), torch_compat.REPLICATE)()
    assert torch_compat.is_replica(replica) and not torch_compat.is_replica(module)
    setattr(module, torch_compat.CALL, lambda x: "overridden")
    assert module(None) == "overridden"


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, functools.partial(torch.compile, backend="eager")])
def test_torchs_wrappers_are_seen_through(wrap):
    wrapped = wrap(linear := nn.Linear(2, 2))
    assert torch_compat.unwrapped(wrapped) is linear
    assert [torch_compat.plain_key(key) for key, _ in wrapped.named_parameters()] == ["weight", "bias"]
    assert torch_compat.is_compiled(wrapped) == (wrap is not checkpoint_wrapper)
    linear.compile(backend="eager")
    assert torch_compat.is_compiled(linear)


def test_transforms_and_changes_in_place_are_noticed():
    seen, x = [], torch.ones(2)
    torch.vmap(lambda row: seen.append(torch_compat.is_transformed()) or row)(x)
    assert seen == [True] and not torch_compat.is_transformed()
    assert torch_compat.version(x) < torch_compat.version(x.add_(1))


def test_the_attentions_name_is_set_on_one_configuration():
    config = hf.CLIPConfig(attn_implementation="sdpa")
    hf_compat.set_attention_name(config, "eager")
    assert [hf_compat.attention_name(own) for own in (config, config.text_config)] == ["eager", "sdpa"]


def test_hidden_states_are_collected_as_the_layers_run():
    model, counts = base(), []
    model.model.norm.register_forward_hook(lambda *_: counts.append(len(hf_compat.collected()["hidden_states"])))
    model(**batch(), output_hidden_states=True)
    assert counts == [3] and not hf_compat.collected()


def test_a_layer_hands_its_own_call_to_its_checkpointing_function():
    model, layers = base().train(), []
    model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        assert hf_compat.CHECKPOINT in vars(layer)
        vars(layer)[hf_compat.CHECKPOINT] = lambda f, *args: layers.append(hf_compat.checkpointed_layer(f)) or f(*args)
    model(**batch())
    assert layers == list(model.model.layers)


def test_the_attributes_of_a_model(tmp_path):
    base("bert").bert.save_pretrained(tmp_path)
    model = hf.BertModel.from_pretrained(tmp_path)
    assert hf_compat.is_pretrained(model.pooler.dense.weight) and not hf_compat.is_pretrained(nn.Parameter())
    assert hasattr(model, hf_compat.NOT_SAVED) and getattr(model, hf_compat.HAS_ADAPTER) is False
    model.loss_function = print
    assert vars(model)[hf_compat.OWN_LOSS] is print
    with pytest.raises(ValueError, match="task_ids"):
        getattr(base(), hf_compat.CHECK_ARGUMENTS)({"task_ids": 1})


def test_a_manager_of_continuous_batching_restores_the_attention_when_it_stops():
    model, sizes = base().eval(), hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    manager = model.init_continuous_batching(copy.copy(model.generation_config), sizes)
    hf_compat.restore_when_stopped(manager, "eager")
    manager.start()
    manager.stop()
    assert hf_compat.attention_name(model.config) == "eager"
