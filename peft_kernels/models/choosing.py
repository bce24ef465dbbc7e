"""`adapter_names`, at the model's own `forward` and `generate`."""

from typing import Any

from peft_kernels.models import gating
from peft_kernels.models.call_state import frame, remembered
from peft_kernels.models.hooks import Keywords, by_name
from peft_kernels.models.mixture import ADAPTER_NAMES, Mixture, batch_size


def _mixture(model: Any, arguments: Keywords) -> Mixture:
    names = arguments[ADAPTER_NAMES]
    return names if isinstance(names, Mixture) else Mixture(names, model.mixing_obstacles, batch_size(arguments))


def enter_model(model: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords] | None:
    """A loop of the user's own goes on from a cache, which keeps what was gathered for these names."""
    if kwargs.get(ADAPTER_NAMES) is None:
        return None
    arguments = by_name(model.trimming.parameters, args, kwargs)
    mixture = _mixture(model, arguments)
    if mixture is not kwargs[ADAPTER_NAMES]:
        made, key = mixture, repr(kwargs[ADAPTER_NAMES])
        mixture = remembered(gating.cache_in(arguments), key, lambda: made)
    frame.outside = mixture
    return args, kwargs | {ADAPTER_NAMES: mixture}


def leave_model(model: Any, args: Any, output: Any) -> None:
    if frame.outside is not None:
        frame.outside = None


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the model's, so that the names are counted before rows turn into beams."""
    if kwargs.get(ADAPTER_NAMES) is not None:
        kwargs[ADAPTER_NAMES] = _mixture(model, by_name(("inputs",), args, kwargs))
    return type(model).generate(model, *args, **kwargs)


def accept_arguments(model: Any, arguments: dict[str, Any]) -> None:
    """Stands in for the check by which `generate` refuses arguments that `forward` does not name."""
    rest = {name: value for name, value in arguments.items() if name not in (gating.TASK_IDS, ADAPTER_NAMES)}
    type(model)._validate_model_kwargs(model, rest)
