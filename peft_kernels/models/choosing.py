"""`adapter_names`, at the model's own `forward` and `generate`."""

import threading
from typing import Any

from peft_kernels.models import gating
from peft_kernels.models.call_state import frame, remembered
from peft_kernels.models.hooks import Keywords, by_name
from peft_kernels.models.mixture import ADAPTER_NAMES, Mixture, batch_size


class _Running(threading.local):
    def __init__(self) -> None:
        self.model: Any = None  # the outermost one, whose call has set `frame.outside`
        self.generating: tuple[Any, Mixture] | None = None


_running = _Running()


def _mixture(model: Any, args: tuple[Any, ...], kwargs: Keywords) -> Mixture:
    return Mixture(kwargs[ADAPTER_NAMES], model.mixing_obstacles, batch_size(by_name(("inputs",), args, kwargs)))


def enter_model(model: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords] | None:
    """`generate` leaves the names out of some passes, such as those for guidance and for Whisper's language."""
    mixture = kwargs.get(ADAPTER_NAMES)
    if mixture is None and _running.generating is not None and _running.generating[0] is model:
        mixture = _running.generating[1]
    if _running.model is model:  # torch runs no hook after Ctrl-C
        leave_model(model, (), None)
    if mixture is None or mixture is frame.outside:
        return None
    if not isinstance(mixture, Mixture):  # a loop of the user's own goes on from a cache, which keeps what was gathered
        made = _mixture(model, args, kwargs)
        mixture = remembered(gating.cache_in(kwargs), repr(mixture), lambda: made)
        mixture = mixture if mixture.obstacles is made.obstacles else made  # the adapters have changed since
    frame.outside, _running.model = mixture, model
    return args, kwargs | {ADAPTER_NAMES: mixture}


def leave_model(model: Any, args: Any, output: Any) -> None:
    if _running.model is model:
        frame.outside = _running.model = None


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the model's, so that the names are counted before rows turn into beams."""
    if kwargs.get(ADAPTER_NAMES) is None:
        return type(model).generate(model, *args, **kwargs)
    kwargs[ADAPTER_NAMES] = mixture = _mixture(model, args, kwargs)
    before, _running.generating = _running.generating, (model, mixture)
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        _running.generating = before


def accept_arguments(model: Any, arguments: dict[str, Any]) -> None:
    """Stands in for the check by which `generate` refuses arguments that `forward` does not name."""
    rest = {name: value for name, value in arguments.items() if name not in (gating.TASK_IDS, ADAPTER_NAMES)}
    type(model)._validate_model_kwargs(model, rest)
