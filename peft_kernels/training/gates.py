"""Each task's HyperGrid gates, and their heat map."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peft_kernels.models.layers.trial_run import evaluating
from peft_kernels.nn import HyperGate
from peft_kernels.plots import heat_maps
from peft_kernels.training.tasks import Encoder, Task

Gates = dict[str, dict[str, Tensor]]  # by task, then by the gated matrix's path: [rows, cols]


def task_gates(model: Any, tokenizer: Any, tasks: Sequence[Task], *, batch_size: int = 64) -> Gates:
    """The multiplier of each gated matrix, averaged over each task's examples."""
    networks = {path.rsplit(".", 2)[0]: m for path, m in model.named_modules() if isinstance(m, HyperGate)}
    if not networks:
        raise ValueError(f"{type(model).__name__} has no gates; adapt it with HyperGrid first")
    encoder, gates = Encoder(model, tokenizer, tasks), {}
    seen: dict[str, list[Tensor]] = {path: [] for path in networks}

    def note(path: str, network: HyperGate, args: Any, gate: Tensor) -> None:
        seen[path].append(gate.float().sum(0).cpu())

    handles = [network.register_forward_hook(functools.partial(note, path)) for path, network in networks.items()]
    try:
        with evaluating(model):
            for task_id, task in enumerate(tasks):
                for _, batch in encoder.batches(task_id, batch_size, model.device, labelled=True):
                    model(**batch)
                gates[task.name] = {path: torch.stack(seen[path]).sum(0) / len(task.examples) for path in seen}
                seen = {path: [] for path in networks}
    finally:
        for handle in handles:
            handle.remove()
    return gates


def plot_gates(gates: Gates, file: str | os.PathLike[str] | None = None, *, centre: float = 1.0) -> Any:
    """A heat map for each task and layer of `task_gates`, on one scale that is white at `centre`."""
    return heat_maps(gates, "multiplier", centre, file=file)
