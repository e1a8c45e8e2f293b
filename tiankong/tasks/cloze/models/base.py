"""What the cloze models share: passages into microbatches, and logits into predictions."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tiankong.core.batches import Batch, Scorer, ScoringPlan, Step
from tiankong.core.inference import get_scoring_tokens, run_scorer
from tiankong.core.model import TaskModel
from tiankong.data.batching import select_rank_indices, split_by_tokens
from tiankong.data.examples import Source
from tiankong.data.packing import PackedBatch
from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.modeling.encoder import Backbone
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.blanks import Blanks
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.data.windows import Window, WindowSplitter
from tiankong.tasks.cloze.settings import ClozeSettings
from tiankong.tasks.cloze.task import ClozePrediction, ClozeTask, build_prediction, track_unscorable_blanks


@dataclass
class ClozeBatch(Batch):
    blank_indices: list[int]  # the blank in each row of the logits


class ClozeModel[SettingsT: ClozeSettings, BatchT: ClozeBatch](TaskModel[SettingsT, Passage, BatchT, ClozePrediction]):
    """`forward` returns logits [blanks, candidates], with -inf where `Blanks.candidates` has -1."""

    task = ClozeTask()
    masks_per_blank: ClassVar[int]

    def __init__(self, settings: SettingsT, backbone: Backbone, tokenizer: PretrainedTokenizer) -> None:
        super().__init__(settings, backbone, tokenizer)
        self.splitter = WindowSplitter(
            self.text_tokenizer, self.max_length, settings.context_chars, self.masks_per_blank
        )
        self._idiom_tokens: dict[str, list[int]] = {}

    @abstractmethod
    def collate(self, windows: list[Window], blanks: Blanks) -> BatchT:
        """Return the tensors of one microbatch."""

    def compute_scoring_table(self, blanks: Blanks) -> Tensor | None:
        """Return the second argument of `forward`, computed once for many passages."""
        return None

    def load_scoring_table(self, blanks: Blanks) -> Tensor | None:
        """Return `compute_scoring_table(blanks)`, from the disk cache if the model's table is slow to compute."""
        return self.compute_scoring_table(blanks)

    def find_unscorable(self, passages: Iterable[Passage]) -> set[str]:
        """Return the candidates that the model can't score. They get probability 0 and are never an answer."""
        return set()

    def group_windows(self, windows: Iterable[Window], blanks: Blanks) -> Iterable[list[Window]]:
        """Return groups of windows that must share a microbatch."""
        return ([window] for window in windows)

    def tokenize_idiom(self, idiom: str) -> list[int]:
        if idiom not in self._idiom_tokens:
            [ids] = self.text_tokenizer.encode_continuations([idiom])
            self._idiom_tokens[idiom] = ids or [self.text_tokenizer.unk]
        return self._idiom_tokens[idiom]

    def build_step(self, examples: Sequence[Passage], context: DistributedContext, step_index: int) -> Step[BatchT]:
        blanks = Blanks(examples)
        groups = self.build_rank_groups(blanks, context)
        return Step(self.build_microbatches(groups, blanks, self.max_microbatch_tokens), len(blanks), len(blanks))

    def build_rank_groups(self, blanks: Blanks, context: DistributedContext) -> list[list[Window]]:
        """Return this rank's part of a step, balanced by characters, so that a rank tokenizes only its own."""
        max_chars = 2 * self.settings.context_chars or self.max_length
        sizes = [min(len(passage.text), max_chars * len(passage.candidates)) for passage in blanks.passages]
        return self.build_groups(blanks, select_rank_indices(sizes, context.rank, context.size))

    def build_groups(self, blanks: Blanks, passage_indices: Sequence[int]) -> list[list[Window]]:
        passages = [blanks.passages[index] for index in passage_indices]
        windows = self.splitter.split_passages(passages, [blanks.offsets[index] for index in passage_indices])
        return sorted(self.group_windows(windows, blanks), key=count_tokens, reverse=True)

    def build_microbatches(self, groups: list[list[Window]], blanks: Blanks, max_tokens: int) -> list[BatchT]:
        microbatches = split_by_tokens(groups, count_tokens, max_tokens)
        return [self.collate([window for group in batch for window in group], blanks) for batch in microbatches]

    def pack_windows(self, windows: list[Window]) -> tuple[PackedBatch, np.ndarray, list[int]]:
        """Return the fields of a `ClozeBatch` with an encoder output at each mask."""
        positions = [[start + i for start in w.mask_starts.values() for i in range(w.width)] for w in windows]
        owners = [index for window in windows for index in window.mask_starts for _ in range(window.width)]
        return self.encoder.pack([w.ids for w in windows], positions), np.array(owners), list(dict.fromkeys(owners))

    def build_scorer(self, examples: Sequence[Passage]) -> Scorer[BatchT, ClozePrediction]:
        unscorable = self.find_unscorable(examples)
        blanks = Blanks(examples, unscorable)

        def decode(indices: range, logits: Tensor) -> Iterator[ClozePrediction]:
            # The mask also replaces the NaN of a row that is all -inf.
            rows = iter(logits.softmax(1).masked_fill(logits.isneginf(), 0).tolist())
            for index in indices:
                yield build_prediction(examples[index], [next(rows) for _ in examples[index].candidates], unscorable)

        return Scorer(partial(self._build_plan, blanks, decode), self.compute_scoring_table(blanks))

    def compute_candidate_logits(self, blanks: Blanks, table: Tensor | None) -> Tensor:
        """Return [blanks, candidates] on the CPU. `table` is the scoring table of `blanks.idioms`."""
        scorer = Scorer(partial(self._build_plan, blanks, lambda _, logits: logits.unbind()), table)
        return torch.stack(list(run_scorer(self, blanks.passages, scorer)))

    def _build_plan[P](
        self, blanks: Blanks, decode: Callable[[range, Tensor], Iterable[P]], indices: range
    ) -> ScoringPlan[BatchT, P]:
        """Plan the passages at `indices`. `decode` gets them and the logits of their blanks, in reading order."""
        microbatches = self.build_microbatches(self.build_groups(blanks, indices), blanks, get_scoring_tokens(self))
        order = torch.from_numpy(np.argsort([index for batch in microbatches for index in batch.blank_indices]))
        return ScoringPlan(
            microbatches, lambda outputs: decode(indices, torch.cat(outputs)[order] if outputs else torch.empty(0, 0))
        )

    def iter_predict(self, source: Source) -> Iterator[ClozePrediction]:
        return track_unscorable_blanks(super().iter_predict(source))


def count_tokens(windows: list[Window]) -> int:
    return len(windows[0].ids) if len(windows) == 1 else sum(len(window.ids) for window in windows)
