"""A language model's last matrix: on real rows alone, or fused with the loss on labelled ones.

That matrix gets no keyword arguments, so while the model runs, its work is in this thread's `head`.
"""

import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.models import heads
from peft_kernels.models.changes import TRIMMED
from peft_kernels.models.dispatching import is_offloaded
from peft_kernels.models.hooks import Keywords
from peft_kernels.models.mixture import ADAPTER_NAMES
from peft_kernels.models.rows import Packing
from peft_kernels.models.swapping import is_patched, is_watched, own_class
from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.ops.linear_cross_entropy.reference import losses_of_logits


@dataclass
class Loss:
    labelled: Packing
    labels: Tensor  # of those rows
    divisor: Tensor | int
    smoothing: float
    softcap: float | None
    bias: Tensor | None  # that the model adds to the matrix's result
    states: Tensor | None = None
    value: Tensor | None = None


class _Head(threading.local):
    def __init__(self) -> None:
        self.rows: Packing | None = None
        self.loss: Loss | None = None


head = _Head()


def is_plain(matrix: Any) -> bool:
    """Whether its weight is all there is to it."""
    bare = not any(matrix.children()) and not hasattr(matrix, "new_rows") and not is_offloaded(matrix)
    return own_class(matrix) is nn.Linear and bare and matrix.weight.itemsize > 1


def check(model: Any, arguments: Keywords) -> None:
    """Raise where the fused loss would pass over something of the user's."""
    matrix = model.get_output_embeddings()
    if TRIMMED.key not in vars(matrix):
        raise RuntimeError("the LM head was replaced after the loss was fused; call pk.fuse again")
    obstacles = {
        "the model has a loss_function of its own": "_loss_function" in vars(model),
        "the LM head has a hook or a forward of its own": is_patched(matrix) or is_watched(matrix),
        "the trainer makes a chunked loss of its own": arguments.get("fused_lm_head"),
        "the rows have different LoRAs on the LM head": arguments.get(ADAPTER_NAMES) and hasattr(matrix, "lora"),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ValueError(f"the loss cannot be fused, since {obstacle}; call pk.fuse(model, fused_loss=False)")


def plan(model: Any, kind: str, arguments: Keywords, host: dict[str, Tensor], smoothing: float) -> Loss:
    """Takes the labels out of `arguments`, so that the model computes no loss of its own."""
    labels = arguments.pop("labels")
    if kind == "seq2seq" and all(arguments.get(f"decoder_{name}") is None for name in ("input_ids", "inputs_embeds")):
        arguments["decoder_input_ids"] = _decoder_ids(model, labels)
    own_loss = kind == "causal" and not hasattr(model.config, "decoder_layers")  # BART's kind aligns them itself
    ignored = arguments.get("ignore_index", IGNORED) if own_loss else IGNORED
    targets = heads.targets(host, own_loss, ignored)
    labelled = Packing(targets != ignored)
    divisor, bias = arguments.get("num_items_in_batch"), getattr(model, "final_logits_bias", None)
    return Loss(
        labelled,
        labelled.pack(targets)[0].long(),
        labelled.count if divisor is None else divisor,
        smoothing,
        model.config.final_logit_softcapping if model.config.model_type.startswith("gemma") else None,
        None if bias is None else bias[0],
    )


def _decoder_ids(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    shift = sys.modules[own_class(model).__module__].shift_tokens_right
    return shift(labels, model.config.pad_token_id, model.config.decoder_start_token_id)


def enter_matrix(matrix: Any, args: tuple[Tensor]) -> tuple[Tensor] | None:
    [states], loss = args, head.loss
    if loss is None:
        head.rows = head.rows if head.rows is not None and head.rows.is_padded(states) else None
        return None if head.rows is None else (head.rows.pack(states),)
    if not loss.labelled.is_padded(states):
        raise ValueError(f"labels has shape {list(loss.labelled.shape)}, and the tokens {list(states.shape[:2])}")
    loss.states = loss.labelled.pack(states)
    return (loss.states[:, :0] if is_plain(matrix) else loss.states,)


def leave_matrix(matrix: Any, args: Any, logits: Tensor) -> Tensor | None:
    """The loss is made here, while FSDP2 has the weight gathered, and is the module's result for the same reason."""
    if (loss := head.loss) is None:
        return None if head.rows is None else head.rows.pad(logits)
    assert loss.states is not None
    labels = loss.labels.to(logits.device, non_blocking=True)
    if is_plain(matrix):
        biases = [bias.to(matrix.weight) for bias in (matrix.bias, loss.bias) if bias is not None]
        states = loss.states[0].to(matrix.weight.device)
        losses = ops.linear_cross_entropy(
            states, matrix.weight, sum(biases[1:], biases[0]) if biases else None, labels,
            label_smoothing=loss.smoothing, softcap=loss.softcap,
        )  # fmt: skip
    else:
        logits = logits[0] if loss.bias is None else logits[0] + loss.bias.to(logits.device)
        losses = losses_of_logits(logits, labels, loss.smoothing, loss.softcap or 0)
    divisor = loss.divisor.to(losses.device) if isinstance(loss.divisor, Tensor) else loss.divisor
    loss.value = (losses.sum() / divisor).view(1, 1, 1)
    return loss.value


@torch.compiler.disable
def enter_matrix_eagerly(matrix: Any, args: tuple[Tensor]) -> tuple[Tensor] | None:
    return enter_matrix(matrix, args)


@torch.compiler.disable
def leave_matrix_eagerly(matrix: Any, args: Any, logits: Tensor) -> Tensor | None:
    return leave_matrix(matrix, args, logits)
