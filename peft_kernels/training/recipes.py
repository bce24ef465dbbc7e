"""Methods by name, with sizes and learning rates that work on a few thousand examples."""

import dataclasses
import tomllib
from collections.abc import Sequence
from typing import Any, NamedTuple

from peft_kernels import methods
from peft_kernels.methods import HyperGrid, Method, Prompt

FULL = "full"  # no method: every weight trains
DEFAULT, DEFAULT_FOR_CHAT = "mam", "lora:site=all"
_BACKBONE_RATE, _T5_BACKBONE_RATE = 5e-5, 3e-4
_REACH = 128  # a step moves the output by about rank × scale; at 224 and the usual rate, RoBERTa learnt nothing
_RECIPES: dict[str, tuple[Any, dict[str, Any], float]] = {
    "mam": (methods.MAM, {"prefix_length": 16, "rank": 32, "scale": 2.0, "prefix_hidden": None}, 1e-3),
    "lora": (methods.LoRA, {"rank": 16}, 1e-3),
    "dora": (methods.LoRA, {"rank": 16, "dora": True}, 1e-3),
    "prefix": (methods.Prefix, {"length": 16, "hidden": 256}, 1e-3),
    "prompt": (Prompt, {"length": 16}, 5e-3),
    "bitfit": (methods.BitFit, {}, 2e-3),
    "parallel": (methods.ParallelAdapter, {"rank": 32}, 1e-3),
    "sequential": (methods.SequentialAdapter, {"rank": 32}, 1e-3),
    "houlsby": (methods.Houlsby, {"rank": 16}, 1e-3),
    "pfeiffer": (methods.Pfeiffer, {"rank": 32}, 1e-3),
    "multi-head": (methods.MultiHeadAdapter, {"rank": 16}, 1e-3),
    "hypergrid": (HyperGrid, {}, 2e-3),
    "delta": (methods.Delta, {}, 1e-3),
}


class Recipe(NamedTuple):
    methods: list[Method]
    rate: float

    @property
    def gated(self) -> bool:
        return any(isinstance(method, HyperGrid) for method in self.methods)

    @property
    def trains_backbone(self) -> bool:
        return not self.methods or any(isinstance(one, HyperGrid) and one.train_backbone for one in self.methods)

    @property
    def prompt(self) -> int:
        """The positions that it takes."""
        return sum(method.length for method in self.methods if isinstance(method, Prompt))

    def rate_for(self, model_type: str) -> float:
        return self.rate if not self.trains_backbone else _T5_BACKBONE_RATE if model_type == "t5" else _BACKBONE_RATE


def _value(text: str) -> Any:
    """As in TOML, but a word needs no quotes, and + joins the items of a list."""
    if "+" in text.lstrip("+") and "e+" not in text[1:3]:
        return [_value(item) for item in text.split("+")]
    try:
        return None if text.lower() == "none" else tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _method(text: Any, tasks: int) -> tuple[Method, float]:
    name, _, rest = str(text).partition(":")
    name = name.strip().lower().replace("_", "-").removesuffix("adapter").rstrip("-").replace("multihead", "multi-head")
    if name not in _RECIPES:
        raise ValueError(f"method is {text!r}; use {', '.join(_RECIPES)}, or {FULL} alone")
    kind, options, rate = _RECIPES[name]
    names = [field.name for field in dataclasses.fields(kind) if field.name not in ("tasks", "text", "tokenizer")]
    options = options | ({"tasks": tasks} if kind is HyperGrid else {})
    for key, equals, value in (part.partition("=") for part in rest.split(",") if part.strip()):
        if not equals or (key := key.strip().replace("-", "_")) not in names:
            raise ValueError(f"method {text!r} has {key!r}; its options, as NAME=VALUE, are {', '.join(names)}")
        options[key] = _value(value.strip())
    try:
        method = kind(**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"method {text!r}: {error}") from error
    scale = getattr(method, "scale", 1)
    reach = (getattr(method, "rank", None) or 1) * (abs(scale) if isinstance(scale, int | float) else 1)
    return method, rate * _REACH / max(reach, _REACH)


def recipe_of(texts: str | Sequence[str], tasks: int) -> Recipe:
    """From names with options, such as "lora:rank=8,site=all". HyperGrid gates by the id of one of `tasks`."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts:
        raise ValueError("method is an empty list")
    found = [] if texts == [FULL] else [_method(text, tasks) for text in texts]
    return Recipe([method for method, _ in found], min((rate for _, rate in found), default=0.0))
