"""The steps of a run, on the Trainer: alone, under DDP or under FSDP2.

The checkpoint is one file of ours, so that a kill leaves it whole and any number of processes can resume from it. Each
step seeds its own random numbers, so it holds no generator's state.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch import Tensor, nn

from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.models.patch.dispatch import gathered, shared_out
from peft_kernels.models.spec.model_spec import find_specs
from peft_kernels.training.settings import Settings
from peft_kernels.training.stream import Stream

_WARM_UP, _MOMENTS = 0.06, ("exp_avg", "exp_avg_sq")


def arguments_for(settings: Settings, folder: str, whole: bool) -> Any:
    """This joins the other processes, if there are any. `whole` says that the backbone trains."""
    arguments = hf.TrainingArguments(
        folder, use_cpu=not torch.cuda.is_available(), seed=settings.seed, max_grad_norm=1.0, logging_steps=1,
        gradient_accumulation_steps=settings.accumulate, train_sampling_strategy="sequential", save_strategy="no",
        remove_unused_columns=False, dataloader_pin_memory=torch.cuda.is_available(), logging_nan_inf_filter=False,
        ddp_find_unused_parameters=whole, ddp_broadcast_buffers=False, disable_tqdm=True, report_to="none",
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


class _Loss(nn.Module):
    """The Trainer averages over the parts of a step, and this weighs each part by its labels."""

    def __init__(self, model: Any, parts: int, autocast: bool) -> None:
        super().__init__()
        self.model, self.parts, self.autocast = model, parts, autocast

    def forward(self, inputs: dict[str, Tensor], share: float) -> dict[str, Tensor]:
        options = {"use_cache": False} if self.model.can_generate() or self.model.config.is_encoder_decoder else {}
        with torch.autocast(inputs["input_ids"].device.type, torch.bfloat16, self.autocast):
            return {"loss": self.model(**inputs, **options).loss.float() * (share * self.parts)}


@dataclass
class _Steps(hf.TrainerCallback):
    loop: "Loop"
    after_step: Callable[[], None]

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        digest = hashlib.sha256(f"{args.seed} {len(self.loop.losses)} {args.process_index}".encode()).digest()
        torch.manual_seed(int.from_bytes(digest[:8]))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise ValueError(
                    f"the loss is {logs['loss']} at step {len(self.loop.losses) + 1}; lower the learning rate"
                )
            self.loop.losses.append(float(logs["loss"]))
            self.after_step()


class Loop:
    """AdamW with a linear warm-up and decay. `losses` has one for each step that is done."""

    def __init__(self, model: Any, arguments: Any, settings: Settings, rate: float, autocast: bool) -> None:
        self.arguments, self.losses = arguments, list[float]()
        self.model = _Loss(model, arguments.world_size * settings.accumulate, autocast)
        if settings.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if settings.fsdp:
            _shard(model, arguments.device)
            self.model._is_accelerate_prepared = True  # type: ignore[assignment]  # so that it adds no DDP
        else:
            model.to(arguments.device)
        self.trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
        groups = [
            {"params": [p for p in self.trained.values() if (p.dim() > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), fused=not settings.fsdp or None)

    def state(self) -> dict[str, Tensor]:
        """All processes must call this."""
        found = dict[str, Tensor](self.trained)
        for key, parameter in self.trained.items():
            found |= {f"{key}/{name}": value for name, value in self.optimizer.state.get(parameter, {}).items()}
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
        self.losses = list(losses)

    def run(self, stream: Stream, after_step: Callable[[], None]) -> None:
        stream.first = first = len(self.losses)
        if first == stream.steps:
            return
        warm = math.ceil(_WARM_UP * stream.steps)

        def factor(step: int) -> float:
            return min((first + step + 1) / warm, (stream.steps - first - step) / (stream.steps - warm + 1))

        self.arguments.max_steps = stream.steps - first
        trainer = hf.Trainer(
            self.model, self.arguments, stream.collate, stream, callbacks=[_Steps(self, after_step)],
            optimizers=(self.optimizer, torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)),
        )  # fmt: skip
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
