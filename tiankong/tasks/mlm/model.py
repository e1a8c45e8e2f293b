"""Further pretraining of a masked LM, with whole-word masking (Cui et al. 2021)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiankong.artifacts.layout import FORMAT_VERSION
from tiankong.core.model import Assets
from tiankong.core.stage import Stage
from tiankong.data.examples import Example
from tiankong.data.tokenization import PretrainedTokenizer, Tokens
from tiankong.io.files import read_versioned_json, write_json
from tiankong.modeling.backbone import get_lm_head
from tiankong.modeling.encoder import Backbone
from tiankong.tasks.common.windowed_model import WindowBatch, WindowedModel
from tiankong.tasks.common.windows import Window, split_windows
from tiankong.tasks.mlm.corpus import exclude_sentences
from tiankong.tasks.mlm.settings import MaskedLMSettings
from tiankong.tasks.mlm.task import MaskedLMPrediction, MaskedLMTask, MaskedToken
from tiankong.tasks.mlm.words import UserWords, WordSegmenter, mask_words, read_user_words
from tiankong.training.warm_start import find_warm_start_directory

WORDS_FILE = "words.json"


class MaskedLM(WindowedModel[MaskedLMSettings, Example, MaskedLMPrediction]):
    Settings = MaskedLMSettings
    task = MaskedLMTask()

    def __init__(
        self, settings: MaskedLMSettings, backbone: Backbone, tokenizer: PretrainedTokenizer, user_words: UserWords
    ) -> None:
        super().__init__(settings, backbone, tokenizer)
        self.lm_head = get_lm_head(backbone, allow_untrained=True)
        backbone.config.untrained_lm_head = False
        self.segmenter = WordSegmenter(user_words)
        self.replacement_ids = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)

    def forward(self, batch: WindowBatch, shared: None = None) -> Tensor:
        """Return [masked tokens, 2]: the loss and the predicted token id, so that the logits stay on the device."""
        logits = self.compute_logits(batch)
        return torch.stack([F.cross_entropy(logits, batch.targets, reduction="none"), logits.argmax(1).float()], 1)

    def losses(self, batch: WindowBatch, shared: None) -> dict[str, Tensor]:
        """Scale the loss for division by the step's characters, of which `mlm_probability` are masked on average."""
        loss = F.cross_entropy(self.compute_logits(batch), batch.targets, reduction="sum")
        return {"words": loss / self.settings.mlm_probability}

    def compute_logits(self, batch: WindowBatch) -> Tensor:
        """Return [masked tokens, vocabulary] in fp32."""
        return self.lm_head(self.encode(batch.text)).float()

    # Training

    @classmethod
    def create(cls, settings: MaskedLMSettings, examples: Sequence[Example]) -> Self:
        """Return the initial model. A warm start keeps the previous user words, unless --user_dictionary is set."""
        user_words: UserWords = {}
        if settings.user_dictionary:
            user_words = read_user_words(settings.user_dictionary)
        elif directory := find_warm_start_directory(cls, settings.model_name_or_path):
            user_words = cls.load_assets(directory)["user_words"]
        return cls(settings, *cls.load_backbone(settings.model_name_or_path), user_words=user_words)

    def build_stages(
        self, train: Sequence[Example], evaluation: Sequence[Example], probabilities: np.ndarray | None = None
    ) -> list[Stage[Example]]:
        return super().build_stages(exclude_sentences(train, evaluation), evaluation)

    def build_training_groups(
        self, example: Example, tokens: Tokens, generator: np.random.Generator
    ) -> list[list[Window]]:
        return [[window] for window in self._build_masked_windows(example, tokens, generator)]

    def _build_masked_windows(self, example: Example, tokens: Tokens, generator: np.random.Generator) -> list[Window]:
        """Return the windows that have a masked token, with an output at each of those."""
        if not len(tokens):
            return []
        word_indices = self.segmenter.compute_word_indices(example.text, tokens)
        probability, mask_id = self.settings.mlm_probability, self.text_tokenizer.mask
        ids, is_target = mask_words(tokens.ids, word_indices, probability, mask_id, self.replacement_ids, generator)
        windows = split_windows(self.text_tokenizer, ids, self.max_length, overlap=0)
        for window in windows:
            span = slice(window.start, window.start + len(window.output_positions))
            window.output_positions = window.output_positions[is_target[span]]
            window.targets = tokens.ids[span][is_target[span]]
        return [window for window in windows if len(window.output_positions)]

    # Inference

    def build_scoring_windows(self, example: Example, tokens: Tokens) -> list[Window]:
        """Seed the masks by the text, so that scores are comparable across steps and runs."""
        return self._build_masked_windows(example, tokens, np.random.default_rng(example.checksum))

    def decode(
        self, example: Example, tokens: Tokens, windows: list[Window], outputs: list[Tensor]
    ) -> MaskedLMPrediction:
        masked: list[MaskedToken] = []
        for window, rows in zip(windows, outputs, strict=True):
            token_indices = window.start + window.output_positions - 1  # [CLS] is at position 0
            for index, (loss, predicted_id) in zip(token_indices, rows.tolist(), strict=True):
                gold, answer = self.tokenizer.convert_ids_to_tokens([int(tokens.ids[index]), int(predicted_id)])
                start, end = int(tokens.starts[index]), int(tokens.ends[index])
                masked.append({"start": start, "end": end, "gold": gold, "answer": answer, "loss": round(loss, 5)})
        return {"text": example.text, "masked": masked}

    # Saving and loading

    def save_assets(self, directory: Path) -> None:
        write_json(directory / WORDS_FILE, {"format_version": FORMAT_VERSION, "words": self.segmenter.user_words})

    @classmethod
    def load_assets(cls, directory: Path) -> Assets:
        return {"user_words": read_versioned_json(directory / WORDS_FILE, FORMAT_VERSION)["words"]}
