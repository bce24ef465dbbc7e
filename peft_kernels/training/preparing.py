"""From a run's settings to its examples, and to a model that is ready for its first step."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from peft_kernels import api
from peft_kernels.training.codecs import CODECS, room_to_write
from peft_kernels.training.examples import Example, Say, Sheet, infer_kind
from peft_kernels.training.recipes import Recipe
from peft_kernels.training.settings import Settings, Source
from peft_kernels.training.spec import Spec, TaskSpec, load_base, load_tokenizer
from peft_kernels.training.stream import Stream
from peft_kernels.training.tables import DataError

_LONGEST, _SHORTEST = 512, 8  # tokens in a row: by default, and at the least
_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 3, 30, 300
_MOST_ROWS = 500_000_000  # their order is held in memory


def _generator(config: Any) -> str | None:
    """The kind of task in which the model writes text."""
    if config.is_encoder_decoder:
        return "seq2seq"
    reads_both_ways = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return None if reads_both_ways else "causal"


def _lengths(settings: Settings, config: Any, prompt: int) -> tuple[int, int | None]:
    """Of a row, and the most that the model takes."""
    room = getattr(config, "max_position_embeddings", math.inf) - prompt
    room -= config.pad_token_id + 1 if "roberta" in config.model_type else 0  # it numbers positions from there
    length = settings.max_length or min(room, _LONGEST)
    if not _SHORTEST <= length <= room:
        raise ValueError(f"max_length is {length}; it must be from {_SHORTEST} to the model's room, {room}")
    return int(length), None if room == math.inf else int(room)


def _labels(examples: list[Example], kind: str, source: Source) -> list[str]:
    if kind in ("seq2seq", "causal"):
        return []
    labels = sorted({label for one in examples for label in (one.label if kind == "tagging" else [one.label])})
    if kind == "tagging" and len(examples) > 1 and all(len(one.text) == 1 for one in examples):
        raise DataError(f"{source.train} has one word in each row; put a sentence in each, or save it as CoNLL")
    if len(labels) < 2:
        raise DataError(f"{source.train} has only the label {labels[0]!r}, and there is nothing to tell it from")
    return labels


class Data:
    """Every file of a run, read and checked before a model is loaded."""

    def __init__(self, settings: Settings, recipe: Recipe, say: Say) -> None:
        sheets = [Sheet(source.train, source) for source in settings.tasks]
        config = hf.AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
        generator, kind = _generator(config), settings.task or ("tagging" if sheets[0].has_lists else None)
        if kind in ("seq2seq", "causal") and kind != generator:
            raise ValueError(
                f"task is {kind!r}, but {settings.model} "
                + (f"is a {generator} model" if generator else "writes no text")
            )
        for source, sheet in zip(settings.tasks, sheets, strict=True):
            plain = kind == "causal" or (kind is None and generator == "causal" and len(sheet.table.columns) == 1)
            sheet.need(*([] if plain and source.label is None else ["label"]))
            if kind == "tagging" and sheet.columns["pair"]:
                raise DataError(f"{source.train} has the second text {sheet.columns['pair']!r}, and tagging takes one")
        self.train = [sheet.read(kind == "tagging", say) for sheet in sheets]
        kind = kind or infer_kind(self.train, generator)
        tasks, self.eval = [], dict[int, list[Example]]()
        for index, (source, sheet) in enumerate(zip(settings.tasks, sheets, strict=True)):
            prefix = f"{source.name}: " if source.prefix is None and len(sheets) > 1 else source.prefix or ""
            tasks.append(TaskSpec(source.name, prefix, sheet.columns, _labels(self.train[index], kind, source)))
            if source.eval is not None:
                held = Sheet(source.eval, source, sheet.columns).like(sheet.columns, labelled=True)
                self.eval[index] = held.read(kind == "tagging", say)
        self.spec = Spec(settings.model, kind, tasks, *_lengths(settings, config, recipe.prompt), recipe.gated)

    def digest(self) -> str:
        """Of what is trained on, whatever the files' form."""
        digest = hashlib.sha256("\0".join(task.prefix for task in self.spec.tasks).encode())
        for example in (example for examples in self.train for example in examples):
            digest.update(json.dumps(example).encode())
        return digest.hexdigest()


def _with_new_words(model: Any, tokenizer: Any, settings: Settings, data: Data, say: Say) -> Any:
    vectors = None if settings.vocab is True else str(settings.vocab)
    if vectors is not None and Path(vectors).is_dir():
        if settings.max_new_words is not None:
            raise ValueError(f"max_new_words is given, but the words in {vectors} are chosen already")
        if hasattr(api.load(model, vectors), "adapter_record"):
            raise ValueError(f"{vectors} holds an adapter, and vocab takes what peft-kernels vocab writes")
        return load_tokenizer(vectors)
    parts = (part for own in data.train for one in own for part in (one[:2] if data.spec.labels else one) if part)
    corpus = [part if isinstance(part, str) else " ".join(part) for part in parts]
    options = {"corpus": corpus, "min_count": None if vectors is None else 1, "seed": settings.seed}
    say(str(report := api.expand_vocab(model, tokenizer, vectors, settings.max_new_words, **options)))  # type: ignore[arg-type]
    return report.tokenizer


def build_model(settings: Settings, recipe: Recipe, data: Data, dtype: str, say: Say) -> tuple[Any, Any]:
    """And its tokenizer. A backbone that trains is kept in float32."""
    torch.manual_seed(settings.seed)
    tokenizer = load_tokenizer(settings.model)
    model = load_base(data.spec, settings.model, tokenizer, "float32" if recipe.trains_backbone else dtype)
    if settings.vocab:
        tokenizer = _with_new_words(model, tokenizer, settings, data, say)
    if settings.noisytune:
        api.noisytune(model, settings.noisytune, settings.seed)
    writes = not data.spec.labels
    if writes:
        data.spec.max_new_tokens = max(room_to_write(data.spec, tokenizer, examples) for examples in data.train)
    model = (
        api.adapt(model, *recipe.methods, fused_loss=writes) if recipe.methods else api.fuse(model, fused_loss=writes)
    )
    return model, tokenizer


def build_stream(settings: Settings, data: Data, tokenizer: Any, say: Say) -> Stream:
    """By default three epochs, and more of a small file."""
    tasks = []
    for index, (source, examples) in enumerate(zip(settings.tasks, data.train, strict=True)):
        codec = CODECS[data.spec.kind](data.spec, index, tokenizer)
        tasks.append(codec.encode(examples))
        codec.report(source.train, say)
    epoch = sum(map(len, tasks)) / settings.batch_size
    epochs = settings.epochs or max(_EPOCHS, min(_MOST_EPOCHS, _ENOUGH_STEPS / epoch))
    steps, shifts = settings.max_steps or math.ceil(epochs * epoch), data.spec.kind == "causal"
    if steps * settings.batch_size > _MOST_ROWS:
        raise ValueError(f"{steps:,} steps of {settings.batch_size} rows pass the limit of {_MOST_ROWS:,} in a run")
    return Stream(
        tasks, steps, settings.batch_size, settings.temperature, settings.seed, tokenizer.pad_token_id, shifts
    )
