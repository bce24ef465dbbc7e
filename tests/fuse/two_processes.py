"""One of two processes: `two_processes.py RENDEZVOUS RANK`. Each way of sharing out a fused model must give the
gradients that plain peft gives on one process, and so must an adapted one, whose checkpoint must be whole."""

import copy
import os
import sys
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from harness.families import assert_alike, base, batch, results, stirred, trainable, with_lora, with_prefix
from torch.distributed.fsdp import fully_shard

import peft_kernels as pk
from peft_kernels.backends import native
from peft_kernels.models.patch.dispatch import gathered


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(pk.fuse(model))


def shard(model, endings):
    mesh = dist.init_device_mesh("cpu", (2,))
    for path, module in reversed(list(model.named_modules())):
        if not path or path.endswith(("layers.0", "layers.1", *endings)):
            fully_shard(module, mesh=mesh)
    return model


def sharded(*endings, fuse_first=True, checkpointing=False):
    def wrap(model):
        if fuse_first:
            pk.fuse(model)
        if checkpointing:
            model.gradient_checkpointing_enable()
        shard(model, endings)
        return model if fuse_first else pk.fuse(model)

    return wrap


WAYS = {  # and how many LoRA kernels a forward pass launches
    "DDP": (with_lora, ddp, 8),
    "DDP, prefix": (with_prefix, ddp, 0),
    "FSDP2": (with_lora, sharded(), 8),
    "FSDP2, checkpointing": (with_lora, sharded(checkpointing=True), 16),
    "FSDP2, prefix, checkpointing": (with_prefix, sharded(checkpointing=True), 0),
    "FSDP2 on each matrix": (with_lora, sharded("lora_A.default", "lora_B.default", "base_layer"), 8),
    "FSDP2 on each LoRA layer": (with_lora, sharded("_proj"), 14),
    "FSDP2 first": (with_lora, sharded("_proj", fuse_first=False), 14),
}


def check_adapted(rank, folder):
    methods = pk.MAM(3, 4, 2.0, 8), pk.LoRA(2), pk.MultiHeadAdapter(3), pk.Pfeiffer(4), pk.Prompt(2), pk.BitFit()
    for name, endings in (("DDP", None), ("FSDP2", ()), ("FSDP2 on each part", ("model", "_proj", ".default"))):
        torch.manual_seed(0)
        plain, batches = base(), [batch(), batch()]
        whole = stirred(pk.adapt(copy.deepcopy(plain), *methods))
        model = copy.deepcopy(whole)
        expected = {path: grad / 2 for path, grad in results(whole, *batches).items() if path != "loss"}
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if endings is None else shard(model, endings)
        wrapped(**batches[rank]).loss.backward()
        assert_alike({path: gathered(p.grad) for path, p in trainable(model).items()}, expected)
        pk.save(wrapped, f"{folder}-{name}")
        dist.barrier()
        torch.testing.assert_close(pk.load(plain, f"{folder}-{name}").state_dict(), whole.state_dict(), rtol=0, atol=0)
        print("adapted,", name, "matches", flush=True)


def check_trimmed(rank):
    """The fused loss with a head that trains, and a last layer that makes its keys outside its own call."""
    for family, endings in (("llama", None), ("llama", ()), ("llama", ("lm_head",)), ("bert", ("layer.0", "layer.1"))):
        torch.manual_seed(0)
        plain, batches = base(family), [batch(family), batch(family)]
        model = pk.fuse(copy.deepcopy(plain), fused_loss=family == "llama")
        expected = {path: grad / 2 for path, grad in results(plain, *batches).items() if path != "loss"}
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if endings is None else shard(model, endings)
        wrapped(**batches[rank]).loss.backward()
        assert len(pk.explain(model).last_call) == 2
        assert_alike({path: gathered(p.grad) for path, p in trainable(model).items()}, expected)


def check_noise():
    """After a pass, which leaves the root's parameters gathered."""
    torch.manual_seed(0)
    model = shard(copy.deepcopy(plain := base()), ())
    model(**batch())
    state = pk.noisytune(model).state_dict()
    torch.testing.assert_close(
        {k: gathered(t) for k, t in state.items()}, pk.noisytune(plain).state_dict(), rtol=0, atol=0
    )


def main(rendezvous, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=60), world_size=2, rank=rank)
    for name, (method, wrap, launches) in WAYS.items():
        torch.manual_seed(0)
        plain, batches = method(), [batch(), batch()]
        expected = {path: grad / 2 for path, grad in results(plain, *batches).items() if path != "loss"}
        model = copy.deepcopy(plain)
        model.zero_grad()
        wrapped = wrap(model)
        with mock.patch.object(native, "run", wraps=native.run) as run:
            wrapped(**batches[rank]).loss.backward()
        kernels = [call.args[0] for call in run.call_args_list]
        assert kernels.count("lora_forward") == launches, (name, kernels)
        assert "attention_backward" in kernels, name
        assert {layer.backend for layer in pk.explain(model).layers} == {"cpu"}, name
        grads = {path: p.grad.full_tensor() if "FSDP2" in name else p.grad for path, p in trainable(model).items()}
        assert_alike(grads, expected)
        assert "Fused" not in repr([type(module) for module in pk.unfuse(model).modules()]), name
        print(name, "matches", flush=True)
    check_adapted(rank, rendezvous.removeprefix("file://"))
    check_trimmed(rank)
    check_noise()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
