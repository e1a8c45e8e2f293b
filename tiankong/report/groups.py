"""Group the runs that differ only in their seed, and label each group by its settings."""

import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tiankong.report.bootstrap import bootstrap_scores
from tiankong.report.runs import HashedSetting, Run, Split

type Key = HashedSetting | str


@dataclass(eq=False)
class SeedGroup:
    """One row of the report. A split's score covers the runs that were evaluated on it."""

    runs: list[Run]
    settings: dict[str, str] = field(default_factory=dict)  # the model, and the settings that differ between groups
    label: str = ""
    _bootstrap_cache: dict[Split, np.ndarray] = field(default_factory=dict)

    @property
    def splits(self) -> list[Split]:
        return list(dict.fromkeys(split for run in self.runs for split in run.scores))

    def select_runs(self, split: Split) -> list[Run]:
        return [run for run in self.runs if split in run.scores]

    def list_scores(self, split: Split) -> list[float]:
        return [run.scores[split][split.metric] for run in self.select_runs(split)]

    def compute_mean_score(self, split: Split) -> float:
        return statistics.mean(self.list_scores(split))

    def bootstrap_mean_score(self, split: Split) -> np.ndarray:
        if split not in self._bootstrap_cache:
            run_outcomes = [run.read_outcomes(split) for run in self.select_runs(split)]
            self._bootstrap_cache[split] = bootstrap_scores(run_outcomes, macro=split.metric.startswith("macro"))
        return self._bootstrap_cache[split]


def group_across_seeds(runs: Sequence[Run]) -> list[SeedGroup]:
    """Return the labeled groups. A stopped run is never averaged with a finished one."""
    groups_by_key: dict[Hashable, SeedGroup] = {}
    for run in runs:
        settings = frozenset((name, _to_key(value)) for name, value in run.settings.items() if name != "seed")
        groups_by_key.setdefault((settings, run.dev_split, run.is_finished), SeedGroup([])).runs.append(run)
    groups = list(groups_by_key.values())

    for name in dict.fromkeys(name for run in runs for name in run.settings if name != "seed"):
        labels = _build_value_labels(run.settings[name] for run in runs if name in run.settings)
        if name == "model" or len(labels) > 1:
            for group in groups:
                values = group.runs[0].settings
                group.settings[name] = labels[_to_key(values[name])] if name in values else ""

    label_names = list_label_names(groups)
    for group, label in zip(groups, _number_duplicates([_format_label(g, label_names) for g in groups]), strict=True):
        group.label = label
    return groups


def list_label_names(groups: Sequence[SeedGroup]) -> list[str]:
    """Return the settings that identify a row: those that vary within a model, and the model unless it is constant."""
    model_count = len({group.settings["model"] for group in groups})
    names = [
        name
        for name in groups[0].settings
        if len({(group.settings["model"], group.settings[name]) for group in groups}) > model_count
    ]
    return names if names and model_count == 1 else ["model", *names]


def build_split_labels(groups: Sequence[SeedGroup]) -> dict[Split, str]:
    splits = list(dict.fromkeys(split for group in groups for split in group.splits))
    return dict(zip(splits, _number_duplicates([split.name for split in splits]), strict=True))


def is_best_on_dev(group: SeedGroup, split: Split, groups: Sequence[SeedGroup]) -> bool:
    """Return whether `split` is the dev set of `group` and of another group, and none of them has a higher mean."""
    scores = {other: other.compute_mean_score(split) for other in groups if other.runs[0].dev_split == split}
    return group in scores and len(scores) > 1 and math.isclose(scores[group], max(scores.values()))


def _build_value_labels(values: Iterable[object]) -> dict[Key, str]:
    """Return a label for each distinct value, numbering those that share a name."""
    distinct = list(dict.fromkeys(map(_to_key, values)))
    names = [value if isinstance(value, str) else value.name for value in distinct]
    return dict(zip(distinct, _number_duplicates(names), strict=True))


def _format_label(group: SeedGroup, names: Sequence[str]) -> str:
    parts = [value if name == "model" else f"{name}={value}" for name in names if (value := group.settings[name])]
    return (", ".join(parts) or group.settings["model"]) + ("" if group.runs[0].is_finished else " (stopped)")


def _number_duplicates(names: Sequence[str]) -> list[str]:
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def _to_key(value: object) -> Key:
    return value if isinstance(value, HashedSetting) else str(value)
