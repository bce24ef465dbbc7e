"""The steps of a run, on the Trainer: alone, under DDP or under FSDP2.

The checkpoint is one file of ours, so that a kill leaves it whole and any number of processes can resume from it. Each
step seeds its own random numbers, so it holds no generator's state.
"""

import hashlib
import math
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch import Tensor, nn
from transformers.integrations import get_reporting_integration_callbacks

from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.models.patch.dispatch import gathered, shared_out
from peft_kernels.models.spec.model_spec import find_specs
from peft_kernels.training.losses import Loss
from peft_kernels.training.rates import Rates, groups_of
from peft_kernels.training.settings import Settings
from peft_kernels.training.stream import Stream

_WARM_UP, _MOMENTS = 0.06, ("exp_avg", "exp_avg_sq")
AfterStep = Callable[[Callable[[dict[str, float]], None]], bool]  # it gets a way to log, and says whether to stop


def _reporters(settings: Settings) -> list[str]:
    """A missing package is named before any model is loaded."""
    names = [settings.report_to] if isinstance(settings.report_to, str) else settings.report_to or []
    names = [name for name in names if name != "none"]
    for name in names:
        try:
            for callback in get_reporting_integration_callbacks([name]):
                callback()
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"report_to is {name!r}: {error}") from error
    return names


def arguments_for(settings: Settings, folder: str, whole: bool) -> Any:
    """This joins the other processes, if there are any. `whole` says that the backbone trains."""
    arguments = hf.TrainingArguments(
        os.path.relpath(folder), use_cpu=not torch.cuda.is_available(), seed=settings.seed, max_grad_norm=1.0,
        gradient_accumulation_steps=settings.accumulate, train_sampling_strategy="sequential", save_strategy="no",
        remove_unused_columns=False, dataloader_pin_memory=torch.cuda.is_available(), logging_nan_inf_filter=False,
        ddp_find_unused_parameters=whole, ddp_broadcast_buffers=False, disable_tqdm=True, logging_steps=1,
        report_to=_reporters(settings),
    )  # fmt: skip
    parts = arguments.world_size * settings.accumulate
    if settings.batch_size % parts:
        raise ValueError(
            f"batch_size is {settings.batch_size}, which {arguments.world_size} processes with accumulate="
            f"{settings.accumulate} cannot share; make it a multiple of {parts}"
        )
    if settings.fsdp and not dist.is_initialized():
        raise ValueError("fsdp shares a model among processes; start several with torchrun")
    arguments.per_device_train_batch_size = settings.batch_size // parts
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or one process would spread over all GPUs, with DataParallel
    return arguments


def _shard(model: nn.Module, device: torch.device) -> None:
    """accelerate would do this on GPUs alone."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*(layer for spec in find_specs(model) for stack in spec.stacks for layer in stack.layers), model):
        fully_shard(module, mesh=mesh)


class _Trainer(hf.Trainer):
    """It counts steps from where the run resumed, and what it reports counts them from the run's start."""

    loop: "Loop"
    after_step: AfterStep
    first: int

    def _report(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.global_step += self.first
        try:
            super().log(logs, start_time)
        finally:
            self.state.global_step -= self.first

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._report(logs, start_time)
        if "loss" in logs:
            if not math.isfinite(loss := float(logs["loss"])):
                raise ValueError(f"the loss is {loss} at step {len(self.loop.losses) + 1}; lower the learning rate")
            self.loop.losses.append(loss)
            self.control.should_training_stop |= self.after_step(self._report)


class _Seeds(hf.TrainerCallback):
    def __init__(self, losses: list[float]) -> None:
        self.losses = losses

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        digest = hashlib.sha256(f"{args.seed} {len(self.losses)} {args.process_index}".encode()).digest()
        torch.manual_seed(int.from_bytes(digest[:8]))


class Loop:
    """AdamW with a linear warm-up and decay. `losses` has one for each step that is done."""

    def __init__(self, loss: Loss, arguments: Any, settings: Settings) -> None:
        self.arguments, self.losses, self.model, model = arguments, list[float](), loss, loss.model
        self.best = dict[str, Tensor]()  # the trained tensors, as they were at the best evaluation
        if settings.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if settings.fsdp:
            _shard(model, arguments.device)
            self.model._is_accelerate_prepared = True  # type: ignore[assignment]  # so that it adds no DDP
        else:
            model.to(arguments.device)
        self.trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
        self.settings = settings

    def make_optimizer(self, rate: float, rates: Rates) -> None:
        """`rate` is for the tensors that `rates` does not name."""
        groups = groups_of(self.model.model, rates, rate, self.settings.weight_decay)
        self.optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), fused=not self.settings.fsdp or None)

    def keep_as_best(self) -> None:
        """All processes must call this, and the next."""
        self.best = {key: gathered(tensor.detach()).to("cpu", copy=True) for key, tensor in self.trained.items()}

    @torch.no_grad()
    def return_to_best(self) -> None:
        for key, tensor in self.best.items():
            self.trained[key].copy_(shared_out(tensor, self.trained[key]))

    def state(self) -> dict[str, Tensor]:
        found = dict[str, Tensor](self.trained)
        for key, parameter in self.trained.items():
            found |= {f"{key}/{name}": value for name, value in self.optimizer.state.get(parameter, {}).items()}
        found |= {f"{key}/best": tensor for key, tensor in self.best.items()}
        return {key: gathered(tensor.detach()).cpu().contiguous() for key, tensor in found.items()}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor], losses: list[float]) -> None:
        for key, parameter in self.trained.items():
            if key not in state or state[key].shape != parameter.shape:
                raise CheckpointError(
                    f"the checkpoint does not fit the model at {key}; pass --overwrite to start again"
                )
            parameter.copy_(shared_out(state[key], parameter))
            if f"{key}/step" in state:
                moments = {name: shared_out(state[f"{key}/{name}"], parameter) for name in _MOMENTS}
                self.optimizer.state[parameter] = {"step": state[f"{key}/step"], **moments}
        self.best = {key: state[f"{key}/best"] for key in self.trained if f"{key}/best" in state}
        self.losses = list(losses)

    def run(self, stream: Stream, after_step: AfterStep) -> None:
        stream.first = first = len(self.losses)
        if first == stream.steps:
            return
        warm = math.ceil(_WARM_UP * stream.steps)

        def factor(step: int) -> float:
            return min((first + step + 1) / warm, (stream.steps - first - step) / (stream.steps - warm + 1))

        self.arguments.max_steps = stream.steps - first
        trainer = _Trainer(
            self.model, self.arguments, stream.collate, stream, callbacks=[_Seeds(self.losses)],
            optimizers=(self.optimizer, torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)),
        )  # fmt: skip
        trainer.loop, trainer.after_step, trainer.first = self, after_step, first
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
