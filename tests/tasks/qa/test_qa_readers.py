import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import write_records

from tiankong.errors import TiankongError
from tiankong.tasks.qa import readers
from tiankong.tasks.qa.conversion import iter_converted_records
from tiankong.tasks.qa.task import QATask

PASSAGE = "北京的NO.7仓库是新的，货物运往北京市。"
QUESTION = {"context": PASSAGE, "question": "哪里"}


def read_answers(source):
    return [(question.references, question.spans) for question in QATask().read_examples(source, labeled=True)]


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    ("answerable", "unanswerable"),
    [
        (
            {"answers": "{'text': array(['北京', '北京市'], dtype=object), 'answer_start': array([17, 17])}"},
            {"answers": "{'text': array([], dtype=object), 'answer_start': array([], dtype=int32)}"},
        ),
        ({"answers": "{'text': ['北京', '北京市'], 'answer_start': [17, 17]}"}, {"answers": '{"text": []}'}),
        (
            {"answers": "[{'text': '北京', 'answer_start': 17}\n {'text': '北京市', 'answer_start': np.int64(17)}]"},
            {"answers": "[]"},
        ),
        ({"answers": "['北京' '北京市']", "answer_start": "[17 17]"}, {"answers": "", "answer_start": ""}),
        (
            {"answers.text": "['北京' '北京市']", "answers.answer_start": "[17 17]", "Is_Impossible": "FALSE"},
            {"answers.text": "['仓库']", "answers.answer_start": "[7]", "Is_Impossible": "TRUE"},
        ),
    ],
)
def test_answer_cells(tmp_path, answerable, unanswerable):
    path = write_table(tmp_path / "data.csv", [QUESTION | answerable, QUESTION | unanswerable])
    assert read_answers(path) == [(("北京", "北京市"), ((17, 19),)), ((), ())]


def test_parquet_with_nested_answers(tmp_path):
    answers = [{"text": ["北京"], "answer_start": [17]}, {"text": [], "answer_start": []}]
    pq.write_table(pa.Table.from_pylist([QUESTION | {"answers": value} for value in answers]), tmp_path / "a.parquet")
    assert read_answers(tmp_path / "a.parquet") == [(("北京",), ((17, 19),)), ((), ())]


def test_offsets_count_crlf_inside_cells(tmp_path):
    row = {"context": "甲\r\n乙\r\n\r\n好好好", "question": "如何", "answer": "好", "answer_start": 8}
    [question] = QATask().read_examples(write_table(tmp_path / "data.csv", [row]), labeled=True)
    assert (question.text, question.spans) == (row["context"], ((8, 9),))


@pytest.mark.parametrize(
    ("text", "start", "spans"),
    [
        ("NO", -1, ()),
        ("NO", None, ()),
        ("NO", 0, ()),
        ("是", -1, ()),
        ("Yes", "-1", ()),
        ("unknown", -1, ()),
        ("NO", 3, ((3, 5),)),
    ],
)
def test_yes_or_no_is_span_only_at_its_offset(caplog, text, start, spans):
    row = QUESTION | {"is_impossible": "false", "answers": [{"text": text, "answer_start": start}]}
    row["context"] += "unknown"
    assert read_answers([row]) == [((text,), spans)]
    assert ("1 answers are yes, no or unknown" in caplog.text) == (not spans)


@pytest.mark.parametrize(
    "fields",
    [
        {"answers": []},
        {"is_impossible": True},
        {"is_impossible": "true", "answers": [{"text": "", "answer_start": -1}]},
    ],
)
def test_file_may_have_only_unanswerable_questions(fields):
    assert read_answers([QUESTION | fields]) == [((), ())]


@pytest.mark.parametrize("blank", [None, "", float("nan")])
def test_blank_answer_is_unanswerable_unless_all_are_blank(blank):
    assert read_answers([QUESTION | {"answer": blank}, QUESTION | {"answer": "仓库"}])[0] == ((), ())
    with pytest.raises(TiankongError, match="no question has an answer"):
        read_answers([QUESTION | {"answer": blank}])


def test_answerable_question_without_answer_is_skipped(caplog):
    rows = [QUESTION | {"is_impossible": False, "answers": answers} for answers in ([], ["仓库"])]
    assert read_answers(rows) == [(("仓库",), ((7, 9),))]
    assert '1 questions have no answer although "is_impossible" is false' in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"answers": [], "is_impossible": "maybe"}, "must be true or false"),
        ({"answers": {"span": "北京"}}, 'must have the field "text"'),
        *(
            ({"answer": "北京", name: "北" * 101}, "at most 100 characters, got 101")
            for name in ("context", "question", "answer")
        ),
    ],
)
def test_invalid_fields_are_rejected(monkeypatch, fields, message):
    monkeypatch.setattr(readers, "MAX_FIELD_CHARACTERS", 100)
    with pytest.raises(TiankongError, match=message):
        read_answers([QUESTION | fields])


@pytest.mark.parametrize(("file_name", "write_file"), [("data.csv", write_table), ("data.jsonl", write_records)])
def test_named_columns_override_defaults(tmp_path, file_name, write_file):
    row = {"context": "标题", "Body": PASSAGE, "question": "哪里", "answers": "题", "Gold": "仓库"}
    path = write_file(tmp_path / file_name, [row])
    [record] = iter_converted_records(path, text_column="body", label_column="gold")
    assert record == {"id": 0, **QUESTION, "answers": [{"text": "仓库", "answer_start": 7}]}
    with pytest.raises(TiankongError, match="no field 'span', which --label_column names"):
        list(iter_converted_records(path, label_column="span"))


def test_converted_records_read_back_to_same_questions(tmp_path):
    cases = [
        ("北京", 17),
        ("北京", 15),
        ("北京", None),
        ("仓库", None),
        (" 仓库", 7),
        ("上海", 3),
        ("NO", -1),
        ("", None),
    ]
    rows = [QUESTION | {"answer": text, "answer_start": start} for text, start in cases]
    path = write_records(tmp_path / "data.jsonl", rows)
    expected, records = QATask().read_examples(path, labeled=True), list(iter_converted_records(path))
    assert records[0] == {"id": 0, **QUESTION, "answers": [{"text": "北京", "answer_start": 17}]}
    starts = [[answer["answer_start"] for answer in record["answers"]] for record in records]
    assert starts == [[17], [17], [-1], [7], [7], [-1], [-1], []]
    assert QATask().read_examples(write_records(path, records), labeled=True) == expected
