"""`expand_vocab`: from a domain's words to a longer tokenizer, and a model with rows for them."""

import collections
import math
import os
import warnings
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.models import runtime
from peft_kernels.models.domain import distillation, vocabulary
from peft_kernels.models.domain.vocabulary import Tables, Vocabulary
from peft_kernels.models.patch.state import STATE, locked, records
from peft_kernels.models.peft_compat import peft_layers
from peft_kernels.ops.arguments import check_choice, check_count, check_flag
from peft_kernels.prepare import contexts
from peft_kernels.prepare.alignment import Alignment
from peft_kernels.prepare.corpus import count_words, texts_of, train_vectors
from peft_kernels.prepare.lexicon import Lexicon
from peft_kernels.prepare.rows import INITS, new_rows
from peft_kernels.prepare.selection import Distillation, VocabularyReport, neighbours, select
from peft_kernels.prepare.vectors import as_vectors

MIN_COUNT, VECTOR_WIDTH, PASSAGES = 5, 100, 10
_POOR_FIT = 0.2  # R² on held-out words
_FROM_PIECES = (
    "start from the words' pieces and distill on a corpus "
    '(init="pieces", distill=True; vocab --init pieces --distill; or train --vocab --distill)'
)
_MOST_SPARE = 1024  # rows by which a table is padded


def _words(lexicon: Lexicon, vectors: Any, corpus: Any, width: int, min_count: int, seed: int) -> tuple[Any, ...]:
    """The words on offer, their vectors and their counts. Without vectors, some are trained unless `width` is 0."""
    used_up = isinstance(corpus, Iterator) and vectors is None and width  # by word2vec, which counts too
    counts = None if corpus is None or used_up else count_words(corpus, lexicon.split)
    if vectors is None and counts is not None and not width:
        return [word for word, _ in counts.most_common()], None, counts
    if vectors is None:
        vectors = train_vectors(corpus, lexicon.split, size=width, min_count=min(min_count, MIN_COUNT), seed=seed)
    vectors = as_vectors(vectors)
    if counts is None and vectors.counts is not None:
        counts = collections.Counter()
        for entry, count in zip(lexicon.look_up(vectors.words), vectors.counts, strict=True):
            if entry is not None:
                counts[entry.word] += count
    return vectors.words, vectors.vectors, counts


def _check_model(model: PreTrainedModel, lexicon: Lexicon) -> Tables:
    if not isinstance(model, PreTrainedModel) or peft_layers(model):
        raise TypeError(
            f"model must be a transformers PreTrainedModel, not {type(model).__name__} or one with peft's layers; "
            "expand the vocabulary before wrapping it"
        )
    if len(records(model)) > 1:
        raise ValueError("the model has several adapters, and new words would change the base of them all")
    tables, grown = Tables(model), vocabulary.of(model)
    tables.check_whole()
    if grown is not None and lexicon.size != grown.ids.stop:
        raise ValueError(
            "the model's vocabulary was expanded already; to add more, pass the tokenizer from that report"
        )
    if lexicon.size > tables.rows:
        raise ValueError(
            f"the tokenizer has {lexicon.size:,} ids, and the model only {tables.rows:,} rows; is it its own?"
        )
    for name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
        if type(token := getattr(model.config, name, None)) is int and lexicon.size <= token < tables.rows:
            raise ValueError(f"the model's {name} is {token}, which the tokenizer lacks; is it the model's own?")
    if (spare := tables.rows - lexicon.size) > _MOST_SPARE:
        message = f"the model has {spare:,} more rows than the tokenizer has ids, and new words will overwrite them"
        warnings.warn(message, stacklevel=4)
    return tables


def _warn_of_poor_fit(fit: Alignment | None, blend: bool, distills: bool) -> None:
    if fit is not None and fit.held_out_r2 < _POOR_FIT and (blend or not distills):
        advice = "leave out blend" if distills else _FROM_PIECES
        warnings.warn(
            f"the word vectors explain little of the model's embeddings (R² is {fit.held_out_r2:.2f} on held-out "
            f"words), so the rows made from them say little, and accuracy may fall; {advice}",
            stacklevel=4,
        )


def _fits(model: PreTrainedModel, tokenizer: Any, text: str) -> bool:
    room = getattr(model.config, "max_position_embeddings", math.inf) - 2  # RoBERTa's positions begin at 2
    return len(tokenizer(text, verbose=False)["input_ids"]) <= min(contexts.LONGEST, room)


def _distilled(
    tables: Tables, rows: Tensor, texts: list[str], old: Any, new: Any, first: int, seed: int
) -> tuple[Tensor, Distillation]:
    causal = distillation.is_causal(tables.model, first)
    if not (found := contexts.contexts(texts, old, new, first, causal)):
        raise ValueError("no text of the corpus has a new word's token, so there is nothing to distill on")
    return distillation.distill(tables, rows, first, found, old.pad_token_id or 0, seed)


def expand(
    model: PreTrainedModel, tokenizer: Any, vectors: Any, max_new: int | None, corpus: Any, min_count: int | None,
    init: str, blend: bool, seed: int, distill: bool | int,
) -> VocabularyReport:  # fmt: skip
    if not isinstance(distill, bool):
        check_count("distill", distill)
    if distill and corpus is None:
        raise ValueError("distill needs texts that hold the new words; give a corpus")
    if distill and not isinstance(corpus, str | os.PathLike | Collection):
        corpus = list(texts_of(corpus))  # it is read twice
    if distill and records(model) and (grid := model.adapter_record.grid) is not None and grid.tasks is not None:
        raise ValueError("distill cannot run a model that HyperGrid gates by task ids; expand the vocabulary first")
    check_choice("init", init, INITS)
    check_flag("blend", blend)
    for name, value in {"max_new": max_new, "min_count": min_count}.items():
        check_count(name, 1 if value is None else value)
    if vectors is None and corpus is None:
        raise ValueError("give vectors, or a corpus to train them on")
    tables = _check_model(
        model, lexicon := Lexicon(tokenizer, getattr(getattr(model, "config", None), "model_type", None))
    )
    least, width = min_count or MIN_COUNT, VECTOR_WIDTH if blend or init == "aligned" else 0
    width = tables.parameters["input"].shape[1] if init == "unaligned" else width
    words, values, counts = _words(lexicon, vectors, corpus, width, least, seed)
    if counts is None and min_count is not None:
        raise ValueError("min_count is given, but these vectors have no counts; pass a corpus too, or use max_new")
    chosen = select(lexicon, words, counts, least, max_new)
    added, before = [one.entry.word for one in chosen.new], vocabulary.of(model)
    first = lexicon.size if before is None else before.first
    shared = {token: place for token, place in chosen.shared.items() if token < first}
    table, pieces = tables.parameters["input"][: lexicon.size], [one.entry.pieces for one in chosen.new]
    made = new_rows(table, values, shared, [one.place for one in chosen.new], pieces, init, blend, seed)
    longer, ids = lexicon.with_words(added), range(lexicon.size, lexicon.size + len(added))
    _warn_of_poor_fit(made.alignment, blend, bool(distill))
    rows, distilled = made.rows, None
    if distill:
        fits = partial(_fits, model, tokenizer)
        texts = contexts.passages(corpus, lexicon.split, added, PASSAGES if distill is True else distill, fits)
        with locked(model):
            rows, distilled = _distilled(tables, rows, texts, tokenizer, longer, ids.start, seed)
    report = VocabularyReport(
        longer, added, ids, chosen.tokens_per_word, counts is not None, chosen.unfit, len(made.blended),
        made.alignment, neighbours(table, rows, added, tokenizer), distilled,
    )  # fmt: skip
    before = before or Vocabulary(tables.rows, first, (), (), {})
    blended = tuple(sorted({*before.blended, *made.blended_ids.tolist()}))
    record = Vocabulary(before.base_rows, first, (*before.words, *added), blended, longer)

    with locked(model):
        vocabulary.fold_rows(model)
        with tables.grown(slice(ids.start, ids.stop)), torch.no_grad():
            table = tables.parameters["input"]
            table[ids.start : ids.stop], table[made.blended_ids] = rows.to(table), made.blended.to(table)
        model.vocabulary = record
        if records(model) and not model.adapter_record.trains_backbone:
            vocabulary.train_rows(model)
            runtime.install(model, STATE[model])
    return report
