"""Any mix of base, adapter, norm and autocast dtypes that peft takes, we take, and give its dtypes."""

import copy
import itertools

import pytest
import torch
from harness.families import base, batch, quantised, stirred, trainable, with_lora
from harness.judge import DTYPES, name_of

import peft_kernels as pk
from peft_kernels.bench.dry_run import as_on_a_gpu
from peft_kernels.models.layers import blocks

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
F32, BF16, F16 = DTYPES
BASES = {
    **{name_of(dtype): (dtype, None) for dtype in DTYPES},
    **{f"4-bit {name_of(a)} computing in {name_of(b)}": (a, b) for a, b in ((F16, F16), (BF16, F16), (F32, BF16))},
    "8-bit": (F16, 8),
}


def a_base(family, kind, device):
    dtype, compute = BASES[kind]
    if compute is None:
        return base(family).to(device, dtype)
    return quantised(base(family), dtype, device, *((None, 8) if compute == 8 else (compute,)))


def step(model, inputs, autocast):
    with torch.autocast(inputs["labels"].device.type, autocast, enabled=autocast is not None):
        output = model(**inputs, use_cache=False)
    grads = torch.autograd.grad(output.loss, list(trainable(model).values()), materialize_grads=True)
    return output, torch.cat([grad.flatten().float() for grad in grads]), [grad.dtype for grad in grads]


@pytest.mark.may_launch_nothing  # where peft refuses every mix
@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", BASES)
@pytest.mark.parametrize("family", ["llama", "roberta", "t5 gated"])
def test_what_peft_takes_we_take(target, family, kind):
    model, inputs = a_base(family, kind, target.device), batch(family, target.device, (7, 7))
    for adapter, autocast in itertools.product(DTYPES, (None, BF16, F16)):
        plain = with_lora(family, copy.deepcopy(model), r=2)
        for name, parameter in plain.named_parameters():
            parameter.data = parameter.data.to(adapter) if "lora_" in name else parameter.data
        try:
            theirs, their_gradient, dtypes = step(plain, inputs, autocast)
        except RuntimeError:  # plain PyTorch refuses this mix
            continue
        ours, gradient, our_dtypes = step(pk.fuse(copy.deepcopy(plain)), inputs, autocast)
        assert (ours.logits.dtype, our_dtypes) == (theirs.logits.dtype, dtypes), (adapter, autocast)
        torch.testing.assert_close(ours.loss, theirs.loss, rtol=0.02, atol=0.02)
        assert (gradient - their_gradient).norm() <= 0.15 * their_gradient.norm(), (adapter, autocast)
        if adapter != F32:
            continue
        adapted = copy.deepcopy(model)
        for name, methods in (("a", [pk.LoRA(2, site="all"), pk.MAM(3, 4, 2.0, 8)]), ("b", [pk.Houlsby(4)])):
            stirred(pk.adapt(adapted, *methods, name=name))
        for names in ({}, {"adapter_names": ["a", "b"]}):
            output, gradient, _ = step(pk.set_adapter(adapted, "a"), inputs | names, autocast)
            with pk.use_backend("reference"):
                expected, _, _ = step(adapted, inputs | names, autocast)
            torch.testing.assert_close(output.loss, expected.loss, rtol=0.02, atol=0.02)
            assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5", "bert"])
def test_a_norm_is_fused_in_every_mix_and_gives_its_own_dtype(target, family):
    norm = next(module for module in pk.fuse(base(family)).modules() if isinstance(module, blocks.Norm))
    norm.to(target.device).weight.data.normal_(1, 0.2)
    for weight, dtype, autocast in itertools.product(DTYPES, DTYPES, (None, BF16)):
        x, own = target.randn(5, norm.weight.numel(), dtype=dtype), copy.deepcopy(norm).to(weight)
        with torch.autocast(target.device.type, autocast, enabled=autocast is not None), as_on_a_gpu():
            try:
                expected = super(blocks.Norm, own).forward(x)
            except RuntimeError:
                continue
            target.launched.clear()
            torch.testing.assert_close(own(x), expected, rtol=0.02, atol=0.02)
        assert target.launched == ["add_norm_forward"], (weight, dtype, autocast)
    own(x)
