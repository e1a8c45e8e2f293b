"""The text tasks on transformers' own model classes, with our windows grouped by length, as speed.py's peer."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from stock_cloze import StockBatch
from torch import Tensor, nn

from tiankong.modeling.backbone import suppress_transformers_output
from tiankong.tasks.common.windows import Window

AUTO_CLASSES = {
    "qa": "AutoModelForQuestionAnswering",
    "tag": "AutoModelForTokenClassification",
    "classify": "AutoModelForSequenceClassification",
    "mlm": "AutoModelForMaskedLM",
}
IGNORE_INDEX = -100


class StockTextModel(nn.Module):
    def __init__(self, name: str, source: str, output_size: int) -> None:
        super().__init__()
        self.name, auto_class = name, getattr(transformers, AUTO_CLASSES[name])
        options = {"num_labels": output_size} if name in ("tag", "classify") else {}
        with suppress_transformers_output():
            self.backbone = auto_class.from_pretrained(source, dtype=torch.float32, **options)

    def forward(self, batch: StockBatch) -> Tensor:
        """Return the loss in training, and the first logits in evaluation."""
        return self.backbone(**batch)[0]

    def build_batches(self, windows: Sequence[Window], batch_count: int) -> list[StockBatch]:
        ordered, size = sorted(windows, key=lambda window: -len(window.ids)), math.ceil(len(windows) / batch_count)
        return [self._collate(ordered[start : start + size]) for start in range(0, len(ordered), size)]

    def _collate(self, windows: list[Window]) -> StockBatch:
        input_ids = nn.utils.rnn.pad_sequence([torch.tensor(window.ids) for window in windows], batch_first=True)
        positions = torch.arange(input_ids.shape[1])
        batch = {
            "input_ids": input_ids,
            "attention_mask": torch.stack([positions < len(w.ids) for w in windows]).long(),
            "token_type_ids": torch.stack([positions >= (w.second_start or len(positions)) for w in windows]).long(),
        }
        if not self.training:
            return batch
        if self.name == "qa":  # a window without the answer points at [CLS]
            spans = torch.tensor(
                np.stack([w.output_positions[w.targets.argmax(0)] * w.targets.any(0) for w in windows])
            )
            return batch | {"start_positions": spans[:, 0].clone(), "end_positions": spans[:, 1].clone()}
        if self.name == "classify":
            return batch | {"labels": torch.from_numpy(np.stack([window.targets[0] for window in windows])).float()}
        labels = torch.full_like(input_ids, IGNORE_INDEX)
        for row, window in zip(labels, windows, strict=True):
            row[window.output_positions] = torch.from_numpy(window.targets).long()
        return batch | {"labels": labels}
