"""The map from word vectors to a model's embeddings, fitted on the words that both have."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

_RIDGES = (0.0, *(10.0 ** (power / 2) for power in range(-12, 7)))  # as shares of the mean squared singular value


@dataclass(frozen=True)
class Alignment:
    """Call it on vectors to get their embeddings.

    Attributes:
        shared: the number of words that it was fitted on.
        ridge: the penalty that did best on held-out words, as a share of the vectors' mean squared singular value.
        r2: the share of the embeddings' variance that it explains.
        held_out_r2: the same, where each word is left out of its own fit. At 0 it does no better than their mean.
    """

    shared: int
    ridge: float
    r2: float
    held_out_r2: float
    matrix: Tensor = field(repr=False)  # [vector width, embedding width]
    offset: Tensor = field(repr=False)

    def __call__(self, vectors: Tensor) -> Tensor:
        return vectors.double() @ self.matrix + self.offset


def align(vectors: Tensor, embeddings: Tensor) -> Alignment:
    """Least squares in float64, with an offset, so that a poor fit gives rows near the embeddings' mean."""
    count, width = vectors.shape
    if count < width + 2:
        raise ValueError(
            f"the vectors share only {count} words with the vocabulary, and a map from {width} dimensions needs at "
            f"least {width + 2}; use more words or narrower vectors, or an init that needs no map"
        )
    x, y = vectors.double(), embeddings.double()
    x_mean, y_mean = x.mean(0), y.mean(0)
    y = y - y_mean
    left, values, right = torch.linalg.svd(x - x_mean, full_matrices=False)
    if not (rank := int((values > values[0] * 1e-7).sum())):  # below float32's rounding
        raise ValueError("the shared words all have the same vector, so no map can be fitted")
    left, values, right = left[:, :rank], values[:rank], right[:rank]
    projected, squares = left.T @ y, values.square()
    outside = y - left @ projected  # what no map explains
    along, total = outside @ projected.T, float(y.square().sum()) or 1.0
    floor, gram = outside.square().sum(1), projected @ projected.T

    def errors(ridge: float) -> tuple[float, float]:
        """Held out and fitted. A word's held-out residual is its fitted one over one less its leverage."""
        kept = squares / (squares + ridge * squares.mean())
        lost = left * (1 - kept)
        fitted = floor + ((2 * along + lost @ gram) * lost).sum(1)
        leverage = 1 / count + left.square() @ kept
        return float((fitted / (1 - leverage).clamp(min=1e-9).square()).sum()) / total, float(fitted.sum()) / total

    (held_out, fitted), ridge = min((errors(ridge), ridge) for ridge in _RIDGES)
    matrix = right.T @ (projected * (values / (squares + ridge * squares.mean()))[:, None])
    return Alignment(count, ridge, 1 - fitted, 1 - held_out, matrix, y_mean - x_mean @ matrix)
