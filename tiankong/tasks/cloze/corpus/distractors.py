"""Distractors for mined blanks: some similar to the answer in meaning, and some random."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from scipy.sparse import csr_array

from tiankong.tasks.cloze.corpus.mining_settings import MiningSettings
from tiankong.tasks.cloze.data.vocabulary import Idiom, IdiomVocabulary

NEIGHBOR_COUNT = 12  # the similar distractors are sampled from this many nearest neighbors
SYNONYM_COSINE = 0.5  # an idiom above this would probably also fit the blank
MIN_POOL_SIZE = 50


class DistractorSampler:
    """Samples idioms by their frequency in the mined text, so that frequency doesn't reveal the answer."""

    def __init__(
        self,
        vocabulary: IdiomVocabulary,
        idiom_counts: Counter[str],
        seed: int,
        similar_count: int = MiningSettings.similar_distractors,
        random_count: int = MiningSettings.random_distractors,
    ) -> None:
        self.random, self.similar_count, self.random_count = random.Random(seed), similar_count, random_count
        unseen = [word for word in vocabulary.index if word not in idiom_counts]
        padding_count = min(len(unseen), max(0, MIN_POOL_SIZE - len(idiom_counts)))
        self.words = [*idiom_counts, *self.random.sample(unseen, padding_count)]
        self.index = {word: index for index, word in enumerate(self.words)}
        self.cumulative_counts = list(accumulate(idiom_counts[word] or 1 for word in self.words))
        self.vectors = _compute_tf_idf([vocabulary.idioms[vocabulary.index[word]] for word in self.words])
        self.transposed_vectors = self.vectors.T.tocsr()
        self._neighbor_cache: dict[str, tuple[list[str], set[str]]] = {}

    def sample_candidates(self, answer: str, text: str) -> list[str]:
        """Return `answer` and distractors that don't occur in `text`, shuffled. A small dictionary may give too few."""
        neighbors, synonyms = self._find_neighbors(answer)
        similar = [word for word in neighbors if word not in text]
        candidates = [answer, *self.random.sample(similar, min(len(similar), self.similar_count))]
        candidate_count = 1 + self.similar_count + self.random_count
        for word in self._iter_random_words(2 * candidate_count):
            if len(candidates) == candidate_count:
                break
            if word not in candidates and word not in synonyms and word not in text:
                candidates.append(word)
        self.random.shuffle(candidates)
        return candidates

    def _iter_random_words(self, weighted_count: int) -> Iterator[str]:
        yield from self.random.choices(self.words, cum_weights=self.cumulative_counts, k=weighted_count)
        yield from self.random.sample(self.words, len(self.words))  # in case a few idioms have nearly all the weight

    def _find_neighbors(self, word: str) -> tuple[list[str], set[str]]:
        """Return the similar idioms, and the probable synonyms, which can't be distractors."""
        if word not in self._neighbor_cache:
            cosines = (self.vectors[[self.index[word]]] @ self.transposed_vectors).toarray()[0]
            similar, synonyms = [], set()
            for index in np.argsort(-cosines, kind="stable"):
                neighbor = self.words[index]
                if cosines[index] > SYNONYM_COSINE or len(set(word) & set(neighbor)) >= min(3, len(set(word))):
                    synonyms.add(neighbor)
                else:
                    similar.append(neighbor)
                if len(similar) == max(NEIGHBOR_COUNT, self.similar_count):
                    break
            self._neighbor_cache[word] = similar, synonyms
        return self._neighbor_cache[word]


def _compute_tf_idf(idioms: list[Idiom]) -> csr_array:
    """Return unit rows [idioms, characters], over the characters of each idiom and its explanation."""
    bags = [sorted(set(filter(str.isalpha, idiom.word + idiom.explanation))) for idiom in idioms]
    document_counts = Counter(char for bag in bags for char in bag)
    char_ids = {char: index for index, char in enumerate(document_counts)}
    values: list[float] = []
    for bag in bags:
        weights = [math.log((1 + len(bags)) / document_counts[char]) for char in bag]
        norm = math.hypot(*weights)
        values += [weight / norm for weight in weights]
    columns, row_offsets = [char_ids[char] for bag in bags for char in bag], [0, *accumulate(map(len, bags))]
    return csr_array((values, columns, row_offsets), shape=(len(bags), len(char_ids)))
