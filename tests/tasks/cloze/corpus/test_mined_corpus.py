import random
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiankong import TiankongError
from tiankong.data import store_input, store_sort
from tiankong.tasks.cloze.corpus import mined_corpus
from tiankong.tasks.cloze.corpus.mined_corpus import build_held_out_passages, mine_corpus
from tiankong.tasks.cloze.corpus.occurrences import find_occurrences, iter_occurrence_batches
from tiankong.tasks.cloze.corpus.overlap import OverlapDetector
from tiankong.tasks.cloze.data.readers import BLANK, Passage
from tiankong.tasks.cloze.data.vocabulary import Idiom, IdiomVocabulary

WORDS = [chr(0x4E00 + index) * 4 for index in range(100)]
FILLER = [chr(0x5000 + index) for index in range(2000)]


def build_dictionary(words):
    dictionary = IdiomVocabulary()
    dictionary.extend(map(Idiom, words))
    return dictionary


DICTIONARY = build_dictionary(WORDS)


def generate_sentences(words, seed=0):
    generator = random.Random(seed)
    return [
        f"{''.join(generator.choices(FILLER, k=9))}{word}{''.join(generator.choices(FILLER, k=9))}。" for word in words
    ]


def fill_blanks(passages):
    return [passage.text.replace(BLANK, passage.gold[0]) for passage in passages]


@pytest.fixture
def mine_lines(tmp_path):
    def mine_lines(*files, excluded=(), dictionary=DICTIONARY, **options):
        paths = [tmp_path / f"{index}.txt" for index in range(len(files))]
        for path, lines in zip(paths, files, strict=True):
            path.write_text("\n".join(lines), encoding="utf-8")
        defaults = {"context_chars": 24, "max_blanks_per_idiom": 0, "hold_out": False, "cache_directory": tmp_path}
        return mine_corpus(paths, dictionary, excluded, **defaults | options)

    return mine_lines


def test_uncapped_corpus_matches_in_memory_mining(mine_lines, monkeypatch):
    monkeypatch.setattr(store_sort, "MAX_SORT_RECORDS", 64)
    sentences = generate_sentences(WORDS * 5)
    lines = [*random.Random(0).choices(sentences, k=900), WORDS[0], "".join(sentences[:40])]
    excluded, drop_counts = [Passage(text, "", 1, (), ()) for text in sentences[:20]], Counter()
    expected = [
        Passage(before + BLANK + after, "raw text", 0, ((idiom,),), (0,))
        for before, idiom, after in find_occurrences(lines, DICTIONARY, excluded, 24, drop_counts)
    ]
    corpus = mine_lines(lines[:300], lines[300:], excluded=excluded)
    assert list(corpus.train) == expected
    assert corpus.train_counts == corpus.occurrence_counts == Counter(passage.gold[0] for passage in expected)
    assert corpus.drop_counts == drop_counts
    assert drop_counts.keys() == {"dropped_repeated", "dropped_excluded", "dropped_too_short"}
    assert not corpus.held_out


@given(text=st.text("甲乙丙。?”a\n", max_size=120), segment_length=st.integers(1, 30))
def test_segments_give_same_occurrences_as_whole_document(text, segment_length):
    dictionary, results = build_dictionary(["甲乙", "甲乙丙", "丙丙", "乙a"]), []
    segments = [(text[start : start + segment_length], False) for start in range(0, len(text), segment_length)]
    for document in ([(text, True)], [*segments, ("", True)]):
        drop_counts = Counter()
        results.append((list(iter_occurrence_batches(document * 2, dictionary, [], 6, drop_counts)), drop_counts))
    assert results[0] == results[1]


@given(parts=st.lists(st.tuples(*[st.text("甲乙，_𠀀", max_size=size) for size in (30, 2, 30)]), min_size=2))
def test_vectorized_overlap_matches_exact_check(parts):
    detector = OverlapDetector([parts[0][0] + BLANK + parts[0][2], "甲" * 12])
    parts += [("", "乙", parts[0][0]), ("甲" * 5, "甲甲", "，甲" * 5)]
    assert detector.find_overlaps(parts).tolist() == [detector.has_overlap(*part) for part in parts]


def test_cap_keeps_stable_uniform_sample(mine_lines, monkeypatch):
    monkeypatch.setattr(store_sort, "MAX_SORT_RECORDS", 64)
    frequent, rare = generate_sentences([WORDS[0]] * 1000), generate_sentences([WORDS[1]] * 3)
    corpus = mine_lines(frequent, rare, frequent[:5] * 100, max_blanks_per_idiom=100)
    assert corpus.train_counts == {WORDS[0]: 100, WORDS[1]: 3}
    assert corpus.occurrence_counts == {WORDS[0]: 1000, WORDS[1]: 3}
    assert corpus.drop_counts == {"dropped_repeated": 500, "dropped_over_cap": 900}
    sample = fill_blanks(corpus.train)
    assert 35 < len(set(sample) & set(frequent[500:])) < 65
    assert fill_blanks(mine_lines(rare, frequent[::-1], max_blanks_per_idiom=100).train) == sample
    smaller_sample = fill_blanks(mine_lines(frequent[:800], max_blanks_per_idiom=100).train)
    assert set(sample) & set(frequent[:800]) <= set(smaller_sample)


@pytest.mark.parametrize(("blank_count", "expected_count"), [(500, 100), (2000, 200), (15000, 300)])
def test_held_out_size(mine_lines, blank_count, expected_count):
    corpus = mine_lines(generate_sentences(WORDS * (blank_count // 100)), hold_out=True)
    assert (len(corpus.held_out), len(corpus.train)) == (expected_count, blank_count - expected_count)


def test_held_out_blanks_are_sampled_like_training_blanks(mine_lines):
    lines = generate_sentences([WORDS[0]] * 5000 + WORDS[1:51] * 10)
    corpus = mine_lines(lines, hold_out=True, max_blanks_per_idiom=500)
    assert 80 < sum(passage.gold == [WORDS[0]] for passage in corpus.held_out) < 120


def test_training_has_no_near_copy_or_neighbor_of_held_out_blank(mine_lines):
    sentences = generate_sentences(WORDS[:40] * 5)
    near_copies = [f"他说：{text}" for text in sentences]
    pairs = [
        text[3:-7] + WORDS[40 + index % 5] + "好的。" for index, text in enumerate(generate_sentences(WORDS[:40], 1))
    ]
    corpus = mine_lines(sentences + near_copies + pairs, hold_out=True)
    held_out, train = ({text[-12:] for text in fill_blanks(split)} for split in (corpus.held_out, corpus.train))
    assert held_out & {text[-12:] for text in pairs}
    assert not held_out & train
    assert len(corpus.train) + len(corpus.held_out) + corpus.drop_counts["dropped_near_held_out"] == 480


def test_held_out_idiom_keeps_a_training_blank(mine_lines):
    single, duplicated = generate_sentences(WORDS[:40]), generate_sentences(WORDS[40:80], 1)
    near_copies = [f"他说：{text}" for text in duplicated]
    corpus = mine_lines(single + duplicated + near_copies + generate_sentences(WORDS[80:] * 2, 2), hold_out=True)
    assert corpus.train_counts.keys() == set(WORDS)
    assert corpus.held_out
    assert {passage.gold[0] for passage in corpus.held_out} <= set(WORDS[80:])


def test_held_out_passages_have_seven_candidates(mine_lines):
    corpus = mine_lines(generate_sentences(WORDS * 3), hold_out=True)
    passages = build_held_out_passages(corpus, DICTIONARY, seed=1)
    assert fill_blanks(passages) == fill_blanks(corpus.held_out)
    assert {len(set(passage.candidates[0])) for passage in passages} == {7}
    assert passages == build_held_out_passages(corpus, DICTIONARY, 1) != build_held_out_passages(corpus, DICTIONARY, 2)


def test_cache_key_covers_content_and_arguments(tmp_path, mine_lines):
    lines = generate_sentences(WORDS[:10])
    variants = [{}, {"context_chars": 8}, {"max_blanks_per_idiom": 1}, {"hold_out": True}]
    variants += [{"dictionary": build_dictionary(WORDS[1:])}, {"excluded": [Passage(lines[0], "", 1, (), ())]}]
    for options in variants * 2:
        mine_lines(lines, **options)
    mine_lines(lines[1:])
    assert len(list(tmp_path.glob("corpora/blanks-*"))) == len(variants) + 1


def test_text_without_idioms_is_rejected(tmp_path, mine_lines):
    with pytest.raises(TiankongError, match=r"no usable idiom was found in --raw_text_file .*0\.txt"):
        mine_lines(["这里没有成语。"])
    assert not list(tmp_path.glob("corpora/*/"))


def test_huge_line_is_not_loaded(tmp_path):
    path, sentence = tmp_path / "line.txt", generate_sentences(WORDS[:1])[0]
    path.write_text(("远" * 100_000 + sentence) * 40, encoding="utf-8")
    next(store_input.read_segments(path))  # loads the encoding detector
    writer = mined_corpus.CorpusWriter(tmp_path, DICTIONARY)
    tracemalloc.start()
    occurrence_count = writer.mine_files([path], [], 24)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert occurrence_count == 40
    assert peak_bytes < path.stat().st_size / 3
