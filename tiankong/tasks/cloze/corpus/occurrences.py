"""Finding the occurrences of idioms in raw text, without leaking the evaluation sets."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched, compress

from ahocorasick_rs import AhoCorasick, MatchKind

from tiankong.data.sentences import SENTENCE_END
from tiankong.data.store import TEXT_BATCH_SIZE
from tiankong.data.store_input import Segment, split_documents
from tiankong.tasks.cloze.corpus.overlap import Occurrence, OverlapDetector
from tiankong.tasks.cloze.data.readers import BLANK, Passage
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary

MIN_CONTEXT_CHARS = 8


def find_occurrences(
    documents: Iterable[str],
    vocabulary: IdiomVocabulary,
    excluded: Iterable[Passage],
    context_length: int,
    drop_counts: Counter[str],
) -> Iterator[Occurrence]:
    """Yield each distinct usable occurrence, and count the others in `drop_counts`. It deduplicates in memory."""
    seen: set[Occurrence] = set()
    for batch in iter_occurrence_batches(split_documents(documents), vocabulary, excluded, context_length, drop_counts):
        for occurrence in batch:
            if occurrence in seen:
                drop_counts["dropped_repeated"] += 1
            else:
                seen.add(occurrence)
                yield occurrence


def iter_occurrence_batches(
    segments: Iterable[Segment],
    vocabulary: IdiomVocabulary,
    excluded: Iterable[Passage],
    context_length: int,
    drop_counts: Counter[str],
    match_counts: Counter[str] | None = None,
) -> Iterator[list[Occurrence]]:
    """Yield the usable occurrences, repeated ones included, and count the others in `drop_counts`.

    `match_counts` counts each idiom's occurrences before those that overlap `excluded` are dropped.
    """
    detector = OverlapDetector(passage.text for passage in excluded)
    occurrences = _drop_unusable(_match_idioms(segments, list(vocabulary.index), context_length), drop_counts)
    for batch in batched(occurrences, TEXT_BATCH_SIZE, strict=False):
        if match_counts is not None:
            match_counts.update(idiom for _, idiom, _ in batch)
        has_overlap = detector.find_overlaps(batch)
        drop_counts += Counter(dropped_excluded=int(has_overlap.sum()))
        yield list(compress(batch, (~has_overlap).tolist()))


def _match_idioms(segments: Iterable[Segment], words: list[str], context_length: int) -> Iterator[Occurrence]:
    """Yield each match with its context. The result doesn't depend on where a document is split into segments."""
    find_matches = AhoCorasick(words, matchkind=MatchKind.LeftmostLongest).find_matches_as_indexes
    lookahead = max(map(len, words), default=0) + context_length + 1
    pending, scanned_length = "", 0  # the end of an unfinished document, and how much of that is only context
    for segment, is_last in segments:
        text = pending + segment.replace("\r", "").replace("\n", "")  # hard wrapping can split an idiom
        offset, limit = scanned_length, len(text) if is_last else len(text) - lookahead
        for index, start, end in find_matches(text[offset:]):
            if offset + start >= limit:
                break
            scanned_length = offset + end
            before, after = _extract_context(text, offset + start, scanned_length, context_length)
            yield before, words[index], after
        if is_last:
            pending, scanned_length = "", 0
        else:
            scanned_length = max(scanned_length, limit)
            dropped_length = max(0, scanned_length - context_length - 1)
            pending, scanned_length = text[dropped_length:], scanned_length - dropped_length


def _drop_unusable(occurrences: Iterable[Occurrence], drop_counts: Counter[str]) -> Iterator[Occurrence]:
    for occurrence in occurrences:
        before, idiom, after = occurrence
        if len(before) + len(after) < MIN_CONTEXT_CHARS:
            drop_counts["dropped_too_short"] += 1
        elif idiom in before or idiom in after:
            drop_counts["dropped_answer_visible"] += 1
        elif (before + BLANK + after).count("#idiom") > 1:
            drop_counts["dropped_holds_a_blank"] += 1
        else:
            yield occurrence


def _extract_context(text: str, start: int, end: int, context_length: int) -> tuple[str, str]:
    """Return up to `context_length` characters on each side, truncated at sentence boundaries if there are any."""
    before, after = text[max(0, start - context_length) : start], text[end : end + context_length]
    if start > context_length and (first := SENTENCE_END.search(before)):
        before = before[first.end() :]
    if end + context_length < len(text):
        # The pattern looks ahead one character, to tell a final `?` from one inside a URL.
        after_length = context_length
        for match in SENTENCE_END.finditer(text[end : end + context_length + 1]):
            if match.start() < context_length:
                after_length = match.end()
        after = after[:after_length]
    return before.lstrip(), after.rstrip()
