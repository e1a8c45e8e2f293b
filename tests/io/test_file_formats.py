"""Every reader on encodings, spreadsheet dialects, malformed files and oversized records."""

import csv
import gzip
import io
import itertools
import json
import sys
from dataclasses import asdict

import pytest
from fuzz import fuzz_readers
from hypothesis import given
from hypothesis import strategies as st
from support.data import ALL_TASKS, get_sample_file
from support.processes import start_process, wait_for_process

import tiankong
from tiankong import TiankongError
from tiankong.cli.main import main
from tiankong.io import records, text_file
from tiankong.tasks.classification.readers import stream_labeled
from tiankong.tasks.cloze.data.readers import stream_passages
from tiankong.tasks.mlm.task import MaskedLMTask
from tiankong.tasks.qa.readers import stream_questions
from tiankong.tasks.tagging.readers import stream_tagged

TEXT = "我們會收集您的姓名，並且在您同意之後才與第三方分享這些個人資料。"
TAGS = [0] * 7 + [1, 2] + [0] * (len(TEXT) - 9)
READERS = {
    "baseline": stream_passages,
    "qa": stream_questions,
    "tag": stream_tagged,
    "classify": stream_labeled,
    "mlm": MaskedLMTask().stream_examples,
}
TABLES = {
    "qa": [["context", "query", "label"], *[[TEXT + ', "好";', "收集什麼資料？", "['姓名']"]] * 3],
    "tag": [["x", "labels"], *[[TEXT, str(TAGS)]] * 3],
    "classify": [["x", "sdk", "aging"], [TEXT + '"好"', "1", "0"], [TEXT, "0", "1"], [TEXT, "0", "0"]],
}


def format_table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def format_json_lines(row):
    return (json.dumps(row, ensure_ascii=False) + "\n") * 3


REFERENCE_FILES = {(task, "csv"): format_table(rows) for task, rows in TABLES.items()} | {
    ("baseline", "jsonl"): format_json_lines({"content": TEXT + "#idiom#", "candidates": ["一心一意"], "answer": 0}),
    ("qa", "jsonl"): format_json_lines({"context": TEXT, "question": "什麼", "answer": "姓名"}),
    ("tag", "jsonl"): format_json_lines({"text": TEXT, "label": {"資料": {"姓名": [[7, 8]]}}}),
    ("tag", "conll"): ("".join(f"{char} {'OBE'[tag]}\n" for char, tag in zip(TEXT, TAGS, strict=True)) + "\n") * 3,
    ("classify", "tsv"): f"{TEXT}\t[0, 1]\n" * 3,
    ("mlm", "txt"): f"{TEXT}\n" * 3,
}
ENCODERS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "GB18030": lambda text: text.encode("gb18030"),
    "Big5": lambda text: text.encode("big5"),
    "gzip": lambda text: gzip.compress(text.encode()),
}
TABLE_DIALECTS = {
    "tabs": lambda rows: format_table(rows, "\t"),
    "semicolons": lambda rows: format_table(rows, ";"),
    "header case": lambda rows: format_table([[f" {name.upper()}" for name in rows[0]], *rows[1:]]),
    "extra columns": lambda rows: format_table(
        [["", *rows[0], "备注", ""], *([n, *r, "见上", ""] for n, r in enumerate(rows[1:]))]
    ),
    "spaces after commas": lambda rows: "\n".join(
        ", ".join(format_table([[cell]]).strip() for cell in row) for row in rows
    ),
    "empty rows": lambda rows: format_table([rows[0], [""] * len(rows[0]), [], *rows[1:], [" "]]),
    "title": lambda rows: format_table([["标注结果", ""], [], *rows]),
}


def write_and_read(task, path, content):
    path.write_bytes(content)
    examples = list(READERS[task](path, labeled=True))
    assert len(examples) == 3
    return repr([asdict(example) | {"line": 0} for example in examples]).lower()


@pytest.mark.parametrize("variant", ENCODERS)
@pytest.mark.parametrize(("task", "suffix"), REFERENCE_FILES)
def test_encoding_variants_match_reference_file(tmp_path, task, suffix, variant):
    path, text = tmp_path / f"我的 数据.{suffix}", REFERENCE_FILES[task, suffix]
    assert write_and_read(task, path, ENCODERS[variant](text)) == write_and_read(task, path, text.encode())


@pytest.mark.parametrize("variant", TABLE_DIALECTS)
@pytest.mark.parametrize("task", TABLES)
def test_table_dialects_match_reference_table(tmp_path, task, variant):
    path, rows = tmp_path / "data.csv", TABLES[task]
    assert write_and_read(task, path, TABLE_DIALECTS[variant](rows).encode()) == write_and_read(
        task, path, format_table(rows).encode()
    )


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text('甲😀"\\\n]', max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)


@given(values=st.lists(VALUES, max_size=5), block_size=st.integers(1, 20), indent=st.sampled_from([None, 1]))
def test_streamed_array_matches_json_loads(tmp_path_factory, values, block_size, indent):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(text := json.dumps(values, indent=indent))
    file = text_file.TextFile(path)
    file.chunks = (text[offset : offset + block_size] for offset in range(0, len(text), block_size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK_SIZE", block_size)
        assert [value for _, value in records.iter_json_records(file)] == values


def test_mutated_files_raise_only_tiankong_error(tmp_path):
    counts = fuzz_readers(tmp_path, 0, lambda iteration: iteration < 1500)
    assert counts["accepted"] > 100 < counts["rejected"]
    assert not counts["crashed"]


@pytest.mark.parametrize("template", ["{}\n%s", "[{}, %s]"])
def test_nesting_is_limited(tmp_path, template):
    (tmp_path / "deep").write_text(template % ("[" * 100 + "]" * 100))
    assert len(list(records.read_json_records(tmp_path / "deep"))) == 2
    (tmp_path / "deep").write_text(template % ("[" * 101 + "]" * 101))
    with pytest.raises(TiankongError, match="the limit is 100 levels"):
        list(records.read_json_records(tmp_path / "deep"))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize("start", ['{"text": "', '{"text": ""}\n{"text": "', "x,labels\n", ""])
def test_oversized_record_is_rejected_under_memory_limit(tmp_path, start):
    (tmp_path / "huge.gz").write_bytes(gzip.compress(start.encode()) + gzip.compress(b"a" * 2**22) * 1000)
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30));"
        "from tiankong.tasks.tagging.readers import stream_tagged; list(stream_tagged(sys.argv[1], labeled=False))"
    )
    assert (
        "at most 50,000,000 characters"
        in wait_for_process(start_process(sys.executable, "-c", code, tmp_path / "huge.gz")).stderr
    )


@pytest.mark.parametrize("name", ALL_TASKS)
def test_streamed_predictions_are_independent_of_buffer_size(runs, monkeypatch, name):
    rows = list(map(json.loads, get_sample_file(name, "dev").read_bytes().splitlines()))[:8]
    model = tiankong.load(runs / name, precision="fp32")
    expected, consumed_count = model.predict(rows), itertools.count()
    monkeypatch.setattr("tiankong.core.inference.MAX_BUFFERED_CHARACTERS", 60)
    infinite_rows = (row for row, _ in zip(itertools.cycle(rows), consumed_count))
    streamed = list(itertools.islice(model.iter_predict(infinite_rows), 8))
    assert next(consumed_count) < 16
    key = {"qa": "answer", "tag": "spans", "classify": "labels", "mlm": "text"}.get(name, "answers")
    assert [row[key] for row in streamed] == [row[key] for row in expected]


def test_predict_validates_last_line_before_printing(tmp_path, runs, capsys, monkeypatch):
    monkeypatch.setattr("tiankong.core.inference.MAX_BUFFERED_CHARACTERS", 60)
    (tmp_path / "in.jsonl").write_bytes(get_sample_file("tag", "dev").read_bytes() + b"{}")
    with pytest.raises(SystemExit):
        main(["predict", str(runs / "tag"), str(tmp_path / "in.jsonl")])
    captured = capsys.readouterr()
    assert (captured.out, "line 35" in captured.err) == ("", True)
