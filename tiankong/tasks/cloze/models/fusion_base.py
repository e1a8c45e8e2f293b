"""Fusion's batches, buffers and stages. fusion.py has the trained parameters, the logits and the loss."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from tiankong.core.model import Assets, Metadata
from tiankong.core.stage import Stage
from tiankong.data.packing import PackedBatch
from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.errors import TiankongError
from tiankong.modeling.backbone import get_lm_head
from tiankong.modeling.encoder import Backbone
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.corpus.mined_corpus import RAW_TEXT_SOURCE, MinedCorpus, build_held_out_passages
from tiankong.tasks.cloze.data.blanks import Blanks, collect_candidates
from tiankong.tasks.cloze.data.frequencies import get_jieba_count
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.data.vocabulary import Idiom, IdiomVocabulary
from tiankong.tasks.cloze.data.windows import Window
from tiankong.tasks.cloze.fit import CALIBRATION_FILE, FitCalibration
from tiankong.tasks.cloze.models.base import ClozeBatch, ClozeModel
from tiankong.tasks.cloze.models.creation import create_with_vocabulary, load_dictionary
from tiankong.tasks.cloze.models.fusion_calibration import EmbeddingSpace, calibrate_buffers
from tiankong.tasks.cloze.models.fusion_embeddings import EMBEDDING_KINDS
from tiankong.tasks.cloze.models.fusion_features import BlankFeatures, EncodedText
from tiankong.tasks.cloze.models.fusion_mining import (
    EXAMPLES_SOURCE,
    build_mined_stages,
    exclude_labeled_blanks,
    open_corpus,
)
from tiankong.tasks.cloze.settings import FusionSettings
from tiankong.training.warm_start import find_warm_start_directory, is_warm_start

DICTIONARY_FILE = "dictionary.json"  # the entries outside the vocabulary


@dataclass
class LexicalFeatures:
    """What can be computed of any idiom from its characters."""

    token_ids: Tensor  # [tokens] distinct
    token_indices: Tensor  # [idioms, masks] into a flattened [masks, token_ids]
    frequencies: Tensor  # [idioms] log(1 + the count in jieba's dictionary)


@dataclass
class FusionBatch(ClozeBatch):
    """Idioms are given as vocabulary indices. Those of out-of-vocabulary (OOV) idioms continue from its size."""

    step_blank_count: int  # over all microbatches and ranks
    candidates: Tensor  # [blanks, candidates] -1 where there is none
    answers: Tensor  # [blanks] columns of `candidates`
    gold: Tensor  # [blanks]
    is_mined: bool
    is_example: Tensor | None  # [blanks] True for a blank that was mined from a dictionary example; None if none was
    oov: LexicalFeatures | None

    def select_candidates(self, logits: Tensor) -> Tensor:
        """Map [blanks, idioms] to [blanks, candidates], with -inf where there is no candidate."""
        return logits.gather(1, self.candidates.clamp(min=0)).masked_fill(self.candidates < 0, -torch.inf)


class FusionModel(ClozeModel[FusionSettings, FusionBatch]):
    Settings = FusionSettings
    masks_per_blank = 4

    token_ids: Tensor  # these three are the vocabulary's `LexicalFeatures`
    token_indices: Tensor
    frequencies: Tensor
    mined_frequencies: Tensor  # [idioms] log(1 + the count in the mined blanks)
    prior: Tensor  # [masks, token vocabulary] mean log-probabilities
    keys: Tensor  # [idioms, EMBEDDING_KINDS, hidden] the idiom embeddings; zero where the dictionary lacks the text

    def __init__(
        self,
        settings: FusionSettings,
        backbone: Backbone,
        tokenizer: PretrainedTokenizer,
        vocabulary: IdiomVocabulary,
        oov_idioms: Sequence[Idiom] = (),
        fit_calibration: FitCalibration | None = None,
    ) -> None:
        super().__init__(settings, backbone, tokenizer)
        self.lm_head, config = get_lm_head(backbone), backbone.config
        self.vocabulary, self.dictionary = vocabulary, IdiomVocabulary([*vocabulary.idioms, *oov_idioms])
        self.fit_calibration = fit_calibration or FitCalibration()
        self.corpus: MinedCorpus | None = None
        self._held_out: Sequence[Passage] = ()
        features = self._build_lexical_features(list(vocabulary.index))
        self.register_buffer("token_ids", features.token_ids, persistent=False)
        self.register_buffer("token_indices", features.token_indices, persistent=False)
        self.register_buffer("frequencies", features.frequencies)
        self.register_buffer("mined_frequencies", torch.zeros(len(vocabulary)), persistent=False)
        self.register_buffer("prior", torch.zeros(self.masks_per_blank, config.vocab_size))
        self.register_buffer("keys", torch.zeros(len(vocabulary), len(EMBEDDING_KINDS), config.hidden_size))
        self.space = EmbeddingSpace(config.hidden_size)

    def encode(self, text: PackedBatch | EncodedText) -> Tensor:
        return text.hidden_states.float() if isinstance(text, EncodedText) else super().encode(text)

    def encode_blanks(self, text: PackedBatch) -> Tensor:
        """Return the hidden states at the masks: [blanks, masks, hidden]."""
        return self.encode(text).unflatten(0, (-1, self.masks_per_blank))

    def collate(self, windows: list[Window], blanks: Blanks) -> FusionBatch:
        return self.build_batch(*self.pack_windows(windows), blanks)

    def build_batch(
        self, text: PackedBatch | EncodedText, owners: np.ndarray, blank_indices: list[int], blanks: Blanks
    ) -> FusionBatch:
        indices = np.array(blank_indices)
        candidates, oov_idioms = self._index_candidates(blanks.candidates[indices], blanks.idioms)
        answers = blanks.answers[indices]
        passage_indices = np.searchsorted(blanks.offsets, indices, side="right") - 1
        sources = [blanks.passages[index].file for index in passage_indices.tolist()]
        return FusionBatch(
            cast(PackedBatch, text),
            owners,
            blank_indices,
            step_blank_count=len(blanks),
            candidates=torch.from_numpy(candidates),
            answers=torch.from_numpy(answers),
            gold=torch.from_numpy(candidates[np.arange(len(answers)), answers]),
            is_mined=sources[0] in (RAW_TEXT_SOURCE, EXAMPLES_SOURCE),
            is_example=torch.tensor([s == EXAMPLES_SOURCE for s in sources]) if EXAMPLES_SOURCE in sources else None,
            oov=self._build_lexical_features(oov_idioms) if oov_idioms else None,
        )

    def _index_candidates(self, candidates: np.ndarray, idioms: list[str]) -> tuple[np.ndarray, list[str]]:
        """Convert indices into `idioms` to those of a `FusionBatch`, and also return the OOV idioms."""
        distinct, get_id = np.bincount(candidates[candidates >= 0]).nonzero()[0], self.vocabulary.index.get
        ids = np.full(len(idioms) + 1, -1)  # the last element maps -1 to itself
        ids[distinct] = [get_id(idioms[index], -1) for index in distinct.tolist()]
        oov_indices = distinct[ids[distinct] < 0]
        ids[oov_indices] = len(self.vocabulary) + np.arange(len(oov_indices))
        return ids[candidates], [idioms[index] for index in oov_indices.tolist()]

    def _build_lexical_features(self, idioms: list[str]) -> LexicalFeatures:
        """An idiom whose token count differs from `masks_per_blank` gets evenly spaced tokens."""
        masks, last_mask = range(self.masks_per_blank), self.masks_per_blank - 1
        tokens = [
            ids[round(mask * (len(ids) - 1) / last_mask)] for ids in map(self.tokenize_idiom, idioms) for mask in masks
        ]
        token_ids, indices = np.unique(np.array(tokens, dtype=np.int64), return_inverse=True)
        token_indices = indices.reshape(-1, len(masks)) + np.arange(len(masks)) * len(token_ids)
        frequencies = np.array([math.log1p(get_jieba_count(idiom)) for idiom in idioms], dtype=np.float32)
        return LexicalFeatures(*map(torch.from_numpy, (token_ids, token_indices, frequencies)))

    # The course of a run

    @classmethod
    def create(cls, settings: FusionSettings, examples: Sequence[Passage]) -> Self:
        dictionary = load_dictionary(settings)
        previous: Assets = {}
        if directory := find_warm_start_directory(cls, settings.model_name_or_path):
            previous = cls.load_assets(directory)
            dictionary.extend([*previous["vocabulary"].idioms, *previous.get("oov_idioms", ())])
        entries, selected, corpus = list(dictionary.idioms), collect_candidates(examples), None
        dictionary.extend(map(Idiom, sorted(selected)))
        if not len(dictionary):
            raise TiankongError("--raw_text_file without --train_file requires --idiom_dir (see `tiankong prepare`)")
        if settings.raw_text_file:
            corpus = open_corpus(settings, dictionary)
            selected.update(corpus.match_counts)
        entries = [idiom for idiom in entries if settings.table == "dictionary" or idiom.word in selected]
        model = create_with_vocabulary(cls, settings, examples, ["keys", "residuals", "frequencies"], entries)
        model.dictionary.extend(dictionary.idioms)
        model.corpus, model.fit_calibration = corpus, previous.get("fit_calibration", model.fit_calibration)
        return model

    @classmethod
    def can_warm_start(cls, metadata: Metadata) -> bool:
        return "residual_learning_rate" in metadata["settings"]  # Fusion and its subclasses have the same head

    def build_stages(
        self, train: Sequence[Passage], evaluation: Sequence[Passage], probabilities: np.ndarray | None = None
    ) -> list[Stage[Passage]]:
        settings = self.settings
        stages = super().build_stages(train, evaluation, probabilities) if train else []
        self._answer_counts = Counter(idiom for passage in train for idiom in passage.gold)
        if not settings.raw_text_file:
            return stages
        self.corpus = corpus = self.corpus or open_corpus(settings, self.dictionary)
        self._answer_counts.update(corpus.train_counts)
        self._held_out = exclude_labeled_blanks(corpus.held_out, train)
        self.mined_frequencies[:] = torch.tensor([corpus.train_counts[word] for word in self.vocabulary.index]).log1p()
        for stage in stages:
            stage.name = "labelled"  # the spelling in log.jsonl
            stage.interpolation_ratio = 1.0 if settings.raw_epochs else settings.interpolation_ratio
        stages[:0] = build_mined_stages(self, corpus, BlankFeatures(self))
        stages[-1].max_steps = settings.max_steps
        return stages

    def build_default_dev_set(self) -> list[Passage]:
        return build_held_out_passages(self.corpus, self.vocabulary, self.settings.seed) if self.corpus else []

    def calibrate(self, stages: Sequence[Stage[Passage]], context: DistributedContext) -> None:
        calibrate_buffers(self, stages[0].examples, context)
        if is_warm_start(type(self), self.settings.model_name_or_path):  # step 0 may remain the best
            self._fit_threshold(self.fit_calibration.answer_counts or self._answer_counts, context)

    def prepare_evaluation(self, context: DistributedContext) -> None:
        # The maximum, not the sum, since a warm start may train on the same blanks again.
        self._fit_threshold(self._answer_counts | Counter(self.fit_calibration.answer_counts), context)

    def _fit_threshold(self, answer_counts: Mapping[str, int], context: DistributedContext) -> None:
        """Fit `check`'s threshold on the held-out blanks or, without those, on the dev set."""
        passages = self._held_out
        if not passages and self.settings.validation_file:
            passages = self.task.read_examples(self.settings.validation_file, labeled=True)
        self.fit_calibration = FitCalibration(dict(answer_counts))
        self.fit_calibration.fit(self, self.vocabulary, passages, context)

    # Saving and loading

    def save_assets(self, directory: Path) -> None:
        self.vocabulary.save(directory)
        IdiomVocabulary(self.dictionary.idioms[len(self.vocabulary) :]).save(directory, DICTIONARY_FILE)
        self.fit_calibration.save(directory)

    @classmethod
    def load_assets(cls, directory: Path) -> Assets:
        assets: Assets = {"vocabulary": IdiomVocabulary.load(directory)}
        if (directory / CALIBRATION_FILE).exists():  # 0.4.0 saved neither file
            assets["oov_idioms"] = IdiomVocabulary.read(directory / DICTIONARY_FILE).idioms
            assets["fit_calibration"] = FitCalibration.load(directory)
        return assets
