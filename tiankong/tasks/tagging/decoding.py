"""The model's tags, and the search for the best valid sequence of them.

Tag 0 is O. The type with index n has B, I, E and S at 4n + 1 to 4n + 4.
"""

from collections.abc import Iterator

import numpy as np

B, I, E, S = range(1, 5)  # noqa: E741


def encode_span_tags(length: int, type_index: int) -> np.ndarray:
    return 4 * type_index + np.array([S] if length == 1 else [B, *[I] * (length - 2), E])


def decode_best_tags(scores: np.ndarray) -> np.ndarray:
    """Return the valid sequence with the highest sum of `scores` [tokens, tags], by the Viterbi algorithm."""
    tags = np.arange(scores.shape[1])
    type_index, role = (tags - 1) // 4, np.where(tags > 0, (tags - 1) % 4 + 1, 0)
    # Each tag is a transition between states: -1 between spans, or the type of the span that is open.
    source_states, target_states = (
        np.where(np.isin(role, [I, E]), type_index, -1),
        np.where(np.isin(role, [B, I]), type_index, -1),
    )

    greedy = scores.argmax(1)
    if np.array_equal(np.append(-1, target_states[greedy]), np.append(source_states[greedy], -1)):
        return greedy

    closing_tags = tags[target_states < 0]
    totals, backpointers = np.where(source_states < 0, scores[0], -np.inf), np.zeros(scores.shape, dtype=np.int16)
    for position in range(1, len(scores)):
        best_open_tags = np.where(totals[B::4] >= totals[I::4], tags[B::4], tags[I::4])
        backpointers[position] = np.append(best_open_tags, closing_tags[totals[closing_tags].argmax()])[source_states]
        totals = totals[backpointers[position]] + scores[position]
    path = [closing_tags[totals[closing_tags].argmax()]]
    for position in range(len(scores) - 1, 0, -1):
        path.append(backpointers[position, path[-1]])
    return np.array(path[::-1])


def iter_tagged_spans(tags: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield (first token, last token, type index) of each span of a valid sequence."""
    first = 0
    for position in np.flatnonzero(tags).tolist():
        type_index, role = divmod(int(tags[position]) - 1, 4)
        if role + 1 in (B, S):
            first = position
        if role + 1 in (E, S):
            yield first, position, type_index
