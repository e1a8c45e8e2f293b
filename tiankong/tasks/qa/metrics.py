"""The scores of an answer against its references."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from rapidfuzz.distance import LCSseq
from rapidfuzz.fuzz import partial_ratio

from tiankong.tasks.common.confusion import compute_f1_scores

IGNORED_PUNCTUATION = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
WORD_PATTERN = r"[^\W\u4e00-\u9fa5]+"
TOKEN_PATTERN = re.compile(rf"{WORD_PATTERN}(?:(?:\.|(?<=\d),(?=\d)){WORD_PATTERN})*|\S")  # 3.5 and 25,000 stay whole


def score_answer(answer: str, references: Sequence[str]) -> dict[str, float]:
    """Return each score as a percentage, against the reference that maximizes it.

    Without `references`, every score is 100 for the empty answer and 0 for any other.
    """
    if not references:
        return dict.fromkeys(score_answer("", [""]), 100.0 * (not answer))
    rouge_l = (
        compute_f1_scores([LCSseq.similarity(answer, text), len(answer), len(text)], "rouge_l_") for text in references
    )
    return {
        "exact_match": 100.0 * is_exact_match(answer, references),
        "f1": max(_compute_cmrc_f1(answer, text) for text in references),
        "strict_match": 100.0 * (answer in references),
        **max(rouge_l, key=lambda scores: scores["rouge_l_f1"]),
        "re85": 100.0 * any(partial_ratio(answer, text) > 85 for text in references),
    }


def is_exact_match(answer: str, references: Sequence[str]) -> bool:
    if not answer or not references:  # before normalization, which makes punctuation equal to an abstention
        return not answer and not references
    return _normalize_text(answer) in map(_normalize_text, references)


def _normalize_text(text: str) -> str:
    return text.lower().strip().translate(IGNORED_PUNCTUATION)


def _compute_cmrc_f1(answer: str, reference: str) -> float:
    """Compute F1 with the longest common substring of tokens as the overlap (Cui et al. 2019)."""
    predicted, gold = (TOKEN_PATTERN.findall(_normalize_text(text)) for text in (answer, reference))
    overlap = SequenceMatcher(None, predicted, gold, autojunk=False).find_longest_match().size
    return compute_f1_scores([overlap, len(predicted), len(gold)])["f1"]
