"""The masked-LM baseline. A blank is four masks, and the LM head scores each candidate's characters there.

    s(candidate, i) = log P(character i of the candidate at mask i | passage)

    loss        mean over i of  -log softmax over the candidates( s(candidate, i) )[gold]
    prediction  argmax over the candidates of  sum over i of  s(candidate, i)

This file is the model's one definition, also for the `tiankong` command. Running it trains the class in its last line.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.modeling.backbone import get_lm_head
from tiankong.modeling.encoder import Backbone
from tiankong.tasks.cloze.models.character_base import CharacterBatch, CharacterModel
from tiankong.tasks.cloze.settings import ClozeSettings


class Baseline(CharacterModel):
    masks_per_blank = 4

    def __init__(self, settings: ClozeSettings, backbone: Backbone, tokenizer: PretrainedTokenizer) -> None:
        super().__init__(settings, backbone, tokenizer)
        self.lm_head = get_lm_head(backbone)

    def forward(self, batch: CharacterBatch, shared: None = None) -> Tensor:
        """Return each candidate's log-probability: [blanks, candidates]."""
        return self.score_characters(batch).sum(2)

    def losses(self, batch: CharacterBatch, shared: None) -> dict[str, Tensor]:
        """Return the loss summed over the blanks; the trainer divides by the step's blank count."""
        answers = batch.answers[:, None].expand(-1, self.masks_per_blank)  # [blanks, masks]
        losses = F.cross_entropy(self.score_characters(batch), answers, reduction="none")
        return {"characters": losses.sum() / self.masks_per_blank}

    def score_characters(self, batch: CharacterBatch) -> Tensor:
        """Return log-probabilities [blanks, candidates, masks], with -inf where there is no candidate."""
        logits = self.lm_head(self.encode(batch.text))  # [all masks, vocabulary]
        indices = batch.masks * logits.shape[1] + batch.characters  # [blanks, candidates, max length]
        scores = logits.float().log_softmax(1).flatten().index_select(0, indices.flatten()).view_as(indices)

        # A candidate of another length is read at that many masks, and gets its mean score at all four.
        lengths = batch.lengths[..., None]
        is_character = torch.arange(scores.shape[2], device=scores.device) < lengths
        means = (scores * is_character).sum(2, keepdim=True) / lengths.clamp(min=1)
        scores = torch.where(lengths == self.masks_per_blank, scores[..., : self.masks_per_blank], means)
        return scores.masked_fill(lengths == 0, -torch.inf)


if __name__ == "__main__":
    from tiankong import train_command

    train_command(Baseline)
