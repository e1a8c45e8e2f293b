"""Zero-shot cloze with a causal LM: a candidate's score is the log-likelihood of the passage that it fills."""

import reprlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from tiankong.core.batches import Scorer, ScoringPlan
from tiankong.core.model import TaskModel
from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.errors import TiankongError
from tiankong.modeling.causal_backbone import get_start_tokens, load_causal_lm
from tiankong.modeling.encoder import Backbone
from tiankong.modeling.shared_prefix import (
    PrefixBatch,
    PrefixGroup,
    build_prefix_batches,
    compute_log_likelihoods,
    count_common_tokens,
    split_common_prefix,
)
from tiankong.runtime.device import DTYPES, select_device
from tiankong.tasks.cloze.data.readers import BLANK, Passage
from tiankong.tasks.cloze.settings import ClozeSettings
from tiankong.tasks.cloze.task import ClozePrediction, ClozeTask, build_prediction

PLACEHOLDER = "____"  # replaces the blanks other than the one that is scored
MAX_CHARS_PER_TOKEN = 16  # bounds the text that is tokenized for each blank of a very long passage
TRAINING_ERROR = "a causal LM can't be trained; only `eval` and `predict` accept it"


class CausalLM(TaskModel[ClozeSettings, Passage, Any, ClozePrediction]):
    Settings = ClozeSettings
    task = ClozeTask()

    def __init__(self, settings: ClozeSettings, backbone: Backbone, tokenizer: PretrainedTokenizer) -> None:
        super().__init__(settings, backbone, tokenizer)
        self.start_tokens = np.array(get_start_tokens(tokenizer, backbone.config), dtype=np.int64)
        self.max_text_tokens = self.max_length - len(self.start_tokens)

    @classmethod
    def create_zero_shot(cls, settings: ClozeSettings) -> Self:
        return cls(settings, *load_causal_lm(settings.model_name_or_path, settings.precision, select_device()))

    def forward(self, batch: PrefixBatch, shared: None = None) -> Tensor:
        """Return each filled passage's log-likelihood, up to a constant for each blank: [sequences]."""
        return compute_log_likelihoods(self.backbone, batch)

    def losses(self, *_: object) -> NoReturn:
        raise TiankongError(TRAINING_ERROR)

    def build_step(self, *_: object, **__: object) -> NoReturn:
        raise TiankongError(TRAINING_ERROR)

    def validate_examples(self, examples: Sequence[Passage]) -> None:
        passages = {idiom: passage for passage in reversed(examples) for idiom in chain(*passage.candidates)}
        for idiom, ids in zip(passages, self.text_tokenizer.encode(list(passages)), strict=True):
            if len(ids) > self.max_text_tokens:
                self._reject_candidate(passages[idiom], idiom)

    def build_scorer(self, examples: Sequence[Passage]) -> Scorer[Any, ClozePrediction]:
        return Scorer(lambda indices: self._build_plan([examples[index] for index in indices]))

    def iter_sequences(self, passage: Passage) -> Iterator[list[np.ndarray]]:
        """Yield, for each blank, the token ids of the passage filled with each of its distinct candidates."""
        max_chars = self.settings.context_chars or MAX_CHARS_PER_TOKEN * self.max_length
        for (before, after), options in zip(_iter_contexts(passage, max_chars), passage.candidates, strict=True):
            # Each text is tokenized whole, since a token can span the blank's boundary.
            texts = [before + idiom + after for idiom in dict.fromkeys(options)]
            sequences = [np.array(ids, dtype=np.int64) for ids in self.text_tokenizer.encode(texts)]
            sequences = _truncate_context(sequences, self.max_text_tokens)
            if max(map(len, sequences)) > self.max_text_tokens:
                self._reject_candidate(passage, max(options, key=len))
            yield [np.concatenate([self.start_tokens, sequence]) for sequence in sequences]

    @property
    def precision(self) -> str:
        return next(name for name, dtype in DTYPES.items() if dtype == self.backbone.dtype)

    def autocast(self) -> torch.autocast:
        """Disable autocast: the parameters are already in --precision."""
        return torch.autocast(self.device.type, enabled=False)

    def _build_plan(self, passages: list[Passage]) -> ScoringPlan[Any, ClozePrediction]:
        groups: list[PrefixGroup] = []
        sequence_counts, first_index, max_tokens = [], 0, self.max_microbatch_tokens
        for sequences in chain.from_iterable(map(self.iter_sequences, passages)):
            groups += split_common_prefix(sequences, first_index, max_tokens)
            sequence_counts.append(len(sequences))
            first_index += len(sequences)
        microbatches = build_prefix_batches(groups, max_tokens, self.device)

        def decode(outputs: list[Tensor]) -> Iterator[ClozePrediction]:
            scores = torch.empty(sum(sequence_counts))
            for batch, output in zip(microbatches, outputs, strict=True):
                scores[batch.sequence_indices] = output
            blank_scores = iter(scores.split(sequence_counts))
            for passage in passages:
                rows = [self._compute_probabilities(next(blank_scores), options) for options in passage.candidates]
                yield build_prediction(passage, rows, frozenset())

        return ScoringPlan(microbatches, decode)

    def _compute_probabilities(self, scores: Tensor, options: Sequence[str]) -> list[float]:
        """Return the softmax of the distinct candidates' `scores`, with 0 for each repeat in `options`."""
        if not scores.isfinite().all():
            raise TiankongError(
                f"{self.settings.model_name_or_path} gives a non-finite log-likelihood with --precision "
                f"{self.precision}; fp16 can overflow where bf16 and fp32 don't"
            )
        probabilities = dict(zip(dict.fromkeys(options), scores.double().softmax(0).tolist(), strict=True))
        return [probabilities.pop(idiom, 0.0) for idiom in options]

    def _reject_candidate(self, passage: Passage, idiom: str) -> NoReturn:
        raise TiankongError(
            f"{passage.origin}: the candidate {reprlib.repr(idiom)} doesn't fit in a sequence of "
            f"{self.max_length} tokens"
        )


def _iter_contexts(passage: Passage, max_chars: int) -> Iterator[tuple[str, str]]:
    """Yield the text before and after each blank, up to `max_chars` characters on each side."""
    for part in passage.split_parts():
        chunks = part.split(BLANK)
        text, end = PLACEHOLDER.join(chunks), 0
        for chunk in chunks[:-1]:
            start = end + len(chunk)
            end = start + len(PLACEHOLDER)
            yield text[max(0, start - max_chars) : start], text[end : end + max_chars]


def _truncate_context(sequences: list[np.ndarray], max_length: int) -> list[np.ndarray]:
    """Remove the same tokens from both ends of every sequence, keeping the tokens that differ at the center.

    Either side may use the other's slack. If the tokens that differ exceed `max_length`, so does the result.
    """
    excess = max(map(len, sequences)) - max_length
    if excess <= 0:
        return sequences
    before = count_common_tokens(sequences)
    after = count_common_tokens([sequence[before:][::-1] for sequence in sequences])
    max_context = max(0, before + after - excess)
    left = min(before, max(max_context // 2, max_context - after))
    right = max_context - left
    return [sequence[before - left : len(sequence) - after + right] for sequence in sequences]
