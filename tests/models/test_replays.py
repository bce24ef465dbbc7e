"""A pass that is run again, by torch's checkpointing or on a copy of the model, computes what it did at first."""

import copy
import inspect

import pytest
import torch
from harness.families import assert_alike, assert_same_results, base, batch, ran, results, stirred, twins, with_lora
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

import peft_kernels as pk

pytestmark = [pytest.mark.on("cpu"), pytest.mark.oldest]


def wrap(model, ending, reentrant=False):
    how = wrappers.CheckpointImpl.REENTRANT if reentrant else wrappers.CheckpointImpl.NO_REENTRANT
    for path, module in list(model.named_modules()):
        if type(module).__name__.endswith(ending):
            model.set_submodule(path, wrappers.checkpoint_wrapper(module, how))
    model.enable_input_require_grads()
    return model


def test_dropout_draws_the_same_masks_with_gradients_and_without(target):
    model, inputs = pk.fuse(with_lora(lora_dropout=0.3)), batch()
    model.get_base_model().model.layers[0].register_forward_hook(lambda *_: None)
    found = []
    for grad in (False, True):
        torch.manual_seed(1)
        with torch.set_grad_enabled(grad):
            found.append(model(**inputs).logits)
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("ending", "reentrant"), [("MLP", False), ("MLP", True), ("Attention", False), ("DecoderLayer", True)]
)
def test_torchs_checkpoint_wrapper_keeps_the_fast_paths(target, ending, reentrant):
    plain, fused = (wrap(model, ending, reentrant) for model in twins(with_lora(model=base(use_cache=False)), target))
    fused(**(inputs := batch()))
    assert ran(target, "lora") == 8 and "ran packed" in pk.explain(fused).last_call[0]
    assert_same_results(fused, plain, inputs)


@pytest.mark.may_launch_nothing
def test_a_mixed_batch_refuses_a_checkpointed_part_of_a_layer(target):
    model = wrap(stirred(pk.adapt(base(), pk.LoRA(site="all"))), "MLP")
    with pytest.raises(ValueError, match="checkpoint whole layers"):
        model(**batch(), adapter_names=["default", "__base__", "default"])


def test_a_shallow_copy_runs_with_its_own_attributes(target):
    model, ids = pk.fuse(base()).eval(), batch()["input_ids"][:1]
    twin = copy.copy(model)
    twin.generation_config = copy.deepcopy(model.generation_config)
    twin.generation_config.update(min_new_tokens=2, max_new_tokens=2)
    assert twin.generate(ids).shape[1] == ids.shape[1] + 2
    assert inspect.signature(twin.generate) == inspect.signature(base().generate)


def test_an_embedding_hook_that_lengthens_the_rows(target):
    plain, fused = twins(with_lora("t5"), target)
    for model in (plain, fused):
        table = model.get_base_model().encoder.embed_tokens
        table.register_forward_hook(lambda _, args, x: torch.cat([x[:, :2], x], 1) if x.shape[1] == 9 else x)
    inputs = batch("t5")
    inputs["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (2, 0), value=1)
    assert_same_results(fused, plain, inputs)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("kind", ["mixed batch", "base trains"])
def test_a_layer_whose_first_run_has_no_gradients_is_replayed_with_all_of_them(kind):
    """Without gradients such a layer could run whole."""
    model, inputs = stirred(pk.adapt(base(), pk.LoRA(2, site="all"), name="a")), batch()
    if kind == "mixed batch":
        model, inputs = stirred(pk.adapt(model, pk.LoRA(2), name="b")), inputs | {"adapter_names": ["a", "b", "a"]}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(kind == "base trains" or ".lora." in name)
    expected = results(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_alike(results(model, inputs), expected)
    assert all(gradient is not None for gradient in expected.values())
