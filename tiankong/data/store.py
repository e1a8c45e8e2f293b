"""Texts on disk with random access. Reads use pread, because mapped pages would count as resident memory."""

import copy
import hashlib
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Self, overload

import numpy as np

# A text's byte range, hash and character count, and two numbers that the store's owner defines.
RECORD = np.dtype(
    [("offset", "<u8"), ("hash", "<u8"), ("size", "<u4"), ("length", "<u4"), ("label", "<u4"), ("line", "<u4")]
)
TEXT_BATCH_SIZE = 4096
RECORD_BATCH_SIZE = 1 << 18
MAX_READ_AMPLIFICATION = 4  # texts are read in one call if their byte range is at most this multiple of their size


class _BinaryFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self.close = weakref.finalize(self, file.close)

    @classmethod
    def create_temporary(cls, directory: Path) -> Self:
        """Return a file without a name, which even a killed process doesn't leave behind."""
        return cls(tempfile.TemporaryFile(dir=directory))

    def _append_bytes(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()
        self._size += len(content)

    def _read_bytes(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


class RecordFile(_BinaryFile):
    """An append-only array of `RECORD`."""

    def __len__(self) -> int:
        return self._size // RECORD.itemsize

    def append(self, records: np.ndarray) -> None:
        self._append_bytes(records.tobytes())

    def read(self, indices: Iterable[int]) -> np.ndarray:
        size = RECORD.itemsize
        return np.frombuffer(b"".join([self._read_bytes(index * size, size) for index in indices]), RECORD)

    def iter_batches(self, batch_size: int = RECORD_BATCH_SIZE) -> Iterator[np.ndarray]:
        for offset in range(0, self._size, batch_size * RECORD.itemsize):
            yield np.frombuffer(self._read_bytes(offset, batch_size * RECORD.itemsize), RECORD)


class StringFile(_BinaryFile):
    """Concatenated UTF-8 texts, which records point to."""

    def append(self, texts: Sequence[str], labels: Sequence[int] | int, lines: Sequence[int] | int = 0) -> np.ndarray:
        """Write `texts` and return their records."""
        encoded, records = _encode_texts(texts), np.empty(len(texts), RECORD)
        sizes = np.fromiter(map(len, encoded), np.int64, len(texts))
        records["offset"], records["size"] = self._size + sizes.cumsum() - sizes, sizes
        records["hash"], records["length"] = _hash_encoded(encoded), list(map(len, texts))
        records["label"], records["line"] = labels, lines
        self._append_bytes(b"".join(encoded))
        return records

    def read(self, records: np.ndarray) -> list[str]:
        if not len(records):
            return []
        offsets, sizes = records["offset"].astype(np.int64), records["size"].astype(np.int64)
        start, end = int(offsets.min()), int((offsets + sizes).max())
        if end - start > MAX_READ_AMPLIFICATION * sizes.sum():
            encoded = list(map(self._read_bytes, offsets.tolist(), sizes.tolist(), strict=True))
        else:
            block, offsets = self._read_bytes(start, end - start), offsets - start
            spans = zip(offsets.tolist(), sizes.tolist(), strict=True)
            encoded = [block[offset : offset + size] for offset, size in spans]
        return [text.decode(errors="surrogatepass") for text in encoded]


def open_store_files(path: Path, mode: str = "rb") -> tuple[StringFile, RecordFile]:
    """Open the two files of the store `path`. The mode `w+b` creates them."""
    return StringFile(path.with_suffix(".text").open(mode)), RecordFile(path.with_suffix(".index").open(mode))


class TextStore[T](Sequence[T]):
    """A read-only sequence of `build_item(text, label, line)`. A slice is a list. Threads may share it."""

    def __init__(self, path: Path, build_item: Callable[[str, int, int], T]) -> None:
        self._strings, self._records = open_store_files(path)
        self._build_item, self._length = build_item, len(self._records)
        # For each excluded row of the files, in order, the number of included rows before it.
        self._exclusion_indices = np.empty(0, np.int64)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        selected = range(len(self))[index]
        return self.get_many(selected) if isinstance(selected, range) else self.get_many([selected])[0]

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(map(self._build_items, self._iter_records(TEXT_BATCH_SIZE)))

    def get_many(self, indices: Sequence[int] | np.ndarray) -> list[T]:
        """Return the items at the non-negative `indices`."""
        rows = np.asarray(indices, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"indices must be in range({len(self)}), got {rows.min()} to {rows.max()}")
        rows = rows + self._exclusion_indices.searchsorted(rows, "right")
        return self._build_items(self._records.read(rows.tolist()))

    def truncate(self, max_length: int) -> Self:
        """Return a view of the first `max_length` items."""
        view = copy.copy(self)
        view._length = min(max_length, len(self))
        return view

    def exclude_texts(self, texts: Collection[str]) -> Self:
        """Return a view without the items whose text is in `texts`."""
        view, indices = copy.copy(self), self._find_texts(texts)[0]
        previous = self._exclusion_indices - indices.searchsorted(self._exclusion_indices)
        view._exclusion_indices = np.sort(np.concatenate([previous, indices - np.arange(len(indices))]))
        view._length -= len(indices)
        return view

    def count_texts(self, texts: Collection[str]) -> Counter[str]:
        """Return the number of items with each of `texts`."""
        return Counter(self._strings.read(self._find_texts(texts)[1]))

    def count_characters(self) -> int:
        return sum(int(records["length"].sum()) for records in self._iter_records(RECORD_BATCH_SIZE))

    def _find_texts(self, texts: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the records of the items whose text is in `texts`."""
        keys, start = KeySet(hash_texts(texts)), 0
        indices, matches = [np.empty(0, np.int64)], [np.empty(0, RECORD)]
        for records in self._iter_records(RECORD_BATCH_SIZE):
            positions = keys.find_members(records["hash"])
            indices.append(start + positions)
            matches.append(records[positions])
            start += len(records)
        return np.concatenate(indices), np.concatenate(matches)

    def _iter_records(self, batch_size: int) -> Iterator[np.ndarray]:
        excluded_rows = self._exclusion_indices + np.arange(len(self._exclusion_indices))
        remaining_count = len(self)
        for batch_index, records in enumerate(self._records.iter_batches(batch_size)):
            if remaining_count <= 0:
                return
            start = batch_index * batch_size
            first, last = excluded_rows.searchsorted([start, start + batch_size])
            included = np.delete(records, excluded_rows[first:last] - start) if first < last else records
            yield included[:remaining_count]
            remaining_count -= len(included)

    def _build_items(self, records: np.ndarray) -> list[T]:
        texts = self._strings.read(records)
        return list(map(self._build_item, texts, records["label"].tolist(), records["line"].tolist(), strict=True))


class KeySet:
    """A set of 64-bit hashes with vectorized lookup. A table of their top bits rejects most others before a search."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = np.unique(keys.view(np.uint64))
        bit_count = min(len(self._keys).bit_length() + 5, 26)
        self._shift, self._has_prefix = np.uint64(64 - bit_count), np.zeros(1 << bit_count, bool)
        self._has_prefix[self._keys >> self._shift] = True

    def find_members(self, keys: np.ndarray) -> np.ndarray:
        """Return the indices of the `keys` that are in the set."""
        keys = keys.view(np.uint64)
        indices = np.flatnonzero(self._has_prefix.take((keys >> self._shift).view(np.int64)))
        return indices[self._keys.take(self._keys.searchsorted(keys[indices]), mode="clip") == keys[indices]]


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Return a 64-bit hash of each text, the same in every process."""
    return _hash_encoded(_encode_texts(texts))


def _encode_texts(texts: Iterable[str]) -> list[bytes]:
    return [text.encode("utf-8", "surrogatepass") for text in texts]


def _hash_encoded(texts: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.blake2b(text).digest() for text in texts]), "<u8")[::8]
