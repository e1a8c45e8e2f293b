"""Filling Fusion's fixed buffers before the first step: the idiom embeddings, the prior and the whitening."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong.core.serialization import get_head_state
from tiankong.data.batching import move_to_device
from tiankong.io.log import logger
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.blanks import Blanks
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.models.fusion_embeddings import EMBEDDING_KINDS, encode_dictionary_entries

if TYPE_CHECKING:
    from tiankong.tasks.cloze.models.fusion_base import FusionModel

MAX_CALIBRATION_PASSAGES = 400
SHRINKAGE = 20.0  # in units of the mean variance. Full whitening amplifies noise, and costs about three points


class EmbeddingSpace(nn.Module):
    """Centers the queries and each kind of idiom embedding on their own means, and whitens all with one matrix."""

    centres: Tensor  # [1 + EMBEDDING_KINDS, hidden], the queries' first. The spelling is a state_dict key
    whitening: Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(1 + len(EMBEDDING_KINDS), hidden_size))
        self.register_buffer("whitening", torch.eye(hidden_size))

    def fit_statistics(self, queries: Tensor, embeddings: Tensor) -> None:
        """Fit to `queries` [blanks, hidden] and `embeddings` [idioms, 3, hidden], in which missing ones are zero."""
        self.centres[0] = queries.mean(0)
        self.centres[1:] = embeddings.sum(0) / embeddings.any(2).sum(0).clamp(min=1)[:, None]
        centered = (queries - self.centres[0]).double()
        variances, axes = torch.linalg.eigh(centered.T @ centered / len(queries))
        relative_variances = variances.clamp(min=0) / variances.mean().clamp(min=1e-12)
        self.whitening[:] = axes * (1 + relative_variances / SHRINKAGE).rsqrt() @ axes.T

    def transform_queries(self, queries: Tensor) -> Tensor:
        return (queries - self.centres[0]) @ self.whitening

    def transform_embeddings(self, embeddings: Tensor) -> Tensor:
        """Return unit vectors. A missing embedding stays zero."""
        return F.normalize((embeddings - self.centres[1:]) @ self.whitening, dim=2) * embeddings.any(2, keepdim=True)


@torch.no_grad()
def calibrate_buffers(model: FusionModel, passages: Sequence[Passage], context: DistributedContext) -> None:
    """Compute the missing idiom embeddings and, except in a warm start, the prior and the whitening."""
    start_time, idioms = time.perf_counter(), model.vocabulary.idioms
    missing_ids = (~model.keys.flatten(1).any(1)).nonzero()[:, 0].tolist()
    if not any(idiom.explanation for idiom in idioms):
        logger.info("no idiom has an explanation, so only the character embeddings are used; --idiom_dir adds the rest")

    def compute_head_state() -> dict[str, Tensor]:
        embeddings = encode_dictionary_entries(model.eval(), [idioms[index] for index in missing_ids])
        if len(missing_ids) == len(idioms):
            _fit_statistics(model, passages[:: math.ceil(len(passages) / MAX_CALIBRATION_PASSAGES)], embeddings)
        model.keys[missing_ids] = model.space.transform_embeddings(embeddings)
        return {name: tensor.cpu() for name, tensor in get_head_state(model).items()}

    model.load_state_dict(context.run_on_rank_zero(compute_head_state), strict=False)
    logger.info(f"embeddings for {len(missing_ids):,} idioms took {time.perf_counter() - start_time:.1f} s")


def _fit_statistics(model: FusionModel, passages: Sequence[Passage], embeddings: Tensor) -> None:
    blanks, queries = Blanks(passages), []
    groups = model.build_groups(blanks, range(len(passages)))
    for batch in model.build_microbatches(groups, blanks, model.max_microbatch_tokens):
        with model.autocast():
            hidden_states = model.encode_blanks(move_to_device(batch.text, model.device))
            log_probabilities = model.lm_head(hidden_states).float().log_softmax(2)
        queries.append(hidden_states.float().mean(1))
        model.prior += log_probabilities.sum(0) / len(blanks)
    model.space.fit_statistics(torch.cat(queries), embeddings)
