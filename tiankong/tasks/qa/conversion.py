"""What the QA reader makes of a file, as records that it reads back to the same questions."""

from collections.abc import Iterator
from typing import Any

from tiankong.data.examples import Source
from tiankong.tasks.qa.readers import has_answers, stream_questions


def iter_converted_records(path: Source, *, labeled: bool = True, **reader_options: str) -> Iterator[dict[str, Any]]:
    """Yield a record for each question. The `answers` of an unanswerable question are empty.

    `answer_start` is -1 for an answer that has no span, or that has no offset and occurs more than once.
    """
    for question in stream_questions(path, labeled=labeled, **reader_options):
        answers = zip(question.references, question.reference_starts, strict=True)
        record = {
            "id": question.id,
            "context": question.text,
            "question": question.question,
        }
        yield (
            record | {"answers": [{"text": text, "answer_start": start} for text, start in answers]}
            if labeled
            else record
        )


def is_unlabeled(path: Source, text_column: str = "") -> bool:
    return not has_answers(path, text_column)
