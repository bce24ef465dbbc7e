"""`disable_adapter`: the base model's results, for one thread."""

import contextlib
from collections.abc import Iterator

from torch import nn

from peft_kernels.models.adapters import lifecycle, registry
from peft_kernels.models.patch.state import STATE
from peft_kernels.models.peft_compat import check_module, peft_models


@contextlib.contextmanager
def disable_adapter(model: nn.Module) -> Iterator[None]:
    """Inside the block, this thread's calls of the model run no adapter, and the task head from before the first.

    Other threads go on with the active adapter. On a `PeftModel` this is peft's `disable_adapter`, for all threads.
    """
    check_module(model)
    adapted, tuned = registry.adapted_models(model), peft_models(model)
    if not adapted and not tuned:
        raise ValueError(f"there is nothing to disable: {type(model).__name__} has no adapter from adapt, load or peft")
    for part in adapted:
        if changes := lifecycle.own_changes(part, part.adapter_record):
            raise ValueError(
                f"the adapter {part.adapter_record.name!r} changes {changes[0]}, so the base model's results are "
                "gone; load the base again for them"
            )
    with contextlib.ExitStack() as stack:
        for own in (STATE[part].registry for part in adapted):
            registry.thread.disabled.append(own)
            stack.callback(registry.thread.disabled.remove, own)
        for part in tuned:
            stack.enter_context(part.disable_adapter())
        yield
