"""Methods by name, with sizes that work on a few thousand examples."""

import dataclasses
import tomllib
from collections.abc import Sequence
from typing import Any, NamedTuple

from peft_kernels import methods
from peft_kernels.methods import HyperGrid, Method, Prompt

FULL = "full"  # no method: every weight trains
DEFAULT, DEFAULT_FOR_CHAT = "mam", "lora:site=all"
_RECIPES: dict[str, tuple[Any, dict[str, Any]]] = {
    "mam": (methods.MAM, {"prefix_length": 16, "rank": 32, "scale": 2.0, "prefix_hidden": None}),
    "lora": (methods.LoRA, {"rank": 16}),
    "dora": (methods.LoRA, {"rank": 16, "dora": True}),
    "prefix": (methods.Prefix, {"length": 16, "hidden": 256}),
    "prompt": (Prompt, {"length": 16}),
    "bitfit": (methods.BitFit, {}),
    "parallel": (methods.ParallelAdapter, {"rank": 32}),
    "sequential": (methods.SequentialAdapter, {"rank": 32}),
    "houlsby": (methods.Houlsby, {"rank": 16}),
    "pfeiffer": (methods.Pfeiffer, {"rank": 32}),
    "multi-head": (methods.MultiHeadAdapter, {"rank": 16}),
    "hypergrid": (HyperGrid, {}),
    "delta": (methods.Delta, {}),
}


class Recipe(NamedTuple):
    methods: list[Method]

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


def _value(text: str) -> Any:
    """As in TOML, but a word needs no quotes, and + joins the items of a list."""
    if "+" in text.lstrip("+") and "e+" not in text[1:3]:
        return [_value(item) for item in text.split("+")]
    try:
        return None if text.lower() == "none" else tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _method(text: Any, tasks: int) -> Method:
    name, _, rest = str(text).partition(":")
    name = name.strip().lower().replace("_", "-").removesuffix("adapter").rstrip("-").replace("multihead", "multi-head")
    if name not in _RECIPES:
        raise ValueError(f"method is {text!r}; use {', '.join(_RECIPES)}, or {FULL} alone")
    kind, options = _RECIPES[name]
    names = [field.name for field in dataclasses.fields(kind) if field.name not in ("tasks", "text", "tokenizer")]
    options = options | ({"tasks": tasks} if kind is HyperGrid else {})
    for key, equals, value in (part.partition("=") for part in rest.split(",") if part.strip()):
        if not equals or (key := key.strip().replace("-", "_")) not in names:
            raise ValueError(f"method {text!r} has {key!r}; its options, as NAME=VALUE, are {', '.join(names)}")
        options[key] = _value(value.strip())
    try:
        return kind(**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"method {text!r}: {error}") from error


def recipe_of(texts: str | Sequence[str], tasks: int) -> Recipe:
    """From names with options, such as "lora:rank=8,site=all". HyperGrid gates by the id of one of `tasks`."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts:
        raise ValueError("method is an empty list")
    return Recipe([] if texts == [FULL] else [_method(text, tasks) for text in texts])
