"""Whole training steps down the GPU path, for their values: on a GPU, or in the interpreter with a GPU's choices."""

import contextlib
import copy
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from harness.families import base, batch, quantised, stirred, trainable, with_lora

import peft_kernels as pk
from peft_kernels.backends import choice
from peft_kernels.bench import gpu_cases, gpu_steps, step_cases
from peft_kernels.bench.dry_run import as_on_a_gpu
from peft_kernels.check.compare import GRADIENT_FACTOR, SUMMING_ERROR
from peft_kernels.check.model import in_plain_layers
from peft_kernels.models.layers import blocks
from peft_kernels.models.peft_compat.lora import FusedLora

pytestmark = [
    pytest.mark.on("gpu", "interpreter"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`"),
]
HALF = torch.bfloat16

METHODS = {  # and kernels that each must launch
    "fuse": (None, {"lora_down", "lora_up", "lora_down_grad"}),
    "LoRA": (pk.LoRA(4, site="all"), {"lora_down", "lora_up", "lora_down_grad"}),
    "MAM": (pk.MAM(3, 4, 2.0, 8), {"low_rank_forward", "low_rank_down_grad"}),
    "HyperGrid": (pk.HyperGrid(rows=4, cols=6, tasks=2, train_backbone=False), {"hypergrid_product"}),
}
PRECISIONS = ("float32", "bfloat16", "float32 adapters", "autocast", "QLoRA")


@pytest.fixture
def gpu_path(target, monkeypatch):
    monkeypatch.setattr(choice, "SMALL_INPUT", 0)  # a real model's inputs are large
    with contextlib.nullcontext() if target.name == "gpu" else as_on_a_gpu(), pk.use_backend("auto"):
        yield target


@contextlib.contextmanager
def no_fallback(model):
    """The code that would run in place of a kernel raises."""
    modules = [module for name, module in sys.modules.items() if name.startswith("peft_kernels.ops.")]
    references = [(m, name) for m in modules if m.__name__.endswith((".reference", ".sdpa")) for name in pk.ops.__all__]
    fused = (blocks.Norm, blocks.Join, blocks.GatedMLP, blocks.Activation, FusedLora)
    forwards = [(mixin, "original") for mixin in fused]
    with contextlib.ExitStack() as stack, gpu_steps.without_fallback(model):
        pk.explain(model)  # the probe runs the references
        for owner, name in {*forwards, *(found for found in references if hasattr(*found))}:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(f"{owner} ran")))
        yield


def pair(method, precision, family, device):
    """Ours, and the same in plain PyTorch."""
    model = base(family)
    model = quantised(model, HALF, device) if precision == "QLoRA" else model.to(device)
    model = model.to(HALF) if precision in PRECISIONS[1:4] else model
    model = with_lora(family, model) if method == "fuse" else stirred(pk.adapt(model, METHODS[method][0]))
    model = model.to(HALF) if precision == "bfloat16" else model
    plain = in_plain_layers(copy.deepcopy(model))
    return pk.fuse(model, fused_loss=family != "roberta") if method == "fuse" else model, plain


def in_float32(model):
    for module in torch.nn.Module.float(model := copy.deepcopy(model)).modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    return model


def two_steps(model, inputs, autocast):
    """The second step's losses and gradients, which the first step's update has moved."""
    optimizer, losses = torch.optim.SGD(trainable(model).values(), lr=0.02), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(inputs["labels"].device.type, HALF, enabled=autocast):
            losses.append(model(**inputs, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    grads = {name: p.grad.double() for name, p in trainable(model).items() if p.grad is not None}
    return torch.stack(losses).detach().double(), grads


def assert_as_near_as_plain(ours, plain, exact, rounding):
    """Each gradient on its own. Plain PyTorch's error in one counts as at least its mean error in all."""
    torch.testing.assert_close(ours[0], exact[0], rtol=2 * rounding, atol=2 * (plain[0] - exact[0]).abs().max().item())
    assert ours[1].keys() == exact[1].keys()
    whole = [torch.cat([grad.flatten() for grad in grads.values()]) for _, grads in (plain, exact)]
    share = max((whole[0] - whole[1]).norm() / whole[1].norm(), rounding)
    for name, truth in exact[1].items():
        allowed = GRADIENT_FACTOR * max((plain[1][name] - truth).norm(), share * truth.norm())
        assert (ours[1][name] - truth).norm() <= allowed, name


def cases():
    """Each method meets each precision twice, with padding and checkpointing the other way round the second time."""
    pairs = [pair for pair in itertools.product(METHODS, PRECISIONS) if pair != ("HyperGrid", "QLoRA")]  # it refuses
    for index, (method, precision) in enumerate(pairs):
        for turn in (0, 1):
            family = ("llama", "roberta", "t5 gated")[(index + turn) % 3]
            padded, checkpointing = (index + turn) % 2 == 0, (index // 2 + turn) % 2 == 0
            name = f"{method}-{precision}-{family}" + "-padded" * padded + "-checkpointing" * checkpointing
            marks = () if (index, turn) in ((3, 0), (12, 0), (16, 0)) else pytest.mark.exhaustive
            yield pytest.param(method, precision, family, padded, checkpointing, id=name, marks=marks)


@pytest.mark.sample(interpreter=None)
@pytest.mark.parametrize(("method", "precision", "family", "padded", "checkpointing"), list(cases()))
def test_two_steps_match_plain_pytorch(gpu_path, method, precision, family, padded, checkpointing):
    model, plain = pair(method, precision, family, gpu_path.device)
    inputs = batch(family, gpu_path.device, (9, 4) if padded else (7, 7))
    inputs |= {"task_ids": torch.tensor([1, 0], device=gpu_path.device)} if method == "HyperGrid" else {}
    if checkpointing:
        model.gradient_checkpointing_enable()
    with pk.use_backend("reference"):
        exact = two_steps(copy.deepcopy(plain).double() if precision == "float32" else in_float32(plain), inputs, False)
        theirs = two_steps(plain, inputs, precision == "autocast")
    with no_fallback(model):
        ours = two_steps(model, inputs, precision == "autocast")
    assert_as_near_as_plain(ours, theirs, exact, SUMMING_ERROR if precision == "float32" else torch.finfo(HALF).eps)
    assert {"add_norm_forward", "add_norm_backward", "activate_backward", *METHODS[method][1]} <= set(gpu_path.launched)
    assert ("positions ran packed" in str(pk.explain(model).last_call)) == padded
    if method == "MAM":
        assert {"attention_prefix_grad", "attention_merge_grad"} & set(gpu_path.launched)


@pytest.mark.skipif("PEFT_KERNELS_DATA" not in os.environ, reason="PEFT_KERNELS_DATA is not set")
@pytest.mark.exhaustive
@pytest.mark.parametrize("step", gpu_cases.STEPS[:2], ids=lambda step: step.method)
def test_a_step_on_real_text(gpu_path, step):
    """The first two layers of a pretrained encoder, on two rows of Banking77."""
    name = os.environ.get("TEXT_MODEL", "sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    found, classes = step_cases.examples(step, Path(os.environ["PEFT_KERNELS_DATA"]), tokenizer, 1)
    options = {"num_labels": classes, "num_hidden_layers": 2, "dtype": HALF}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options).to(gpu_path.device)
    [inputs] = gpu_cases.batches(found[:2], 1, gpu_path.device, tokenizer.pad_token_id)
    report = gpu_steps.errors(gpu_cases.ours(step, model), inputs, None)
    assert report["passed"], report
    assert ("low_rank_down_grad" if step.method == "mam" else "lora_down_grad") in gpu_path.launched
