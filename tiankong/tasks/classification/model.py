"""The classifier: a linear head scores each token for each label, and a text's logit is their soft maximum."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong.artifacts import layout
from tiankong.core.batches import Scorer
from tiankong.core.inference import iter_predictions
from tiankong.core.model import Assets, Metadata
from tiankong.core.stage import Stage
from tiankong.data.tokenization import PretrainedTokenizer, Tokens
from tiankong.errors import TiankongError
from tiankong.io.files import read_versioned_json
from tiankong.io.log import logger
from tiankong.modeling.encoder import Backbone
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.classification.examples import LabeledText
from tiankong.tasks.classification.labels import (
    LabelSet,
    collect_label_names,
    list_annotated_labels,
    merge_label_names,
    select_column_reading,
)
from tiankong.tasks.classification.ngram_ensemble import NgramEnsemble
from tiankong.tasks.classification.settings import ClassificationSettings
from tiankong.tasks.classification.task import ClassificationPrediction, ClassificationTask, SingleLabelTask
from tiankong.tasks.classification.thresholds import compute_prior_shifts, fit_thresholds, split_calibration_set
from tiankong.tasks.common.label_model import LABELS_FILE, LabelModel
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.windowed_model import WindowBatch
from tiankong.tasks.common.windows import Window, split_windows

WINDOW_OVERLAP = 0.125
RARE_LABEL_RATIO = 0.25  # the positives of a label with a lower frequency in an epoch are upweighted
MAX_TRAINING_WINDOWS = 6  # of one text, since they must share a microbatch


def pool_logits(logits: Tensor, lengths: Tensor) -> Tensor:
    """Reduce [tokens, labels] to [segments, labels]: the log of the mean odds of each `lengths` consecutive tokens.

    At initialization this is close to mean pooling, so every token gets a gradient. Later it approaches max pooling.
    """
    # Padding the segments would multiply the memory. unsafe skips a check that synchronizes with the GPU.
    maxima = torch.segment_reduce(logits.detach(), "max", lengths=lengths, unsafe=True)
    odds = (logits - maxima.repeat_interleave(lengths, 0, output_size=len(logits))).exp()
    return maxima + torch.segment_reduce(odds, "mean", lengths=lengths, unsafe=True).log()


class Classifier(LabelModel[ClassificationSettings, LabeledText, ClassificationPrediction]):
    Settings = ClassificationSettings
    task: ClassificationTask = ClassificationTask()
    thresholds: Tensor
    positive_weights: Tensor
    loss_mask: Tensor

    def __init__(
        self,
        settings: ClassificationSettings,
        backbone: Backbone,
        tokenizer: PretrainedTokenizer,
        labels: list[str],
        ngrams: NgramEnsemble | None = None,
        unannotated_labels: Sequence[str] = (),
        label_names: Mapping[str, str] | None = None,
        is_single_label: bool = False,
    ) -> None:
        """Build the head. `unannotated_labels` come from a warm start and don't occur in the training data."""
        super().__init__(settings, backbone, tokenizer, labels, label_names)
        self.head = nn.Linear(backbone.config.hidden_size, len(labels))
        nn.init.normal_(self.head.weight, std=0.005)
        nn.init.constant_(self.head.bias, -3.0)  # the prior of a rare label
        self.register_buffer("thresholds", torch.full([len(labels)], 0.5))
        self.register_buffer("positive_weights", torch.ones(len(labels)), persistent=False)
        self.register_buffer("loss_mask", torch.ones(len(labels)), persistent=False)
        if is_single_label:
            self.task = SingleLabelTask().replace_options(self.task.options)
        self.label_set = self.task.label_set
        self.ngrams = self._trained_ngrams = ngrams or NgramEnsemble([])
        self.unannotated_labels = list(unannotated_labels)
        self._is_inherited = np.zeros(len(labels), dtype=bool)
        self._calibration_set: list[LabeledText] = []
        self._host_thresholds: list[float] = self.thresholds.tolist()

    def forward(self, batch: WindowBatch, shared: None = None) -> Tensor:
        """Return logits [groups, labels]. A group is a text in training, and a window in inference."""
        return pool_logits(self.compute_logits(batch), (batch.groups >= 0).sum(1))

    def losses(self, batch: WindowBatch, shared: None) -> dict[str, Tensor]:
        logits, gold = self(batch), batch.targets  # [texts, labels]
        if self.task.is_single_label:
            return {"labels": F.cross_entropy(logits, gold.float(), self.positive_weights, reduction="sum")}
        losses = -torch.where(gold, self.positive_weights * F.logsigmoid(logits), F.logsigmoid(-logits))
        return {"labels": (losses * self.loss_mask).sum()}

    # Labels

    @classmethod
    def collect_labels(cls, settings: ClassificationSettings, examples: Sequence[LabeledText]) -> list[str]:
        return collect_label_names([example.alternative or example for example in examples], settings.label_file)

    @classmethod
    def configure_head(
        cls, settings: ClassificationSettings, examples: Sequence[LabeledText], previous: Assets
    ) -> tuple[list[str], Assets]:
        previous_set = LabelSet(previous["labels"])
        known_set = LabelSet([*previous["labels"], *ReaderOptions.create(label_file=settings.label_file).known_names])
        for example in examples:
            known_set.validate_reading(example)
        examples = list(map(previous_set.select_reading, examples))
        if settings.problem_type == "multi_label":
            examples = list(map(select_column_reading, examples))
        labels = merge_label_names(examples, settings.label_file, previous["labels"])
        if not settings.label_file and (
            numbers := ({*labels} - {*previous["labels"]}) & {*previous.get("label_names", ())}
        ):
            raise TiankongError(
                f"{settings.model_name_or_path} has a name for the class {min(numbers)}; pass the same --label_file"
            )
        return labels, {"is_single_label": _is_single_label(settings, examples, labels, previous)}

    @classmethod
    def can_warm_start(cls, metadata: Metadata) -> bool:
        return super().can_warm_start(metadata) or "problem_type" in metadata.get("settings", ())

    def warm_start(self, state: dict[str, Tensor], assets: Assets, examples: Sequence[LabeledText]) -> None:
        indices = [self.labels.index(label) for label in assets["labels"]]
        self.copy_head_rows(state, indices)
        self._is_inherited[indices] = True
        self.thresholds[indices] = state["thresholds"]
        self.ngrams = assets["ngrams"].reindex_labels(indices, len(self.labels))
        readings = map(self.label_set.select_reading, examples)
        annotated = set(map(self.label_set.find_index, list_annotated_labels(readings)))
        if unannotated := [index for index in indices if index not in annotated]:
            self.unannotated_labels = [self.labels[index] for index in unannotated]
        if self.unannotated_labels and not self.task.is_single_label:  # one class excludes all others
            self.loss_mask[unannotated] = 0
            logger.info(f"not in the training data, and so not in the loss: {', '.join(self.unannotated_labels)}")

    def validate_examples(self, examples: Sequence[LabeledText]) -> None:
        readings = map(self.label_set.select_reading, reversed(examples))
        distinct = {(example.labels, example.choices, example.empty_columns): example for example in readings}.values()
        for example in distinct:
            self.label_set.validate_reading(example)
            for name in self.label_set.get_omitted_names(example):
                if name not in self.unannotated_labels:
                    raise TiankongError(f"{example.origin}: the row has no 0 or 1 for the label {name!r}")
        self.warn_unknown_labels(name for example in distinct for name in self.label_set.get_gold_names(example))

    # Training

    def build_stages(
        self, train: Sequence[LabeledText], evaluation: Sequence[LabeledText], probabilities: np.ndarray | None = None
    ) -> list[Stage[LabeledText]]:
        """Return one stage, and derive the loss weights, n-gram regression and initial thresholds from it."""
        train = list(map(self.label_set.select_reading, train))
        if self.task.is_single_label:
            logger.info("single-label: each text gets its most probable class, and no thresholds are used")
        else:
            train, self._calibration_set = split_calibration_set(train, evaluation, self.settings.threshold_share)
        probabilities = self.compute_sampling_probabilities(train, [bool(example.labels) for example in train])
        [stage] = super().build_stages(train, evaluation, probabilities)
        gold = np.stack([self.label_set.encode_gold(example) for example in train])
        weights = np.sqrt(RARE_LABEL_RATIO * stage.epoch_size / gold.sum(0).clip(min=1))
        weights = weights.clip(1, self.settings.positive_factor)
        self.positive_weights.copy_(torch.from_numpy(weights))
        self._fit_ngrams([example.text for example in train], gold)
        encoder_ratios = 1 - self._get_ngram_ratios(self._trained_ngrams)
        shifts = encoder_ratios * compute_prior_shifts(gold, stage.epoch_size, weights)
        self._set_thresholds(torch.from_numpy(shifts).sigmoid(), is_frozen=self._is_inherited)
        return [stage]

    def _fit_ngrams(self, texts: list[str], gold: np.ndarray) -> None:
        is_warm_start = self._is_inherited.any()
        self._trained_ngrams = self.ngrams if is_warm_start else NgramEnsemble([])
        if self.settings.ngram_share and (self.settings.learning_rate or not is_warm_start):
            self._trained_ngrams = self._trained_ngrams.fit_member(texts, gold)
        if not is_warm_start:  # a warm start scores step 0 with the inherited regressions alone
            self.ngrams = self._trained_ngrams

    def _get_ngram_ratios(self, ngrams: NgramEnsemble) -> np.ndarray:
        """Return [labels]: the interpolation weight of `ngrams` in each logit."""
        return self.settings.ngram_share * ngrams.fitted if ngrams else np.zeros(len(self.labels))

    def _set_thresholds(self, thresholds: Tensor, *, is_frozen: np.ndarray) -> None:
        self.thresholds.copy_(torch.where(torch.from_numpy(is_frozen), self.thresholds.cpu(), thresholds))

    def prepare_evaluation(self, context: DistributedContext) -> None:
        self.ngrams = self._trained_ngrams
        if self._calibration_set:
            predictions = iter_predictions(self, self._calibration_set[context.rank :: context.size])
            parts = context.gather([np.array([*prediction["probabilities"].values()]) for prediction in predictions])
            indices = range(len(self._calibration_set))
            probabilities = np.stack([parts[index % context.size][index // context.size] for index in indices])
            gold = np.stack([self.label_set.encode_gold(example) for example in self._calibration_set])
            thresholds = torch.from_numpy(fit_thresholds(probabilities, gold))
            self._set_thresholds(thresholds, is_frozen=self._is_inherited & ~gold.any(0))

    def build_training_groups(
        self, example: LabeledText, tokens: Tokens, generator: np.random.Generator
    ) -> list[list[Window]]:
        windows, gold = self.build_scoring_windows(example, tokens), self.label_set.encode_gold(example)
        windows = [windows[index] for index in sorted(generator.permutation(len(windows))[:MAX_TRAINING_WINDOWS])]
        for index, window in enumerate(windows):
            window.targets = gold[None][: index == 0]  # one row for the whole group
        return [windows] if windows else []

    # Inference

    def build_scorer(self, examples: Sequence[LabeledText]) -> Scorer[WindowBatch, ClassificationPrediction]:
        self._host_thresholds = self.thresholds.tolist()  # in `decode`, this would synchronize with the GPU
        return super().build_scorer(examples)

    def build_scoring_windows(self, example: LabeledText, tokens: Tokens) -> list[Window]:
        return split_windows(self.text_tokenizer, tokens.ids, self.max_length, WINDOW_OVERLAP)

    def count_output_rows(self, window: Window) -> int:
        return 1

    def decode(
        self, example: LabeledText, tokens: Tokens, windows: list[Window], outputs: list[Tensor]
    ) -> ClassificationPrediction:
        logits = self._combine_logits(example.text, windows, outputs) if windows else None
        if self.task.is_single_label:
            logits = torch.zeros(len(self.labels)) if logits is None else logits
            values, labels = logits.softmax(0).tolist(), [self.labels[int(logits.argmax())]]
        else:
            values = [0.0] * len(self.labels) if logits is None else logits.sigmoid().tolist()
            rows = zip(self.labels, values, self._host_thresholds, strict=True)
            labels = [name for name, probability, threshold in rows if probability > threshold]
        probabilities = {name: float(f"{value:.6g}") for name, value in zip(self.labels, values, strict=True)}
        return {"text": example.text, "labels": labels, "probabilities": probabilities}

    def _combine_logits(self, text: str, windows: list[Window], outputs: list[Tensor]) -> Tensor:
        """Return [labels]: the pooled logits of all windows, interpolated with those of the n-gram regressions."""
        lengths = torch.tensor([[len(window.output_positions)] for window in windows])
        logits = (torch.cat(outputs) + (lengths / lengths.sum()).log()).logsumexp(0)
        if not self.ngrams:
            return logits
        ngram_logits, ratios = self.ngrams.compute_logits(text), self._get_ngram_ratios(self.ngrams)
        return logits.double().lerp(torch.from_numpy(ngram_logits), torch.from_numpy(ratios))

    # Saving and loading

    def save_assets(self, directory: Path, **fields: object) -> None:
        fields["is_single_label"] = self.task.is_single_label
        super().save_assets(directory, ngrams=len(self.ngrams), unannotated_labels=self.unannotated_labels, **fields)
        self.ngrams.save(directory)

    @classmethod
    def load_assets(cls, directory: Path) -> Assets:
        fields = read_versioned_json(directory / LABELS_FILE, layout.FORMAT_VERSION)
        return super().load_assets(directory) | {
            "is_single_label": fields.get("is_single_label", False),
            "ngrams": NgramEnsemble.load(directory, int(fields.get("ngrams", 0))),
            "unannotated_labels": fields.get("unannotated_labels", []),
        }

    def restore_assets(self, assets: Assets) -> None:
        self.ngrams = assets["ngrams"]


def _is_single_label(
    settings: ClassificationSettings, examples: Sequence[LabeledText], labels: list[str], previous: Assets
) -> bool:
    """Resolve --problem_type. With auto, a warm start from a multi-label classifier stays multi-label."""
    exceptions = [example for example in examples if len({str(label).casefold() for label in example.labels}) != 1]
    if settings.problem_type == "single_label":
        for example in exceptions:
            raise TiankongError(
                f"{example.origin}: --problem_type single_label requires exactly one class, got {len(example.labels)}"
            )
        if len(labels) < 2:
            raise TiankongError(f"--problem_type single_label requires at least 2 classes, got {len(labels)}")
    if settings.problem_type != "auto":
        return settings.problem_type == "single_label"
    if exceptions:
        example = exceptions[0]
        logger.info(
            f"multi-label: {len(exceptions):,} training texts lack exactly one label, first at {example.origin}"
        )
    elif not previous.get("is_single_label", True):
        logger.info(f"multi-label, as {settings.model_name_or_path} is; --problem_type single_label changes that")
        return False
    return not exceptions and len(labels) > 1
