"""Adapters: parallel and sequential ones at a sub-layer, and those at the heads, which the attention runs."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from peft_kernels.methods import Delta
from peft_kernels.models.adapters import mixed_batch
from peft_kernels.models.adapters.registry import choice_at, chosen, running, served
from peft_kernels.models.batch.by_module import laid_out_as
from peft_kernels.models.patch import patch_set
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import LAYER, STACK
from peft_kernels.models.patch.torch_compat import children
from peft_kernels.models.spec.families import SubLayer
from peft_kernels.models.spec.model_spec import ModelSpec, Place
from peft_kernels.models.tuners.base import Site, Tuner, check_plain, places
from peft_kernels.nn import Adapter, HeadAdapter

_INSERTIONS = ("parallel", "sequential")


def _input(args: tuple[Tensor, ...], kwargs: Arguments) -> Tensor:
    return args[0] if args else next(value for value in kwargs.values() if isinstance(value, Tensor))


def note_input(first_matrix: nn.Module, args: tuple[Tensor]) -> None:
    if (call := current().call) is not None:
        call.ffn_input = args[0]


def _note_residual(entrance: nn.Module, args: tuple[Tensor, ...], kwargs: Arguments) -> None:
    if (call := current().call) is not None:
        call.residual = _input(args, kwargs)


def _added(host: nn.Module, attribute: str, x: Tensor, h: Tensor, after_norm: bool = False) -> Tensor:
    """h, plus this pass's adapter on x, if it has one there."""
    adapter = chosen(host, attribute)
    return mixed_batch.update(host, attribute, x, h, after_norm) if adapter is None else adapter(x, residual=h)


def _sequential(result: nn.Module, norm: str, h: Tensor) -> Tensor:
    choice = choice_at(named := children(result)["sequential"])
    kinds = {served(named, name)[0].after_norm for name in getattr(choice, "names", [choice]) if name in named}
    if False in kinds:
        h = _added(result, "sequential", h, h)
    if True not in kinds:
        return h
    if (call := current().call) is None or call.residual is None:
        raise RuntimeError("a sub-layer with a Pfeiffer adapter was called on its own; it needs its layer's norm")
    normed = call.layer.get_submodule(norm)(laid_out_as(call.residual, h) + h)
    return _added(result, "sequential", normed, h, True)


def _add_to_residual(join: nn.Module, args: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """LN(h + x) becomes LN(h + x + A(x))."""
    return args[0], _added(join, "parallel", args[1], args[1])


def _change_result(
    sublayer: SubLayer, result: nn.Module, args: tuple[Tensor, ...], kwargs: Arguments, output: Any
) -> object:
    """h becomes h + A(h) + B(x), after the dropout that the layer would have applied next."""
    h, own, call = output[0] if isinstance(output, (tuple, list)) else output, children(result), current().call
    if "result_dropout" in own:
        h = own["result_dropout"](h)
    if "sequential" in own:
        h = _sequential(result, str(sublayer.norm), h)
    if "parallel" in own:
        x = _input(args, kwargs) if sublayer.result_path == sublayer.path else getattr(call, "ffn_input", None)
        if x is None:
            raise RuntimeError("a matrix with a parallel adapter was called on its own; it needs its FFN's input")
        h = _added(result, "parallel", laid_out_as(x, h), h)
    return type(output)((h, *output[1:])) if isinstance(output, (tuple, list)) else h


def _move_dropouts(found: list[Place]) -> None:
    """A dropout that the layer applies to h moves into the hook on h, so that adapters come after it."""
    for place, dropout in [(p, operator.attrgetter(p.sublayer.dropout)(p.layer)) for p in found if p.sublayer.dropout]:
        (owner, _, name), training = str(place.sublayer.dropout).rpartition("."), place.layer.training
        is_module = isinstance(dropout, nn.Module)
        patch_set.set_attributes(place.at(owner), **{name: nn.Identity().train(training) if is_module else 0.0})
        moved = dropout if is_module else nn.Dropout(dropout).train(training)
        patch_set.set_attributes(place.at(place.sublayer.result_path), result_dropout=moved)


def _patch_sublayer(place: Place) -> None:
    sublayer, result = place.sublayer, place.at(place.sublayer.result_path)
    if any(name in children(result) for name in ("parallel", "sequential", "result_dropout")):
        patch_set.post_hook(result, partial(_change_result, sublayer), with_kwargs=True, prepend=True)
    if sublayer.join is not None and "parallel" in children(place.at(sublayer.join)):
        patch_set.pre_hook(place.at(sublayer.join), _add_to_residual)
    if normed := any(method.after_norm for method, _ in running(result, "sequential")):
        entrance = place.at(place.inputs[0]) if sublayer.kind == "ffn" and place.inputs else place.module
        patch_set.pre_hook(place.at(sublayer.norm) if sublayer.pre_norm else entrance, _note_residual, with_kwargs=True)
    if reads_input := sublayer.result_path != sublayer.path and "parallel" in children(result):
        patch_set.pre_hook(place.at(place.inputs[0]), note_input)
    LAYER[place.layer].needs_call |= normed or reads_input


class BottleneckTuner(Tuner[Delta]):
    method, form = Delta, "adapter"

    def sites(self, spec: ModelSpec, method: Delta) -> Iterator[Site]:
        options = {name: getattr(method, name) for name in ("rank", "scale", "activation", "dropout", "init")}
        for place in places(spec, method, "attention" if method.site == "head" else method.site):
            if method.site == "head":
                check_plain(spec, method, place)
                make: partial[Any] = partial(HeadAdapter, *spec.kv_shape(place), **options)
                yield Site(place.module, "head_adapter", make, (place,))
            elif method.after_norm and place.sublayer.norm is None:
                raise ValueError(f"{method} needs the sub-layer's norm, and {spec.paths[place.module]} has none")
            elif not spec.width(place):
                path = spec.paths[place.module]
                raise ValueError(f"{method} needs one input and a result of its shape, and {path} has none")
            else:
                make = partial(Adapter, spec.width(place), **options)
                yield Site(place.at(place.sublayer.host_path(method.insertion)), method.insertion, make, (place,))

    def patch(self, spec: ModelSpec) -> None:
        for stack in spec.stacks:
            STACK[stack.module].needs_attention |= any(any(running(p.module, "head_adapter")) for p in stack.attentions)
            for layer in stack.layers:
                own = [place for place in stack.places if place.layer is layer]
                if any(any(running(p.at(p.sublayer.host_path(at)), at)) for p in own for at in _INSERTIONS):
                    _move_dropouts(own)
                    for place in own:
                        _patch_sublayer(place)

    def mixes(self, method: Delta) -> bool:
        return method.site != "head"
