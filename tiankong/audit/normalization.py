"""The form of a text that the denial rule and the category table match against."""

import unicodedata
from functools import cache

from opencc import OpenCC

TRADITIONAL_TO_SIMPLIFIED = OpenCC("t2s")
EMPHASIS_CHARACTERS = "*_"


@cache
def normalize_character(character: str) -> str:
    """Return the simplified, half-width, lowercase form, or nothing for whitespace, controls and Markdown emphasis."""
    if character in EMPHASIS_CHARACTERS or unicodedata.category(character)[0] in "CZ":
        return ""
    return TRADITIONAL_TO_SIMPLIFIED.convert(unicodedata.normalize("NFKC", character)).lower()


def normalize_text(text: str) -> str:
    return "".join(map(normalize_character, text))
