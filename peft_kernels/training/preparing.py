"""From a run's examples to a model that is ready for its first step, and to the rows of its steps."""

import math
from pathlib import Path
from typing import Any

import torch

from peft_kernels import api
from peft_kernels.training import digests, scaling
from peft_kernels.training.batching import Features
from peft_kernels.training.codecs import CODECS, Codec, room_to_write
from peft_kernels.training.data import Data
from peft_kernels.training.earlier import Earlier
from peft_kernels.training.examples import Example, Say
from peft_kernels.training.recipes import Recipe
from peft_kernels.training.settings import Settings
from peft_kernels.training.spec import Spec, keep_layout, load_base, load_tokenizer
from peft_kernels.training.stream import Stream
from peft_kernels.training.tables import DataError

_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 3, 30, 300
_MOST_ROWS = 500_000_000  # their order is held in memory


def _texts(example: Example, spec: Spec) -> list[str]:
    if spec.kind == "chat":
        return [message["content"] for message in example.text.messages]
    return [part if isinstance(part, str) else " ".join(part) for part in example[: 2 + spec.writes] if part]


def _with_new_words(
    model: Any, tokenizer: Any, settings: Settings, data: Data, device: torch.device | None, say: Say
) -> Any:
    """Distillation runs on `device`. Without one it is left out, since a checkpoint has the rows."""
    vectors = None if settings.vocab is True else str(settings.vocab)
    if vectors is not None and Path(vectors).is_dir():
        if settings.max_new_words is not None:
            raise ValueError(f"max_new_words is given, but the words in {vectors} are chosen already")
        if settings.distill:
            raise ValueError(
                f"distill is given, but the rows in {vectors} are made already; give it to the vocab command"
            )
        if hasattr(api.load(model, vectors), "adapter_record"):
            raise ValueError(f"{vectors} holds an adapter, and vocab takes what peft-kernels vocab writes")
        return load_tokenizer(vectors)
    corpus = [text for own in data.train for one in own for text in _texts(one, data.spec)]
    options: dict[str, Any] = {"corpus": corpus, "min_count": None if vectors is None else 1, "seed": settings.seed}
    options |= {"init": "pieces"} if settings.distill and vectors is None else {}
    if settings.distill and device is not None:
        options["distill"] = settings.distill
        model = model if settings.quantize or settings.fsdp else model.to(device)
    say(str(report := api.expand_vocab(model, tokenizer, vectors, settings.max_new_words, **options)))
    return report.tokenizer


def build_model(
    settings: Settings,
    recipe: Recipe,
    data: Data,
    dtype: str,
    earlier: Earlier | None,
    device: torch.device | None,
    say: Say,
) -> tuple[Any, Any, str]:
    """With its tokenizer, and a digest of what it was loaded from. A backbone that trains is kept in float32."""
    if settings.quantize and recipe.trains_backbone:
        raise ValueError("quantize freezes the base, and this method trains it; use one such as lora")
    torch.manual_seed(settings.seed)
    spec, tokenizer = data.spec, load_tokenizer(settings.from_adapter or settings.model)
    model = load_base(spec, settings.model, tokenizer, "float32" if recipe.trains_backbone else dtype)
    keep_layout(model)
    digest = digests.of_start(model, settings)
    if settings.vocab:
        tokenizer = _with_new_words(model, tokenizer, settings, data, device, say)
    if settings.noisytune:
        api.noisytune(model, settings.noisytune, settings.seed)
    if spec.writes:
        codecs = (CODECS[spec.kind](spec, task, tokenizer) for task in range(len(data.train)))
        spec.max_new_tokens = max(room_to_write(codec, data.train[codec.task]) for codec in codecs)
    if spec.kind == "causal" and tokenizer.chat_template and data.train[0][0].label is not None and not settings.task:
        say("the task is taken to be causal: the model has a chat template, and --task chat puts the rows through it")
    if earlier is not None:
        model = earlier.load(model, spec)
    elif recipe.methods:
        model = api.adapt(model, *recipe.methods, fused_loss=spec.writes)
    else:
        model = api.fuse(model, fused_loss=spec.writes)
    if spec.kind == "regression":
        scaling.check(model, spec)
    return model, tokenizer, digest


def _encoded(codec: Codec, examples: list[Example], path: str) -> list[Features]:
    try:
        return codec.encode(examples)
    except ValueError as error:
        raise DataError(f"{path}: {error}") from error


def build_stream(settings: Settings, data: Data, tokenizer: Any, say: Say) -> Stream:
    """By default three epochs, and more of a small file."""
    tasks = []
    for index, (source, examples) in enumerate(zip(settings.tasks, data.train, strict=True)):
        codec = CODECS[data.spec.kind](data.spec, index, tokenizer)
        tasks.append(_encoded(codec, examples, source.train))
        codec.report(source.train, say)
        if data.kind == "chat" and source.eval is not None:  # so that the template refuses a row before any step
            _encoded(codec, data.eval[index], source.eval)
        if not tasks[-1]:
            raise DataError(f"{source.train} has no row with a label in its first tokens; raise --max-length")
    epoch = sum(map(len, tasks)) / settings.batch_size
    epochs = settings.epochs or max(_EPOCHS, min(_MOST_EPOCHS, _ENOUGH_STEPS / epoch))
    steps, shifts = settings.max_steps or math.ceil(epochs * epoch), data.spec.kind in ("causal", "chat")
    if steps * settings.batch_size > _MOST_ROWS:
        raise ValueError(f"{steps:,} steps of {settings.batch_size} rows pass the limit of {_MOST_ROWS:,} in a run")
    return Stream(
        tasks, steps, settings.batch_size, settings.temperature, settings.seed, tokenizer.pad_token_id, shifts
    )
