"""Scores on held-out examples, from scikit-learn, nervaluate and sacrebleu."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from peft_kernels.training.examples import Example, Say
from peft_kernels.training.tasks import IGNORED, padded

Scores = dict[str, float]
_AT_ONCE = 4  # rows whose logits are made together


def of_classes(found: Sequence[str], true: Sequence[str]) -> Scores:
    from sklearn.metrics import accuracy_score, f1_score

    return {"accuracy": accuracy_score(true, found), "macro F1": f1_score(true, found, average="macro")}


def of_tags(found: Sequence[list[str]], true: Sequence[list[str]]) -> Scores:
    """Of the words; and where the tags are O, B-… and I-…, of whole entities."""
    from nervaluate import Evaluator

    scores = of_classes(*(list(itertools.chain(*sentences)) for sentences in (found, true)))
    tags = {tag for sentence in (*found, *true) for tag in sentence} - {"O"}
    if tags and all(tag[:2] in ("B-", "I-") for tag in tags):
        evaluator = Evaluator(
            *([_begun(own) for own in part] for part in (true, found)), sorted({t[2:] for t in tags}), "list"
        )
        scores["entity F1"] = evaluator.evaluate()["overall"]["strict"].f1
    return scores


def _begun(tags: list[str]) -> list[str]:
    """An I- that follows no tag of its type begins an entity, as in CoNLL's own scoring."""
    pairs = itertools.pairwise(["O", *tags])
    return [f"B-{tag[2:]}" if tag != "O" and before[2:] != tag[2:] else tag for before, tag in pairs]


def of_texts(found: Sequence[str], true: Sequence[list[str]]) -> Scores:
    from sacrebleu import BLEU

    same = sum(text in own for text, own in zip(found, true, strict=True))
    bleu = BLEU(force=True).corpus_score(found, list(itertools.zip_longest(*true)))
    return {"exact match": same / len(found), "BLEU": bleu.score}


@torch.no_grad()
def _perplexity(model: Any, codec: Any, examples: Sequence[Example]) -> Scores:
    rows, total, count = sorted(codec.encode(examples), key=lambda row: len(row["input_ids"])), 0.0, 0
    for start in range(0, len(rows), _AT_ONCE):
        batch = padded(rows[start : start + _AT_ONCE], codec.tokenizer.pad_token_id)
        count += (own := int((batch["labels"][:, 1:] != IGNORED).sum()))
        total += own * float(model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss)
    return {"perplexity": math.exp(min(total / count, 700))}


def evaluate(predictor: Any, task: int, examples: Sequence[Example], path: str | None, say: Say) -> Scores:
    codec, true = predictor.codecs[task], [example.label for example in examples]
    if true[0] is None:
        scores = _perplexity(predictor.model, codec, examples)
    elif not codec.labels:  # rows with the same text give it several references
        references: dict[Example, list[str]] = {}
        for example in examples:
            references.setdefault(example._replace(label=None), []).append(example.label)
        scores = of_texts([one.prediction for one in predictor(task, list(references))], list(references.values()))
    else:
        tagging, found = predictor.spec.kind == "tagging", [one.prediction for one in predictor(task, examples)]
        scores, known = (of_tags if tagging else of_classes)(found, true), set(codec.labels)
        if unseen := [label for label in (itertools.chain(*true) if tagging else true) if label not in known]:
            say(
                f"{path}: labels that training never saw, which count as errors: {len(unseen):,}, such as {unseen[0]!r}"
            )
    codec.report(path, say)
    return {name: float(value) for name, value in scores.items()}
