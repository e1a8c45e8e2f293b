import threading
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiankong import TiankongError
from tiankong.data import store, store_sort
from tiankong.data.examples import Example
from tiankong.data.store import RECORD, RecordFile, TextStore, open_store_files
from tiankong.data.store_cache import get_or_build_store
from tiankong.data.store_views import ChainedSequence, count_texts

TEXTS = [f"{index % 20}号\ud800𠀀" + "字" * (index % 20) for index in range(30)]
EXAMPLES = [Example(text, "", line) for line, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def text_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "texts"
    strings, records = open_store_files(path, "w+b")
    records.append(strings.append(TEXTS, 0, range(len(TEXTS))))
    return TextStore(path, lambda text, _, line: Example(text, "", line))


def assert_same_sequence(actual, expected):
    assert list(actual) == actual[:] == [actual[index] for index in range(-len(actual), 0)] == expected
    assert actual[1::7] == expected[1::7]
    assert count_texts(actual, {*TEXTS[5:12], "别的"}) == count_texts(expected, set(TEXTS[5:12]))
    with pytest.raises(IndexError):
        actual[len(expected)]


@given(first=st.sets(st.sampled_from(TEXTS)), second=st.sets(st.sampled_from(TEXTS)), max_length=st.integers(0, 35))
def test_views_match_lists(text_store, first, second, max_length):
    expected = [example for example in EXAMPLES if example.text not in first][:max_length]
    expected = [example for example in expected if example.text not in second]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "TEXT_BATCH_SIZE", 4)
        patch.setattr(store, "RECORD_BATCH_SIZE", 7)
        view = text_store.exclude_texts(first).truncate(max_length).exclude_texts(second)
        assert_same_sequence(view, expected)
        assert view.count_characters() == sum(len(example.text) for example in expected)
        assert_same_sequence(ChainedSequence(view, [], EXAMPLES[:9]), expected + EXAMPLES[:9])


@given(keys=st.lists(st.integers(0, 5) | st.integers(0, 2**64 - 1), max_size=40))
def test_external_sort_finds_first_and_last_of_each_key(tmp_path_factory, keys):
    directory, records = tmp_path_factory.getbasetemp(), np.zeros(len(keys), RECORD)
    records["hash"], records["line"] = np.array(keys, np.uint64), range(len(keys))
    file = RecordFile.create_temporary(directory)
    file.append(records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_sort, "MAX_SORT_RECORDS", 3)
        first, last = map(
            np.concatenate, zip(*store_sort.iter_distinct(file, itemgetter("hash"), directory), strict=True)
        )
    assert first["line"].tolist() == [keys.index(key) for key in sorted(set(keys))]
    assert last["line"].tolist() == [len(keys) - 1 - keys[::-1].index(key) for key in sorted(set(keys))]


def write_content(directory):
    (directory / "content").write_text("abc")
    return {"size": 3}


def test_concurrent_callers_build_once(tmp_path, monkeypatch):
    builds, is_waiting = [], threading.Event()
    monkeypatch.setattr("tiankong.data.store_cache.logger.info", lambda line: "waiting" in line and is_waiting.set())

    def build_store(directory):
        builds.append(directory)
        assert is_waiting.wait(60)
        return write_content(directory)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: get_or_build_store(tmp_path, "test", [], build_store), range(2))
    assert first == second
    assert len(builds) == 1


def test_incomplete_store_is_rebuilt(tmp_path):
    directory, _ = get_or_build_store(tmp_path, "test", [], write_content)
    (directory / "content").write_text("a")
    assert get_or_build_store(tmp_path, "test", [], write_content) == (directory, {"size": 3})
    assert (directory / "content").read_text() == "abc"
    directory.rename(directory.with_name(f".{directory.name}.partial"))  # as after a kill
    assert get_or_build_store(tmp_path, "test", [], lambda _: {"size": 0}) == (directory, {"size": 0})
    assert list(directory.parent.glob("*/")) == [directory]


def test_unwritable_cache_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TiankongError, match="set --cache_dir"):
        get_or_build_store(tmp_path / "file", "test", [], write_content)
