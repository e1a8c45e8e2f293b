"""Each label's decision threshold: derived from the training prior, or fitted on a calibration set."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.tasks.classification.examples import LabeledText
from tiankong.tasks.common.calibration import split_by_checksum

CANDIDATE_LOGITS = np.arange(-40, 41) / 10
MIN_POSITIVES = 30  # for a label to get its own threshold
MAX_PRIOR_SHIFT = 3.0  # the hard negatives are in every epoch, so sampling shifts the logits less near the boundary


def compute_prior_shifts(gold: np.ndarray, epoch_size: int, positive_weights: np.ndarray) -> np.ndarray:
    """Return [labels]: the increase of each logit from `positive_weights` and from negative sampling."""
    positive_count = gold.any(1).sum()
    sampling_ratio = (len(gold) - positive_count) / (epoch_size - positive_count) if epoch_size < len(gold) else 1
    return np.log(positive_weights * sampling_ratio).clip(max=MAX_PRIOR_SHIFT)


def split_calibration_set(
    train: Sequence[LabeledText], evaluation: Sequence[LabeledText], ratio: float
) -> tuple[list[LabeledText], list[LabeledText]]:
    """Return the examples to train on and those to fit thresholds on."""
    remaining, calibration = split_by_checksum(train, evaluation, ratio)
    if not remaining:
        raise TiankongError(f"--threshold_share {ratio} leaves no text to train on")
    if calibration:
        logger.info(f"{len(calibration):,} training texts are reserved to fit the thresholds")
    return remaining, calibration


def fit_thresholds(probabilities: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Return [labels] from two [texts, labels] arrays. Rare labels share one threshold, to avoid overfitting."""
    logits = logit(probabilities.clip(1e-7, 1 - 1e-7))
    thresholds = np.full(gold.shape[1], _find_best_threshold(logits.ravel(), gold.ravel()))
    for index in np.flatnonzero(gold.sum(0) >= MIN_POSITIVES):
        thresholds[index] = _find_best_threshold(logits[:, index], gold[:, index])
    return expit(thresholds)


def _find_best_threshold(logits: np.ndarray, gold: np.ndarray) -> float:
    """Maximize a soft F1, whose maximum is in the middle of the margin between the classes."""
    if not gold.any():
        return 0.0

    def compute_soft_f1(threshold: float) -> float:
        predicted = expit(2 * (logits - threshold))
        return 2 * predicted[gold].sum() / (predicted.sum() + gold.sum())

    return max(CANDIDATE_LOGITS, key=compute_soft_f1)
