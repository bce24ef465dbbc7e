"""From a parameter budget to a method's sizes."""

import re

from torch import nn

from peft_kernels.methods import MAM, Prefix
from peft_kernels.models.adapters.registry import base_parameters
from peft_kernels.models.spec.model_spec import ModelSpec

TINY = 0.001  # of the base: up to here, He et al. found that heads make the best use of parameters
LONGEST_PREFIX = 30  # beyond which the FFN does


def _parameters(budget: object, base: int) -> int:
    if isinstance(budget, str) and (share := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", budget)):
        return int(float(share[1]) / 100 * base)
    if type(budget) is not int:
        raise ValueError(f"budget is {budget!r}; it must be a share such as '0.5%', or a whole number of parameters")
    return budget


def for_budget(model: nn.Module, budget: str | int, *, prefix_hidden: int | None = None) -> Prefix | MAM:
    """The largest method that stays within the budget, shared out as He et al. advise.

    Up to 0.1% of the base model, all goes to a prefix. Above that, the prefix takes half until it is 30 long, and a
    parallel adapter at the FFN takes the rest.

    Args:
        budget: a share of the base model's parameters, such as "0.5%", or a number of them. A task head is extra.
        prefix_hidden: the width of a network that makes the prefix. That is extra too, until `merge` removes it.
    """
    spec = ModelSpec.for_adapting(model)
    head = {parameter for module in spec.task_head for parameter in module.parameters(recurse=False)}
    base = sum(parameter.numel() for parameter in set(base_parameters(model).values()) - head)
    total, width = _parameters(budget, base), spec.width()
    shapes = [spec.kv_shape(place) for place in spec.places if place.sublayer.kind != "ffn"]
    per_position, ffns = sum(2 * heads * size for heads, size in shapes), len(spec.places) - len(shapes)
    if not (shapes and ffns):
        raise ValueError(f"a budget is shared between attentions and FFNs, and {type(model).__name__} lacks one kind")
    if total < per_position:
        raise ValueError(
            f"a budget of {budget} is {total:,} parameters, and the shortest prefix takes {per_position:,}"
        )
    length = max(1, min(int(max(total / 2, min(total, TINY * base))) // per_position, LONGEST_PREFIX))
    rank = ((total - length * per_position) // ffns - width) // (2 * width + 1)
    if total <= TINY * base or rank < 1:
        return Prefix(total // per_position, prefix_hidden)
    return MAM(length, rank, prefix_hidden=prefix_hidden)
