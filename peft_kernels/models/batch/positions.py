"""Which positions of a call have to be computed: the real ones, unless the head or its loss reads another."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.models.batch.packing import PADDING_WAS_READ
from peft_kernels.models.batch.sequences import cache_in
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import ModelState, StackPlan
from peft_kernels.models.spec.heads import Head
from peft_kernels.ops.linear_cross_entropy.call import IGNORED

Host = dict[str, Tensor]
_READ = ("attention_mask", "decoder_attention_mask", "labels", "shift_labels", "input_ids", "decoder_input_ids")


def on_the_host(arguments: Arguments, state: ModelState, more: dict[str, Tensor]) -> Host:
    """The call's masks, labels and tokens, and `more`. This is the one time in a step that the host waits for a GPU."""
    found = {name: value for name in _READ if isinstance(value := arguments.get(name), Tensor)} | more
    if state.padding_read is not None:
        found["padding_read"], state.padding_read = state.padding_read, None
    copies = {name: value.detach().to("cpu", non_blocking=value.is_cuda) for name, value in found.items()}
    for device in {value.device for value in found.values() if value.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    if "padding_read" in copies and copies["padding_read"] > 0:
        raise RuntimeError(f"in the last backward pass, {PADDING_WAS_READ}")
    return copies


def targets(host: Host, shifts: bool, ignored: int = IGNORED) -> Tensor:
    """Each position's label, where a language model's loss reads it."""
    if shifts and "shift_labels" in host:
        return host["shift_labels"].view_as(host["labels"])
    return F.pad(host["labels"][..., 1:], (0, 1), value=ignored) if shifts else host["labels"]


class Needed(NamedTuple):
    """The positions of one stack that have to be computed, as bool [B, S]; or why all have to be."""

    kept: Tensor | None
    reason: str | None = None
    # Where shared prompts may be looked for: the tokens, and what the head or a loss reads.
    real: Tensor | None = None
    read: Tensor | None = None


def _real(host: Host, arguments: Arguments, side: str = "") -> Needed:
    """A prefix of peft's makes the mask longer than the tokens."""
    tokens = next((t for name in ("input_ids", "inputs_embeds") if (t := arguments.get(side + name)) is not None), None)
    name, tokens = f"{side}attention_mask", host.get("labels") if tokens is None and side else tokens
    if (mask := host.get(name)) is None or not isinstance(tokens, Tensor):
        unmasked = isinstance(tokens, Tensor) and arguments.get(name) is None and tokens.dim() > 1
        real = torch.ones(tokens.shape[:2], dtype=torch.bool, device="cpu") if unmasked and tokens is not None else None
        return Needed(None, f"the call has no {name} for its tokens", real)
    shape = tokens.shape[: -1 if tokens.is_floating_point() else None]
    if mask.dim() == len(shape) == 3 and mask.shape[:2] == shape[:2]:  # a row for each choice
        mask, shape = mask.flatten(0, 1), torch.Size((shape[0] * shape[1], shape[2]))
    fits = mask.shape == shape or (cache_in(arguments) is not None and mask.shape[-1] > shape[1])
    if mask.dim() != 2 or mask.shape[0] != shape[0] or not fits or not shape[1]:
        return Needed(None, f"its {name} has shape {list(mask.shape)}")
    earlier, mask = mask.split([mask.shape[1] - shape[1], shape[1]], dim=1)
    if not (earlier.all() and mask.any(1).all()):
        return Needed(None, f"its {name} hides a whole row, or a prefix")
    return Needed(real := mask.bool(), None, real)


def _pad_token(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def _unless_read(
    needed: Needed, model: PreTrainedModel, head: Head, host: Host, predicts: bool = False, logits_to_keep: int = 0
) -> Needed:
    """`predicts`: a loss of the caller's, such as a Trainer's with smoothing, may read the position before a token.

    Whoever asks for the last columns' logits alone may read them all.
    """
    if (real := needed.kept) is None:
        return needed
    if not head.any_side and (real[:, 1:] > real[:, :-1]).any():
        return Needed(None, "in a probe, padding before a token changed the model's results")
    read, columns = torch.zeros_like(real), torch.arange(real.shape[1], device="cpu")
    if head.pooled == "first":
        read[:, 0] = True
    elif head.pooled == "last":
        ids, pad = host.get("input_ids"), _pad_token(model)
        last = real.shape[1] - 1 if ids is None or pad is None else (columns * (ids != pad)).argmax(1, keepdim=True)
        read |= columns == last
    if logits_to_keep:
        read[:, -logits_to_keep:] = True
    elif head.token_wise and "labels" in host and host["labels"].shape != real.shape:
        read[:] = True
    elif head.token_wise and "labels" in host:
        read |= (host["labels"] != IGNORED) | (targets(host, head.shifts) != IGNORED)
    elif head.token_wise and predicts:
        read[:, :-1] |= real[:, 1:]
    return Needed(None, "the head or a loss reads a padded position", real, read) if (read & ~real).any() else needed


def _of_decoder(model: PreTrainedModel, head: Head, causal: bool, arguments: Arguments, host: Host) -> Needed:
    """With no mask, a row ends at its last label: a causal decoder looks at nothing later."""
    labels, ids, embeds = host.get("labels"), host.get("decoder_input_ids"), arguments.get("decoder_inputs_embeds")
    shapes = {tokens.shape[:2] for tokens in (labels, ids, embeds) if tokens is not None}
    if "decoder_attention_mask" in host or labels is None or labels.dim() != 2 or len(shapes) > 1 or not causal:
        return _unless_read(_real(host, arguments, "decoder_"), model, head, host)
    if arguments.get("decoder_position_ids") is not None:
        return Needed(None, "decoder_position_ids may pack several sequences into a row")
    real = labels != IGNORED
    if ids is not None and (pad := _pad_token(model)) is not None:
        real |= ids != pad
    real[:, :1] = True
    return Needed(real.flip(1).cumsum(1).flip(1) > 0)


def needed(
    model: PreTrainedModel, head: Head, stacks: tuple[StackPlan, ...], causal: bool, arguments: Arguments, host: Host
) -> list[Needed]:
    """For each stack. `causal` says whether the last one is, in this call."""
    first = _real(host, arguments) if stacks[0].entry.masked else Needed(None, "it takes no mask")
    if len(stacks) == 1:
        predicts = head.shifts or (causal and model.can_generate())
        return [_unless_read(first, model, head, host, predicts, arguments.get("logits_to_keep") or 0)]
    first = _unless_read(first, model, Head(any_side=head.any_side), host)
    if head.pooled:
        return [first, Needed(None, "the head looks for the end of the text in it")]
    return [first, _of_decoder(model, head, causal, arguments, host)]
