"""Selecting mined blanks by content hash: the distinct ones, a sample of each idiom's, and a held-out set."""

from pathlib import Path

import numpy as np

from tiankong.data.store import RECORD, RecordFile
from tiankong.data.store_sort import KeyFunction, iter_distinct

HELD_OUT_RATIO, MIN_HELD_OUT, MAX_HELD_OUT = 0.02, 200, 3000
MAX_HELD_OUT_RATIO = 0.2  # takes precedence over MIN_HELD_OUT in a small corpus


def sample_distinct_blanks(
    occurrences: RecordFile, get_keys: KeyFunction, idiom_count: int, max_blanks_per_idiom: int, directory: Path
) -> tuple[RecordFile, np.ndarray]:
    """Return the distinct records with each idiom's lowest keys, in key order, and each idiom's distinct count.

    A record's label is its idiom's index. The keys are hashes, so the lowest ones are a uniform sample.
    """
    sample, counts = RecordFile.create_temporary(directory), np.zeros(idiom_count, np.int64)
    for records, _ in iter_distinct(occurrences, get_keys, directory):
        labels = records["label"]
        sample.append(
            records[counts[labels] + _rank_within_label(labels) < max_blanks_per_idiom]
            if max_blanks_per_idiom
            else records
        )
        counts += np.bincount(labels, minlength=idiom_count)
    return sample, counts


def select_held_out_blanks(sample: RecordFile, get_keys: KeyFunction, sample_counts: np.ndarray) -> np.ndarray:
    """Return a uniform sample of the records of `sample` that leaves each idiom at least one."""
    min_count = min(MIN_HELD_OUT, int(MAX_HELD_OUT_RATIO * len(sample)))
    count = max(min_count, min(round(HELD_OUT_RATIO * len(sample)), MAX_HELD_OUT))
    selected = np.empty(0, RECORD)
    for batch in sample.iter_batches():
        records = np.concatenate([selected, batch])
        # The cap has selected a frequent idiom's blanks by their keys' high bytes, so the low bytes come first here.
        records = records.take(np.argsort(get_keys(records).byteswap()))
        selected = records[_rank_within_label(records["label"]) + 1 < sample_counts[records["label"]]][:count]
    return selected


def _rank_within_label(labels: np.ndarray) -> np.ndarray:
    """Return the number of previous elements with the same label: [7, 3, 7] gives [0, 0, 1]."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), np.int64)
    sorted_labels = labels[order]
    ranks[order] = np.arange(len(labels)) - sorted_labels.searchsorted(sorted_labels)
    return ranks
