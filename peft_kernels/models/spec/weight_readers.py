"""Finding linear layers whose weight is used without a call of them, which would pass over a LoRA.

A run on a CPU does not show them all: Mamba hands weights to its GPU kernel, and only when it trains.
"""

import dis
import functools
import inspect

from torch import nn

from peft_kernels.models.patch.patch_set import original_class

# What may follow `.weight` in code that asks what the tensor is. A slice belongs to an option for tensor parallelism.
_HARMLESS = ("dtype", "device", "shape", "torch", None)


@functools.cache
def _read_by(kind: type) -> frozenset[str]:
    own = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    methods = (value for base in own for name, value in vars(base).items() if name != "__init__")
    found = set()
    for method in (inspect.unwrap(value) for value in methods if inspect.isfunction(value)):
        steps = list(dis.get_instructions(method))
        for owner, weight, after in zip(steps, steps[1:], steps[2:], strict=False):
            if (owner.opname, weight.opname, weight.argval) == ("LOAD_ATTR", "LOAD_ATTR", "weight"):
                asks = after.opname.startswith("LOAD") and after.argval in _HARMLESS
                found |= set() if asks else {owner.argval}
    return frozenset(found)


def is_read_directly(root: nn.Module, path: str) -> bool:
    """By the code of the module that holds it."""
    parent, _, name = path.rpartition(".")
    return name in _read_by(original_class(root.get_submodule(parent)))
