"""Tokenize text, keeping character offsets."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

type PretrainedTokenizer = Any  # transformers' tokenizers are untyped

PUNCTUATION_VARIANTS = dict(zip("“”„‘’…—―–", '"""\'\'⋯---', strict=True))
SENTINEL = "§"  # a prefix that takes the word-start marker, and that vocabularies don't merge with Chinese text


@dataclass
class Tokens:
    """A text's token ids, with their character offsets in the original text."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray  # exclusive

    def __len__(self) -> int:
        return len(self.ids)

    def get_covering_range(self, start: int, end: int) -> range:
        """Return the indices of the tokens that overlap the characters `start:end`."""
        return range(self.ends.searchsorted(start, "right"), self.starts.searchsorted(end))


class TextTokenizer:
    """The backbone's tokenizer with two changes: a literal `[MASK]` stays text, and normalization avoids `[UNK]`."""

    def __init__(self, tokenizer: PretrainedTokenizer, normalize: Callable[[str], str] = str) -> None:
        """Wrap `tokenizer`. `normalize` maps one character of the text to the one that the encoder should see."""
        self.cls: int = tokenizer.cls_token_id
        self.sep: int = tokenizer.sep_token_id
        self.mask: int = tokenizer.mask_token_id
        self.unk: int = tokenizer.unk_token_id
        self._backend = _copy_backend(tokenizer.backend_tokenizer)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        # The tokens between the two texts of a pair.
        self.pair_separator = [self.sep] * max(1, self._backend.num_special_tokens_to_add(True) - 2)
        self._character_map = _CharacterMap(self._backend, self.unk, normalize)
        self._marks_word_start = self._encode_after_sentinel(["的"]) != self.encode(["的"])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without special tokens."""
        normalized = [text.translate(self._character_map) for text in texts]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(normalized, add_special_tokens=False)]

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode texts that start in mid-sentence, without the word-start marker `▁` that SentencePiece prepends."""
        return self._encode_after_sentinel(texts) if self._marks_word_start else self.encode(texts)

    def _encode_after_sentinel(self, texts: Sequence[str]) -> list[list[int]]:
        tokenized = self.tokenize([SENTINEL + text for text in texts])
        return [tokens.ids[tokens.ends > len(SENTINEL)].tolist() for tokens in tokenized]

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        """Return the token ids and offsets of each text. Duplicate texts are tokenized once."""
        distinct_texts, tokens_by_text = list(dict.fromkeys(texts)), {}
        normalized = [text.translate(self._character_map) for text in distinct_texts]
        for text, encoding in zip(
            distinct_texts, self._backend.encode_batch(normalized, add_special_tokens=False), strict=True
        ):
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
            tokens_by_text[text] = Tokens(np.array(encoding.ids, dtype=np.int64), *offsets.T.copy())
        return [tokens_by_text[text] for text in texts]


def _copy_backend(backend: Tokenizer) -> Tokenizer:
    """Copy all but the pre-tokenizer, which is shared: RoFormer's is Python code, and can't be serialized."""
    pre_tokenizer, backend.pre_tokenizer = backend.pre_tokenizer, None
    copy = Tokenizer.from_str(backend.to_str())
    copy.pre_tokenizer = backend.pre_tokenizer = pre_tokenizer
    return copy


class _CharacterMap(dict[int, str]):
    """A table for `str.translate` that replaces out-of-vocabulary characters with in-vocabulary variants.

    It maps one character to one character, which preserves offsets.
    """

    def __init__(self, backend: Tokenizer, unk_id: int, normalize: Callable[[str], str]) -> None:
        self.backend, self.unk_id, self.normalize = backend, unk_id, normalize

    def __missing__(self, code_point: int) -> str:
        char = (
            "\ufffd" if unicodedata.category(chr(code_point)) == "Cs" else chr(code_point)
        )  # a surrogate can't be encoded
        nfkc = unicodedata.normalize("NFKC", char)
        variants = [self.normalize(char), char, PUNCTUATION_VARIANTS.get(char, ""), nfkc, nfkc.lower(), char.lower()]
        self[code_point] = next(
            (variant for variant in variants if len(variant) == 1 and self._is_in_vocabulary(variant)), char
        )
        return self[code_point]

    def _is_in_vocabulary(self, char: str) -> bool:
        return self.unk_id not in self.backend.encode(char, add_special_tokens=False).ids
