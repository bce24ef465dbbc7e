"""What a model holds of its adapters: the modules that were added, and how they came to be there."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from peft_kernels.methods import Delta, HyperGrid, Primitive

BASE = "__base__"  # among `adapter_names`, a row with no adapter


class Named(nn.ModuleDict):
    """Every added module lies in one of these, under its adapter's name."""

    def __init__(self) -> None:
        super().__init__()
        self._methods: dict[str, Primitive] = {}
        self._active: str | None = None


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if name == BASE:
        raise ValueError(f"name is {BASE!r}, which stands for no adapter")
    try:
        Named()[name] = nn.Identity()
    except KeyError as error:
        raise ValueError(f"name is {name!r}, which cannot name a module: {error.args[0]}") from error


def active(host: nn.Module, attribute: str) -> Any:
    """The active adapter's module there, or None."""
    named = host._modules.get(attribute)
    return named._modules.get(str(named._active)) if isinstance(named, Named) else None


@dataclass(frozen=True)
class Record:
    """An adapted model holds one for each adapter in `adapter_records`, and the active one's as `adapter_record`."""

    name: str
    methods: tuple[Primitive, ...]
    attention: str  # the implementation that the model had
    frozen: tuple[str, ...]  # the parameters that did not train before
    additions: tuple[Any, ...] = field(repr=False)
    changed: tuple[str, ...] = ()  # those of the base model that a load or a merge has written

    @property
    def grid(self) -> HyperGrid | None:
        return next((method for method in self.methods if isinstance(method, HyperGrid)), None)

    @property
    def trains_backbone(self) -> bool:
        return self.grid is not None and self.grid.train_backbone

    @property
    def unmixable(self) -> Primitive | None:
        """The first of its methods that cannot serve some rows of a batch and not others."""

        def mixes(method: Primitive) -> bool:
            return isinstance(method, Delta) and (method.site != "head" or method.composition == "gated")

        return next((method for method in self.methods if not mixes(method)), None)


def adapted_models(model: nn.Module) -> list[Any]:
    """The model itself, or those inside a wrapper, such as DDP's or `torch.compile`'s."""
    return [module for module in model.modules() if "adapter_record" in vars(module)]


def added_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for named in model.modules() if isinstance(named, Named) for parameter in named.parameters()}
