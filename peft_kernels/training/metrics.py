"""Scores on held-out examples, from scikit-learn, SciPy, nervaluate and sacrebleu."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

Scores = dict[str, float]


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


def indicators(found: Sequence[list[str]], true: Sequence[list[str]]) -> tuple[Any, Any, list[str]]:
    """Both as bool [rows, labels], and those labels."""
    from sklearn.preprocessing import MultiLabelBinarizer

    columns = MultiLabelBinarizer().fit([*found, *true])
    return columns.transform(found).astype(bool), columns.transform(true).astype(bool), list(columns.classes_)


def of_label_sets(found: Sequence[list[str]], true: Sequence[list[str]]) -> Scores:
    from sklearn.metrics import f1_score

    ours, theirs, names = indicators(found, true)
    if not names:
        return {"micro F1": 1.0, "macro F1": 1.0, "exact match": 1.0}
    averages = {
        name: name if len(names) > 1 else "binary" for name in ("micro", "macro")
    }  # one column reads as classes
    scores = {f"{name} F1": f1_score(theirs, ours, average=own, zero_division=0) for name, own in averages.items()}
    return scores | {"exact match": (ours == theirs).all(1).mean()}


def of_numbers(found: Sequence[float], true: Sequence[float]) -> Scores:
    """A constant has no correlation, and gets 0."""
    from scipy.stats import pearsonr, spearmanr
    from sklearn.metrics import root_mean_squared_error

    varies = len(set(found)) > 1 and len(set(true)) > 1
    tests = {"Pearson": pearsonr, "Spearman": spearmanr}
    correlations = {name: test(found, true).statistic if varies else 0.0 for name, test in tests.items()}
    return {"RMSE": root_mean_squared_error(true, found)} | correlations


OF_HEADS: dict[str, Callable[[Any, Any], Scores]] = {
    "classification": of_classes,
    "multilabel": of_label_sets,
    "regression": of_numbers,
    "tagging": of_tags,
}
