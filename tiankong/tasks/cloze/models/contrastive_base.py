"""Batches for the models of contrastive_model.py, which compare a blank's state with each idiom's vectors.

A step's distinct candidates are encoded once, distributed over the ranks, and read by all its microbatches.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong.core.batches import SharedTable, Step
from tiankong.core.inference import get_scoring_tokens
from tiankong.core.model import Assets, Metadata
from tiankong.core.tensor_cache import build_model_key, hash_tensor, load_or_compute_tensor
from tiankong.data.batching import move_to_device, select_rank_indices, split_by_tokens
from tiankong.data.packing import PackedBatch
from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.errors import TiankongError
from tiankong.modeling.encoder import Backbone
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.blanks import Blanks, collect_candidates
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary
from tiankong.tasks.cloze.data.windows import Window
from tiankong.tasks.cloze.models.base import ClozeBatch, ClozeModel, count_tokens
from tiankong.tasks.cloze.models.creation import create_with_vocabulary, load_dictionary
from tiankong.tasks.cloze.settings import ContrastiveSettings

PROBE_IDIOM_COUNT = 4


@dataclass
class ContrastiveBatch(ClozeBatch):
    """Idioms are given as rows of the step's shared table."""

    candidates: Tensor  # [blanks, candidates] -1 where there is none
    gold: Tensor  # [blanks]
    contrasted: Tensor  # [blanks, idioms] True for the gold idiom and the negatives; empty when predicting


@dataclass
class Bag:
    """Some tokens of each idiom, as `F.embedding_bag` takes them."""

    tokens: Tensor
    offsets: Tensor  # [idioms]


@dataclass
class IdiomChunk:
    ids: Tensor  # [idioms] indices into the idiom vocabulary
    explanations: PackedBatch | None  # with an output at each [CLS], if the model encodes them
    bags: list[Bag]  # what --projection_reads adds to their embeddings


class ContrastiveModel[SettingsT: ContrastiveSettings](ClozeModel[SettingsT, ContrastiveBatch]):
    """A `GradCacheModel` whose shared table is [idioms, vectors_per_idiom, hidden]."""

    masks_per_blank = 1
    vectors_per_idiom: ClassVar[int]
    idiom_embedding: nn.Parameter
    projection: nn.Module
    max_explanation_length = 0  # if not 0, each chunk has its idioms' explanations

    def __init__(
        self, settings: SettingsT, backbone: Backbone, tokenizer: PretrainedTokenizer, vocabulary: IdiomVocabulary
    ) -> None:
        super().__init__(settings, backbone, tokenizer)
        self.vocabulary = vocabulary
        backbone.requires_grad_(False)  # the LM head is saved but not used
        backbone.base_model.requires_grad_(True)
        embedding_size = backbone.get_input_embeddings().embedding_dim
        if settings.projection_reads != "token" and embedding_size != backbone.config.hidden_size:
            raise TiankongError("--projection_reads needs a backbone whose embedding size equals its hidden size")
        self._definition_ids: dict[int, list[int]] = {}
        self._explanation_ids: dict[int, np.ndarray] = {}

    @abstractmethod
    def encode_idioms(self, chunk: IdiomChunk) -> Tensor:
        """Return [idioms, vectors_per_idiom, hidden]."""

    def select_compared_vectors(self, idioms: Tensor) -> Tensor:
        """Return those of each idiom's vectors that a prediction uses."""
        return idioms

    def compute_shared_rows(self, chunk: IdiomChunk) -> Tensor:
        return self.encode_idioms(chunk)

    def get_shared_embedding(self) -> nn.Parameter:
        return self.idiom_embedding

    def get_rowwise_modules(self) -> list[nn.Module]:
        return [self.projection]

    # Training batches

    def build_step(
        self, examples: Sequence[Passage], context: DistributedContext, step_index: int
    ) -> Step[ContrastiveBatch]:
        blanks, max_tokens = Blanks(examples), self.max_microbatch_tokens
        groups = self.build_rank_groups(blanks, context)
        ids = list(map(self.vocabulary.index.__getitem__, blanks.idioms))
        ids += self._sample_extra_negatives(ids)
        sizes = self._measure_idioms(ids)
        rows = select_rank_indices(sizes, context.rank, context.size)

        # The first chunk of idioms keeps its activations while the passages run, so the two share `max_tokens`.
        # Idioms have priority, since those outside that chunk are encoded twice.
        group_sizes = list(map(count_tokens, groups))
        passage_tokens = min(sum(group_sizes), max([max_tokens // 4, *group_sizes]))
        first = next(split_by_tokens(rows, sizes.__getitem__, max_tokens - passage_tokens), [])
        chunk_rows = [first, *split_by_tokens(rows[len(first) :], sizes.__getitem__, max_tokens)] if first else []
        microbatches = self.build_microbatches(groups, blanks, max_tokens - sum(map(sizes.__getitem__, first)))

        group_size = 1 if self.settings.negatives == "sample" else self.settings.negative_group_size or len(blanks)
        for batch in microbatches:
            contrasted = np.ones((len(batch.blank_indices), len(ids)), dtype=bool)
            contrasted[:, : len(blanks.idioms)] = blanks.pool_candidates(batch.blank_indices, group_size)
            batch.contrasted = torch.from_numpy(contrasted)
        chunks = [self._build_chunk([ids[row] for row in group]) for group in chunk_rows]
        token_count = sum(chunk.explanations.token_count for chunk in chunks if chunk.explanations)
        table = SharedTable[object](
            self._get_table_shape(ids), [*chunks], list(map(_to_tensor, chunk_rows)), _to_tensor(ids), token_count
        )
        gold = torch.from_numpy(blanks.candidates[np.arange(len(blanks)), blanks.answers])
        return Step(microbatches, len(blanks), len(blanks), table, gold)

    def collate(self, windows: list[Window], blanks: Blanks) -> ContrastiveBatch:
        text, owners, blank_indices = self.pack_windows(windows)
        indices = np.array(blank_indices)
        arrays = blanks.candidates[indices], blanks.candidates[indices, blanks.answers[indices]], np.empty(0, bool)
        return ContrastiveBatch(text, owners, blank_indices, *map(torch.from_numpy, arrays))

    def _sample_extra_negatives(self, candidates: list[int]) -> list[int]:
        """Draw other idioms of the vocabulary. The step's candidates are the seed, so all ranks draw the same."""
        if self.settings.negatives != "table" and not self.settings.extra_negatives:
            return []
        others = np.setdiff1d(np.arange(len(self.vocabulary)), candidates)
        shuffled = np.random.default_rng([self.settings.seed, *candidates]).permutation(others)
        return shuffled[: self.settings.extra_negatives or None].tolist()

    # Chunks of idioms

    def _get_table_shape(self, ids: list[int]) -> tuple[int, int, int]:
        return len(ids), self.vectors_per_idiom, self.backbone.config.hidden_size

    def _measure_idioms(self, ids: list[int]) -> list[int]:
        """Return their sizes in tokens. Projecting an idiom takes about the memory of one token."""
        return [1 + len(row) for row in self._get_explanations(ids)] if self.max_explanation_length else [1] * len(ids)

    def _build_chunk(self, ids: list[int]) -> IdiomChunk:
        texts = []
        if self.settings.projection_reads in ("characters", "both"):
            texts.append([self.tokenize_idiom(self.vocabulary.idioms[index].word) for index in ids])
        if self.settings.projection_reads in ("definition", "both"):
            texts.append(self._get_definitions(ids))
        bags = [Bag(_to_tensor([*chain(*rows)]), _to_tensor([0, *accumulate(map(len, rows[:-1]))])) for rows in texts]
        explanations = None
        if self.max_explanation_length:
            explanations = self.encoder.pack(self._get_explanations(ids), [np.zeros(1, dtype=int)] * len(ids))
        return IdiomChunk(_to_tensor(ids), explanations, bags)

    def _get_definitions(self, ids: list[int]) -> list[list[int]]:
        """Return the tokens of each explanation, or of the idiom itself if the dictionary lacks it."""
        missing = [index for index in ids if index not in self._definition_ids]
        texts = [(idiom := self.vocabulary.idioms[index]).explanation or idiom.word for index in missing]
        self._definition_ids.update(zip(missing, self.text_tokenizer.encode(texts), strict=True))
        return [self._definition_ids[index] for index in ids]

    def _get_explanations(self, ids: list[int]) -> list[np.ndarray]:
        """Return each definition as a truncated sequence from [CLS] to [SEP]."""
        if missing := [index for index in ids if index not in self._explanation_ids]:
            tokenizer, limit = self.text_tokenizer, min(self.max_explanation_length, self.max_length) - 2
            for index, tokens in zip(missing, self._get_definitions(missing), strict=True):
                self._explanation_ids[index] = np.array([tokenizer.cls, *tokens[:limit], tokenizer.sep])
        return list(map(self._explanation_ids.__getitem__, ids))

    # Inference

    def find_unscorable(self, passages: Iterable[Passage]) -> set[str]:
        return collect_candidates(passages).difference(self.vocabulary.index)

    def compute_scoring_table(self, blanks: Blanks) -> Tensor:
        # At least one row, since `forward` indexes with -1 before it masks.
        return self._compute_table([self.vocabulary.index[idiom] for idiom in blanks.idioms] or [0])

    def load_scoring_table(self, blanks: Blanks) -> Tensor:
        return self._load_table([self.vocabulary.index[idiom] for idiom in blanks.idioms] or [0])

    def compute_idiom_vectors(self) -> Tensor:
        """Return [idioms, size], in the vocabulary's order."""
        table = self._load_table(list(range(len(self.vocabulary))))
        return F.normalize(self.select_compared_vectors(table), dim=2).flatten(1)

    def _load_table(self, ids: list[int]) -> Tensor:
        # A few rows are part of the key, since the running code can differ from its files: after an edit that follows
        # the import, a monkey patch or a hook.
        probe = self._compute_table(ids[:: math.ceil(len(ids) / PROBE_IDIOM_COUNT)])
        key = [build_model_key(self), self.vocabulary.idioms, ids, hash_tensor(probe)]
        return load_or_compute_tensor("idiom-table", key, lambda: self._compute_table(ids)).to(self.device)

    def _compute_table(self, ids: list[int]) -> Tensor:
        sizes, device = self._measure_idioms(ids), self.device
        table = torch.empty(self._get_table_shape(ids), device=device)
        for rows in split_by_tokens(select_rank_indices(sizes), sizes.__getitem__, get_scoring_tokens(self)):
            vectors = self.encode_idioms(move_to_device(self._build_chunk([ids[row] for row in rows]), device))
            table.index_copy_(0, move_to_device(_to_tensor(rows), device), vectors.float())
        return table

    # Creating and saving

    @classmethod
    def create(cls, settings: SettingsT, examples: Sequence[Passage]) -> Self:
        return create_with_vocabulary(cls, settings, examples, ["idiom_embedding"], load_dictionary(settings).idioms)

    @classmethod
    def can_warm_start(cls, metadata: Metadata) -> bool:
        return "projection_layers" in metadata["settings"]  # CoM, CoMEK and their subclasses have the same head

    def save_assets(self, directory: Path) -> None:
        self.vocabulary.save(directory)

    @classmethod
    def load_assets(cls, directory: Path) -> Assets:
        return {"vocabulary": IdiomVocabulary.load(directory)}


def _to_tensor(indices: list[int]) -> Tensor:
    return torch.from_numpy(np.array(indices, dtype=np.int64))  # several times faster than `torch.tensor`
