"""Reading a corpus in segments of bounded length, so that one huge line takes no more memory than many short ones."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tiankong.io.records import JSON_START, is_document_markup, iter_documents
from tiankong.io.text_file import BLOCK_SIZE, TextFile

type Segment = tuple[str, bool]  # a part of a document, and whether it is the last


def read_segments(path: str | Path) -> Iterator[Segment]:
    """Yield the segments of the documents of `read_documents`. A JSON record is in memory as a whole."""
    file = TextFile(path)
    if file.rows or JSON_START.match(file.head):
        return split_documents(text for _, text in iter_documents(file))
    return (segment for segment in iter_line_segments(file) if not is_document_markup(segment[0]))


def iter_line_segments(file: TextFile) -> Iterator[Segment]:
    for chunk in file.chunks:
        yield chunk, chunk[-1] == "\n"
    yield "", True


def split_documents(documents: Iterable[str]) -> Iterator[Segment]:
    for document in documents:
        for start in range(0, len(document), BLOCK_SIZE):
            yield document[start : start + BLOCK_SIZE], start + BLOCK_SIZE >= len(document)
