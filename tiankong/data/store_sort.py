"""Sorting and deduplicating a file of records in bounded memory."""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path

import numpy as np

from tiankong.data.store import RECORD, RecordFile

type KeyFunction = Callable[[np.ndarray], np.ndarray]  # from records to unsigned 64-bit keys

MAX_SORT_RECORDS = 1 << 18  # in memory at once
MAX_PARTITIONS = 64  # each is an open file


def iter_sorted(file: RecordFile, get_keys: KeyFunction, directory: Path) -> Iterator[np.ndarray]:
    """Yield batches of records in stable key order, and close `file`. Temporary files go in `directory`."""
    ranges = [(int(keys.min()), int(keys.max())) for keys in map(get_keys, file.iter_batches(MAX_SORT_RECORDS))]
    if len(ranges) <= 1 or (min_key := min(ranges)[0]) == (max_key := max(high for _, high in ranges)):
        for records in file.iter_batches(MAX_SORT_RECORDS):
            yield records.take(np.argsort(get_keys(records), kind="stable"))
        file.close()
        return
    partition_count = min(MAX_PARTITIONS, math.ceil(2 * len(file) / MAX_SORT_RECORDS))
    partitions = [RecordFile.create_temporary(directory) for _ in range(partition_count)]
    key_range = np.uint64((max_key - min_key) // partition_count + 1)
    for records in file.iter_batches(MAX_SORT_RECORDS):
        indices = ((get_keys(records) - np.uint64(min_key)) // key_range).astype(np.uint8)
        ends = np.bincount(indices, minlength=partition_count).cumsum()
        parts = np.split(records.take(np.argsort(indices, kind="stable")), ends[:-1])
        for partition, part in zip(partitions, parts, strict=True):
            partition.append(part)
    file.close()
    for partition in partitions:
        yield from iter_sorted(partition, get_keys, directory)


def iter_in_text_order(file: RecordFile, directory: Path) -> Iterator[np.ndarray]:
    """Yield batches of records in the order in which their texts were written, and close `file`."""
    return iter_sorted(file, itemgetter("offset"), directory)


def iter_distinct(file: RecordFile, get_keys: KeyFunction, directory: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of the first and of the last record with each key, in key order, and close `file`."""
    pending = np.empty(0, RECORD)  # the first and the last record of a key that the next batch may continue
    for batch in iter_sorted(file, get_keys, directory):
        records = np.concatenate([pending, batch])
        keys = get_keys(records)
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        yield records.take(starts[:-1]), records.take(starts[1:] - 1)
        pending = records.take([int(starts[-1]), -1])
    yield pending[:1].copy(), pending[1:]
