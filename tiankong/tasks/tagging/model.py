"""The tagger: a linear head gives each token a BIOES tag, and decoding keeps the sequence valid."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong.config.settings import LabelSettings
from tiankong.core.model import Assets
from tiankong.core.stage import Stage
from tiankong.data.sentences import trim_span
from tiankong.data.tokenization import PretrainedTokenizer, Tokens
from tiankong.errors import TiankongError
from tiankong.modeling.encoder import Backbone
from tiankong.tasks.common.label_model import LabelModel
from tiankong.tasks.common.windowed_model import WindowBatch
from tiankong.tasks.common.windows import Window, merge_windows, split_windows
from tiankong.tasks.tagging.decoding import decode_best_tags, encode_span_tags, iter_tagged_spans
from tiankong.tasks.tagging.readers import TaggedText
from tiankong.tasks.tagging.spans import remove_overlaps
from tiankong.tasks.tagging.task import PredictedSpan, TaggingPrediction, TaggingTask

WINDOW_OVERLAP = 0.25
MAX_TEXT_SCORES = 25_000_000  # characters times tags; decoding one text needs about 30 bytes for each
NEW_TYPE_MARGIN = 3.0  # in a warm start, how far the logits of a new type begin below that of O


class Tagger(LabelModel[LabelSettings, TaggedText, TaggingPrediction]):
    Settings = LabelSettings
    task = TaggingTask()

    def __init__(
        self,
        settings: LabelSettings,
        backbone: Backbone,
        tokenizer: PretrainedTokenizer,
        labels: list[str],
        label_names: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(settings, backbone, tokenizer, labels, label_names)
        self.head = nn.Linear(backbone.config.hidden_size, 1 + 4 * len(labels))

    def forward(self, batch: WindowBatch, shared: None = None) -> Tensor:
        """Return log-probabilities [tokens, tags]."""
        return self.compute_logits(batch).log_softmax(1)

    def losses(self, batch: WindowBatch, shared: None) -> dict[str, Tensor]:
        return {"tags": F.nll_loss(self(batch), batch.targets, reduction="sum")}

    # Labels

    @classmethod
    def collect_labels(cls, settings: LabelSettings, examples: Sequence[TaggedText]) -> list[str]:
        return sorted({span.type for example in examples for span in example.labels})

    @classmethod
    def configure_head(
        cls, settings: LabelSettings, examples: Sequence[TaggedText], previous: Assets
    ) -> tuple[list[str], Assets]:
        return sorted({*previous["labels"], *cls.collect_labels(settings, examples)}), {}

    def warm_start(self, state: dict[str, Tensor], assets: Assets, examples: Sequence[TaggedText]) -> None:
        """Initialize new types below the tag O, so that they change no prediction before training."""
        self.head.weight.data[:] = state["head.weight"][0]
        self.head.bias.data[:] = state["head.bias"][0] - NEW_TYPE_MARGIN
        type_indices = map(self.labels.index, assets["labels"])
        self.copy_head_rows(state, [0, *(4 * index + role for index in type_indices for role in range(1, 5))])

    def validate_examples(self, examples: Sequence[TaggedText]) -> None:
        max_length = MAX_TEXT_SCORES // self.head.out_features
        for example in (example for example in examples if len(example.text) > max_length):
            raise TiankongError(
                f"{example.origin}: with {len(self.labels):,} span types a text may have at most {max_length:,} "
                f"characters, got {len(example.text):,}; split it"
            )
        self.warn_unknown_labels(self.collect_labels(self.settings, examples))

    # Training

    def build_stages(
        self, train: Sequence[TaggedText], evaluation: Sequence[TaggedText], probabilities: np.ndarray | None = None
    ) -> list[Stage[TaggedText]]:
        probabilities = self.compute_sampling_probabilities(train, [bool(example.labels) for example in train])
        return super().build_stages(train, evaluation, probabilities)

    def build_training_groups(
        self, example: TaggedText, tokens: Tokens, generator: np.random.Generator
    ) -> list[list[Window]]:
        tags = np.zeros(len(tokens), dtype=np.int64)
        for span in remove_overlaps(example.labels):
            covered = tokens.get_covering_range(span.start, span.end)
            if covered and not tags[covered.start]:  # two spans may share a token
                tags[covered.start : covered.stop] = encode_span_tags(len(covered), self.labels.index(span.type))
        windows = self.build_scoring_windows(example, tokens)
        for window in windows:
            window.targets = tags[window.start : window.start + len(window.output_positions)]
        return [[window] for window in windows]

    # Inference

    def build_scoring_windows(self, example: TaggedText, tokens: Tokens) -> list[Window]:
        return split_windows(self.text_tokenizer, tokens.ids, self.max_length, WINDOW_OVERLAP)

    def decode(
        self, example: TaggedText, tokens: Tokens, windows: list[Window], outputs: list[Tensor]
    ) -> TaggingPrediction:
        text = example.text
        spans: list[PredictedSpan] = []
        if windows:
            for first, last, type_index in iter_tagged_spans(decode_best_tags(merge_windows(windows, outputs))):
                start, end = trim_span(text, int(tokens.starts[first]), int(tokens.ends[last]))
                if start < end:
                    spans.append({"start": start, "end": end, "type": self.labels[type_index], "text": text[start:end]})
        return {"text": text, "spans": spans}
