"""Word segmentation with jieba, and whole-word masking."""

import re
import warnings
from functools import cached_property
from typing import Any

import numpy as np

from tiankong.data.tokenization import Tokens
from tiankong.io.text_file import TextFile

type UserWords = dict[str, int | None]  # each word's frequency, if the dictionary has one

# jieba's format: a word, its frequency and its part of speech
DICTIONARY_ENTRY = re.compile(r"(.+?)(?:\s+(\d{1,12}))?(?:\s+[a-z]+)?")


def read_user_words(path: str) -> UserWords:
    entries = (DICTIONARY_ENTRY.fullmatch(line.strip()) for line in TextFile(path).iter_lines())
    return {entry[1]: int(entry[2]) if entry[2] else None for entry in entries if entry}


class WordSegmenter:
    def __init__(self, user_words: UserWords) -> None:
        self.user_words = user_words

    @cached_property
    def _jieba(self) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import jieba

        tokenizer = jieba.Tokenizer()
        # `initialize` would unmarshal a cache from the temporary directory, which is world-writable.
        tokenizer.FREQ, tokenizer.total = tokenizer.gen_pfdict(tokenizer.get_dict_file())
        tokenizer.initialized = True
        for word, frequency in self.user_words.items():
            tokenizer.add_word(word, frequency)
        return tokenizer

    def compute_word_indices(self, text: str, tokens: Tokens) -> np.ndarray:
        """Return the index of each token's word. Words that share a token are merged."""
        word_ends = np.cumsum([len(word) for word in self._jieba.cut(text)])
        first_words, last_words = word_ends.searchsorted(tokens.starts, "right"), word_ends.searchsorted(tokens.ends)
        return np.cumsum(np.append(0, first_words[1:] > last_words[:-1]))[: len(tokens)]


def mask_words(
    ids: np.ndarray,
    word_indices: np.ndarray,
    probability: float,
    mask_id: int,
    replacement_ids: np.ndarray,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the corrupted `ids`, and whether each token is a target. Each word is selected with `probability`.

    Of the selected words, 80% become `mask_id`, 10% random `replacement_ids` and 10% stay (Devlin et al. 2019).
    """
    draws = generator.random(word_indices[-1] + 1)[word_indices] / probability
    replaced = np.where(draws < 0.9, generator.choice(replacement_ids, len(ids)), ids)
    return np.where(draws < 0.8, mask_id, replaced), draws < 1
