"""Fitting an adapter to the same base under another head, or under none.

A model with a head has its base's keys under a prefix, such as "bert.", and one without has them bare.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.methods import BitFit, Delta, Primitive
from peft_kernels.models.adapters.task_heads import is_pooler
from peft_kernels.models.patch.torch_compat import children
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.tuners import tuner_of

Move = Callable[[str], str | None]  # from a saved key or path to the model's; None for one that is left out


def _top(key: str) -> str:
    return key.partition(".")[0]


def _mover(saved: Saved, spec: ModelSpec, head: bool) -> Move:
    model, prefix = spec.model, spec.model.base_model_prefix
    tops, own, is_bare = set(map(_top, saved.tensors)), set(children(model)), model.base_model is model
    gains = not is_bare and prefix not in tops and (saved.is_ours or tops & set(children(model.base_model)))
    loses, has_pooler = is_bare and prefix in tops, any(map(is_pooler, spec.paths.values()))

    def move(key: str) -> str | None:
        if is_pooler(key) and not has_pooler:  # its head reads none
            return None
        if _top(key) == prefix:
            return key.removeprefix(f"{prefix}.") if loses else key
        if gains and _top(key) not in own:
            return f"{prefix}.{key}"
        lacked = _top(key) not in own and prefix in tops
        return None if lacked and (loses or not head) else key

    return move


def _methods(saved: Saved, move: Move) -> Iterator[Primitive]:
    """A LoRA's targets are the ends of its matrices' paths, and go where those do."""
    hosts = {key.rpartition(f".lora.{saved.name}.")[0] for key in saved.tensors} - {""}

    def moved(target: str) -> str | None:
        if target in hosts:
            return move(target)
        matched = [host for host in hosts if host.endswith(f".{target}")]
        return target if not matched or any(map(move, matched)) else None

    for method in saved.methods:
        if not isinstance(method, Delta) or method.targets is None:
            yield method
        elif targets := list(filter(None, map(moved, method.targets))):
            yield replace(method, targets=targets)


def _untrained_pooler(saved: Saved, spec: ModelSpec) -> Iterator[tuple[str, torch.Tensor]]:
    """BitFit's changes to a pooler that the saved model lacked."""
    for method in (method for method in saved.methods if isinstance(method, BitFit)):
        for site in (site for site in tuner_of(method).sites(spec, method) if is_pooler(spec.paths[site.host])):
            path = f"{spec.paths[site.host]}.{site.attribute}.{saved.name}."
            yield from site.make().state_dict(prefix=path).items()


def fitted(saved: Saved, spec: ModelSpec, head: bool) -> Saved:
    """With this model's keys. `head` says whether the caller wants the saved head."""
    model, kind = spec.model, type(spec.model).__name__
    if (
        saved.base.get("class") == kind
        or saved.base.get("model_type", model.config.model_type) != model.config.model_type
    ):
        return saved
    move = _mover(saved, spec, head)
    keys = {key: move(key) for key in saved.tensors}
    methods = tuple(_methods(saved, move))
    if saved.methods and not methods:
        raise CheckpointError(f"the adapter lies in its model's head alone, and this {kind} has no such head")
    if head and (lost := [key for key, new in keys.items() if new is None and not is_pooler(key)]):
        warnings.warn(
            f"{kind} has no head for the adapter's {_top(lost[0])}, so that is left out; pass head=False to say so",
            stacklevel=4,
        )
    tensors = {new: saved.tensors[key] for key, new in keys.items() if new is not None}
    frozen = set(filter(None, map(move, saved.frozen)))
    return replace(saved, methods=methods, tensors=dict(_untrained_pooler(saved, spec)) | tensors, frozen=frozen)
