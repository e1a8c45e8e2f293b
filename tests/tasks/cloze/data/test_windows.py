"""Text to tokens, and passages to windows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiankong.data.tokenization import TextTokenizer
from tiankong.modeling.backbone import load_tokenizer
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.data.windows import WindowSplitter


@pytest.fixture(scope="module")
def tokenizer(backbone):
    return TextTokenizer(load_tokenizer(str(backbone)))


def test_unknown_characters_are_normalized(tokenizer):
    typed, plain = tokenizer.encode(["“AI”…—Ｂ２‘好’", "\"ai\"⋯-b2'好'"])
    assert typed == plain
    assert tokenizer.unk not in typed


def test_literal_special_tokens_are_not_parsed(tokenizer):
    assert not {tokenizer.mask, tokenizer.sep, tokenizer.cls} & set(
        tokenizer.encode(["好[MASK][SEP][CLS]😀\ud83d\u200b"])[0]
    )


@given(
    chunks=st.lists(st.text("我们的一天是好人", max_size=40), min_size=2, max_size=6),
    max_length=st.integers(8, 80),
    context_chars=st.integers(0, 12),
    width=st.sampled_from([1, 4]),
)
def test_each_blank_is_scored_once_with_its_context(tokenizer, chunks, max_length, context_chars, width):
    tokens = tokenizer.encode(chunks)
    all_ids, starts = list(tokens[0]), []
    for following in tokens[1:]:
        starts.append(len(all_ids))
        all_ids += [tokenizer.mask] * width + following

    passage = Passage("#idiom#".join(chunks), "", 1, (), ())
    windows = WindowSplitter(tokenizer, max_length, context_chars, width).split_passages([passage], [10])
    assert [blank_index for window in windows for blank_index in window.mask_starts] == list(
        range(10, 10 + len(starts))
    )
    if not context_chars and len(all_ids) + 2 <= max_length:
        assert len(windows) == 1
    for window in windows:
        first, *body, last = window.ids.tolist()
        assert (first, last) == (tokenizer.cls, tokenizer.sep)
        assert len(window.ids) <= max_length
        assert context_chars or len(window.ids) == min(max_length, len(all_ids) + 2)
        for blank_index, position in window.mask_starts.items():
            start, left = starts[blank_index - 10], position - 1
            assert body == all_ids[start - left : start - left + len(body)]
            min_context = min((max_length - 2 - width) // 2, context_chars or max_length)
            assert left >= min(start, min_context)
            assert len(body) - left - width >= min(len(all_ids) - start - width, min_context)


def test_context_chars_drops_distant_text(tokenizer):
    [windows] = WindowSplitter(tokenizer, 512, 2, 1).split_texts([["我们的#idiom#一天是好人#idiom#天#idiom#的一天"]])
    assert [len(window.ids) - 2 for window in windows] == [2 + 1 + 2, 2 + 1 + 1 + 1 + 2]
