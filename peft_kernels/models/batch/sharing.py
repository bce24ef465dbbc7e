"""Deciding, for one call of a model, which tokens its rows share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.models.adapters.mixed_batch import MixedBatch
from peft_kernels.models.batch import prompt_tree
from peft_kernels.models.batch.positions import Host, Needed
from peft_kernels.models.batch.prompt_tree import fingerprint
from peft_kernels.models.batch.sequences import reads_more_than_text
from peft_kernels.models.batch.shared_packing import SharedPacking
from peft_kernels.models.batch.survey import STACKS, stack_of
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.context import TASK_IDS, DistinctRows, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import STATE
from peft_kernels.models.spec import user_code
from peft_kernels.models.spec.discovery.token_wise import SCALARS
from peft_kernels.models.spec.sharing import Sharing

LEAST_SAVED = 0.1  # of the tokens. Below that it is hardly measurable, and the rows keep their own dropout masks
_READ_ALREADY = ("input_ids", "attention_mask")
_NO_INPUT = (  # of the first stack
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "cache_position", "cache", "past_key_values"),
    *("support_ids", "score_ids"),  # for TRL's loss
)
_BY_TOKEN = ("inputs_embeds", "position_ids", "token_type_ids", "mm_token_type_ids")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
_MARK = "fingerprint of "


class Verdicts(NamedTuple):
    """Of the model, where a call could share something."""

    user_code: str | None  # that may make the rows differ, or read one row's gradient
    probe: Callable[[], Sharing]  # it runs at the first call that needs it


def _inputs(arguments: Arguments) -> Arguments:
    given = arguments | ({} if current().task_ids is None else {TASK_IDS: current().task_ids})
    found = ((name, value) for name, value in given.items() if not isinstance(value, SCALARS))
    return {name: value for name, value in found if name not in _NO_INPUT and not name.startswith("decoder_")}


def _tokens(arguments: Arguments) -> Tensor | None:
    found = (arguments.get(name) for name in ("input_ids", "inputs_embeds", "input_features", "input_values"))
    return next((value for value in found if isinstance(value, Tensor)), None)


def looks(model: PreTrainedModel, arguments: Arguments) -> bool:
    """Never in an encoder alone, whose rows may be equal so as to get other dropout masks."""
    tokens, stacks = _tokens(arguments), STACKS[model]
    several = tokens is not None and tokens.dim() > 1 and len(tokens) > 1 and tokens.numel() > 0
    return several and STATE[model].options.share_prompts and stacks[-1].causal and len(stacks) <= 2


def fingerprints(model: PreTrainedModel, arguments: Arguments) -> dict[str, Tensor]:
    """Of the other inputs that go by token or by row, for the host to fetch with the tokens."""
    tokens, found = _tokens(arguments), {}
    assert tokens is not None
    (batch, length), encodes = tokens.shape[:2], len(STACKS[model]) > 1
    for name, value in _inputs(arguments).items():
        if name in _READ_ALREADY or not (isinstance(value, Tensor) and value.dim() and value.numel()):
            continue
        if name == "position_ids" and value.dim() == 3:  # one for each axis of an image
            value = value.permute(1, 2, 0)
        if name in _BY_TOKEN and value.shape[:2] in ((batch, length), (1, length)):
            found[_MARK + name] = fingerprint(value, *value.shape[:2])
        elif name == TASK_IDS or encodes:
            found |= {_MARK + name: fingerprint(value, batch, 1)} if len(value) == batch else {}
        elif name not in _BY_TOKEN and len(value) % batch == 0 and reads_more_than_text(model):
            found[_MARK + name] = fingerprint(value, batch, 1)
    return found


def _call_fallback(model: PreTrainedModel, arguments: Arguments, host: Host, verdicts: Verdicts) -> str | None:
    for name, value in _inputs(arguments).items():
        if name not in _READ_ALREADY and _MARK + name not in host:
            return f"the call brings {name}, of which it is not known what belongs to which row"
        if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
            return f"{name} takes a gradient, which differs from row to row"
    table = model.get_input_embeddings() if "input_ids" in host else None
    hooks = (hook for hook in ([] if table is None else torch_compat.hooks(table)))
    if any(user_code.is_from(hook, "transformers.") and "require_grad" not in repr(hook) for hook in hooks):
        return "the embeddings have a hook, such as NEFTune's, which may make the rows differ"
    return verdicts.user_code and f"{verdicts.user_code.partition(', which')[0]}, which may make the rows differ"


def _returns_states(model: PreTrainedModel, arguments: Arguments) -> bool:
    """Whether hidden states are returned that can be differentiated."""
    return bool(arguments.get("output_hidden_states") or model.config.output_hidden_states) and torch.is_grad_enabled()


def _has_uneven_media(model: PreTrainedModel, host: Host) -> bool:
    """Images are told to their rows in equal parts."""
    if not any(name.startswith(_MARK) and name.removeprefix(_MARK) not in (*_BY_TOKEN, TASK_IDS) for name in host):
        return False
    tokens = [token for name in _PLACEHOLDERS if (token := getattr(model.config, name, None)) is not None]
    ids = host.get("input_ids")
    return ids is None or not tokens or any(len((ids == token).sum(1).unique()) > 1 for token in tokens)


def _least(model: PreTrainedModel, host: Host, real: Tensor) -> list[int]:
    """In a discovered model, tokens of another type than 0 may see ahead, as an image's do. Rows share all or none."""
    types = [t for name, t in host.items() if name.endswith("token_type_ids") and STATE[model].home is not None]
    typed = real & (sum(t != 0 for t in types) > 0)
    return (real.cumsum(1) * typed).amax(1).tolist()


def _tree(model: PreTrainedModel, host: Host, real: Tensor, by_column: bool) -> prompt_tree.PromptTree:
    """Rows with the same adapter come to lie together."""
    adapter = current().adapter
    keys = [np.array(adapter.of_rows(len(real)))[:, None]] if isinstance(adapter, MixedBatch) else []
    keys += [value.numpy() for name, value in host.items() if name == "input_ids" or name.startswith(_MARK)]
    keys += [np.arange(real.shape[1])] if by_column else []
    joined = np.stack([np.broadcast_to(key, real.shape) for key in keys], -1, dtype=np.int64)
    return prompt_tree.find(joined, real.numpy(), _least(model, host, real))


def _computed(model: PreTrainedModel, need: Needed, whole_layers: bool) -> Tensor:
    """Padding before a row's tokens sees nothing, and can be computed alone; but eager attention shows it the row."""
    assert need.real is not None
    if need.read is None or not (padding := need.read & ~need.real).any():
        return need.real
    alone = whole_layers and STATE[model].attention != "eager" and not (padding & (need.real.cumsum(1) > 0)).any()
    return need.real | padding if alone else torch.ones_like(need.real)


def _is_flattened(host: Host) -> bool:
    """Without a mask, transformers takes a jump in the positions for the start of another sequence."""
    positions = host.get(_MARK + "position_ids")
    return "attention_mask" not in host and positions is not None and bool((positions.diff() != 1).any())


def shared_prompts(
    model: PreTrainedModel, arguments: Arguments, host: Host, need: Needed, verdicts: Verdicts, whole_layers: bool,
    fills: bool,
) -> SharedPacking | str | None:  # fmt: skip
    """For a causal model. Or why rows that begin alike share nothing; or None, where none do."""
    tokens, real = host.get("input_ids", host.get(_MARK + "inputs_embeds")), need.real
    if real is None or tokens is None or tokens.shape != real.shape:
        return None
    if not prompt_tree.may_save(tokens.numpy(), real.numpy(), LEAST_SAVED):
        return None
    if fallback := _call_fallback(model, arguments, host, verdicts):
        return fallback
    if _is_flattened(host):
        return "position_ids packs several sequences into a row"
    if _has_uneven_media(model, host):
        return "the rows have different numbers of tokens for images or sound"
    if _returns_states(model, arguments) and not (model.training and whole_layers):
        return "the call returns hidden states, whose gradient may be wanted for each row"
    if not whole_layers and isinstance(current().adapter, MixedBatch):
        return "the rows have different adapters, and the layers do not run packed"
    has_holes = (np.diff(real.numpy().astype(np.int8), prepend=0) == 1).sum(1).max() > 1
    behind_prefix = host.get("attention_mask", real).shape != real.shape  # a window counts the padding between
    by_column = has_holes or behind_prefix or not whole_layers or _MARK + "position_ids" not in host
    tree, kept = _tree(model, host, real, by_column), _computed(model, need, whole_layers)
    if sum(tree.shared) >= LEAST_SAVED * int(kept.sum()):
        if fallback := (found := verdicts.probe()).fallback:
            return fallback
        if not (by_column or found.across_columns):
            tree, by_column = _tree(model, host, real, True), True
    if (saved := sum(tree.shared)) < LEAST_SAVED * int(kept.sum()):
        where = "in the same columns" if by_column else "at the same positions"
        return f"the rows have only {saved:,} of {int(real.sum()):,} tokens in common, {where}"
    return SharedPacking(real, kept, tree, fills)


def distinct_sources(
    model: PreTrainedModel, arguments: Arguments, host: Host, verdicts: Verdicts
) -> DistinctRows | str | None:
    """The same for an encoder-decoder, whose encoder takes whole rows."""
    keys = [value.numpy() for name, value in host.items() if name in _READ_ALREADY or name.startswith(_MARK)]
    tokens, first = _tokens(arguments), dict[tuple[bytes, ...], int]()
    assert tokens is not None
    sources = [
        first.setdefault(tuple(key[row % len(key)].tobytes() for key in keys), row) for row in range(len(tokens))
    ]
    if not keys or len(first) == len(sources):
        return None
    if fallback := _call_fallback(model, arguments, host, verdicts):
        return fallback
    if isinstance(current().adapter, MixedBatch):
        return "the rows have different adapters"
    if _returns_states(model, arguments):
        return "the call returns hidden states, whose gradient may be wanted for each row"
    if model.training and getattr(model.config, "apply_spec_augment", False):
        return "SpecAugment masks each row in its own way"
    encoder = stack_of(model, STACKS[model][0])
    counts = any(
        isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.training for module in encoder.modules()
    )
    if counts or hasattr(model.config, "expert_capacity"):
        return "a batch norm, or the capacity of the experts, counts every row"
    if len(sources) - len(first) < LEAST_SAVED * len(sources):
        return f"only {len(sources) - len(first):,} of {len(sources):,} rows repeat a source"
    rows, inverse = (torch.from_numpy(found) for found in np.unique(sources, return_inverse=True))
    return verdicts.probe().fallback or DistinctRows(rows, inverse)
