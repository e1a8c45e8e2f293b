"""A logistic regression on character n-grams, whose logits are interpolated with the encoder's.

With a few dozen positives it is about as accurate as the encoder, and its errors are on other texts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy import sparse

from tiankong.data.ngrams import compute_ngram_keys, encode_code_points
from tiankong.errors import TiankongError, get_first_line

MAX_NGRAM_LENGTH = 3
MAX_CHARACTERS = 2_000_000  # for up to ten labels, and fewer for more; this bounds the time and the model size
L2_PENALTY = 1 / 30


@dataclass
class NgramModel:
    keys: np.ndarray  # [n-grams] sorted
    rarity: np.ndarray  # [n-grams] inverse document frequency
    weights: np.ndarray  # [n-grams, labels]
    bias: np.ndarray  # [labels]
    fitted: np.ndarray  # [labels] False for a label that is constant over the texts

    @classmethod
    def fit(cls, texts: Sequence[str], gold: np.ndarray) -> NgramModel | None:
        """Fit to `gold` [texts, labels]. Return None above MAX_CHARACTERS, or if no n-gram occurs in two texts."""
        from sklearn.linear_model import LogisticRegression

        label_count = gold.shape[1]
        if sum(map(len, texts)) * max(label_count / 10, 1) > MAX_CHARACTERS:
            return None
        keys, counts = np.unique(np.concatenate([_compute_keys(text) for text in texts]), return_counts=True)
        keys, counts = keys[counts > 1], counts[counts > 1]
        if not len(keys):
            return None
        weights, fitted = np.zeros((len(keys), label_count), np.float32), np.ptp(gold.astype(int), axis=0) > 0
        model = cls(keys, 1 + np.log(len(texts) / counts), weights, np.zeros(label_count), fitted)
        columns, values = zip(*map(model._compute_features, texts), strict=True)
        row_starts = np.cumsum([0, *map(len, columns)])
        matrix = sparse.csr_matrix(
            (np.concatenate(values), np.concatenate(columns), row_starts), (len(texts), len(keys))
        )
        matrix = sparse.hstack([matrix, np.ones((len(texts), 1))], "csr")  # so that the bias is regularized too
        regression = LogisticRegression(
            alpha=L2_PENALTY, class_weight="balanced", fit_intercept=False, solver="newton-cg", tol=1e-6
        )
        for label in np.flatnonzero(fitted):
            (solution,) = regression.fit(matrix, gold[:, label]).coef_
            model.weights[:, label], model.bias[label] = solution[:-1], solution[-1]
        return model

    def compute_logits(self, text: str) -> np.ndarray:
        columns, values = self._compute_features(text)
        return values @ self.weights[columns] + self.bias

    def estimate_text_count(self) -> float:
        """Return the number of training texts, which is exact if some n-gram occurred in exactly two of them."""
        return 2 * np.exp(self.rarity.max() - 1)

    def reindex_labels(self, indices: Sequence[int], label_count: int) -> NgramModel:
        """Return a copy with `label_count` labels, of which those at `indices` are this model's."""

        def scatter_labels(values: np.ndarray) -> np.ndarray:
            scattered = np.zeros((*values.shape[:-1], label_count), values.dtype)
            scattered[..., indices] = values
            return scattered

        return replace(self, **{name: scatter_labels(getattr(self, name)) for name in ("weights", "bias", "fitted")})

    def _compute_features(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns of the text's known n-grams, and their L2-normalized inverse document frequencies."""
        keys = _compute_keys(text)
        indices = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        columns = indices[self.keys[indices] == keys]
        return columns, self.rarity[columns] / (np.linalg.norm(self.rarity[columns]) or 1)

    def save(self, path: Path) -> None:
        path.write_bytes(save(vars(self)))

    @classmethod
    def load(cls, path: Path) -> NgramModel:
        try:
            return cls(**load_file(path))
        except (SafetensorError, OSError, TypeError) as error:
            raise TiankongError(f"can't read {path}: {get_first_line(error)}") from None


def _compute_keys(text: str) -> np.ndarray:
    """Return the sorted keys of the text's distinct n-grams."""
    symbols = encode_code_points(text.casefold()) + 1  # without a zero digit, keys of different lengths differ
    return np.unique(np.concatenate([compute_ngram_keys(symbols, n) for n in range(1, MAX_NGRAM_LENGTH + 1)]))
