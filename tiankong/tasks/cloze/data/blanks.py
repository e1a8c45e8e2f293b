"""The blanks of some passages as arrays, indexed in reading order."""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, chain

import numpy as np

from tiankong.tasks.cloze.data.readers import BLANK, Passage


class Blanks:
    def __init__(self, passages: Sequence[Passage], unscorable: Collection[str] = ()) -> None:
        self.passages = passages
        self.offsets = [0, *accumulate(len(passage.candidates) for passage in passages)]  # of each passage's blanks
        self.options = [options for passage in passages for options in passage.candidates]
        self.idioms = [idiom for idiom in dict.fromkeys(chain(*self.options)) if idiom not in unscorable]  # distinct

        # [blanks, max candidates]: indices into `idioms`, and -1 for padding, repeats and `unscorable` idioms.
        indices = dict(zip(self.idioms, range(len(self.idioms)), strict=True)) | dict.fromkeys(unscorable, -1)
        counts = np.array(list(map(len, self.options)), dtype=int)
        self.candidates = np.full((len(self), counts.max(initial=0)), -1)
        is_candidate = np.arange(self.candidates.shape[1]) < counts[:, None]
        self.candidates[is_candidate] = list(map(indices.__getitem__, chain(*self.options)))
        for index, options in enumerate(self.options):
            if len(set(options)) < len(options):
                self.candidates[index, [i for i, idiom in enumerate(options) if options.index(idiom) < i]] = -1

        # [blanks]: the answer's column of `candidates`; 0 without a label.
        self.answers = np.array(
            [answer for passage in passages for answer in passage.answers or [0] * len(passage.candidates)], dtype=int
        )

    def __len__(self) -> int:
        return len(self.options)

    def pool_candidates(self, blank_indices: Sequence[int], group_size: int) -> np.ndarray:
        """Return [blank_indices, idioms]: whether an idiom is a candidate in the blank's group of `group_size`."""
        groups = np.arange(len(self)) // group_size
        pooled = np.zeros((groups[-1] + 1, len(self.idioms) + 1), dtype=bool)  # the last column takes the -1s
        pooled[groups[:, None], self.candidates] = True
        return pooled[groups[blank_indices], :-1]


class VocabularyBlanks(Blanks):
    """Unlabeled blanks whose candidates are all of `words`, which are distinct. It needs no loop over `words`."""

    def __init__(self, texts: Sequence[str], words: tuple[str, ...]) -> None:
        self.passages = [Passage(text, "", 1, (words,) * text.count(BLANK), ()) for text in texts]
        self.offsets = [0, *accumulate(len(passage.candidates) for passage in self.passages)]
        self.options, self.idioms = [words] * self.offsets[-1], list(words)
        self.candidates = np.broadcast_to(np.arange(len(words)), (len(self), len(words)))
        self.answers = np.zeros(len(self), dtype=int)


def collect_candidates(passages: Iterable[Passage]) -> set[str]:
    return set().union(*(options for passage in passages for options in passage.candidates))
