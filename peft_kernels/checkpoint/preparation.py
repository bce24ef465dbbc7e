"""What was done to a base before tuning, its noise and its new words: in a checkpoint, and done again on loading."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from peft_kernels.checkpoint import files
from peft_kernels.checkpoint.files import CheckpointError, Tensors
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.models.domain import noisytune, vocabulary
from peft_kernels.models.domain.vocabulary import Tables, Vocabulary
from peft_kernels.models.patch.dispatch import gathered
from peft_kernels.models.patch.state import records
from peft_kernels.models.patch.torch_compat import plain_key
from peft_kernels.prepare.lexicon import Lexicon
from peft_kernels.prepare.noise import Noise


def rows_of(model: Any, state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> Tensors:
    """The rows that are not among the `saved` tensors: by role, and the "blended" ones."""
    if (grown := vocabulary.of(model)) is None:
        return {}
    tables = Tables(model)
    if tables.rows != grown.rows or not (isinstance(grown.tokenizer, dict) or len(grown.tokenizer) == grown.ids.stop):
        raise ValueError("tokens or rows were added after expand_vocab, and would be lost; add them before it")
    rows: Tensors = {}
    keys = {parameter: plain_key(key) for key, parameter in model.named_parameters()}
    for role, trained in tables.keys().items():
        key, new = keys[tables.parameters[role]], plain_key(trained) not in saved
        if key not in saved and (new or (role == "input" and grown.blended)):
            table = gathered(state[key]).detach()
            rows |= {role: table[grown.ids]} if new else {}
            rows |= {"blended": table[list(grown.blended)]} if role == "input" and grown.blended else {}
    return {role: tensor.to("cpu", copy=True) for role, tensor in rows.items()}


def config_of(saved: Saved) -> dict[str, Any]:
    config: dict[str, Any] = {"noise": [dataclasses.asdict(noise) for noise in saved.noises]} if saved.noises else {}
    if (grown := saved.vocabulary) is not None:
        fields = {name: getattr(grown, name) for name in ("base_rows", "first", "words", "blended")}
        config["vocabulary"] = fields | {"rows": list(saved.rows)}
    return config


def files_of(saved: Saved) -> dict[str, Any]:
    tokenizer = {} if saved.vocabulary is None else saved.vocabulary.tokenizer
    tokenizer = tokenizer if isinstance(tokenizer, dict) else Lexicon(tokenizer).files()
    return tokenizer | ({files.ROWS: saved.rows} if saved.rows else {})


def read(folder: Path, config: Mapping[str, Any], saved: Saved) -> None:
    def frozen(entry: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in entry.items()}

    try:
        saved.noises = tuple(Noise(**frozen(entry)) for entry in config.get("noise", ()))
        if "vocabulary" not in config:
            return
        fields = frozen(config["vocabulary"])
        roles, grown = set(fields.pop("rows")), Vocabulary(**fields, tokenizer={})
        numbers = (grown.base_rows, grown.first, *grown.blended)
        if not all(type(n) is int and 0 <= n <= grown.base_rows for n in numbers) or grown.first in grown.blended:
            raise ValueError("an id lies outside the table")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{folder} is damaged: its noise or its vocabulary is not valid ({error})") from error
    _check_tokenizer(files.need(folder, files.TOKENIZER[0]), grown)
    saved.rows = files.read_tensors(folder, files.ROWS) if roles else {}
    if roles != set(saved.rows):
        raise CheckpointError(f"{folder} is damaged: {files.ROWS} has {sorted(saved.rows)}, not {sorted(roles)}")
    saved.vocabulary = dataclasses.replace(
        grown, tokenizer={n: files.need(folder, n).read_bytes() for n in files.TOKENIZER}
    )


def _check_tokenizer(path: Path, grown: Vocabulary) -> None:
    """A Trainer writes its collator's tokenizer over ours."""
    try:
        size = tokenizers.Tokenizer.from_file(str(path)).get_vocab_size()
    except Exception as error:  # the library raises no narrower class
        raise CheckpointError(f"{path} is damaged: {error}") from error
    if size < grown.ids.stop:
        warnings.warn(f"{path} lacks the new words: the old tokenizer was saved over it", stacklevel=5)


def check_noise(model: Any, noises: list[Noise]) -> None:
    if noises and records(model):
        raise CheckpointError("the adapter was trained on a base with noise, which would change the other adapters'")
    for noise in noises:
        noisytune.check_plain({name: p for name, _, p in noisytune.pretrained(model) if name in noise.stds})


@contextlib.contextmanager
def with_room(model: Any, saved: Saved) -> Iterator[None]:
    """With the tables as long as the checkpoint needs them, unless the block raises."""
    grown, present = saved.vocabulary, vocabulary.of(model)
    if grown is None:
        yield
        return
    if records(model):
        raise CheckpointError("the checkpoint expands the vocabulary, so it cannot share a base with another adapter")
    tables = Tables(model)
    tables.check_whole()
    if present not in (None, grown) or tables.rows not in (grown.base_rows, grown.rows):
        raise CheckpointError(
            f"wrong base: the checkpoint adds {len(grown.words):,} words to a table of {grown.base_rows:,} rows, "
            f"and this model has {'other new words' if present else f'{tables.rows:,} rows'}"
        )
    for role, rows in saved.rows.items():
        count, table = (
            (len(grown.blended), tables.parameters["input"])
            if role == "blended"
            else (len(grown.words), tables.parameters.get(role))
        )
        if table is not None and rows.shape != (count, *table.shape[1:]):
            raise CheckpointError(f"wrong base or damaged file: the {role} rows are {list(rows.shape)}")
    with tables.grown(grown.ids):
        yield


def trained_shapes(model: Any, saved: Saved) -> dict[str, torch.Size]:
    """Of the parameters that the new rows will be."""
    if saved.vocabulary is None:
        return {}
    tables = Tables(model)
    return {key: tables.parameters[role][saved.vocabulary.ids].shape for role, key in tables.keys().items()}


@torch.no_grad()
def carry_out(model: Any, saved: Saved, noises: list[Noise]) -> None:
    if (grown := saved.vocabulary) is not None:
        model.vocabulary = grown
    for noise in saved.noises:
        if noise in noises:
            noisytune.add(model, noise)
        elif noise not in noisytune.noises(model):
            noisytune.remember(model, noise)
    if grown is not None:
        tables = Tables(model)
        for role, key in tables.keys().items():
            if (rows := saved.tensors.get(key, saved.rows.get(role))) is not None:
                tables.parameters[role][grown.ids] = rows.to(tables.parameters[role])
        if "blended" in saved.rows:
            tables.parameters["input"][list(grown.blended)] = saved.rows["blended"].to(tables.parameters["input"])
