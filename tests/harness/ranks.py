"""Running a function on two ranks. They are forked, which spares each the seconds that the imports take."""

import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard


def _rank(rank, work, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, timeout=timedelta(seconds=60), world_size=2, rank=rank)
    work(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(work, folder, *arguments):
    """Calls `work(rank, *arguments)`, and raises what it raises."""
    torch.multiprocessing.start_processes(_rank, (work, folder, arguments), nprocs=2, start_method="fork")


def shard(model, is_unit):
    """`is_unit(path, module)` picks the modules that FSDP2 gathers and frees on their own, besides the whole."""
    mesh = dist.init_device_mesh("cpu", (2,))
    for path, module in reversed(list(model.named_modules())):
        if not path or is_unit(path, module):
            fully_shard(module, mesh=mesh)
    return model
