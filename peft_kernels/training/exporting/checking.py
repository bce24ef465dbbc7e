"""Comparing an export with the run, on sample batches."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from peft_kernels.training.spec import Spec

Batch = dict[str, Tensor]
Logits = Callable[[Batch], Tensor]

TOLERANCE = 1e-3  # of the logits' size
_LONGEST, _LONGEST_WRITTEN = 1024, 64  # tokens; a model that writes text has a vocabulary of logits for each
_TEXTS = (
    "Yes",
    "My card has not come yet, and I ordered it two weeks ago.",
    "Why was I charged twice?",
    "The café in Zürich opens at 7:30, and a coffee costs 4.50.",
    "Thanks, that works!",
    "Ada Lovelace wrote to Charles Babbage from London in the summer of 1843, about the engine and her notes on it.",
)


class CheckError(ValueError):
    """An export does not do what its run does."""


def _encoded(spec: Spec, tokenizer: Any, texts: Any, pairs: Any = None, **options: Any) -> Batch:
    room = min(spec.max_length, _LONGEST_WRITTEN if spec.writes else _LONGEST)
    options |= {"padding": True, "padding_side": "right", "truncation": True, "max_length": room}
    options |= {"return_token_type_ids": False} if spec.writes else {}
    batch = dict(tokenizer(texts, pairs, return_attention_mask=True, return_tensors="pt", **options))
    if spec.gated:
        batch["task_ids"] = (torch.arange(len(texts)) + len(texts)) % len(spec.tasks)
    return batch


def _with_any_words(batch: Batch, tokenizer: Any) -> Batch:
    """A tokenizer may know few of the samples' words, and its last ids are a run's new ones."""
    ids, special = batch["input_ids"].clone(), torch.tensor(tokenizer.all_special_ids)
    words = (every := torch.arange(len(tokenizer)))[~torch.isin(every, special)]
    free = (~torch.isin(ids, special) | (ids == tokenizer.unk_token_id)) & batch["attention_mask"].bool()
    drawn = torch.randint(len(words), (int(free.sum()),), generator=torch.Generator().manual_seed(0))
    drawn[::4] = len(words) - 1 - torch.arange(len(drawn[::4])) % len(words)
    ids[free] = words[drawn]
    return batch | {"input_ids": ids}


def example(spec: Spec, tokenizer: Any) -> Batch:
    """To trace with. It has padding, and a number of rows that no sample has."""
    return _encoded(spec, tokenizer, list(_TEXTS[:3]))


def samples(spec: Spec, tokenizer: Any) -> Iterator[Batch]:
    """One short row, rows with and without padding, pairs, and the longest row that the run takes."""
    texts = list(_TEXTS)
    yield _encoded(spec, tokenizer, texts[:1])
    yield _encoded(spec, tokenizer, texts)
    yield _with_any_words(_encoded(spec, tokenizer, [texts[2]] * max(4, len(spec.tasks))), tokenizer)
    if tokenizer.sep_token is not None and not spec.writes:
        yield _with_any_words(_encoded(spec, tokenizer, texts[1:], texts[:-1]), tokenizer)
    yield _with_any_words(_encoded(spec, tokenizer, [" ".join(texts * 20), texts[4]]), tokenizer)


def logits_of(model: Any, spec: Spec) -> Logits:
    """For a model in PyTorch."""

    @torch.no_grad()
    def logits(batch: Batch) -> Tensor:
        given = batch | ({"decoder_input_ids": batch["input_ids"]} if spec.kind == "seq2seq" else {})
        return model(**{name: tensor.to(model.device) for name, tensor in given.items()}).logits.float().cpu()

    return logits


def offsets(spec: Spec) -> Tensor | None:
    """To add to the head's outputs, of which a regression has one for each task. float32 would round a date."""
    found = [task.offset for task in spec.tasks]
    return torch.tensor(found, dtype=torch.float64) if any(found) else None


def expected(model: Any, spec: Spec, tokenizer: Any) -> list[tuple[Batch, Tensor]]:
    logits, added = logits_of(model, spec), offsets(spec)
    return [(batch, logits(batch) + (0 if added is None else added)) for batch in samples(spec, tokenizer)]


def _real(logits: Tensor, batch: Batch) -> Tensor:
    """What a model gives at the padding has no meaning."""
    return logits[batch["attention_mask"].bool()] if logits.dim() == 3 else logits


def _allowed(wanted: list[tuple[Batch, Tensor]]) -> float:
    """A regression's outputs may lie close together and far from 0, and then it is their range that counts."""
    low, high = map(float, torch.cat([_real(logits, batch) for batch, logits in wanted]).aminmax())
    size = max(-low, high)
    return TOLERANCE * min(size, max(high - low, 1)) + 16 * torch.finfo(wanted[0][1].dtype).eps * size


def compare(logits: Logits, wanted: list[tuple[Batch, Tensor]]) -> float:
    """Returns the largest difference of a logit."""
    allowed, errors = _allowed(wanted), []
    for batch, theirs in wanted:
        found, given = logits(batch), "for {}×{} tokens".format(*batch["input_ids"].shape)
        if found.shape != theirs.shape:
            raise CheckError(f"{given} its logits are {list(found.shape)}, and the run's {list(theirs.shape)}")
        errors.append(error := float(_real(found - theirs, batch).abs().max()))
        if not error <= allowed:  # NaN fails too
            raise CheckError(f"{given} its logits are up to {error:.3g} from the run's, and {allowed:.3g} is allowed")
    return max(errors)


def compare_files(folder: Path, spec: Spec, tokenizer: Any, described: Any) -> None:
    """`described` is the run's generation config, or its model's config where it has a head."""
    theirs = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    same = {
        "vocabulary": theirs.get_vocab() == tokenizer.get_vocab(),
        "tokenizer": dict(theirs(list(_TEXTS))) == dict(tokenizer(list(_TEXTS))),
        "padding token": theirs.pad_token_id == tokenizer.pad_token_id,
        "chat template": theirs.chat_template == tokenizer.chat_template,
    }
    if spec.writes:
        config, names = hf.GenerationConfig.from_pretrained(folder), ("eos_token_id", "pad_token_id")
    else:
        config, names = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False), ("id2label", "problem_type")
    same |= {name: getattr(config, name) == getattr(described, name) for name in names}
    for name in (name for name, agrees in same.items() if not agrees):
        raise CheckError(f"its {name} is not the run's")
