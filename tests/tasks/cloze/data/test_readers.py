import csv
import gzip
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support.data import read_records, write_records

from tiankong import TiankongError
from tiankong.tasks.cloze.data.readers import has_labels
from tiankong.tasks.cloze.task import ClozeTask

ROWS = read_records("dev")[:6]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
VALID_RECORD = {"content": "他#idiom#。", "candidates": [["一心一意", "三心二意"]], "groundTruth": ["三心二意"]}


def read_fields(source):
    return [
        (passage.text, passage.candidates, passage.answers)
        for passage in ClozeTask().read_examples(source, labeled=True)
    ]


FILE_FORMATS = {
    "plain": LINES.encode(),
    "gzip": gzip.compress(LINES.encode()),
    "byte-order mark": LINES.encode("utf-8-sig"),
    "CRLF and blank lines": ("\n" + LINES).replace("\n", "\r\n \r\n").encode(),
    "no final newline": LINES.rstrip().encode(),
    "UTF-16": LINES.encode("utf-16"),
    "GB18030": LINES.encode("gb18030"),
    "escaped": "\n".join(map(json.dumps, ROWS)).encode(),
    "array": json.dumps(ROWS, ensure_ascii=False).encode(),
    "indented array, gzip": gzip.compress(json.dumps(ROWS, ensure_ascii=False, indent=2).encode()),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_file_formats_give_same_passages(tmp_path, file_format):
    path = tmp_path / "数据 1.txt"
    path.write_bytes(FILE_FORMATS[file_format])
    assert read_fields(path) == read_fields(ROWS)


def test_fewclue_format_matches_chid_format():
    row = {"id": 7, "content": "他#idiom#。", "candidates": ["一心一意", "三心二意"], "answer": 1}
    assert read_fields([row]) == read_fields([VALID_RECORD]) == [("他#idiom#。", (("一心一意", "三心二意"),), (1,))]


def test_repeated_candidate_resolves_to_first_index():
    assert read_fields([{"content": "#idiom#", "candidates": ["甲", "乙", "甲"], "answer": 2}])[0][2] == (0,)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"groundTruth": ["画蛇添足"]}, "the answer '画蛇添足' is not among"),
        ({"groundTruth": None, "answer": 2}, "the answer 2 is not among"),
        ({"groundTruth": None, "answer": -1}, "the answer -1 is not among"),
        ({"groundTruth": None}, "no answer"),
        ({"groundTruth": []}, r"1 blank\(s\) but 0 answer"),
        ({"content": "#idiom##idiom#"}, r"2 #idiom# blank\(s\) but 1 candidate list"),
        ({"content": ""}, r"0 #idiom# blank\(s\) but 1 candidate list"),
        ({"content": None}, '"content" is missing'),
        ({"candidates": [[]]}, "each blank needs a list"),
        ({"candidates": [["一心一意", " "]]}, "the candidate ' ' is empty"),
    ],
)
@pytest.mark.parametrize("file_format", ["lines", "array"])
def test_invalid_record_error_has_file_line_and_cause(tmp_path, overrides, cause, file_format):
    path = write_records(tmp_path / "bad.json", [VALID_RECORD, VALID_RECORD, VALID_RECORD | overrides])
    if file_format == "array":
        path.write_bytes(b"[" + b",\n".join(path.read_bytes().splitlines()) + b"]")
    with pytest.raises(TiankongError, match=f"bad.json, line 3: {cause}"):
        read_fields(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"\n \n", "the file is empty"),
        (b"[]", "there are no blanks"),
        (LINES.encode() + b'\n{"content": "', "line 8: broken JSON"),
        (b"\n[\n" + json.dumps(VALID_RECORD).encode() + b",\n{oops}]", "line 4: broken JSON"),
        (b"[\n" + json.dumps(VALID_RECORD).encode(), "line 2: broken JSON"),
        (b"[" * 100_000, "line 1: the JSON is nested too deeply"),
        (gzip.compress(LINES.encode())[:-30], "Compressed file ended"),
        (LINES.encode() * 100 + b'{"content": "\xff"}', "line 601: .*not utf-8"),
    ],
    ids=range(9),
)
def test_invalid_file_error_has_file_name(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(TiankongError, match=f"bad.json.*{message}"):
        read_fields(tmp_path / "bad.json")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(["", "甲", "#idiom#"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=5,
)


@given(key=st.sampled_from([*VALID_RECORD, "answer"]), value=JSON)
def test_arbitrary_field_value_parses_or_raises_tiankong_error(key, value):
    try:
        [(text, candidates, answers)] = read_fields([VALID_RECORD | {key: value}])
    except TiankongError as error:
        assert "\n" not in str(error)
    else:
        assert text.count("#idiom#") == len(candidates) == len(answers)


COMPETITION_RECORD = {"content": ["他#idiom000007#。", "她#idiom000002#。"], "candidates": ["甲", "乙", "丙"]}


def write_table(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        write_records(path, rows)
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        VALID_RECORD,
        {"text": json.dumps(VALID_RECORD)},
        {"content": "他#idiom#。", "candidates": ["一心一意", "三心二意"], "answer": 1},
        {"content": "他#idiom#。", "candidates": ["一心一意", "三心二意"], "answer": 1.0},
    ],
)
def test_hub_rows_and_tables_match_chid_format(tmp_path, row, suffix):
    path = write_table(tmp_path / f"test.{suffix}", [row])
    assert read_fields(path) == read_fields([VALID_RECORD])
    assert has_labels(path)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "answers",
    [
        {"text": ["丙", "甲"], "candidate_id": [2, 0]},
        [{"text": "丙", "candidate_id": 2}, {"text": "甲", "candidate_id": 0}],
    ],
)
def test_inline_competition_answers_need_no_answer_file(tmp_path, answers, suffix):
    path = write_table(tmp_path / f"dev.{suffix}", [COMPETITION_RECORD | {"answers": answers}])
    [passage] = ClozeTask().read_examples(path, labeled=True)
    assert (passage.gold, passage.tags) == (["丙", "甲"], ("#idiom000007#", "#idiom000002#"))


def test_empty_inline_answers_are_unlabeled(tmp_path):
    row = COMPETITION_RECORD | {"answers": {"text": [], "candidate_id": []}}
    assert not has_labels(write_records(tmp_path / "test.jsonl", [row]))


def test_inconsistent_inline_answers_are_rejected():
    with pytest.raises(TiankongError, match=r"selects \['乙', '甲'\]"):
        read_fields([COMPETITION_RECORD | {"answers": {"text": ["丙", "甲"], "candidate_id": [1, 0]}}])
