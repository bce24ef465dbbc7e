"""TRL's chunked LM head on labelled positions alone. On a CPU it would score every position, the prompts' too.

The base model hands it those as one row, with their `shift_labels`, and its results get their shape back.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from peft_kernels.models.batch import positions
from peft_kernels.models.batch.packing import Packing
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.ops.linear_cross_entropy.call import IGNORED

KEYWORD = "fused_lm_head"  # by which TRL's trainers ask for that head
_BY_POSITION = ("support_ids", "score_ids", "shift_labels")


class Scored(NamedTuple):
    rows: Packing
    labels: Tensor


def plan(arguments: Arguments, host: positions.Host) -> Scored | None:
    """Elsewhere TRL leaves the other positions out itself."""
    labels, tokens = arguments.get("labels"), host.get("input_ids")
    if not (arguments.get(KEYWORD) and isinstance(labels, Tensor) and labels.is_cpu and tokens is not None):
        return None
    if labels.shape != tokens.shape or any(arguments.get(name) is not None for name in _BY_POSITION):
        return None
    rows = Packing((targets := positions.targets(host, True)) != IGNORED)
    return Scored(rows, rows.pack(targets)) if rows.count else None


def pack(base: nn.Module, args: object, output: Any) -> None:
    """A forward hook on the base model."""
    if (own := current().scored) is not None:
        output["last_hidden_state"] = own.rows.pack(output["last_hidden_state"])


def pad(own: Scored, output: Any) -> None:
    """TRL's results hold zeros where there is no label, and have none for the last position."""
    for name, value in list(output.items()):
        if isinstance(value, Tensor) and value.shape == own.labels.shape:
            output[name] = own.rows.pad(value)[:, :-1]
