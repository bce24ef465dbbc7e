"""A new prefix's first keys and values, from a pass of the base model.

Small random keys score about 0 against any query, which in many heads is more than the text's keys score together. So
by default the keys move against a head's mean query until λ is near zero, and the values to the head's mean output.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peft_kernels.backends.choice import use_backend
from peft_kernels.methods import Delta
from peft_kernels.models.adapters.registry import BASE, base_parameters
from peft_kernels.models.layers import own_attention
from peft_kernels.models.layers.attention import ANY_OTHER, FUSED, original_of
from peft_kernels.models.layers.trial_run import trial_run
from peft_kernels.models.patch import configs, context, dispatch
from peft_kernels.models.patch.context import ForwardContext
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import STATE
from peft_kernels.models.spec.discovery import examples
from peft_kernels.models.spec.model_spec import ModelSpec, Place, parameters_of
from peft_kernels.models.tuners.base import Addition

GATE = 0.01  # the mean λ that is aimed at
_ROWS, _TOKENS = 8, 16  # of random text
_MOST_QUERIES = 512  # of a KV head
_LONGEST_KEY = 3.0  # as a multiple of the text's. Where the queries point every way, no key could close the gate
_LENGTHS = 96  # that are tried up to there


class Sample(NamedTuple):
    """Of one attention, by KV head."""

    queries: Tensor  # [H, N, D], scaled as for the scores
    lse: Tensor  # [H, N], of the text's scores
    output: Tensor  # [H, Dv], the mean
    key_norm: Tensor  # [H], the mean


def _sample(q: Tensor, k: Tensor, lse: Tensor, out: Tensor) -> Sample:
    """From [B, heads, S, ...], where k has the KV heads."""

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (k.shape[1], -1)).transpose(0, 1).flatten(1, 3).float()

    step = math.ceil(lse.numel() / k.shape[1] / _MOST_QUERIES)
    found = by_head(q)[:, ::step], by_head(lse)[:, ::step], by_head(out).mean(1), k.float().norm(dim=-1).mean((0, 2))
    return Sample(*(tensor.cpu() for tensor in found))


def _of_heads(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, bias: Tensor | None = None) -> Sample:
    q = q.float() * (scale or q.shape[3] ** -0.5)
    keys, values = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ keys.mT + (0 if bias is None else bias)
    if causal:
        scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(k.shape[2] - q.shape[2] + 1)
    return _sample(q, k, scores.logsumexp(3), scores.softmax(3) @ values)


class _Sampling(own_attention.AttentionMode):
    """Of an attention that calls no interface."""

    def __init__(self, place: Place, causal: bool, keep: Callable[[Sample], None]) -> None:
        super().__init__(place.heads, None)
        self.causal, self.keep, self.seen = causal, keep, list[Tensor]()

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs, before = (
            getattr(function, "__name__", ""),
            kwargs or {},
            (self.q is None, self.count, self.is_done),
        )
        if name == own_attention.SDPA:
            q, k, v, _, _, options = own_attention.sdpa_arguments(*args, **kwargs)
            self.keep(_of_heads(q, k, v, self.causal, options.get("scale")))
        result: Any = super().__torch_function__(function, types, args, kwargs)
        if before[0] and self.q is not None:
            self.seen += [self.q, own_attention.operands(name, args, kwargs)[1].mT]
        elif self.count and not before[1]:
            self.seen.append(args[0])
        elif self.is_done and not before[2]:
            assert self.heads.shape is not None
            q, k, scores, out = (t.reshape(-1, self.heads.shape[0], *t.shape[-2:]) for t in (*self.seen, result))
            scale = q.shape[3] ** -0.5 / self.heads.query_scale
            self.keep(_sample(q * scale, k, scores.float().logsumexp(3), out))
        return result


@contextlib.contextmanager
def _in_mode(module: nn.Module, mode: Callable[[], _Sampling]) -> Iterator[None]:
    with contextlib.ExitStack() as running:

        def enter(*_: object) -> None:
            running.enter_context(mode())

        with module.register_forward_pre_hook(enter), module.register_forward_hook(lambda *_: running.close()):
            yield


def _part(spec: ModelSpec) -> Any:
    """The least of the model that runs all its stacks."""
    return spec.embedder if len(spec.stacks) == 1 and spec.embedder is not None else spec.model.base_model


def _observe(spec: ModelSpec, observer: Callable[..., None], inputs: Arguments) -> None:
    model, before = spec.model, configs.holders(spec.model)
    switches = all(place.heads.interface for stack in spec.stacks for place in stack.attentions)
    try:
        configs.switch_attention(model, lambda own: FUSED.get(original_of(own), ANY_OTHER) if switches else None)
        with trial_run(model), use_backend("reference"):
            own = ForwardContext(STATE.get(model), adapter=BASE, observer=observer, keeps_attention=True)
            context.run(own, partial(_part(spec), **inputs))
    finally:
        for module, config in before.items():
            module.config = config


def from_text(spec: ModelSpec, method: Delta, additions: Sequence[Addition]) -> None:
    """The base model's keys and values for it. Both stacks of an encoder-decoder read it."""
    model, found = spec.model, dict[nn.Module, tuple[Tensor, Tensor]]()
    if spec.embedder is None:
        raise ValueError(f"a prefix cannot start from text, since {type(model).__name__} reads none")
    if model.device.type == "meta":
        raise ValueError("a prefix cannot start from text on the meta device, where the model cannot run")
    ids = list(itertools.islice(itertools.cycle(method.tokens or ()), method.rank))
    size, names = model.get_input_embeddings().num_embeddings, ("input_ids", "decoder_input_ids")
    if bad := [token for token in ids if not 0 <= token < size]:
        raise ValueError(
            f"the prefix's text has the token {bad[0]}, but the model has {size}; is the tokenizer its own?"
        )
    inputs = dict.fromkeys(names[: len(spec.stacks)], torch.tensor([ids], device=model.device))
    _observe(spec, lambda module, k, v, *_: found.update({module: (k[0], v[0])}), inputs)
    for site, network, _ in additions:
        if any(place.module not in found for place in site.places):
            raise ValueError("a text gives cross-attention no keys without an encoder; use attentions='self'")
        network.start_from([found[place.module] for place in site.places])


def _inputs(spec: ModelSpec) -> Iterator[Arguments]:
    """To be tried in turn. Where positions rotate the queries, the rows start at positions up to the model's last."""
    base, config = _part(spec), spec.model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or 0
    for inputs in examples.examples(base):
        if "input_ids" in inputs and not any(t.is_floating_point() for t in inputs.values() if isinstance(t, Tensor)):
            length = min(_TOKENS, longest // 2) if longest > 1 else _TOKENS
            ids = examples.random_ids(spec.model.config, _ROWS, length)
            inputs = inputs | {name: ids for name in inputs if name.endswith("input_ids")}
            rotates = getattr(config, "rope_parameters", None) and len(spec.stacks) == 1 and longest > 2 * length
            if rotates and "position_ids" in parameters_of(type(base)):
                starts = (
                    torch.logspace(math.log10(length), math.log10(longest - length), _ROWS, dtype=torch.float32).long()
                    - length
                )
                inputs["position_ids"] = starts.clamp(min=0)[:, None] + torch.arange(length)
        if "decoder_input_ids" in inputs:
            inputs = examples.with_special_tokens(spec.model.config, inputs)
        masks = {
            name: inputs[name.replace("attention_mask", "input_ids")] for name in inputs if "attention_mask" in name
        }
        yield inputs | {name: torch.ones_like(ids) for name, ids in masks.items()}


def _samples(spec: ModelSpec, places: Sequence[Place]) -> dict[nn.Module, Sample] | str:
    """Or why there are none."""
    found, reason = dict[nn.Module, Sample](), "it takes no input that we can make up"
    causal = {
        p.module: stack.is_causal and p.sublayer.kind == "self" for stack in spec.stacks for p in stack.attentions
    }
    wanted, model = {place.module for place in places}, spec.model
    if dispatch.is_partitioned(model) or any(hasattr(p, "full_tensor") for p in model.parameters()):
        return "it is sharded"

    def note(
        module: nn.Module, k: Tensor, v: Tensor, mask: object, gate: object, q: Tensor, options: Arguments
    ) -> None:
        if module in wanted:
            found[module] = _of_heads(q, k, v, causal[module], options.get("scaling"), options.get("position_bias"))

    def placed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        device = dispatch.execution_device(model) or model.device
        return value.to(device, model.dtype if value.is_floating_point() else None)

    with contextlib.ExitStack() as modes:
        for place in (place for place in places if not place.heads.interface):
            mode = partial(_Sampling, place, causal[place.module], partial(found.__setitem__, place.module))
            modes.enter_context(_in_mode(place.module, mode))
        for inputs in _inputs(spec):
            try:
                _observe(spec, note, {name: placed(value) for name, value in inputs.items()})
                return {module: own for module, own in found.items() if all(t.isfinite().all() for t in own)}
            except Exception as error:  # the model's own, for an input that is not of its kind
                reason = f"it raised {error!r:.200}"
    return reason


def closing_key(sample: Sample, length: int) -> Tensor:
    """[H, D]. Its direction tells the queries from zero best, as in Fisher's discriminant, with shrinkage.

    It is the shortest that brings the mean of -log(1 - λ) down to `GATE`, or else the one that comes nearest.
    """
    q = sample.queries.double()
    centred = q - (mean := q.mean(1, keepdim=True))
    spread = centred.mT @ centred / q.shape[1]
    spread.diagonal(dim1=1, dim2=2).add_(centred.square().mean((1, 2))[:, None] + 1e-12)
    direction = F.normalize(-torch.linalg.solve(spread, mean.mT)[..., 0], dim=1)
    norms = torch.linspace(0, _LONGEST_KEY, _LENGTHS, dtype=torch.float32) * sample.key_norm[:, None]  # [H, tried]
    logits = norms[..., None] * (q @ direction[..., None]).mT + (math.log(length) - sample.lse)[:, None]
    best = F.softplus(logits).mean(2).clamp(min=GATE).argmin(1, keepdim=True)
    return (direction * norms.gather(1, best)).float()


def _shift(
    spec: ModelSpec, method: Delta, additions: Sequence[Addition], samples: dict[nn.Module, Sample] | str
) -> None:
    places = (place for addition in additions for place in addition.site.places)
    reason, samples = (samples, {}) if isinstance(samples, str) else ("a made-up input did not reach it", samples)
    for place in itertools.islice((place for place in places if place.module not in samples), 1):
        warnings.warn(
            f"the prefix of {spec.paths[place.module]} starts at random, and so takes attention from the text: the "
            f"model could not be run to choose a better start, since {reason}. init='bert' asks for the random start",
            stacklevel=2,
        )
    for site, network, _ in additions:
        shifts = [torch.zeros(2, heads, 1, size, dtype=torch.float32) for heads, size in network.shapes]
        for shift, sample in zip(shifts, (samples.get(place.module) for place in site.places), strict=True):
            if sample is not None:
                for side, found in zip(shift, (closing_key(sample, method.rank), sample.output), strict=True):
                    side[:, 0, : found.shape[1]] = found.repeat_interleave(len(side) // len(found), 0)
        network.shift([(key, value) for key, value in shifts])


def near_zero(spec: ModelSpec, method: Delta, additions: Sequence[Addition]) -> None:
    """On the meta device there is nothing to measure, and the prefix has no values yet either."""
    if any(p.is_meta for p in base_parameters(spec.model).values()) and dispatch.execution_device(spec.model) is None:
        return
    places = [place for addition in additions for place in addition.site.places]
    with torch.device("cpu"):  # whatever the default is
        _shift(spec, method, additions, _samples(spec, places))
