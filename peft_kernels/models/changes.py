"""A ledger of what was done to a model's modules, so that it can be undone."""

from typing import Any

from torch import nn


class _Changes:
    def __init__(self) -> None:
        self.handles: list[Any] = []
        self.added: list[str] = []
        self.replaced: dict[str, Any] = {}


class Ledger:
    """Each changed module holds its own entry under `key`, so a copy of the model gets its own."""

    def __init__(self, key: str) -> None:
        self.key = key

    def change(self, module: nn.Module, /, *handles: Any, **attributes: Any) -> None:
        """Note hooks that were registered, and set attributes."""
        changes = vars(module).setdefault(self.key, _Changes())
        changes.handles += handles
        for name, value in attributes.items():
            if name not in changes.added and (name in vars(module) or name in module._modules or name == "__class__"):
                changes.replaced.setdefault(name, getattr(module, name))
            elif name not in changes.added:
                changes.added.append(name)
            setattr(module, name, value)

    def drop(self, module: nn.Module, name: str) -> None:
        """Undo one added attribute."""
        vars(module)[self.key].added.remove(name)
        delattr(module, name)

    def undo(self, model: nn.Module) -> None:
        for module in list(model.modules()):
            changes = vars(module).pop(self.key, _Changes())
            for handle in changes.handles:
                handle.remove()
            for name in changes.added:
                delattr(module, name)
            for name, value in changes.replaced.items():
                setattr(module, name, value)


FUSED, TRIMMED = Ledger("fused_changes"), Ledger("trimmed_changes")
ROWS = Ledger("row_changes")  # new words' rows, while they train
HELD, ADAPTED = Ledger("held_changes"), Ledger("adapted_changes")  # adapters' modules, and the hooks that run them
