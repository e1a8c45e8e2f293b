"""Texts that a file gives as tokens, with a tag for each."""

import re
from collections.abc import Iterable, Sequence

from tiankong.io.records import replace_surrogates
from tiankong.tasks.tagging.spans import Span

LATIN_PATTERN = re.compile(r"[!-~]+")
SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def join_tokens(tokens: Sequence[str], token_spans: Iterable[Span] = ()) -> tuple[str, list[Span]]:
    """Return the text of `tokens`, and `token_spans` with character offsets into it."""
    parts, starts, ends, length, previous = [], [], [], 0, ""
    for token in tokens:
        if len(previous + token) > 2 and LATIN_PATTERN.fullmatch(previous) and LATIN_PATTERN.fullmatch(token):
            parts.append(" ")  # between words, but not between the letters of one
            length += 1
        shared_count = bool(SURROGATE_PAIR.fullmatch(previous[-1:] + token[:1]))  # two tokens hold one character
        starts.append(length - shared_count)
        length += len(replace_surrogates(token)) - shared_count
        ends.append(length)
        parts.append(token)
        previous = token or previous
    spans = [Span(starts[start], ends[end - 1], span_type) for start, end, span_type in token_spans]
    return replace_surrogates("".join(parts)), [span for span in spans if span.start < span.end]
