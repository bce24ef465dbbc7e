"""Under FSDP2, which frees a module's weights between its passes, every gradient is that of the whole model."""

import copy
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from harness.families import FAMILIES, assert_alike, base, batch, results, stirred, trainable, with_lora
from harness.ranks import on_two_ranks, shard
from harness.tiers import quick
from torch import nn

import peft_kernels as pk
from peft_kernels.models.patch.dispatch import gathered

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used a GPU cannot fork")
METHODS = {
    "fuse": None,
    "fuse after sharding": None,
    "fuse with DoRA": None,
    "DoRA": [pk.LoRA(2, site="all", dora=True)],
    "LoRA": [pk.LoRA(2, site="all")],
    "MAM": [pk.MAM(3, 4, 2.0, None)],
    "adapters": [pk.Pfeiffer(4), pk.MultiHeadAdapter(2), pk.ParallelAdapter(4, site="attention")],
    "prompt and biases": [pk.Prompt(2), pk.BitFit()],
    "HyperGrid": [pk.HyperGrid("L2", rows=4, cols=6, tasks=2)],
}


def is_layer(path, module):
    return re.search(r"(^|\.)(layers|(?<!\d\.)layer|block|h)\.\d+$", path)


def is_part(path, module):
    """Layers, and within and beside them every norm and every module of an adapter."""
    is_norm = "Norm" in type(module).__name__
    return is_layer(path, module) or is_norm or (path.endswith(".default") and any(True for _ in module.parameters()))


def prepared(family, method):
    plain = base(family)
    for module in (module for module in plain.modules() if "Norm" in type(module).__name__):
        for parameter in module.parameters():  # as they start, all norms are alike
            nn.init.normal_(parameter, 1, 0.2)
    if METHODS[method] is None:
        return with_lora(family, plain, use_dora="DoRA" in method)
    return stirred(pk.adapt(plain, *METHODS[method]))


def check(rank, family, methods):
    for method, (is_unit, checkpointing) in itertools.product(methods, ((is_layer, 0), (is_part, 0), (is_layer, 1))):
        torch.manual_seed(0)
        whole, tasks = prepared(family, method), {"task_ids": torch.tensor([0, 1, 0])} if method == "HyperGrid" else {}
        model, batches = copy.deepcopy(whole), [batch(family) | tasks for _ in range(2)]
        expected = {path: g if g is None else g / 2 for path, g in results(whole, *batches).items() if path != "loss"}
        if checkpointing:
            model.gradient_checkpointing_enable()
        options = {"fused_loss": FAMILIES[family][1] == "CAUSAL_LM"}
        shard(pk.fuse(model, **options) if method in ("fuse", "fuse with DoRA") else model, is_unit)
        if method == "fuse after sharding":
            pk.fuse(model, **options)
        try:
            model(**batches[rank]).loss.backward()
            assert_alike({path: gathered(p.grad) for path, p in trainable(model).items()}, expected)
        except Exception as error:
            raise AssertionError(f"{method}, {is_unit.__name__}, checkpointing: {checkpointing}") from error


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("family", quick(["roberta"], FAMILIES))
def test_each_method_gives_the_unsharded_gradients(tmp_path, family):
    on_two_ranks(check, tmp_path, family, METHODS)


@pytest.mark.on("cpu")
@pytest.mark.parametrize("reader", ["lora_linear", "low_rank"])
def test_backward_reads_no_weight_of_the_norm_that_made_its_input(target, reader):
    x, down, up, weight, bias = target.randn(5, 8), target.randn(4, 8), target.randn(8, 4), *torch.randn(2, 8)
    h = pk.ops.add_norm(x, weight, bias)
    y = pk.ops.low_rank(h, down, up) if reader == "low_rank" else pk.ops.lora_linear(h, torch.eye(8), None, down, up)
    expected = torch.autograd.grad(y.sum(), down, retain_graph=True)
    weight.data.zero_(), bias.data.zero_()  # which, like freeing them, no version counts
    torch.testing.assert_close(torch.autograd.grad(y.sum(), down), expected, rtol=0, atol=0)


def save_everywhere(rank, folder):
    torch.manual_seed(0)
    model = copy.deepcopy(plain := base("bert"))
    for name in ("other", "default"):
        pk.adapt(model, pk.LoRA(2), name=name)
    for step in range(8):
        stirred(model)
        dist.barrier()
        for path in (folder / f"new {step}", folder / "again", folder / f"rank {rank}"):
            model.save_pretrained(path)
            loaded = pk.load(copy.deepcopy(plain), path).state_dict()  # at once, while the other rank may be saving
            torch.testing.assert_close(loaded, {name: model.state_dict()[name] for name in loaded}, rtol=0, atol=0)
            pk.load(copy.deepcopy(plain), path / "other")


def test_every_rank_may_save_to_one_folder_or_to_its_own(tmp_path):
    on_two_ranks(save_everywhere, tmp_path, tmp_path)
    assert not list(tmp_path.rglob(".*"))
