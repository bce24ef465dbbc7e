"""What makes the entry points take a `SentenceTransformer` or a `CrossEncoder`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from peft_kernels import sentence
from peft_kernels.checkpoint import loading, saving
from peft_kernels.checkpoint.files import Folder
from peft_kernels.models.patch.torch_compat import is_sharded

Function = TypeVar("Function", bound=Callable[..., Any])


def changes(function: Function, part: Callable[[nn.Module], nn.Module] | None = None) -> Function:
    """For a function that changes a model and returns it. With `part`, it is given that, and takes `unpad`."""

    @functools.wraps(function)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if part is not None and sentence.is_pipeline(model):
            function(part(model), *args, **kwargs | {"unpad": sentence.unpad_for(model, kwargs.get("unpad"))})
        else:
            function(model, *args, **kwargs)
        sentence.follow(model)
        return model

    return cast(Function, call)


def adds_adapter(function: Function) -> Function:
    return changes(function, sentence.backbone)


@functools.wraps(loading.load)
def load(model: Any, folder: Folder, *args: Any, **kwargs: Any) -> Any:
    others = sentence.other_modules(model, folder)
    adds_adapter(loading.load)(model, folder, *args, **kwargs)
    for module, state in others.items():
        module.load_state_dict(state)
    return model


@functools.wraps(saving.save)
def save(model: Any, folder: Folder, name: str | None = None) -> None:
    if not sentence.is_pipeline(model) or name is not None or any(map(is_sharded, model.modules())):
        saving.save(model, folder, name)
    elif saving.the_adapted(model, "save", "save_pretrained") and saving.is_rank_0():
        model.save(str(folder), create_model_card=False)
