"""The cloze models on stock transformers: one padded row per blank, grouped by length, as speed.py's peer.

The LM head runs only at the masks, and not at all for CoM and CoMEK. CoMEK encodes each blank's explanations, padded
to the batch's longest. Batches are built beforehand, and nothing in a step waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.modeling.backbone import get_lm_head
from tiankong.modeling.encoder import Backbone
from tiankong.tasks.cloze.data.readers import BLANK, Passage
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary

type StockBatch = dict[str, Tensor]

ENCODER_INPUTS = ("input_ids", "attention_mask")


class Row(NamedTuple):
    text: str
    candidates: tuple[str, ...]
    answer: int


class StockClozeModel(nn.Module):
    def __init__(
        self, name: str, backbone: Backbone, tokenizer: PretrainedTokenizer, vocabulary: IdiomVocabulary
    ) -> None:
        super().__init__()
        self.name, self.tokenizer, self.vocabulary = name, tokenizer, vocabulary
        self.mask_count = 1 if name.startswith("com") else 4
        self.backbone = backbone.base_model if name.startswith("com") else backbone
        size = backbone.config.hidden_size
        if name.startswith("com"):
            self.embedding = nn.Embedding(len(vocabulary), size)
            self.projection = nn.ModuleList(
                nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
                for _ in range(18)
            )
            return
        self.lm_head = get_lm_head(backbone)
        characters = [tokenizer.convert_tokens_to_ids(list((word * 4)[:4])) for word in vocabulary.index]
        self.characters = nn.Buffer(torch.tensor(characters).T)  # [4, idioms]
        if name == "fusion":
            self.keys = nn.Buffer(torch.randn(len(vocabulary), size))
            self.residuals = nn.Parameter(torch.zeros(len(vocabulary), size))
            self.query_map = nn.Linear(size, size, bias=False)

    def forward(self, batch: StockBatch) -> Tensor:
        """Return the loss in training, and each blank's best candidate in evaluation."""
        hidden_states = self.backbone.base_model(**{name: batch[name] for name in ENCODER_INPUTS}).last_hidden_state
        masks = hidden_states.flatten(0, 1).index_select(0, batch["mask_indices"]).unflatten(0, (-1, self.mask_count))
        candidates, answers = batch["candidates"], batch["answers"]
        if self.name.startswith("com"):
            return self._contrast(masks[:, 0], batch)
        log_probabilities = self.lm_head(masks).float().log_softmax(2)  # [blanks, 4, tokens]
        if self.name == "baseline":
            scores = log_probabilities.gather(2, self.characters[:, candidates].transpose(0, 1)).mT
            return F.cross_entropy(scores, answers[:, None].expand(-1, 4)) if self.training else scores.sum(2).argmax(1)
        scores = log_probabilities.gather(2, self.characters.expand(len(masks), -1, -1)).sum(1)
        scores = scores + F.normalize(self.query_map(masks.mean(1))) @ (self.keys + self.residuals).T
        if not self.training:
            return scores.gather(1, candidates).argmax(1)
        gold = candidates.gather(1, answers[:, None])[:, 0]
        return F.cross_entropy(scores, gold) + F.cross_entropy(scores.gather(1, candidates), answers)

    def _contrast(self, t: Tensor, batch: StockBatch) -> Tensor:
        blank_count, candidate_count = batch["candidates"].shape
        c = self.embedding(batch["candidates"].flatten())
        for block in self.projection:
            c = c + block(c)
        t, vectors = F.normalize(t), [F.normalize(c)]
        if self.name == "comek":
            output = self.backbone(**{name: batch[f"explanation_{name}"] for name in ENCODER_INPUTS})
            vectors.append(F.normalize(output.last_hidden_state[:, 0]))
        if not self.training:
            return (torch.stack(vectors).sum(0).view(blank_count, candidate_count, -1) @ t[..., None]).argmax(1)
        gold = candidate_count * torch.arange(blank_count, device=c.device) + batch["answers"]
        second = t @ vectors[1].T if self.name == "comek" else vectors[0].index_select(0, gold) @ vectors[0].T
        return F.cross_entropy(20 * (t @ vectors[0].T).float(), gold) + F.cross_entropy(20 * second.float(), gold)

    def build_batches(self, passages: Sequence[Passage], batch_size: int, batch_count: int) -> list[StockBatch]:
        """Return `batch_count` length-grouped batches at evenly spaced quantiles, so that they represent the file."""
        rows = sorted((row for passage in passages for row in self._split_rows(passage)), key=lambda row: len(row.text))
        centers = [int((index + 0.5) * len(rows) / batch_count) for index in range(batch_count)]
        starts = [max(0, min(center - batch_size // 2, len(rows) - batch_size)) for center in centers]
        return [self._collate(rows[start : start + batch_size]) for start in starts]

    def _split_rows(self, passage: Passage) -> list[Row]:
        chunks, masks = passage.text.split(BLANK), self.tokenizer.mask_token * self.mask_count
        filler = self.tokenizer.unk_token * self.mask_count  # other blanks cost as many tokens as on our side
        return [
            Row("".join([filler.join(chunks[:index]), masks, filler.join(chunks[index:])]), options, answer)
            for index, (options, answer) in enumerate(zip(passage.candidates, passage.answers, strict=True), 1)
        ]

    def _collate(self, rows: list[Row]) -> StockBatch:
        tokenizer, max_length = self.tokenizer, self.backbone.config.max_position_embeddings
        sequences = []
        for ids in tokenizer([row.text for row in rows], verbose=False)["input_ids"]:
            start = max(0, min(ids.index(tokenizer.mask_token_id) - max_length // 2, len(ids) - max_length))
            sequences.append(torch.tensor(ids[start : start + max_length]))
        input_ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=tokenizer.pad_token_id)
        candidates = [[self.vocabulary.index[idiom] for idiom in row.candidates] for row in rows]
        batch = {
            "input_ids": input_ids,
            "attention_mask": (input_ids != tokenizer.pad_token_id).long(),
            "mask_indices": (input_ids.flatten() == tokenizer.mask_token_id).nonzero()[:, 0],
            "candidates": torch.tensor(candidates),
            "answers": torch.tensor([row.answer for row in rows]),
        }
        if self.name == "comek":
            texts = [self.vocabulary.idioms[index].explanation for row in candidates for index in row]
            encoded = tokenizer(texts, padding=True, truncation=True, max_length=60, return_tensors="pt")
            batch |= {f"explanation_{name}": encoded[name] for name in ENCODER_INPUTS}
        return batch
