"""A corpus's distinct sentences on disk, and those of the dev set."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, count
from operator import attrgetter, itemgetter
from pathlib import Path

from tiankong.data.examples import Example
from tiankong.data.store import TEXT_BATCH_SIZE, RecordFile, TextStore, open_store_files
from tiankong.data.store_cache import StoreMetadata, get_or_build_store
from tiankong.data.store_sort import iter_distinct, iter_in_text_order
from tiankong.errors import TiankongError
from tiankong.io.files import hash_file
from tiankong.io.records import list_text_files
from tiankong.tasks.mlm.sentences import read_sentences, split_sentences

STORE_NAME = "sentences"
DEV_RATIO, MAX_DEV_SENTENCES = 0.01, 5000
MIN_DEV_CHARS = 10_000  # about 1,500 masked tokens at the default --mlm_probability
MAX_DEV_RATIO = 0.2  # takes precedence over MIN_DEV_CHARS in a small corpus


@dataclass
class SentenceCorpus:
    sentences: TextStore[Example]  # distinct, in the order of their first occurrences
    default_dev: list[Example]  # among `sentences`
    duplicate_count: int


def read_corpus(paths: Sequence[str], cache_directory: Path) -> SentenceCorpus:
    """Return the sentences of the files and directories `paths`, reading them unless `cache_directory` has them."""
    files = list_text_files(paths)

    def build_store(directory: Path) -> StoreMetadata:
        sentence_count = _write_distinct_sentences(files, directory)
        if not sentence_count:
            raise TiankongError(f"{', '.join(paths)}: there are no characters to train on or to score")
        sentences = _open_sentences(files, directory)
        return {"dev_indices": _select_dev_indices(sentences), "duplicate_count": sentence_count - len(sentences)}

    inputs = [[hash_file(file), file.suffixes] for file in files]  # a suffix can select the format
    directory, metadata = get_or_build_store(cache_directory, STORE_NAME, inputs, build_store)
    sentences = _open_sentences(files, directory)
    return SentenceCorpus(sentences, sentences.get_many(metadata["dev_indices"]), metadata["duplicate_count"])


def exclude_sentences(sentences: Sequence[Example], evaluation_lines: Iterable[Example]) -> Sequence[Example]:
    """Return the sentences that don't occur in `evaluation_lines`."""
    excluded = {sentence for line in evaluation_lines for sentence in split_sentences(line.text)}
    remaining = (
        sentences.exclude_texts(excluded)
        if isinstance(sentences, TextStore)
        else [sentence for sentence in sentences if sentence.text not in excluded]
    )
    if not remaining:
        raise TiankongError("--train_file has no sentence outside the dev and test sets")
    return remaining


def _open_sentences(files: list[Path], directory: Path) -> TextStore[Example]:
    names = list(map(str, files))
    return TextStore(directory / STORE_NAME, lambda text, file_index, line: Example(text, names[file_index], line))


def _write_distinct_sentences(files: list[Path], directory: Path) -> int:
    """Write all sentences' text and an index of the distinct ones. Return the count of all."""
    strings, index = open_store_files(directory / STORE_NAME, "w+b")
    records, distinct = RecordFile.create_temporary(directory), RecordFile.create_temporary(directory)
    for file_index, file in enumerate(files):
        for batch in batched(read_sentences(file), TEXT_BATCH_SIZE, strict=False):
            records.append(strings.append([text for text, _ in batch], file_index, [line for _, line in batch]))
    sentence_count = len(records)
    for first, last in iter_distinct(records, itemgetter("hash"), directory):
        first["label"], first["line"] = last["label"], last["line"]  # saved outcomes have a duplicate's last line
        distinct.append(first)
    for distinct_batch in iter_in_text_order(distinct, directory):
        index.append(distinct_batch)
    strings.close()
    index.close()
    return sentence_count


def _select_dev_indices(sentences: TextStore[Example]) -> list[int]:
    """Select DEV_RATIO of the sentences, or more to reach MIN_DEV_CHARS. The selection depends on their text alone."""
    checksums = zip(map(attrgetter("checksum"), sentences), count())
    indices = [index for _, index in heapq.nsmallest(max(MIN_DEV_CHARS, MAX_DEV_SENTENCES), checksums)]
    cumulative_chars = list(accumulate((len(sentence.text) for sentence in sentences.get_many(indices)), initial=0))
    min_count = bisect_left(cumulative_chars, min(MIN_DEV_CHARS, MAX_DEV_RATIO * sentences.count_characters()))
    return indices[: max(min_count, min(math.ceil(DEV_RATIO * len(sentences)), MAX_DEV_SENTENCES))]
