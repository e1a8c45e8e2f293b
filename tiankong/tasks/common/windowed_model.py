"""The base of models that read a text of any length in windows and put a head on the tokens."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tiankong.config.settings import TrainSettings
from tiankong.core.batches import Batch, Scorer, ScoringPlan, Step
from tiankong.core.inference import get_scoring_tokens
from tiankong.core.model import TaskModel
from tiankong.data.batching import select_rank_indices, split_by_tokens
from tiankong.data.examples import Example
from tiankong.data.tokenization import Tokens
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.common.windows import Window, count_tokens

MAX_TOKENIZED_CHARACTERS = 200_000  # in one call, which needs hundreds of bytes for each


@dataclass
class WindowBatch(Batch):
    targets: Tensor  # [outputs, ...]
    groups: Tensor  # [groups, max outputs] each group's rows among the outputs, then -1
    first_rows: Tensor  # [outputs] the row of the first output of the same window

    def group_rows(self, rows: Tensor, padding: float) -> Tensor:
        """Convert [outputs, columns] to [groups, max outputs, columns]."""
        cells = rows.index_select(0, self.groups.clamp(min=0).flatten()).unflatten(0, self.groups.shape)
        return cells.masked_fill(self.groups[..., None] < 0, padding)


class WindowedModel[SettingsT: TrainSettings, ExampleT: Example, PredictionT](
    TaskModel[SettingsT, ExampleT, WindowBatch, PredictionT]
):
    """`forward` returns [outputs, columns] in fp32: what `decode` needs for each output position."""

    @abstractmethod
    def build_training_groups(
        self, example: ExampleT, tokens: Tokens, generator: np.random.Generator
    ) -> list[list[Window]]:
        """Return the windows to train on, with targets. A group shares a microbatch, so a loss can compare them."""

    @abstractmethod
    def build_scoring_windows(self, example: ExampleT, tokens: Tokens) -> list[Window]: ...

    @abstractmethod
    def decode(self, example: ExampleT, tokens: Tokens, windows: list[Window], outputs: list[Tensor]) -> PredictionT:
        """Return the prediction from each window's rows of the `forward` output."""

    def count_output_rows(self, window: Window) -> int:
        """Return the number of rows that `forward` gives for a scoring window."""
        return len(window.output_positions)

    def estimate_token_count(self, example: ExampleT) -> int:
        """Estimate an example's training cost without tokenizing, so that a rank tokenizes only its own."""
        return len(example.text)

    def build_step(
        self, examples: Sequence[ExampleT], context: DistributedContext, step_index: int
    ) -> Step[WindowBatch]:
        groups = self.build_rank_groups(examples, context, step_index)
        microbatches = list(map(self.collate, split_by_tokens(groups, count_tokens, self.max_microbatch_tokens)))
        return Step(microbatches, sum(map(self.task.count_items, examples)), len(examples))

    def build_rank_groups(
        self, examples: Sequence[ExampleT], context: DistributedContext, step_index: int
    ) -> list[list[Window]]:
        """Return this rank's groups of windows. Their random draws don't depend on the number of ranks."""
        indices = select_rank_indices(list(map(self.estimate_token_count, examples)), context.rank, context.size)
        chunks = split_by_tokens((examples[index].text for index in indices), len, MAX_TOKENIZED_CHARACTERS)
        groups = []
        for index, tokens in zip(indices, chain.from_iterable(map(self.text_tokenizer.tokenize, chunks)), strict=True):
            generator = np.random.default_rng([self.settings.seed, step_index, index])
            for group in self.build_training_groups(examples[index], tokens, generator):
                for window in group:
                    window.example_index = index
                groups.append(group)
        return sorted(groups, key=count_tokens, reverse=True)

    def collate(self, groups: list[list[Window]]) -> WindowBatch:
        windows = [window for group in groups for window in group]
        positions = [window.output_positions for window in windows]
        sizes = np.array([sum(len(window.output_positions) for window in group) for group in groups])[:, None]
        columns, output_counts = np.arange(sizes.max()), np.array(list(map(len, positions)))
        return WindowBatch(
            self.encoder.pack([w.ids for w in windows], positions, [w.second_start or len(w.ids) for w in windows]),
            np.repeat([window.example_index for window in windows], output_counts),
            torch.from_numpy(np.concatenate([window.targets for window in windows])),
            torch.from_numpy(np.where(columns < sizes, sizes.cumsum(0) - sizes + columns, -1)),
            torch.from_numpy(np.repeat(output_counts.cumsum() - output_counts, output_counts)),
        )

    def build_scorer(self, examples: Sequence[ExampleT]) -> Scorer[WindowBatch, PredictionT]:
        return Scorer(lambda indices: self._build_scoring_plan(examples[indices.start : indices.stop]))

    def _build_scoring_plan(self, examples: Sequence[ExampleT]) -> ScoringPlan[WindowBatch, PredictionT]:
        tokenized = self.text_tokenizer.tokenize([example.text for example in examples])
        example_windows = list(map(self.build_scoring_windows, examples, tokenized, strict=True))
        windows = [window for group in example_windows for window in group]
        order = select_rank_indices([len(window.ids) for window in windows])

        def decode_outputs(outputs: list[Tensor]) -> Iterator[PredictionT]:
            parts = torch.cat(outputs).split([self.count_output_rows(windows[i]) for i in order]) if outputs else ()
            ordered = (parts[index] for index in np.argsort(order).tolist())
            for example, tokens, group in zip(examples, tokenized, example_windows, strict=True):
                yield self.decode(example, tokens, group, [next(ordered) for _ in group])

        microbatches = split_by_tokens(([windows[index]] for index in order), count_tokens, get_scoring_tokens(self))
        return ScoringPlan(list(map(self.collate, microbatches)), decode_outputs)
