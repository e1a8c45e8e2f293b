"""Fusion's stage on cached features: the frozen backbone encodes each mined blank once, and only the head trains."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from tiankong.core.batches import Step
from tiankong.core.feature_cache import SHARD_SIZE, FeatureCache, Prompt, get_feature_directory
from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.blanks import Blanks
from tiankong.tasks.cloze.data.readers import Passage

if TYPE_CHECKING:
    from tiankong.tasks.cloze.models.fusion_base import FusionBatch, FusionModel

MAX_MICROBATCH_BLANKS = 1024  # each has a logit for every idiom of the vocabulary


@dataclass
class EncodedText:
    """Takes the place of a `PackedBatch` whose encoder outputs are known."""

    hidden_states: Tensor  # [outputs, hidden]
    token_count: int = 0


class BlankFeatures:
    """The hidden states at the masks of passages with one blank each. They don't depend on the idiom vocabulary."""

    def __init__(self, model: FusionModel) -> None:
        self.model = model
        self.splitter = replace(model.splitter, context_chars=model.settings.cached_context_chars)

    @cached_property
    def cache(self) -> FeatureCache:
        shape = self.splitter.width, self.model.backbone.config.hidden_size
        return FeatureCache(get_feature_directory(self.model, self.model.settings.cache_dir) / "blanks", shape)

    def fill_cache(self, examples: Sequence[Passage], context: DistributedContext) -> None:
        start_time, cache = time.perf_counter(), self.cache
        missing_count, token_count = 0, 0
        for prompt in self._iter_prompts(examples):
            if prompt.key not in cache:
                missing_count, token_count = missing_count + 1, token_count + len(prompt.ids)
        logger.info(
            f"{len(examples) - missing_count:,} of {len(examples):,} blanks are in {cache.directory}; encoding "
            f"{missing_count:,} ({token_count:,} tokens, {missing_count * cache.record_bytes / 1e6:,.0f} MB)"
        )

        def encode_part(index: int, count: int) -> None:
            cache.load_index()
            prompts = (prompt for prompt in self._iter_prompts(examples) if prompt.key % count == index)
            try:
                cache.encode_missing(self.model, prompts, len(examples) // count, lambda states: states)
            except OSError as error:
                raise TiankongError(
                    f"can't write to {cache.directory}: {error.strerror}; "
                    "set --cache_dir to a writable directory with free space"
                ) from None

        if any(context.gather(missing_count)):
            context.run_on_all_ranks(lambda: encode_part(context.rank, context.size))
            if context.size > 1:  # nodes without a shared disk lack the other nodes' parts
                local_rank, local_size = int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
                context.run_on_all_ranks(lambda: encode_part(local_rank, local_size))
                cache.load_index()
            logger.info(f"encoding took {time.perf_counter() - start_time:,.0f} s")

    def build_step(
        self, examples: Sequence[Passage], context: DistributedContext, step_index: int
    ) -> Step[FusionBatch]:
        blanks, microbatches = Blanks(examples), []
        for indices in batched(range(context.rank, len(examples), context.size), MAX_MICROBATCH_BLANKS, strict=False):
            records = self.cache.read_records(list(self._iter_prompts([examples[index] for index in indices])))
            text, owners = EncodedText(records.flatten(0, 1)), np.repeat(indices, self.splitter.width)
            microbatches.append(self.model.build_batch(text, owners, list(indices), blanks))
        return Step(microbatches, len(blanks), len(blanks))

    def _iter_prompts(self, examples: Sequence[Passage]) -> Iterator[Prompt]:
        for passages in batched(examples, SHARD_SIZE, strict=False):
            for [window] in self.splitter.split_texts([[passage.text] for passage in passages]):
                yield Prompt(window.ids, range(window.mask_starts[0], window.mask_starts[0] + window.width))
