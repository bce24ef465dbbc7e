"""What a run is told to do: by flags, by a TOML file, or in Python."""

import dataclasses
import difflib
import math
import os
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_kernels.ops.arguments import check_choice

KINDS = ("classification", "multilabel", "regression", "tagging", "seq2seq", "causal", "chat")
DTYPES = ("float32", "bfloat16")
_PATHS = ("train", "eval", "vocab", "out", "from_adapter")
_MAY_BE_ZERO = ("seed", "noisytune", "weight_decay")


def _check_fields(value: Any) -> None:
    for field in dataclasses.fields(value):
        found, union = getattr(value, field.name), isinstance(field.type, types.UnionType)
        kinds: list[Any] = [
            typing.get_origin(kind) or kind for kind in (typing.get_args(field.type) if union else [field.type])
        ]
        if type(found) not in kinds and not (type(found) is int and float in kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds if kind is not types.NoneType)
            raise ValueError(f"{field.name} is {found!r}; it must be of type {wanted}")
        if type(found) in (int, float) and not (0 < found < math.inf or (found == 0 and field.name in _MAY_BE_ZERO)):
            raise ValueError(f"{field.name} is {found}; it must be positive")


@dataclass(frozen=True)
class Source:
    """One task's files, and how to read them. `text`, `pair` and `label` name columns."""

    train: str
    eval: str | None = None
    name: str | None = None
    prefix: str | None = None
    text: str | None = None
    pair: str | None = None
    label: str | None = None
    columns: list[str] | None = None
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    label_separator: str | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        if not all(isinstance(name, str) for name in self.columns or ()):
            raise ValueError(f"columns is {self.columns!r}; it must be a list of names")
        if self.label_separator == "":
            raise ValueError("label_separator is empty; give what stands between the labels, such as '|'")

    def with_separator(self, separator: str) -> "Source":
        return dataclasses.replace(self, label_separator=separator)


@dataclass(frozen=True)
class Settings:
    """`peft-kernels train --help` describes each. None leaves the choice to the run."""

    model: str
    tasks: list[Source]
    method: str | list[str] | None = None
    task: str | None = None
    epochs: float | None = None
    max_steps: int | None = None
    batch_size: int = 32
    accumulate: int = 1
    learning_rate: float | None = None
    weight_decay: float = 0.1
    max_length: int | None = None
    temperature: float = 2.0
    seed: int = 0
    noisytune: float = 0.0
    vocab: str | bool = False
    max_new_words: int | None = None
    dtype: str | None = None
    gradient_checkpointing: bool = False
    fsdp: bool = False
    save_steps: int = 100
    quantize: str | None = None
    from_adapter: str | None = None
    eval_split: float | None = None
    eval_steps: int | None = None
    patience: int | None = None
    class_weights: str | None = None
    report_to: str | list[str] | None = None
    distill: int | bool | None = None
    ignore_divergence: bool = False

    def __post_init__(self) -> None:
        _check_fields(self)
        check_choice("task", self.task or KINDS[0], KINDS)
        check_choice("dtype", self.dtype or DTYPES[0], DTYPES)
        check_choice("quantize", self.quantize or "4bit", ("4bit",))
        check_choice("class_weights", self.class_weights or "balanced", ("balanced",))
        if self.eval_split is not None and self.eval_split >= 1:
            raise ValueError(f"eval_split is {self.eval_split:g}; it must be a share of the rows, such as 0.1")
        if (self.eval_steps or self.patience) and not (self.eval_split or any(task.eval for task in self.tasks)):
            raise ValueError("eval_steps and patience need rows to evaluate on; give --eval-split or --eval")
        if self.quantize and (self.fsdp or self.noisytune):
            raise ValueError("quantize works neither with fsdp nor with noisytune, which need the weights as floats")
        if self.from_adapter and (self.vocab or self.noisytune):
            raise ValueError("vocab and noisytune would change the base under from_adapter, which brings its own")
        if self.epochs is not None and self.max_steps is not None:
            raise ValueError("epochs and max_steps both set the run's length; give one of them")
        if self.max_new_words is not None and not self.vocab:
            raise ValueError("max_new_words is given without vocab")
        if self.distill and not self.vocab:
            raise ValueError("distill trains the rows of new words, and is given without vocab")
        if len(self.tasks) == 1 and self.temperature != Settings.temperature:
            raise ValueError("temperature mixes several tasks, and there is only one")
        if self.seed >= 2**32:
            raise ValueError(f"seed is {self.seed}; it must be below 2**32")
        names = [source.name for source in self.tasks]
        if len(names) > 1 and (None in names or len(set(names)) < len(names)):
            raise ValueError("each of several tasks needs a name of its own, as in --train NAME=FILE")


_OF_SOURCE, _OF_SETTINGS = ([field.name for field in dataclasses.fields(kind)] for kind in (Source, Settings))


def _known(values: Any, names: list[str], where: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ValueError(f"{where} is {values!r}; it must be a table")
    values = {name.replace("-", "_"): value for name, value in values.items()}
    for name in (name for name in values if name not in names):
        close = "".join(f"; did you mean {other}?" for other in difflib.get_close_matches(name, names, 1))
        raise ValueError(f"{where} has the unknown setting {name!r}{close}")
    return values


def anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """With absolute paths, from that folder. A model that is no folder is a name on the hub."""
    found = dict(values)
    for name, value in values.items():
        is_local = name == "model" and (is_relative(str(value)) or (folder / str(value)).is_dir()) and value != ""
        if (name in _PATHS or is_local) and isinstance(value, str):
            found[name] = os.path.abspath(folder / os.path.expanduser(value))
        elif name == "tasks":
            found[name] = [anchored(task, folder) for task in value]
    return found


def is_relative(name: str) -> bool:
    return Path(name).parts[:1] == ("..",) or name.startswith(("./", ".\\"))


def relative(values: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """The way back, for files that may be handed on. Without a folder, the paths become their last names."""
    found = dict(values)
    for name, value in values.items():
        if isinstance(value, str) and (name in _PATHS or (name == "model" and os.path.isdir(value))):
            found[name] = Path(value).name if folder is None else seen_from(folder, value)
        elif name == "tasks":
            found[name] = [relative(task, folder) for task in value]
    return found


def seen_from(folder: Path, path: str) -> str:
    """It begins with a dot, as no name on the hub does."""
    start, end = os.path.realpath(folder), os.path.realpath(path)
    if os.path.splitdrive(start)[0] != os.path.splitdrive(end)[0]:
        return end
    found = Path(os.path.relpath(end, start)).as_posix()
    return found if is_relative(found) else f"./{found}"


def name_of_folder(path: str) -> str:
    """From the working directory; or its last name, where the way there would spell out all of it."""
    found = seen_from(Path(), path)
    return f"./{Path(path).name}" if Path(os.path.realpath(path)).as_posix() in found else found


def read_toml(path: Path) -> dict[str, Any]:
    """Its paths start from its own folder."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error
    values = _known(values, [*_OF_SETTINGS, *_OF_SOURCE, "out"], str(path))
    if "tasks" in values:
        tasks = values["tasks"] if isinstance(values["tasks"], list) else [None]
        values["tasks"] = [_known(task, _OF_SOURCE, f"a [[tasks]] entry of {path}") for task in tasks]
    return anchored(values, path.parent)


def settings_of(values: Mapping[str, Any]) -> Settings:
    """From flat values. Those of a `Source` hold for each of the `tasks` that has none of its own."""
    values = _known(dict(values), [*_OF_SETTINGS, *_OF_SOURCE], "the run")
    shared = {name: values.pop(name) for name in _OF_SOURCE if name in values}
    tasks = [shared | task for task in values.pop("tasks", None) or [{}]]
    values = {"model": ""} | values if values.get("from_adapter") else values  # the run finds it there
    if "model" not in values or any("train" not in task for task in tasks):
        raise ValueError(f"{'--train' if 'model' in values else '--model'} is missing")
    return Settings(tasks=[Source(**task) for task in tasks], **values)


def overridden(values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` hold for every task. If they list `tasks`, each keeps what the one of its name had."""
    if "epochs" in flags or "max_steps" in flags:
        values = {name: value for name, value in values.items() if name not in ("epochs", "max_steps")}
    tasks = values.get("tasks") or [{}]
    if "tasks" in flags:
        named, other = {task.get("name"): task for task in tasks}, tasks[0] if len(tasks) == 1 else {}
        tasks = [named.get(task.get("name"), other) | task for task in flags["tasks"]]
    shared = {name: value for name, value in flags.items() if name in _OF_SOURCE}
    return {**values, **flags, "tasks": [task | shared for task in tasks]}
