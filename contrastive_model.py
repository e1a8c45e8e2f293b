"""CoM and CoMEK, after Zehong-Ma/ChID-CL. A blank is one mask, whose hidden state is contrasted with idiom vectors.

    t   the hidden state at the blank's mask
    c   an idiom's own embedding, through the projection
    k   the [CLS] state of the idiom's explanation in the dictionary

    InfoNCE(q -> v) = -log softmax over the gold idiom and the negatives( cos(q, v) / temperature )[gold]

    CoM     loss InfoNCE(t -> c) + InfoNCE(gold c -> c)     prediction argmax cos(t, c)
    CoMEK   loss InfoNCE(t -> c) + InfoNCE(t -> k)          prediction argmax cos(t, c) + cos(t, k)

This file is the models' one definition, also for the `tiankong` command. To train a class that you add here, name it
in idiom_token.py or idiom_token_together.py. docs/models.md has examples.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong import TiankongError, flag  # noqa: F401 (`flag` declares a setting of your own)
from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.modeling.encoder import Backbone
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary
from tiankong.tasks.cloze.models.contrastive_base import ContrastiveBatch, ContrastiveModel, IdiomChunk
from tiankong.tasks.cloze.settings import CoMEKSettings, CoMSettings

EMBEDDING_STD = 0.05


class Projection(nn.ModuleList):
    """Residual feed-forward blocks, from [idioms, hidden] to [idioms, hidden]."""

    def __init__(self, size: int, layer_count: int) -> None:
        super().__init__(
            nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
            for _ in range(layer_count)
        )

    def forward(self, c: Tensor) -> Tensor:
        for block in self:
            c = c + block(c)
        return c


class CoM(ContrastiveModel[CoMSettings]):
    """Contrastive matching of blanks and idiom tokens."""

    Settings = CoMSettings
    vectors_per_idiom = 1

    def __init__(
        self, settings: CoMSettings, backbone: Backbone, tokenizer: PretrainedTokenizer, vocabulary: IdiomVocabulary
    ) -> None:
        super().__init__(settings, backbone, tokenizer, vocabulary)
        hidden_size = backbone.config.hidden_size
        self.idiom_embedding = nn.Parameter(EMBEDDING_STD * torch.randn(len(vocabulary), hidden_size))
        self.projection = self.build_projection(hidden_size)

    def build_projection(self, hidden_size: int) -> nn.Module:
        return Projection(hidden_size, self.settings.projection_layers)

    def encode_idioms(self, chunk: IdiomChunk) -> Tensor:
        """Return `c`: [idioms, 1, hidden]. `forward` and `losses` get these rows for all candidates as `idioms`."""
        embeddings = self.idiom_embedding.index_select(0, chunk.ids)
        for bag in chunk.bags:  # --projection_reads adds the mean word embedding of the characters or the definition
            mean = F.embedding_bag(bag.tokens, self.backbone.get_input_embeddings().weight, bag.offsets)
            embeddings = embeddings + EMBEDDING_STD * F.layer_norm(mean, mean.shape[1:])
        return self.projection(embeddings)[:, None]

    def forward(self, batch: ContrastiveBatch, idioms: Tensor) -> Tensor:
        """Return logits [blanks, candidates]: the mean cosine of `t` with a candidate's vectors."""
        t = self.encode(batch.text)  # [blanks, hidden]
        vectors = self.select_compared_vectors(idioms)  # [idioms, vectors, hidden]
        cosines = compute_cosines(t, vectors.flatten(0, 1)).unflatten(1, vectors.shape[:2]).mean(2)  # [blanks, idioms]
        logits = F.pad(cosines, (1, 0)).gather(1, batch.candidates + 1) / self.settings.temperature
        return logits.masked_fill(batch.candidates < 0, -torch.inf)

    def losses(self, batch: ContrastiveBatch, idioms: Tensor) -> dict[str, Tensor]:
        """Return each term summed over the blanks; the trainer weights it and divides by the step's blank count."""
        t = self.encode(batch.text)  # [blanks, hidden]
        c = idioms[:, 0]  # [the step's distinct candidates, hidden]
        gold_c = c.index_select(0, batch.gold)  # [blanks, hidden]
        return {
            "blank_idiom": compute_info_nce(t, c, batch, self.settings.temperature),
            "idiom_idiom": compute_info_nce(gold_c, c, batch, self.settings.temperature),
        }


class CoMEK(CoM):
    """CoM with external knowledge: the dictionary's explanations."""

    Settings = CoMEKSettings
    vectors_per_idiom = 2

    def __init__(
        self, settings: CoMEKSettings, backbone: Backbone, tokenizer: PretrainedTokenizer, vocabulary: IdiomVocabulary
    ) -> None:
        super().__init__(settings, backbone, tokenizer, vocabulary)
        self.max_explanation_length = settings.max_explanation_length
        if not any(idiom.explanation for idiom in vocabulary.idioms):
            raise TiankongError("CoMEK needs explanations: pass --idiom_dir, the output of `tiankong prepare`")

    def encode_idioms(self, chunk: IdiomChunk) -> Tensor:
        """Return `c` and `k`: [idioms, 2, hidden]."""
        assert chunk.explanations is not None
        return torch.cat([super().encode_idioms(chunk), self.encode(chunk.explanations).float()[:, None]], dim=1)

    def select_compared_vectors(self, idioms: Tensor) -> Tensor:
        """Predict only with the vectors that `t` is trained against."""
        start = 0 if self.get_loss_weight("blank_idiom") else 1
        return idioms[:, start : 2 if self.get_loss_weight("blank_explanation") else 1]

    def losses(self, batch: ContrastiveBatch, idioms: Tensor) -> dict[str, Tensor]:
        t = self.encode(batch.text)  # [blanks, hidden]
        c, k = idioms.unbind(1)  # each [the step's distinct candidates, hidden]
        gold_c = c.index_select(0, batch.gold)  # [blanks, hidden]
        pairs = {
            "blank_idiom": (t, c),
            "blank_explanation": (t, k),
            "idiom_idiom": (gold_c, c),  # this and the next have weight 0 in the published recipe
            "idiom_explanation": (gold_c, k),
        }
        return {
            term: compute_info_nce(queries, keys, batch, self.settings.temperature)
            for term, (queries, keys) in pairs.items()
            if self.get_loss_weight(term)
        }


def compute_info_nce(queries: Tensor, keys: Tensor, batch: ContrastiveBatch, temperature: float) -> Tensor:
    """Return InfoNCE (van den Oord et al. 2018) of queries [blanks, hidden] and keys [idioms, hidden], summed."""
    logits = (compute_cosines(queries, keys) / temperature).masked_fill(~batch.contrasted, -torch.inf)
    return F.cross_entropy(logits, batch.gold, reduction="sum")


def compute_cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """Map [..., n, hidden] and [..., m, hidden] to [..., n, m], in fp32, since the temperature amplifies rounding."""
    with torch.autocast(queries.device.type, enabled=False):
        return F.normalize(queries.float(), dim=-1) @ F.normalize(keys.float(), dim=-1).mT
