import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiankong
from tiankong import MaskedLM, TiankongError
from tiankong.data.sentences import find_sentence_spans
from tiankong.tasks.mlm.corpus import read_corpus
from tiankong.tasks.mlm.sentences import read_sentences
from tiankong.training.splits import read_splits

SENTENCES = [f"第{index:03}条规定我们如何保存您的个人信息。" for index in range(60)]


@pytest.fixture
def corpus_directory(tmp_path):
    directory = tmp_path / "corpus"
    (directory / "b").mkdir(parents=True)
    (directory / "a.txt").write_text("\n".join(SENTENCES[:40]), encoding="utf-8")
    (directory / "b/c.jsonl").write_text(json.dumps({"text": "".join(SENTENCES[30:])}), encoding="utf-8")
    (directory / "empty.txt").touch()
    return directory


@given(text=st.text("好。?!”a \n\u2028", max_size=60), segment_length=st.integers(1, 9))
def test_streamed_sentences_match_those_of_whole_lines(text, segment_length):
    class SegmentedFile:
        rows, suffix, head = None, ".txt", ""
        chunks = tuple(
            f"{line}\n"[start : start + segment_length]
            for line in text.split("\n")
            for start in range(0, len(line) + 1, segment_length)
        )

    expected = [
        (part[start:end], line_number)
        for line_number, line in enumerate(text.split("\n"), 1)
        for part in line.splitlines()
        for start, end in find_sentence_spans(part)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tiankong.tasks.mlm.sentences.TextFile", lambda _: SegmentedFile)
        assert list(read_sentences("corpus.txt")) == expected


def test_directory_gives_distinct_sentences_in_order(tmp_path, corpus_directory):
    corpus = read_corpus([str(corpus_directory)], tmp_path)
    assert [sentence.text for sentence in corpus.sentences] == SENTENCES
    assert corpus.sentences[29].origin == f"{corpus_directory / 'a.txt'}, line 30"
    assert corpus.sentences[30].origin == f"{corpus_directory / 'b/c.jsonl'}, line 1"
    assert corpus.duplicate_count == 10
    assert corpus.default_dev == sorted(corpus.sentences, key=lambda sentence: sentence.checksum)[:12]


def test_corpus_has_no_document_markup(tmp_path):
    path = tmp_path / "wiki_00"
    path.write_text(f'<doc id="1" title="茶？">\n茶\n\n{SENTENCES[0]}\n</doc>', encoding="utf-8")
    assert list(read_sentences(path)) == [("茶", 2), (SENTENCES[0], 4)]


def test_run_identity_follows_directory_content(tmp_path, flags, corpus_directory):
    settings = flags("mlm", validation_file="", max_steps=1, max_train_samples=20, output_dir=tmp_path / "run")
    assert tiankong.train("mlm", **settings | {"train_file": corpus_directory})["train"]["examples"] == 20
    settings["train_file"] = corpus_directory.rename(tmp_path / "moved")
    with pytest.raises(TiankongError, match="finished"):
        tiankong.train("mlm", **settings)
    (tmp_path / "moved/b/d.txt").write_text("新的一句。", encoding="utf-8")
    with pytest.raises(TiankongError, match="other data for train_file"):
        tiankong.train("mlm", **settings)


@pytest.mark.parametrize("name", ["output_dir", "cache_dir"])
def test_output_inside_corpus_is_rejected(corpus_directory, name):
    settings = MaskedLM.Settings.create({"train_file": corpus_directory, name: corpus_directory / "output"})
    with pytest.raises(TiankongError, match=f"--{name} .* must be outside the directory --train_file"):
        read_splits(MaskedLM.task, settings)


def test_raw_text_directory_needs_no_train_file(corpus_directory):
    task, settings_class = tiankong.Fusion.task, tiankong.Fusion.Settings
    assert read_splits(task, settings_class.create({"raw_text_file": corpus_directory})).train == []
    with pytest.raises(TiankongError, match="--train_file or --raw_text_file is required"):
        read_splits(task, settings_class())
    with pytest.raises(TiankongError, match="is not a regular file"):
        read_splits(task, settings_class.create({"train_file": corpus_directory}))
