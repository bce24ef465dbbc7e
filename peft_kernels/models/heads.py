"""What a model's own head and loss read, and so which positions of a call have to be computed."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.models.swapping import own_class
from peft_kernels.ops.linear_cross_entropy.call import IGNORED

Arguments = dict[str, Any]
_KINDS = {  # by the end of the class's name
    "first": ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction", "ForImageClassification"),
    "each": ("ForTokenClassification", "ForPreTraining"),
    "masked": ("ForMaskedLM",),
    "causal": ("ForCausalLM", "LMHeadModel"),
    "seq2seq": ("ForConditionalGeneration",),
    "span": ("ForQuestionAnswering",),
}
LANGUAGE_MODELS = ("masked", "causal", "seq2seq")
_READ = ("attention_mask", "decoder_attention_mask", "labels", "shift_labels", "input_ids", "decoder_input_ids")


def kind_of(model: Any, roles: list[str]) -> str | None:
    """None for no head, or for one that we do not know. A user's subclass may read anything."""
    own = own_class(model)
    name = own.__name__ if own.__module__.startswith("transformers.models.") else ""
    kind = next((kind for kind, endings in _KINDS.items() if name.endswith(endings)), None)
    if kind == "first" and roles != ["encoder"]:
        return "last" if len(roles) == 1 else "end"  # a decoder's last token, or an encoder-decoder's end of text
    return None if kind == "seq2seq" and len(roles) != 2 else kind


def on_the_host(arguments: Arguments) -> dict[str, Tensor]:
    """The call's masks, labels and tokens. This is the one time in a step that the host waits for a GPU."""
    found = {name: value for name in _READ if isinstance(value := arguments.get(name), Tensor)}
    copies = {name: value.detach().to("cpu", non_blocking=value.is_cuda) for name, value in found.items()}
    for device in {value.device for value in found.values() if value.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies


def targets(host: dict[str, Tensor], shifts: bool, ignored: int = IGNORED) -> Tensor:
    """Each position's label, where a language model's loss reads it."""
    if shifts and "shift_labels" in host:
        return host["shift_labels"].view_as(host["labels"])
    return F.pad(host["labels"][..., 1:], (0, 1), value=ignored) if shifts else host["labels"]


class Needed(NamedTuple):
    """The positions of one stack that have to be computed, as bool [B, S]; or why all have to be."""

    kept: Tensor | None
    reason: str | None = None
    unmasked: bool = False

    @property
    def plain(self) -> bool:
        """Whether the rows' lengths say all that the stack's mask does."""
        return self.kept is not None or self.unmasked


def _real(host: dict[str, Tensor], name: str, shape: tuple[int, ...] | None, kind: str) -> Needed:
    """A prefix of peft's makes the mask longer than the tokens."""
    if (mask := host.get(name)) is None or shape is None:
        return Needed(
            None, f"the call has no {name} for its tokens", unmasked=mask is None and name == "attention_mask"
        )
    if kind == "first" and mask.dim() == 3 and mask.shape[:2] == shape[:2]:  # a row for each choice
        mask, shape = mask.flatten(0, 1), (shape[0] * shape[1], *shape[2:])
    if mask.dim() != 2 or mask.shape[0] != shape[0] or mask.shape[1] < shape[1] or not shape[1]:
        return Needed(None, f"its {name} has shape {list(mask.shape)}")
    earlier, mask = mask.split([mask.shape[1] - shape[1], shape[1]], dim=1)
    if not (earlier.all() and mask.any(1).all()):
        return Needed(None, f"its {name} hides a whole row, or a prefix")
    return Needed(mask.bool())


def _shape(arguments: Arguments, side: str = "") -> tuple[int, ...] | None:
    ids, embeds = arguments.get(f"{side}input_ids"), arguments.get(f"{side}inputs_embeds")
    return (
        tuple(ids.shape)
        if isinstance(ids, Tensor)
        else tuple(embeds.shape[:-1])
        if isinstance(embeds, Tensor)
        else None
    )


def _read(model: Any, kind: str, host: dict[str, Tensor], real: Tensor) -> Tensor:
    """The positions that the head or the loss reads."""
    read, columns = torch.zeros_like(real), torch.arange(real.shape[1], device="cpu")
    if kind == "first" or (kind == "each" and hasattr(model, "cls")):
        read[:, 0] = True
    elif kind == "last":
        ids, pad = host.get("input_ids"), model.config.pad_token_id
        last = real.shape[1] - 1 if ids is None or pad is None else (columns * (ids != pad)).argmax(1, keepdim=True)
        read |= columns == last
    elif kind == "causal" and "labels" not in host:  # a loss of the caller's, such as a Trainer's with smoothing
        read[:, :-1] = real[:, 1:]
    if kind not in ("first", "last") and "labels" in host:
        if host["labels"].shape != real.shape:
            return torch.ones_like(real)
        read |= host["labels"] != IGNORED
        if kind == "causal":
            read |= targets(host, shifts=True) != IGNORED
    return read


def _unless_read(needed: Needed, model: Any, kind: str, host: dict[str, Tensor]) -> Needed:
    if needed.kept is not None and (_read(model, kind, host, needed.kept) & ~needed.kept).any():
        return Needed(None, "the head or a loss reads a padded position")
    return needed


def _of_decoder(model: Any, arguments: Arguments, host: dict[str, Tensor]) -> Needed:
    """With no mask, a row ends at its last label: a decoder looks at nothing later."""
    labels, ids = host.get("labels"), host.get("decoder_input_ids")
    shape = _shape(arguments, "decoder_") or (None if labels is None else tuple(labels.shape))
    if "decoder_attention_mask" in host or labels is None or labels.dim() != 2 or labels.shape != shape:
        return _unless_read(_real(host, "decoder_attention_mask", shape, "seq2seq"), model, "seq2seq", host)
    if arguments.get("decoder_position_ids") is not None:
        return Needed(None, "decoder_position_ids may pack several sequences into a row")
    real = labels != IGNORED
    if ids is not None and model.config.pad_token_id is not None:
        real |= ids != model.config.pad_token_id
    real[:, :1] = True
    return Needed(real.flip(1).cumsum(1).flip(1) > 0)


def needed(model: Any, kind: str, masked: bool, arguments: Arguments, host: dict[str, Tensor]) -> list[Needed]:
    """For each stack. `masked` is false where the first ignores `attention_mask`."""
    first = (
        _real(host, "attention_mask", _shape(arguments), kind)
        if masked
        else Needed(None, "it takes no mask", unmasked=True)
    )
    if kind == "seq2seq":
        return [first, _of_decoder(model, arguments, host)]
    if kind == "end":
        return [first, Needed(None, "the head looks for the end of the text in it")]
    return [_unless_read(first, model, kind, host)]
