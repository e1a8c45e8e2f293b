from hypothesis import given
from hypothesis import strategies as st
from support.data import AWKWARD_TEXT

from tiankong.data.ngrams import compute_ngram_keys, encode_code_points


@given(text=AWKWARD_TEXT, length=st.integers(1, 3))
def test_keys_decode_to_ngrams(text, length):
    keys = compute_ngram_keys(encode_code_points(text), length).tolist()
    decoded = ["".join(chr(key >> 21 * digit & (1 << 21) - 1) for digit in reversed(range(length))) for key in keys]
    assert decoded == [text[start : start + length] for start in range(len(text) - length + 1)]
