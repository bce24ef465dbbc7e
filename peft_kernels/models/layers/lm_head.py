"""A language model's last matrix: on real tokens alone, or fused with the loss on labelled ones."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels import ops
from peft_kernels.models.adapters.registry import Named
from peft_kernels.models.batch import positions
from peft_kernels.models.batch.packing import Packing
from peft_kernels.models.batch.shared_packing import SharedPacking
from peft_kernels.models.layers import trl_head
from peft_kernels.models.patch import dispatch, hf_compat, patch_set
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import Slot, original_class
from peft_kernels.models.patch.state import STATE, ModelState
from peft_kernels.models.spec import user_code
from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.ops.linear_cross_entropy.reference import losses_of_logits

_OWNER = Slot[ModelState]("lm_head")


class Loss(NamedTuple):
    labels: Tensor  # of the rows
    counts: Tensor | None  # of the positions that each row stands for, where prompts are shared
    divisor: Tensor | int
    smoothing: float
    softcap: float | None
    bias: Tensor | None  # that the model adds to the matrix's result
    router: float  # the weight of a router's loss, where the model returns one
    as_tuple: bool  # whether the caller wants the model's output so


class HeadWork:
    """The rows that the matrix runs on in one call, and the loss that it makes of them, if any."""

    def __init__(self, rows: Packing, loss: Loss | None = None) -> None:
        self.rows, self.loss = rows, loss
        self.states: Tensor | None = None  # packed, from the start of the matrix's call to its end
        self.value: Tensor | None = None


def is_plain(matrix: Any) -> bool:
    """Whether its weight is all there is to it."""
    bare = not any(matrix.children()) and not hasattr(matrix, "new_rows") and not dispatch.is_offloaded(matrix)
    return original_class(matrix) is nn.Linear and bare and matrix.weight.itemsize > 1


def _check(model: PreTrainedModel, arguments: Arguments) -> None:
    """Raise where the fused loss would pass over something of the user's."""
    matrix = model.get_output_embeddings()
    if _OWNER.get(matrix) is None:
        raise RuntimeError("the LM head was replaced after the loss was fused; call pk.fuse again")
    reasons = {
        "the model has a loss_function of its own": hf_compat.OWN_LOSS in vars(model),
        "the LM head has a hook or a forward of its own": dispatch.has_users_forward(matrix)
        or user_code.is_hooked(matrix),
        "the rows have different LoRAs on the LM head": not isinstance(current().adapter, str)
        and hasattr(matrix, "lora"),
    }
    for reason in filter(reasons.get, reasons):
        raise ValueError(f"the loss cannot be fused, since {reason}; call pk.fuse(model, fused_loss=False)")


def wants_loss(model: PreTrainedModel, arguments: Arguments) -> bool:
    """Whether this call's loss is to be fused. TRL's trainers make theirs without logits, from the head's weight."""
    options = STATE[model].options
    if not arguments.get(trl_head.KEYWORD):
        return options.fused_loss and model.training and arguments.get("labels") is not None
    if options.label_smoothing:
        raise ValueError("TRL makes a loss of its own, without label_smoothing; call pk.fuse(model, label_smoothing=0)")
    matrix = model.get_output_embeddings()
    if hasattr(matrix, "new_rows") or any(isinstance(child, Named) for child in matrix.children()):
        raise ValueError(
            "TRL's loss reads the LM head's weight alone, and would pass over the adapter or the new words on it; "
            "train with transformers' Trainer, or leave the LM head as it is"
        )
    return False


def plan_loss(
    model: PreTrainedModel, shifts: bool, arguments: Arguments, host: dict[str, Tensor], rows: Packing | None
) -> HeadWork:
    """Takes the labels out of `arguments`, so that the model computes no loss of its own. `rows` is the states'."""
    _check(model, arguments)
    labels, config, wanted = arguments.pop("labels"), model.config, arguments.get("return_dict")
    if config.is_encoder_decoder and all(arguments.get(f"decoder_{n}") is None for n in ("input_ids", "inputs_embeds")):
        arguments["decoder_input_ids"] = _decoder_ids(model, labels)
    arguments["return_dict"] = True
    ignored = arguments.get("ignore_index", IGNORED) if shifts else IGNORED
    targets = positions.targets(host, shifts, ignored)
    positions_with_labels, counts = targets != ignored, None
    total = int(positions_with_labels.sum())
    if isinstance(rows, SharedPacking) and rows.shape == targets.shape:
        positions_with_labels, counts = rows.distinct(positions_with_labels, targets)
    labelled = Packing(positions_with_labels)
    divisor, bias = arguments.get("num_items_in_batch"), getattr(model, "final_logits_bias", None)
    loss = Loss(
        labelled.pack(targets)[0].long(),
        counts,
        total if divisor is None else divisor,
        STATE[model].options.label_smoothing,
        getattr(config.get_text_config(), "final_logit_softcapping", None),
        None if bias is None else bias[0],
        getattr(model, "router_aux_loss_coef", 0.0),
        not (config.return_dict if wanted is None else wanted),
    )
    return HeadWork(labelled, loss)


def _decoder_ids(model: PreTrainedModel, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    shift = sys.modules[original_class(model).__module__].shift_tokens_right
    return shift(labels, model.config.pad_token_id, model.config.decoder_start_token_id)


def _work(matrix: nn.Module) -> HeadWork | None:
    return current().head if current().state is _OWNER[matrix] else None


def _enter(matrix: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
    if (work := _work(matrix)) is None or not (work.loss or work.rows.is_padded(args[0])):
        return None
    if not work.rows.is_padded(states := args[0]):
        raise ValueError(f"labels has shape {list(work.rows.shape)}, and the tokens {list(states.shape[:2])}")
    work.states = work.rows.pack(states)
    return (work.states[:, :0] if work.loss and is_plain(matrix) else work.states,)


def _leave(matrix: Any, args: object, logits: Tensor) -> Tensor | None:
    """The loss is made here, while FSDP2 has the weight gathered, and is the module's result for the same reason."""
    if (work := _work(matrix)) is None or work.states is None:
        return None
    states, loss, work.states = work.states.squeeze(0), work.loss, None
    if loss is None:
        return work.rows.pad(logits)
    labels = loss.labels.to(logits.device, non_blocking=True)
    if is_plain(matrix):
        biases = [bias.to(matrix.weight) for bias in (matrix.bias, loss.bias) if bias is not None]
        losses = ops.linear_cross_entropy(
            states.to(matrix.weight.device), matrix.weight, sum(biases[1:], biases[0]) if biases else None, labels,
            label_smoothing=loss.smoothing, softcap=loss.softcap,
        )  # fmt: skip
    else:
        logits = logits.squeeze(0) if loss.bias is None else logits.squeeze(0) + loss.bias.to(logits.device)
        losses = losses_of_logits(logits, labels, loss.smoothing, loss.softcap or 0)
    losses = losses if loss.counts is None else losses * loss.counts.to(losses.device, non_blocking=True)
    divisor = loss.divisor.to(losses.device) if isinstance(loss.divisor, Tensor) else loss.divisor
    work.value = (losses.sum() / divisor).view(1, 1, 1)
    return work.value


def with_loss(work: HeadWork, output: Any) -> object:
    """The model's output, with the fused loss in the place of its logits."""
    assert work.value is not None and work.loss is not None
    total = work.value.view(()).to(output["logits"].device)  # a device map has sent the outputs back to the inputs
    if isinstance(aux := output.get("aux_loss"), Tensor):
        total = total + work.loss.router * aux.to(total.device)
    output = type(output)(loss=total, **{name: value for name, value in output.items() if name != "logits"})
    return output.to_tuple() if work.loss.as_tuple else output


@torch.compiler.disable
def _eagerly(hook: Callable[..., object], *args: object) -> object:
    return hook(*args)


def patch(matrix: nn.Module, state: ModelState) -> None:
    _OWNER[matrix] = state
    patch_set.pre_hook(matrix, partial(_eagerly, _enter) if state.options.fused_loss else _enter)
    patch_set.post_hook(matrix, partial(_eagerly, _leave) if state.options.fused_loss else _leave)
