"""Fusion. A blank is four masks, and an idiom's logit sums evidence from the LM head, the dictionary and training.

    h       the mean hidden state at the blank's masks, centered and whitened
    q       normalize(h + h M / 8), with a trained matrix M
    mlm     sum over masks i of  log P(character i of the idiom | passage)
    prior   the mean of `mlm` over a sample of training blanks
    e_k     the idiom's fixed unit embeddings, for k in definition, characters and example
    r       the idiom's trained residual embedding

    lexical = w_mlm mlm + w_prior prior + w_frequency log(1 + the idiom's count in jieba's dictionary)
    logit   = lexical + q . (sum over k of w_k e_k + r)

    loss        cross-entropy over the idiom vocabulary + cross-entropy over the blank's candidates
    prediction  argmax over candidates of logit

An out-of-vocabulary (OOV) candidate gets  lexical + logsumexp(logit) - logsumexp(lexical), both over the vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.modeling.backbone import compute_token_logits
from tiankong.modeling.encoder import Backbone
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary
from tiankong.tasks.cloze.models.fusion_base import FusionBatch, FusionModel, LexicalFeatures
from tiankong.tasks.cloze.models.fusion_embeddings import EMBEDDING_KINDS
from tiankong.tasks.cloze.settings import FusionSettings

INITIAL_WEIGHTS = {"mlm": 0.17, "prior": -0.13, "frequency": 0.22, "definition": 6, "characters": 6, "example": 3}
QUERY_MAP_SCALE = 1 / 8  # so that --head_learning_rate also suits a matrix
RESIDUAL_EPSILON = 0.025  # about one blank's gradient on one coordinate of the gold idiom's residual


class Fusion(FusionModel):
    start_weights: Tensor

    def __init__(
        self,
        settings: FusionSettings,
        backbone: Backbone,
        tokenizer: PretrainedTokenizer,
        vocabulary: IdiomVocabulary,
        **assets: Any,
    ) -> None:
        super().__init__(settings, backbone, tokenizer, vocabulary, **assets)
        hidden_size = backbone.config.hidden_size
        # `w` is trained as log multipliers of INITIAL_WEIGHTS, so that one learning rate suits terms of any scale.
        self.log_weights = nn.Parameter(torch.zeros(len(INITIAL_WEIGHTS)))
        self.register_buffer("start_weights", torch.tensor(list(INITIAL_WEIGHTS.values())))
        self.residuals = nn.Parameter(torch.zeros(len(vocabulary), hidden_size))
        self.query_map = nn.Parameter(torch.zeros(hidden_size, hidden_size))

    def forward(self, batch: FusionBatch, shared: None = None) -> Tensor:
        """Return logits [blanks, candidates]."""
        return batch.select_candidates(self.compute_logits(batch, self.encode_blanks(batch.text)))

    def losses(self, batch: FusionBatch, shared: None) -> dict[str, Tensor]:
        logits = self.compute_logits(batch, self.encode_blanks(batch.text))
        return {
            "table": F.cross_entropy(logits, batch.gold, reduction="sum"),
            "candidates": F.cross_entropy(batch.select_candidates(logits), batch.answers, reduction="sum"),
        }

    def compute_logits(self, batch: FusionBatch, hidden_states: Tensor) -> Tensor:
        """Map [blanks, masks, hidden] to [blanks, the vocabulary's idioms and then the batch's OOV idioms], in fp32."""
        weights = self.start_weights * self.log_weights.exp()
        features = LexicalFeatures(self.token_ids, self.token_indices, self.frequencies)
        if self.training and batch.is_mined and self.settings.max_blanks_per_idiom:
            # The cap flattens the frequencies. With the capped ones as a fixed term, the other terms don't learn that.
            features.frequencies = torch.zeros_like(self.frequencies)
            lexical = self.compute_lexical_logits(hidden_states, features) + self.mined_frequencies
        else:
            lexical = self.compute_lexical_logits(hidden_states, features)
        oov_lexical = self.compute_lexical_logits(hidden_states, batch.oov) if batch.oov else None
        with torch.autocast(self.device.type, enabled=False):
            query = self.space.transform_queries(hidden_states.float().mean(1))
            query = F.normalize(query + query @ self.query_map * QUERY_MAP_SCALE)
            logits = lexical + query @ self.compute_idiom_vectors(batch.step_blank_count).T
            if batch.is_example is not None:  # the example embedding would leak the label of a blank mined from it
                kind = EMBEDDING_KINDS.index("example")
                logits = logits - (weights[3 + kind] * batch.is_example[:, None] * query) @ self.keys[:, kind].T
        if oov_lexical is None:
            return logits
        shift = logits.logsumexp(1, keepdim=True) - lexical.logsumexp(1, keepdim=True)
        return torch.cat([logits, oov_lexical + shift], dim=1)

    def compute_lexical_logits(self, hidden_states: Tensor, idioms: LexicalFeatures) -> Tensor:
        """Return [blanks, idioms]. It uses the LM head's logits: their normalizer is the same for all idioms."""
        weights = self.start_weights * self.log_weights.exp()
        token_logits = compute_token_logits(self.backbone, hidden_states, idioms.token_ids).float().flatten(1)
        mlm = F.embedding_bag(idioms.token_indices, token_logits.T.contiguous(), mode="sum").T
        prior = self.prior[:, idioms.token_ids].flatten()[idioms.token_indices].sum(1)
        return weights[0] * mlm + (weights[1] * prior + weights[2] * idioms.frequencies)

    def compute_idiom_vectors(self, gradient_multiplier: float = 1) -> Tensor:
        """Return the vectors that `q` is multiplied by: [idioms, hidden], in the vocabulary's order."""
        weights = self.start_weights * self.log_weights.exp()
        vectors = _scale_gradient(self.residuals, gradient_multiplier)  # see `get_optimizer_overrides`
        for embeddings, weight in zip(self.keys.unbind(1), weights[3:], strict=True):
            vectors = vectors.addcmul(embeddings, weight)
        return vectors

    def get_optimizer_overrides(self) -> dict[str, dict[str, float]]:
        """Make each residual's update proportional to its gradient.

        Adam would update the thousands of idioms with tiny gradients as much as the gold ones. So the residuals get
        the unclipped gradient of the summed loss, and an epsilon so large that Adam acts like SGD with momentum.
        """
        learning_rate = self.settings.residual_learning_rate
        return {"residuals": {"lr": learning_rate, "eps": RESIDUAL_EPSILON, "weight_decay": 0, "clipped": False}}


def _scale_gradient(values: Tensor, multiplier: float) -> Tensor:
    return values.detach() + multiplier * (values - values.detach()) if torch.is_grad_enabled() else values
