"""What a model holds of its adapters, and walks that leave them out, so that no cost grows with their number."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from peft_kernels.methods import HyperGrid, Primitive
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.torch_compat import children

BASE = "__base__"  # among `adapter_names`, a row with no adapter


@dataclass(frozen=True)
class Record:
    """One adapter. An adapted model has the active one's as `adapter_record`."""

    name: str
    methods: tuple[Primitive, ...]
    sites: dict[tuple[str, str], tuple[Primitive, tuple[int, ...]]]  # by host's path and attribute; the layers served
    unmixable: Primitive | None  # the first of its methods that cannot serve some rows of a batch and not others
    changed: tuple[str, ...] = ()  # the base model's parameters that a load or a merge has written

    @property
    def grid(self) -> HyperGrid | None:
        return next((method for method in self.methods if isinstance(method, HyperGrid)), None)

    @property
    def trains_backbone(self) -> bool:
        return self.grid is not None and self.grid.train_backbone


class _Thread(threading.local):
    def __init__(self) -> None:
        self.disabled: list[AdapterRegistry] = []  # never assigned again: `torch.compile` would lose that


thread = _Thread()


class AdapterRegistry:
    """It holds paths and no modules, so it keeps none alive."""

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.active = BASE
        self.frozen: set[str] = set()  # the parameters that did not train before the first adapter
        self.labels: dict[str, dict[str, object]] = {}  # of each adapter that is not active, and of the base
        self.unmixable: dict[str, str | None] = {}  # every adapter, with why a batch cannot mix it

    @property
    def selected(self) -> str:
        """What a call from this thread runs: the active adapter, or under `disable_adapter` none."""
        return BASE if any(registry is self for registry in thread.disabled) else self.active


class Named(nn.ModuleDict):
    """Every added module lies in one of these, under its adapter's name. A public attribute would clash with one."""

    def __init__(self, registry: AdapterRegistry, site: tuple[str, str]) -> None:
        super().__init__()
        self._registry, self._site = registry, site


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if name == BASE:
        raise ValueError(f"name is {BASE!r}, which stands for no adapter")
    try:
        Named(AdapterRegistry(), ("", ""))[name] = nn.Identity()
    except KeyError as error:
        raise ValueError(f"name is {name!r}, which cannot name a module: {error.args[0]}") from error


def choice_in(registry: AdapterRegistry) -> Any:
    """This pass's adapter, by name or as a `MixedBatch`. Outside a pass of its model, the active one."""
    context = current()
    return context.adapter if context.state is not None and context.state.registry is registry else registry.selected


def choice_at(named: Named) -> Any:
    return choice_in(named._registry)


def chosen(host: nn.Module, attribute: str) -> Any:
    """The module there of this pass's adapter, or None. In a mixed batch it is None too."""
    named = children(host).get(attribute)
    return None if named is None else children(named).get(choice_in(named._registry))


def served(named: Named, name: str) -> tuple[Any, tuple[int, ...]]:
    """The method of an adapter's module, and the layers that it serves."""
    return named._registry.records[name].sites[named._site]


def running(host: nn.Module, attribute: str) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The same, for all there that a pass can choose: the active adapter, and those that a batch can mix."""
    for name in (named := children(host).get(attribute, ())):
        if name == named._registry.active or named._registry.records[name].unmixable is None:
            yield served(named, name)


def base_modules(model: nn.Module) -> dict[nn.Module, str]:
    """As `named_modules`, without the adapters' modules."""
    paths: dict[nn.Module, str] = {}
    waiting = [("", model)]
    while waiting:
        path, module = waiting.pop()
        if module is not None and module not in paths and not isinstance(module, Named):
            paths[module] = path
            waiting += [(f"{path}.{name}" if path else name, m) for name, m in reversed(children(module).items())]
    return paths


def base_parameters(model: nn.Module, tied: bool = False) -> dict[str, nn.Parameter]:
    """As `named_parameters`, without the adapters'. With `tied`, one that has several keys stands under each."""
    found = {key: t for key, t in base_state(model, "", _add_parameters).items() if isinstance(t, nn.Parameter)}
    first = {parameter: key for key, parameter in reversed(found.items())}
    return {key: parameter for key, parameter in found.items() if tied or first[parameter] == key}


def _add_parameters(module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
    state |= {prefix + name: parameter for name, parameter in torch_compat.own_tensors(module)[0].items()}


def base_state(
    model: nn.Module, prefix: str = "", add: Callable[..., None] = torch_compat.add_own_state
) -> dict[str, Tensor]:
    """As `state_dict`, without the adapters' modules."""
    state: dict[str, Tensor] = {}
    add(model, state, prefix)
    for name, child in children(model).items():
        state |= {} if child is None or isinstance(child, Named) else base_state(child, f"{prefix}{name}.", add)
    return state


def containers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Named]]:
    """Each `Named`, with its host and its path."""
    for host, path in base_modules(model).items():
        yield from ((host, f"{path}.{n}".lstrip("."), m) for n, m in children(host).items() if isinstance(m, Named))


def adapted_models(model: nn.Module) -> list[Any]:
    """The model itself, or those inside a wrapper, such as DDP's or `torch.compile`'s."""
    return [module for module in base_modules(model) if "adapter_record" in vars(module)]
