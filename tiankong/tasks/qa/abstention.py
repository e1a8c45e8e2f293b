"""The no-answer score, and the threshold above which a reader abstains."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit, logsumexp

from tiankong.io.log import logger
from tiankong.tasks.common.calibration import split_by_checksum
from tiankong.tasks.qa.metrics import is_exact_match
from tiankong.tasks.qa.readers import Question
from tiankong.tasks.qa.task import QAPrediction

MIN_CALIBRATION_QUESTIONS = 20  # with an answer, and also without; fewer give a noisier threshold than the default
MAX_CALIBRATION_QUESTIONS = 2000
CANDIDATE_COUNT = 400
MIN_BANDWIDTH = 0.01  # in logits


def compute_no_answer_score(logits: np.ndarray, best_log_score: float) -> float:
    """Return P(no answer) / (P(no answer) + P(best span)): above 0.5, abstaining has the higher expected exact match.

    `logits` [tokens, 2] are relative to the no-answer logit, so each column's logsumexp estimates the log-odds that
    there is an answer. `best_log_score` is the best span's log-probability, given that there is one.
    """
    return float(expit(-logsumexp(logits, axis=0).mean() - best_log_score))


def split_calibration_questions(
    train: Sequence[Question], evaluation: Sequence[Question], ratio: float
) -> tuple[Sequence[Question], Sequence[Question]]:
    """Return the questions to train on and those to fit the threshold on, which share no passage."""
    remaining, calibration = split_by_checksum(train, evaluation, min(ratio, MAX_CALIBRATION_QUESTIONS / len(train)))
    for questions in (remaining, calibration):
        answerable_count = sum(bool(question.references) for question in questions)
        if min(answerable_count, len(questions) - answerable_count) < MIN_CALIBRATION_QUESTIONS:
            logger.info(f"--threshold_share {ratio:g} reserves too few questions, so the threshold is not fitted")
            return train, []
    logger.info(f"{len(calibration):,} training questions are reserved to fit the no-answer threshold")
    return remaining, calibration


def fit_threshold_logit(questions: Sequence[Question], predictions: Sequence[QAPrediction]) -> float:
    """Return the logit of the threshold that maximizes a smoothed exact match. No prediction may be an abstention.

    The exact maximum overfits a few hundred questions, so each decision is a sigmoid of its margin.
    """
    logits = logit(np.clip([prediction["no_answer_score"] for prediction in predictions], 1e-15, 1 - 1e-15))
    answering_gains = np.array(
        [
            is_exact_match(prediction["answer"], question.references) - is_exact_match("", question.references)
            for question, prediction in zip(questions, predictions, strict=True)
        ]
    )
    bandwidth = max(0.6 * logits.std() * len(logits) ** -0.2, MIN_BANDWIDTH)  # Silverman's rule for a logistic kernel
    candidates = np.linspace(logits.min() - bandwidth, logits.max() + bandwidth, CANDIDATE_COUNT)
    return float(max(candidates, key=lambda threshold: expit((threshold - logits) / bandwidth) @ answering_gains))
