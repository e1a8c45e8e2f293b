"""A model with its data, and the steps that the benchmarks time."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from synthetic import get_sample_file, save_random_backbone, write_chid_like_data

import tiankong
from tiankong.core.model import AnyModel
from tiankong.data.examples import Example
from tiankong.registry import TASKS
from tiankong.training.run import create_model
from tiankong.training.splits import Splits

CLOZE_MODELS = ["baseline", "com", "comek", "fusion"]
SYNTHETIC_PASSAGES, SYNTHETIC_IDIOMS = 3000, 30_000


@dataclass
class Workload:
    name: str
    file: Path
    settings: dict[str, object]

    @cached_property
    def examples(self) -> list[Example]:
        return TASKS[self.name].load_model_class().task.read_examples(self.file, labeled=True)

    def create_model(self, **overrides: object) -> AnyModel:
        """Create the model on the CPU, with every layer trainable."""
        model_class, values = TASKS[self.name].load_model_class(), {**self.settings, "frozen_layers": 0, **overrides}
        settings = model_class.Settings.create(
            {key: values[key] for key in values.keys() & model_class.Settings.get_names()}
        )
        return create_model(model_class, settings, Splits(self.examples, [], {}))

    def count_items(self, examples: Sequence[Example]) -> int:
        """Count blanks for cloze, and otherwise examples."""
        task = TASKS[self.name].load_model_class().task
        return sum(map(task.count_items, examples)) if self.name in CLOZE_MODELS else len(examples)

    def sample_batches(self, batch_size: int, batch_count: int) -> list[list[Example]]:
        """Return batches of about `batch_size` items with mixed lengths, at evenly spaced quantiles of the file."""
        examples = sorted(self.examples, key=lambda example: (self.count_items([example]), len(example.text)))
        count = max(batch_count, round(batch_count * batch_size * len(examples) / self.count_items(examples)))
        sampled = [examples[int((index + 0.5) * len(examples) / count)] for index in range(count)]
        return [sampled[index::batch_count] for index in range(batch_count)]

    def copy_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Return copies without cached tokens."""
        return [replace(example) for example in examples]


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model_name_or_path", help="default: BERT-base with random weights")
    parser.add_argument("--dictionary_file", type=Path, help="default: synthetic entries")
    parser.add_argument("--cloze_file", type=Path, help="default: synthetic passages with ChID's lengths")
    for name in TASKS.keys() - CLOZE_MODELS:
        parser.add_argument(
            f"--{name}_file", type=Path, default=get_sample_file(name, "train"), help="default: the sample"
        )
    parser.add_argument("--precision", default="auto")


def build_workloads(arguments: argparse.Namespace, names: Sequence[str], directory: Path) -> list[Workload]:
    """Return a workload for each model name, writing synthetic inputs and the prepared idioms to `directory`."""
    backbone = arguments.model_name_or_path or save_random_backbone(directory / "backbone", vocab_size=21128)
    dictionary_file, cloze_file = arguments.dictionary_file, arguments.cloze_file
    if not dictionary_file or not cloze_file:
        synthetic = write_chid_like_data(directory, SYNTHETIC_PASSAGES, SYNTHETIC_IDIOMS)
        dictionary_file, cloze_file = dictionary_file or synthetic[0], cloze_file or synthetic[1]
    tiankong.prepare(dictionary_file, backbone, directory / "idioms")
    settings = {
        "model_name_or_path": str(backbone),
        "idiom_dir": directory / "idioms",
        "precision": arguments.precision,
    }
    return [
        Workload(name, cloze_file if name in CLOZE_MODELS else getattr(arguments, f"{name}_file"), settings)
        for name in names
    ]
