"""The parity probe of a whole layer: does its own `forward` compute the blocks' formula of its parts?"""

import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.fused_layer.parts import Parts, parts_of
from peft_kernels.models.patch import hf_compat
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import original_class
from peft_kernels.models.spec import probe, user_code
from peft_kernels.models.spec.families import SubLayer
from peft_kernels.models.spec.model_spec import parameters_of
from peft_kernels.models.spec.probe import shape_of

_PROBE, _SEEN = "peft_kernels_probe", "peft_kernels_seen"
_BATCH, _LENGTH, _MOST_VERDICTS = 2, 3, 4096
_LIBRARIES = {"transformers", "torch", "kernels", "huggingface_hub", *sys.stdlib_module_names}
_SCALARS = (bool, int, float, str, type(None))
# What a layer takes and its attention function does not.
CONSUMED = frozenset(("hidden_states", "attention_mask", "position_embeddings", "encoder_attention_mask"))


class AttentionCall(NamedTuple):
    """How the layer's own code calls its attention function and its cache."""

    head_size: int
    options: dict[str, object]  # besides the layer's own keyword arguments
    cache_takes_keywords: bool


_verdicts: dict[object, AttentionCall | str] = {}


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> tuple[Tensor, None]:
    options.pop(_SEEN).append((q, k, v, mask, options))
    return _attended(q), None


AttentionInterface.register(_PROBE, _attend)


def _attended(q: Tensor) -> Tensor:
    return probe.values(*q.transpose(1, 2).shape).contiguous()


class _Cache:
    keywords: tuple[str, ...] = ()

    def update(self, k: Tensor, v: Tensor, layer: int, **keywords: object) -> tuple[Tensor, Tensor]:
        self.keywords = tuple(keywords)
        return k + layer + 1, -v


def _heads(parts: Parts, x: Tensor, size: int, cos: Tensor, sin: Tensor) -> list[Tensor]:
    x = parts.attention_norm(x) if parts.pre_norm else x
    heads = [linear(x).unflatten(-1, (-1, size)) for linear in parts.qkv]
    for index, norm in enumerate(parts.head_norms):
        heads[index] = norm(heads[index])
    for index in (0, 1) if parts.pre_norm else ():
        low, high = heads[index].chunk(2, -1)
        heads[index] = heads[index] * cos[:, :, None] + torch.cat([-high, low], -1) * sin[:, :, None]
    return [rows.transpose(1, 2) for rows in heads]


def _output(parts: Parts, x: Tensor, attended: Tensor) -> Tensor:
    total = x + (parts.attention_end or nn.Identity())(parts.output(attended.flatten(2)))
    normed = (parts.ffn_norm if parts.pre_norm else parts.attention_norm)(total)
    inner = parts.activation(parts.first[0](normed)) * (parts.first[1](normed) if len(parts.first) > 1 else 1)
    y = (parts.ffn_end or nn.Identity())(parts.last(inner))
    return total + y if parts.pre_norm else parts.ffn_norm(normed + y)


def _stub(layer: nn.Module, attention: SubLayer, ffn: SubLayer) -> tuple[nn.Module, Parts]:
    """In the layer's own mode. The dropouts that the formula has become functions that commute with nothing."""
    stub, modes = probe.stub_copy(layer), {path: module.training for module, path in base_modules(layer).items()}
    for module, path in base_modules(stub).items():
        module.training = modes.get(path, False)
        if "config" in vars(module):
            hf_compat.set_attention_name(module.config, _PROBE)
    vars(stub)["gradient_checkpointing"] = False
    for sublayer, function in () if attention.pre_norm else ((attention, nn.Softsign()), (ffn, nn.Tanh())):
        stub.set_submodule(str(sublayer.result), function)
    parts = parts_of(stub, attention, ffn)
    assert parts is not None
    return stub, parts


def _run(layer: nn.Module, attention: SubLayer, ffn: SubLayer, size: int, width: int) -> AttentionCall | str:
    (stub, parts), cache, seen = _stub(layer, attention, ffn), _Cache(), list[Any]()
    x, (cos, sin) = probe.values(_BATCH, _LENGTH, width + 9)[..., 9:], probe.values(2, _BATCH, _LENGTH, size)
    far = torch.arange(-_LENGTH, 0)[None] + getattr(parts.attention.config, "max_position_embeddings", 64)
    names, index = parameters_of(type(stub)), getattr(parts.attention, "layer_idx", None)
    given: Arguments = {"attention_mask": (mask := torch.zeros(1)), "position_ids": far, _SEEN: seen}
    given |= {"position_embeddings": (cos, sin)} if parts.pre_norm else {}
    given |= {name: cache for name in hf_compat.CACHE_NAMES if name in names and index is not None}
    with probe.NothingUnseen():
        result = stub(x, **given)
    [(*theirs, their_mask, options)] = seen
    q, k, v = _heads(parts, x, size, cos, sin)
    keywords = cache.keywords
    ours = q, *(cache.update(k, v, index) if index is not None else (k, v))
    if not all(map(probe.agree, (*ours, _output(parts, x, _attended(q))), (*theirs, result))):
        return "in a probe, its own code gave other results"
    own = {name: value for name, value in options.items() if name not in (*given, *names) and value is not None}
    if (
        their_mask is not mask
        or keywords not in ((), ("kwargs",))
        or not all(type(v) in _SCALARS for v in own.values())
    ):
        return "it hands its attention function or its cache something of its own"
    return AttentionCall(size, own, bool(keywords))


def _functions(kind: type) -> list[Any]:
    """Of a class and of its file, as they are now. Someone may have replaced the one that applies RoPE."""
    found = *vars(kind).values(), *vars(sys.modules.get(kind.__module__, kind)).values()
    return [value for value in found if callable(value) and not isinstance(value, type)]


def _is_from_a_library(function: object) -> bool:
    return user_code.origin(function).partition(".")[0] in _LIBRARIES


def _settings(owner: object) -> tuple[object, ...]:
    own = ((name, value) for name, value in vars(owner).items() if type(value) in _SCALARS)
    return tuple((name, value) for name, value in own if not name.startswith(("_", "peft_kernels", "gradient_")))


def attention_call(
    layer: nn.Module, parts: Parts, attention: SubLayer, ffn: SubLayer, size: int
) -> AttentionCall | str:
    """Or why the layer is not the formula. Layers that are alike in classes, code and settings share a verdict."""
    linears = {*parts.qkv, parts.output, *parts.first, parts.last}
    modules = user_code.modules_in([layer], None, linears)
    functions = [*_functions(original_class(layer)), *(original_class(module).forward for module in modules)]
    if foreign := [function for function in functions if not _is_from_a_library(function)]:
        return f"a function of its file was replaced by one of {user_code.origin(foreign[0])}"
    shapes = tuple(shape_of(getattr(m, "base_layer", m)) for m in (*parts.qkv, parts.output, *parts.first, parts.last))
    described = ((original_class(module), _settings(module)) for module in modules)
    key = attention, ffn, size, shapes, _settings(parts.attention.config), *functions, *described
    if (verdict := _verdicts.get(key)) is None:
        run = partial(_run, layer, attention, ffn, size, shapes[0][1])
        verdict = probe.attempt(run, lambda error: f"a probe of it failed with {error!r}") or ""
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        _verdicts[key] = verdict
    return verdict
