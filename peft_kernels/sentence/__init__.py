"""Models of sentence-transformers. That library is an extra, and slow to import, so it is only looked for."""

import copy
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from peft_kernels.checkpoint import files
from peft_kernels.checkpoint.files import CheckpointError, Folder
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import patch_set
from peft_kernels.models.patch.state import STATE, Unpad, records

MODULES = "modules.json"
_MASKING = ("Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "SpladePooling")


def _is(module: object, name: str) -> bool:
    """Of that class of theirs, by a name that has moved between their versions."""
    return any(kind.__name__ == name and _is_theirs(kind.__module__) for kind in type(module).__mro__)


def _is_theirs(reference: str) -> bool:
    return reference.startswith(("sentence_transformers.", f"{__name__}."))


def is_pipeline(model: object) -> bool:
    """Whether it is a `SentenceTransformer`, a `CrossEncoder` or the like."""
    return "sentence_transformers" in sys.modules and _is(model, "BaseModel")


def transformers_in(model: nn.Module) -> list[Any]:
    """Their modules that hold a transformers model."""
    modules = base_modules(model) if "sentence_transformers" in sys.modules else ()
    return [module for module in modules if _is(module, "Transformer")]


def backbone(model: nn.Module) -> Any:
    """The one transformers model of a pipeline. Anything else is its own."""
    if not is_pipeline(model):
        return model
    if len(found := transformers_in(model)) != 1:
        raise ValueError(f"{type(model).__name__} holds {len(found)} transformers models, and one is needed")
    return found[0].model


def masks_padding(references: Iterable[str]) -> bool:
    """Whether modules of these classes read no padded position."""
    return all(_is_theirs(reference) and reference.rpartition(".")[2] in _MASKING for reference in references)


def unpad_for(model: nn.Module, given: Unpad | None) -> Unpad | None:
    """We can make the promise of "always" for their own pooling. A query's expansion reads masked tokens."""
    if given not in (None, True) or not is_pipeline(model):
        return given
    if given is None and any(state.options.unpad is not True for state in map(STATE.get, base_modules(model)) if state):
        return None
    known = masks_padding(f"{type(module).__module__}.{type(module).__name__}" for module in model.children())
    plain = not any(getattr(module, "query_expansion", None) for module in transformers_in(model))
    return "always" if known and plain else given


class _Called:
    """A model whose `forward` is a call of it, hooks and all."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.forward = model, model.__call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Theirs calls the model's `forward`, which would pass over all that plans a pass."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), model=_Called(module.model))
    return type(module).forward(view, *args, **kwargs)


def follow(model: nn.Module) -> None:
    """After each change to a model: patch the modules around it as it now needs, or restore them."""
    for module in transformers_in(model):
        from peft_kernels.sentence import transformer

        patch_set.undo([module], lasting=True)
        if any(map(STATE.get, base_modules(module))):
            patch_set.override_call(module, "forward", _forward, lasting=True)
        if not transformer.choose_class(module) and records(module.model):
            message = f"{type(module).__name__} will not open an adapter by itself; open its base, and call pk.load"
            warnings.warn(message, stacklevel=3)


def other_modules(model: Any, folder: Folder) -> dict[nn.Module, dict[str, Any]]:
    """The saved weights of a pipeline's other modules, such as a `Dense`."""
    if not is_pipeline(model) or not (path := Path(folder, MODULES)).is_file():
        return {}
    found, entries = {}, {entry["name"]: entry for entry in files.read_json(path, list)}
    for name, module in model.named_children():
        if module.state_dict() and not _is(module, "Transformer"):
            if name not in entries or entries[name]["type"].rpartition(".")[2] != type(module).__name__:
                raise CheckpointError(f"wrong base: {path} has no {type(module).__name__} as the module {name}")
            found[module] = files.read_tensors(Path(folder, entries[name]["path"]), files.WEIGHTS, "pytorch_model.bin")
            try:
                copy.deepcopy(module).load_state_dict(found[module])
            except RuntimeError as error:
                raise CheckpointError(f"wrong base: the saved {type(module).__name__} does not fit: {error}") from error
    return found
