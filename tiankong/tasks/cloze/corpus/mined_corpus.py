"""A corpus of mined blanks on disk, built in memory that doesn't grow with the text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path

import numpy as np

from tiankong.data.store import TEXT_BATCH_SIZE, RecordFile, StringFile, TextStore, hash_texts, open_store_files
from tiankong.data.store_cache import StoreMetadata, get_or_build_store
from tiankong.data.store_input import read_segments
from tiankong.data.store_sort import iter_in_text_order
from tiankong.errors import TiankongError
from tiankong.io.files import hash_file
from tiankong.io.records import list_text_files
from tiankong.tasks.cloze.corpus.distractors import DistractorSampler
from tiankong.tasks.cloze.corpus.occurrences import iter_occurrence_batches
from tiankong.tasks.cloze.corpus.overlap import Occurrence, OverlapDetector
from tiankong.tasks.cloze.corpus.sampling import sample_distinct_blanks, select_held_out_blanks
from tiankong.tasks.cloze.data.readers import BLANK, Passage
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary

RAW_TEXT_SOURCE = "raw text"  # the `file` of a mined passage
TRAIN_STORE, HELD_OUT_STORE = "train", "held_out"


@dataclass
class MinedCorpus:
    """Each passage has one blank, whose only candidate is its idiom."""

    train: TextStore[Passage]
    held_out: TextStore[Passage]
    train_counts: Counter[str]  # each idiom's blanks in `train`
    occurrence_counts: Counter[str]  # each idiom's distinct usable occurrences, before the cap
    match_counts: Counter[str]  # each idiom's usable occurrences, repeated and excluded ones included
    drop_counts: Counter[str]  # by reason

    @classmethod
    def open(cls, directory: Path, metadata: StoreMetadata, dictionary: IdiomVocabulary) -> MinedCorpus:
        candidates = [((word,),) for word in dictionary.index]

        def build_passage(text: str, label: int, line: int) -> Passage:
            return Passage(text, RAW_TEXT_SOURCE, line, candidates[label], (0,))

        train, held_out = (TextStore(directory / name, build_passage) for name in (TRAIN_STORE, HELD_OUT_STORE))
        return cls(train, held_out, **{name: Counter(counts) for name, counts in metadata.items()})


def mine_corpus(
    paths: Iterable[str | Path],
    dictionary: IdiomVocabulary,
    excluded: Sequence[Passage],
    *,
    context_chars: int,
    max_blanks_per_idiom: int,
    hold_out: bool,
    cache_directory: Path,
) -> MinedCorpus:
    """Return the blanks of the files and directories `paths`, mining them unless `cache_directory` has the result.

    With a cap (`max_blanks_per_idiom` above 0) or with `hold_out`, the blanks are ordered by a content hash, and don't
    depend on the order of the files. Otherwise they are in the order of the text.
    """
    paths = list(paths)
    files, keep_order = list_text_files(paths), not max_blanks_per_idiom and not hold_out
    file_hashes, excluded_texts = list(map(hash_file, files)), sorted({passage.text for passage in excluded})
    inputs = [file_hashes if keep_order else sorted(file_hashes), list(dictionary.index), excluded_texts]

    def build_store(directory: Path) -> StoreMetadata:
        writer = CorpusWriter(directory, dictionary)
        if not writer.mine_files(files, excluded, context_chars):
            raise TiankongError(f"no usable idiom was found in --raw_text_file {', '.join(map(str, paths))}")
        return writer.write_stores(max_blanks_per_idiom, hold_out=hold_out, keep_order=keep_order)

    options = [context_chars, max_blanks_per_idiom, hold_out]
    return MinedCorpus.open(*get_or_build_store(cache_directory, "blanks", [inputs, options], build_store), dictionary)


def build_held_out_passages(corpus: MinedCorpus, dictionary: IdiomVocabulary, seed: int) -> list[Passage]:
    """Return the held-out blanks as a dev set, with seven candidates each and lines that count from 1."""
    sampler, passages = DistractorSampler(dictionary, corpus.train_counts, seed), []
    for line, passage in enumerate(corpus.held_out, 1):
        [idiom] = passage.gold
        candidates = tuple(sampler.sample_candidates(idiom, passage.text))
        passages.append(Passage(passage.text, passage.file, line, (candidates,), (candidates.index(idiom),)))
    return passages


class CorpusWriter:
    """Spools all occurrences to temporary files in `directory`, then writes the selected ones there."""

    def __init__(self, directory: Path, dictionary: IdiomVocabulary) -> None:
        self.directory, self.dictionary, self.words = directory, dictionary, list(dictionary.index)
        self.drop_counts, self.match_counts = Counter[str](), Counter[str]()
        self._idiom_hashes = hash_texts(self.words)
        self._strings, self._records = StringFile.create_temporary(directory), RecordFile.create_temporary(directory)

    def mine_files(self, files: Iterable[str | Path], excluded: Iterable[Passage], context_chars: int) -> int:
        """Spool the usable occurrences and return their count."""
        segments = chain.from_iterable(map(read_segments, files))
        for batch in iter_occurrence_batches(
            segments, self.dictionary, excluded, context_chars, self.drop_counts, self.match_counts
        ):
            texts = [before + BLANK + after for before, _, after in batch]
            self._records.append(self._strings.append(texts, [self.dictionary.index[idiom] for _, idiom, _ in batch]))
        return len(self._records)

    def write_stores(self, max_blanks_per_idiom: int, *, hold_out: bool, keep_order: bool) -> StoreMetadata:
        """Write both stores, and return the counts of a `MinedCorpus`."""
        spooled_count = len(self._records)
        sample, counts = sample_distinct_blanks(
            self._records, self._get_keys, len(self.words), max_blanks_per_idiom, self.directory
        )
        sample_count, distinct_count = len(sample), int(counts.sum())
        sample_counts = counts.clip(max=max_blanks_per_idiom or None)
        held_out = self._select_held_out(sample, sample_counts) if hold_out else sample.read([])
        self._write_store(HELD_OUT_STORE, [held_out], OverlapDetector([]))
        batches = iter_in_text_order(sample, self.directory) if keep_order else sample.iter_batches()
        train_counts = self._write_store(TRAIN_STORE, batches, self._build_detector(held_out))
        self._strings.close()
        self.drop_counts += Counter(
            dropped_repeated=spooled_count - distinct_count,
            dropped_over_cap=distinct_count - sample_count,
            dropped_near_held_out=sample_count - len(held_out) - train_counts.total(),
        )
        return {
            "train_counts": train_counts,
            "occurrence_counts": {
                word: count for word, count in zip(self.words, counts.tolist(), strict=True) if count
            },
            "match_counts": self.match_counts,
            "drop_counts": self.drop_counts,
        }

    def _get_keys(self, records: np.ndarray) -> np.ndarray:
        return records["hash"] ^ self._idiom_hashes[records["label"]]

    def _select_held_out(self, sample: RecordFile, sample_counts: np.ndarray) -> np.ndarray:
        """Return the held-out records, without those of idioms whose other blanks all overlap the held-out ones."""
        held_out = select_held_out_blanks(sample, self._get_keys, sample_counts)
        detector, is_unconfirmed = self._build_detector(held_out), np.zeros(len(self.words), bool)
        is_unconfirmed[held_out["label"]] = True
        for batch in sample.iter_batches(TEXT_BATCH_SIZE):
            for _, labels in self._iter_without_overlap(batch[is_unconfirmed[batch["label"]]], detector):
                is_unconfirmed[labels] = False
        return held_out[~is_unconfirmed[held_out["label"]]]

    def _build_detector(self, held_out: np.ndarray) -> OverlapDetector:
        """Index the filled texts too, because a neighboring blank's context shows the held-out idiom."""
        texts = self._strings.read(held_out)
        return OverlapDetector([*texts, *map("".join, self._split_texts(texts, held_out["label"].tolist()))])

    def _write_store(self, name: str, batches: Iterable[np.ndarray], detector: OverlapDetector) -> Counter[str]:
        (strings, records), counts = open_store_files(self.directory / name, "w+b"), Counter[str]()
        for batch in batches:
            for texts, labels in self._iter_without_overlap(batch, detector):
                records.append(strings.append(texts, labels))
                counts.update(map(self.words.__getitem__, labels))
        strings.close()
        records.close()
        return counts

    def _iter_without_overlap(
        self, records: np.ndarray, detector: OverlapDetector
    ) -> Iterator[tuple[list[str], list[int]]]:
        """Yield batches of the texts and the labels of the `records` in which `detector` finds no overlap."""
        for start in range(0, len(records), TEXT_BATCH_SIZE):
            batch = records[start : start + TEXT_BATCH_SIZE]
            texts, labels = self._strings.read(batch), batch["label"].tolist()
            is_kept = (~detector.find_overlaps(self._split_texts(texts, labels))).tolist()
            yield list(compress(texts, is_kept)), list(compress(labels, is_kept))

    def _split_texts(self, texts: list[str], labels: list[int]) -> list[Occurrence]:
        parts = (text.partition(BLANK) for text in texts)
        return [(before, self.words[label], after) for (before, _, after), label in zip(parts, labels, strict=True)]
