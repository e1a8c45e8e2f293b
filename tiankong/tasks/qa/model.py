"""The reader: the backbone's QA head scores each token of the passage as the answer's start and as its end.

A reader that can abstain also reads each window's [CLS], whose logits stand for "no answer" (Devlin et al. 2019).
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from scipy.special import expit, log_softmax
from torch import Tensor

from tiankong.core.batches import Scorer
from tiankong.core.inference import predict_distributed
from tiankong.core.model import Assets
from tiankong.core.serialization import read_head_state
from tiankong.core.stage import Stage
from tiankong.data.sentences import find_sentence_spans, trim_span
from tiankong.data.tokenization import PretrainedTokenizer, TextTokenizer, Tokens
from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.modeling.backbone import get_qa_head, load_encoder, load_tokenizer
from tiankong.modeling.encoder import Backbone, PackedEncoder
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.common.windowed_model import WindowBatch, WindowedModel
from tiankong.tasks.common.windows import Window, build_window, get_window_starts, merge_windows
from tiankong.tasks.qa.abstention import compute_no_answer_score, fit_threshold_logit, split_calibration_questions
from tiankong.tasks.qa.decoding import find_best_spans
from tiankong.tasks.qa.readers import Question
from tiankong.tasks.qa.settings import QASettings
from tiankong.tasks.qa.task import Answer, QAPrediction, QATask
from tiankong.tasks.qa.windows import select_answer_window, select_matching_token, select_negative_windows
from tiankong.training.warm_start import find_warm_start_directory

type ModelPath = str | os.PathLike[str]


class Reader(WindowedModel[QASettings, Question, QAPrediction]):
    Settings = QASettings
    task = QATask()
    threshold_logit: Tensor | None  # of `no_answer_score`; None if this member can't abstain

    def __init__(
        self,
        settings: QASettings,
        backbone: Backbone,
        tokenizer: PretrainedTokenizer,
        threshold_logit: Tensor | None = None,
    ) -> None:
        super().__init__(settings, backbone, tokenizer)
        self.register_buffer("threshold_logit", threshold_logit)
        self.qa_head = get_qa_head(backbone)
        if settings.simplify:
            from opencc import OpenCC

            self.text_tokenizer = TextTokenizer(tokenizer, OpenCC("t2s").convert)
        self.ensemble: list[Reader] = []  # the other members; a list, so that they aren't submodules
        self.max_pair_tokens = self.max_length - 2 - len(self.text_tokenizer.pair_separator)  # question and passage
        self._calibration_set: Sequence[Question] = []
        self._host_threshold = 1.0

    @property
    def can_abstain(self) -> bool:
        """Whether this reader, or a member of its ensemble, was trained with unanswerable questions."""
        return any(model.threshold_logit is not None for model in (self, *self.ensemble))

    @property
    def no_answer_threshold(self) -> float:
        """The `no_answer_score` above which the reader abstains. An ensemble averages its members' logits."""
        logits = [model.threshold_logit.item() for model in (self, *self.ensemble) if model.threshold_logit is not None]
        return float(expit(np.mean(logits))) if logits else 1.0

    def forward(self, batch: WindowBatch, shared: None = None) -> Tensor:
        """Return start and end logits, averaged over the ensemble: [outputs, 2].

        If only some members can abstain, two more columns hold the average of those members.
        """
        members = (self, *self.ensemble)
        logits = [model._compute_logits(batch) for model in members]
        abstaining = [rows for rows, model in zip(logits, members, strict=True) if model.threshold_logit is not None]
        if 0 < len(abstaining) < len(members):
            return torch.cat([torch.stack(logits).mean(0), torch.stack(abstaining).mean(0)], 1)
        return torch.stack(logits).mean(0)

    def _compute_logits(self, batch: WindowBatch) -> Tensor:
        """Return one member's logits. If it can abstain they are relative to [CLS], so "no answer" is always 0."""
        logits = self.qa_head(self.encode(batch.text)).float()
        return logits if self.threshold_logit is None else logits - logits.index_select(0, batch.first_rows)

    def losses(self, batch: WindowBatch, shared: None) -> dict[str, Tensor]:
        """Normalize over all of a question's windows, so that their scores are comparable (Clark and Gardner 2018)."""
        logits = self(batch)
        if self.can_abstain:  # a question has one no-answer row: the [CLS] of its first window
            is_cls = batch.first_rows == torch.arange(len(logits), device=logits.device)
            logits = logits.masked_fill(is_cls.index_fill(0, batch.groups[:, 0], False)[:, None], -torch.inf)
        log_partition = batch.group_rows(logits, -torch.inf).logsumexp(1)  # [questions, 2]
        gold_logits = batch.group_rows(logits.masked_fill(~batch.targets, -torch.inf), -torch.inf).logsumexp(1)
        return {"span": (log_partition - gold_logits).mean(1).sum()}

    # Loading

    @classmethod
    def load_backbone(cls, source: str) -> tuple[Backbone, PretrainedTokenizer]:
        return load_encoder(transformers.AutoModelForQuestionAnswering, source)[0], load_tokenizer(source)

    @classmethod
    def load_assets(cls, directory: Path) -> Assets:
        return {name: value for name, value in read_head_state(directory).items() if name == "threshold_logit"}

    @classmethod
    def load(cls, source: ModelPath, ensemble: ModelPath | Sequence[ModelPath] = (), **settings: Any) -> Self:
        """Load a run. The runs in `ensemble` read the same windows, and the logits are averaged."""
        model = super().load(source, **settings)
        for path in [ensemble] if isinstance(ensemble, str | os.PathLike) else ensemble:
            member = cls.load(path, **settings)
            if member.tokenizer.get_vocab() != model.tokenizer.get_vocab():
                raise TiankongError(f"--ensemble {path} must have the same vocabulary as {source}")
            if member.max_length < model.max_length:
                raise TiankongError(
                    f"--ensemble {path} must have a max_seq_length of at least {model.max_length}, "
                    f"got {member.max_length}"
                )
            model.ensemble.append(member)
        members: list[Reader] = [model, *model.ensemble]
        if len({"flash_attention" in member.encoder.optimizations for member in members}) > 1:
            for reader in members:  # they read the same `PackedBatch`, so they need the same attention layout
                reader.settings.optimizations = "none"
                reader.encoder = PackedEncoder(reader.backbone.base_model, reader.max_length)
        return model

    @classmethod
    def create_zero_shot(cls, settings: QASettings) -> Self:
        source = settings.model_name_or_path
        backbone, missing_keys = load_encoder(transformers.AutoModelForQuestionAnswering, source)
        if missing_keys:
            raise TiankongError(f"{source} has no trained QA head; train it with `tiankong train qa`")
        return cls(settings, backbone, load_tokenizer(source))

    # Training

    @classmethod
    def create(cls, settings: QASettings, examples: Sequence[Question]) -> Self:
        """Return the initial model, which can abstain if `examples` has an unanswerable question."""
        source = settings.model_name_or_path
        directory = find_warm_start_directory(cls, source)
        assets = cls.load_assets(directory) if directory else {}
        if settings.abstain and not all(example.references for example in examples):
            return cls(settings, *cls.load_backbone(source), **{"threshold_logit": torch.zeros(()), **assets})
        if assets:
            logger.warning(f"{source} can abstain; this reader can't, since it trains on no unanswerable question")
        return super().create(settings, examples)

    def build_stages(
        self, train: Sequence[Question], evaluation: Sequence[Question], probabilities: np.ndarray | None = None
    ) -> list[Stage[Question]]:
        usable = [example for example in train if self._is_trainable(example)]
        if not any(example.references for example in usable):
            raise TiankongError("no training question has an answer that occurs in its passage and fits a window")
        if skipped_count := len(train) - len(usable):
            logger.warning(
                f"{skipped_count:,} training questions are skipped: no answer occurs in the passage and fits a window"
            )
        if not self.can_abstain:
            return super().build_stages(usable, evaluation)
        train, self._calibration_set = split_calibration_questions(usable, evaluation, self.settings.threshold_share)
        [stage] = super().build_stages(train, evaluation)
        # Only the answerable questions teach spans, so only they count toward `min_steps`.
        answerable_count = sum(bool(example.references) for example in train)
        stage.epochs = self.settings.get_epoch_count(math.ceil(answerable_count / stage.batch_size))
        return [stage]

    def prepare_evaluation(self, context: DistributedContext) -> None:
        if self._calibration_set and self.threshold_logit is not None:
            self.threshold_logit.fill_(math.inf)  # the fit needs every question's best span
            predictions = predict_distributed(self, self._calibration_set, context)
            self.threshold_logit.fill_(fit_threshold_logit(self._calibration_set, predictions))
            logger.info(f"no-answer threshold {self.no_answer_threshold:.4g}")

    def _is_trainable(self, example: Question) -> bool:
        if not example.references:
            return any(map(str.isalnum, example.text))
        if not example.spans:
            return False
        start, end = example.spans[0]
        if end - start < self.max_pair_tokens // 8 and any(map(str.isalnum, example.text[start:end])):
            return True  # without the cost of tokenizing
        [tokens] = self.text_tokenizer.tokenize([example.text])
        max_tokens = self.max_pair_tokens - len(self._encode_question(example))
        return 0 < len(tokens.get_covering_range(start, end)) <= max_tokens

    def estimate_token_count(self, example: Question) -> int:
        window_count = 1 + math.ceil(self.settings.negative_windows)
        return len(example.question) + min(len(example.text), window_count * self.settings.window_length)

    def build_training_groups(
        self, example: Question, tokens: Tokens, generator: np.random.Generator
    ) -> list[list[Window]]:
        settings, question_ids = self.settings, self._encode_question(example)
        size, max_tokens = self._get_window_size(question_ids), self.max_pair_tokens - len(question_ids)
        answers = [tokens.get_covering_range(*span) for span in example.spans]
        answers = [answer for answer in answers if 0 < len(answer) <= max_tokens]
        if answers:
            selected = answers[generator.integers(len(answers))]
        elif self.can_abstain and not example.references and len(tokens):
            selected = select_matching_token(tokens.ids, question_ids, generator)
        else:
            return []
        offset_generator = generator if settings.answer_place == "random" else None
        positive = select_answer_window(selected, len(tokens), size, offset_generator)
        negatives = select_negative_windows(
            tokens.ids, question_ids, positive, size, settings.negative_windows, generator
        )
        windows = []
        for span in [positive, *negatives]:
            window = self._build_window(tokens.ids[span.start : span.stop], span.start, question_ids)
            window.targets = np.zeros((len(window.output_positions), 2), dtype=bool)
            for answer in answers:
                if answer[0] in span and answer[-1] in span:
                    # From the end, since [CLS] may precede the passage's rows.
                    window.targets[[answer[0] - span.stop, answer[-1] - span.stop], [0, 1]] = True
            windows.append(window)
        if not answers:
            windows[0].targets[0] = True
        return [windows]

    def _build_window(self, ids: np.ndarray, start: int, question_ids: list[int]) -> Window:
        window = build_window(self.text_tokenizer, ids, start, question_ids)
        if self.can_abstain:
            window.output_positions = np.append(0, window.output_positions)
        return window

    def _encode_question(self, example: Question) -> list[int]:
        max_tokens = min(self.settings.max_question_length, self.max_pair_tokens // 2)
        return self.text_tokenizer.encode([example.question])[0][:max_tokens]

    def _get_window_size(self, question_ids: list[int]) -> int:
        return min(self.settings.window_length, self.max_pair_tokens - len(question_ids))

    # Inference

    def answer(self, question: str, passage: str) -> QAPrediction:
        return self.predict([{"question": question, "context": passage}])[0]

    def build_scorer(self, examples: Sequence[Question]) -> Scorer[WindowBatch, QAPrediction]:
        self._host_threshold = self.no_answer_threshold  # in `decode`, this would synchronize with the GPU
        return super().build_scorer(examples)

    def build_scoring_windows(self, example: Question, tokens: Tokens) -> list[Window]:
        question_ids = self._encode_question(example)
        size = self._get_window_size(question_ids)
        return [
            self._build_window(tokens.ids[start : start + size], start, question_ids)
            for start in get_window_starts(len(tokens), size, size - int(size * self.settings.window_overlap))
        ]

    def decode(self, example: Question, tokens: Tokens, windows: list[Window], outputs: list[Tensor]) -> QAPrediction:
        settings, no_answer_score = self.settings, 1.0
        answers: list[Answer] = []
        if windows:
            logits = merge_windows(windows, [rows[1:] for rows in outputs] if self.can_abstain else outputs)
            start_scores, end_scores = log_softmax(logits[:, :2], axis=0).T
            end_limits = self._compute_end_limits(example, tokens)
            spans = find_best_spans(start_scores, end_scores, end_limits, settings.n_best_size, settings.length_penalty)
            for log_score, first, last in spans:
                start, end = trim_span(example.text, int(tokens.starts[first]), int(tokens.ends[last]))
                score = float(f"{math.exp(log_score):.6g}")
                answers.append({"answer": example.text[start:end], "start": start, "end": end, "score": score})
            if spans and self.can_abstain:
                no_answer_score = compute_no_answer_score(logits[:, -2:], spans[0][0])
        is_answered = answers and no_answer_score <= self._host_threshold
        best = answers[0] if is_answered else Answer(answer="", start=0, end=0, score=0.0)
        prediction: QAPrediction = {"id": example.id, **best}
        if self.can_abstain:
            prediction["no_answer_score"] = no_answer_score
        if settings.n_best_size > 1:
            prediction["best"] = answers
        return prediction

    def _compute_end_limits(self, example: Question, tokens: Tokens) -> np.ndarray:
        """Return [tokens]: the exclusive limit of an answer that starts at each token."""
        limits = np.minimum(np.arange(len(tokens)) + self.settings.max_answer_length, len(tokens))
        if self.settings.within_sentence:
            sentence_indices = np.searchsorted([end for _, end in find_sentence_spans(example.text)], tokens.ends)
            limits = np.minimum(limits, sentence_indices.searchsorted(sentence_indices, "right"))
        return limits
