"""What a model holds of its adapter: the modules that were added, and how they came to be there."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from peft_kernels.methods import HyperGrid, Primitive


class Named(nn.ModuleDict):
    """Every added module lies in one of these, under the adapter's name."""

    def __init__(self, name: str, module: nn.Module, method: Primitive) -> None:
        try:
            super().__init__({name: module})
        except KeyError as error:
            raise ValueError(f"name is {name!r}, which cannot name a module: {error.args[0]}") from error
        self._method = method


@dataclass(frozen=True)
class Record:
    """The model that `adapt` was called on holds this as `adapter_record`."""

    name: str
    methods: tuple[Primitive, ...]
    attention: str  # the implementation that it had
    frozen: tuple[str, ...]  # the parameters that did not train before
    additions: int  # how many modules were added
    changed: tuple[str, ...] = ()  # those of the base model that a load or a merge has written

    @property
    def grid(self) -> HyperGrid | None:
        return next((method for method in self.methods if isinstance(method, HyperGrid)), None)

    @property
    def trains_backbone(self) -> bool:
        return self.grid is not None and self.grid.train_backbone


def adapted_models(model: nn.Module) -> list[Any]:
    """The model itself, or those inside a wrapper, such as DDP's or `torch.compile`'s."""
    return [module for module in model.modules() if "adapter_record" in vars(module)]


def added_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for named in model.modules() if isinstance(named, Named) for parameter in named.parameters()}
