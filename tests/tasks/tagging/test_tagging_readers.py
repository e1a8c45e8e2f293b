import json

import pytest

from tiankong.errors import TiankongError
from tiankong.tasks.common import text_records
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.tagging.conversion import iter_converted_records
from tiankong.tasks.tagging.readers import stream_tagged
from tiankong.tasks.tagging.task import TaggingTask

TEXT, TAGS = "去哈尔滨看雪", ["O", "B-LOC", "I-LOC", "I-LOC", "O", "O"]
SPAN = {"start": 1, "end": 4, "type": "LOC", "text": "哈尔滨"}
STUDIO_SPAN = {"start": 1, "end": 4, "text": "哈尔滨", "labels": ["LOC"]}
NUMBERS = [0, 1, 2, 2, 0, 0]


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data.txt"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode(errors="surrogatepass"))
        return str(tmp_path / name)

    return write_content


def format_conll(template):
    rows = enumerate(zip(TEXT, "001201", TAGS, strict=True), 1)
    return "".join(template.format(n=n, char=char, position=position, tag=tag) for n, (char, position, tag) in rows)


FORMATS = {
    "Weibo": format_conll("{char}{position}\t{tag}\n"),
    "numbered": "# sent_id = 1\n" + format_conll("{n} {char} n {tag}\n"),
    "numbered with a gap": "# newdoc id = 1\n" + format_conll("{n} {char} {tag}\n").replace("6", "8"),
    "numbered Weibo": format_conll("{n}\t{char}{position}\t{tag}\n"),
    "untagged in and after a span": "去 O\n哈 B-LOC\n尔\n滨 I-LOC\n看\t\n雪 O\n",
    "word boundaries": format_conll("{char} S {tag}\n"),
    "chunks": format_conll("{char} I-NP {tag}\n").replace("雪 I-NP", "雪 O"),
    "an empty field before the spans": {"text": TEXT, "label": [], "entities": [SPAN]},
    "an empty column before the spans": f"text\tlabel\tentities\n{TEXT}\t\t{json.dumps([SPAN])}\n",
    "doccano": {"text": TEXT, "label": [[1, 4, "LOC"]]},
    "old doccano": {"data": TEXT, "labels": [[1, 4, "LOC"]]},
    "doccano relations": {"text": TEXT, "entities": [{"label": "LOC", "start_offset": 1, "end_offset": 4}]},
    "CMeEE": [{"text": TEXT, "entities": [{"start_idx": 1, "end_idx": 3, "type": "LOC", "entity": "哈尔滨"}]}],
    "CMeEE without strings": {"text": TEXT, "entities": [{"start_idx": 1, "end_idx": 3, "type": "LOC"}]},
    "CMeEE 2": {"text": TEXT, "entities": [{"start_idx": 1, "end_idx": 4, "type": "LOC", "entity": "哈尔滨"}]},
    "other span fields": {
        "text": TEXT,
        "entities": [{"start_idx": 1, "end_idx": 4, "entity_label": "LOC", "entity_text": "哈尔滨"}],
    },
    "JSON-MIN": [{"text": TEXT, "label": [STUDIO_SPAN]}],
    "JSON-MIN with another name": [{"text": TEXT, "annotation_id": 3, "places": [STUDIO_SPAN]}],
    "Label Studio": [
        {"data": {"text": "未标注"}, "annotations": []},
        {"data": {"text": TEXT}, "annotations": [{"result": [{"type": "labels", "value": STUDIO_SPAN}]}]},
    ],
    "Label Studio CSV": "annotation_id\tlabel\ttext\n" + f"3\t{json.dumps([STUDIO_SPAN])}\t{TEXT}\n\t\t未标注\n",
    "datasets": {"id": "0", "tokens": list(TEXT), "ner_tags": TAGS},
    "words": {"words": ["去", "哈尔滨", "看雪"], "tags": ["O", "B-LOC", "O"]},
    "datasets CSV": "id,tokens,ner_tags\n0,['去' '哈尔滨' '看雪'],['O' 'B-LOC' 'O']\n",
    "PaddleNLP": "text_a\tlabel\n" + "\x02".join(TEXT) + "\t" + "\x02".join(TAGS),
    "a sentence per line": " ".join(TEXT) + "\t" + " ".join(TAGS),
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_formats_convert_to_same_record_and_round_trip(write_file, format_name):
    path = write_file(FORMATS[format_name])
    records = list(iter_converted_records(path))
    assert records == [{"text": TEXT, "spans": [SPAN]}]
    assert list(iter_converted_records(write_file(records, "converted.json"))) == records
    if format_name not in ("PaddleNLP", "a sentence per line"):  # only the tags show that these texts are tokenized
        assert TEXT in [example.text for example in stream_tagged(path, labeled=False)]


@pytest.mark.parametrize(
    ("content", "text", "spans"),
    [
        ("\ud83d O\n\ude00 O\n大 B-a\n理 I-a\n", "😀大理", [(1, 3, "a")]),
        ("\ud83d0 O\n\ude001 O\n10 B-a\n01 I-a\n", "😀10", [(1, 3, "a")]),
        ("1 CD B-a\n0 CD I-a\n", "10", [(0, 2, "a")]),
        ("好0 O\n\u30000 O\n大0 B-a\n理1 I-a\n", "好 大理", [(2, 4, "a")]),
        ("K20\t\n产自\tO\n大理\tB-a\n", "K20产自大理", [(5, 7, "a")]),
        ("10 B-a\n20 O\n", "10 20", [(0, 2, "a")]),
        ("甲 n B-a\n\u3000 w O\n乙 n O\n", "甲 乙", [(0, 1, "a")]),
        (
            {"text": "😀大理", "label": [{"start": 2, "end": 4, "text": "大理", "labels": ["a"]}]},
            "😀大理",
            [(1, 3, "a")],
        ),
        ({"text": "好", "annotation_id": 1}, "好", []),
        ({"text": "好", "spans": [], "label": ["news"]}, "好", []),
        ({"text": "['a']", "spans": []}, "['a']", []),
        ({"text": "甲乙丙", "labels": [0, 3, 2]}, "甲乙丙", [(1, 3, "span")]),
    ],
)
def test_edge_cases_keep_text_and_offsets(write_file, content, text, spans):
    [example] = stream_tagged(write_file(content), labeled=True)
    assert (example.text, list(example.labels)) == (text, spans)


@pytest.mark.parametrize(
    "content",
    [
        {"text": TEXT, "labels": NUMBERS},
        {"tokens": list(TEXT), "ner_tags": NUMBERS},
        "".join(f"{char} {number}\n" for char, number in zip(TEXT, NUMBERS, strict=True)),
    ],
)
def test_integer_bio_tags_require_label_file(write_file, content):
    path = write_file(content)
    with pytest.raises(TiankongError, match="--label_file"):
        list(iter_converted_records(path))
    [record] = iter_converted_records(path, label_file=write_file("O\nB-LOC\nI-LOC\n", "names"))
    assert record["spans"] == [SPAN]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"text": "甲乙丙丁", "labels": [1, 2, 2, 3]}, "--label_file"),
        ({"text": "甲乙丙丁", "labels": [0, 1, 1, 0]}, "--label_file"),
        ({"text": "甲乙丙丁", "labels": [0, 2, 1, 0]}, "--label_file"),
        ({"text": "甲", "gold": []}, "--label_column"),
        ("甲 O\n乙\n丙\n", "2 of 3 tokens have no tag"),
        ("甲 O\n乙B-a\n丙 O\n丁 X\n戊 O\n", "line 2: expected a token and a tag.*2 records are invalid"),
    ],
)
def test_ambiguous_or_invalid_file_raises(write_file, content, message):
    with pytest.raises(TiankongError, match=message):
        list(iter_converted_records(write_file(content)))


@pytest.mark.parametrize(("template", "column"), [("{char} {tag} O\n", 2), ("{n}\t{char}\t{tag}\tO\n", 3)])
def test_two_tag_columns_require_label_column(write_file, template, column):
    path = write_file(format_conll(template))
    with pytest.raises(TiankongError, match=f"columns {column} and {column + 1} both have tags; pass --label_column"):
        list(iter_converted_records(path))
    assert list(iter_converted_records(path, label_column=str(column))) == [{"text": TEXT, "spans": [SPAN]}]
    for saved_column, spans in [(column, ((1, 4, "LOC"),)), (column + 1, ())]:
        options = ReaderOptions(label_column=str(saved_column), optional_flags=("label_column",))
        assert [example.labels for example in stream_tagged(path, labeled=True, options=options)] == [spans]


def test_flags_select_columns(write_file):
    for content, text_column, label_column in [
        ({"body": TEXT, "text": "无", "gold": TAGS}, "body", "gold"),
        (format_conll("n {char} {tag} O\n"), "2", "3"),
    ]:
        [record] = iter_converted_records(write_file(content), text_column=text_column, label_column=label_column)
        assert record == {"text": TEXT, "spans": [SPAN]}


@pytest.mark.parametrize(
    "lines",
    [
        ["外套 L", "衬衫 M"],
        ["我的血型是 O", "他的血型是 B"],
        ["型号 S-100", "型号 M-200"],
        ["好", "差", "行"],
        ["Hi, text, me", "好的, 马上, 就来"],
        ["1\t早上好，今天天气不错", "2\t晚安"],
    ],
)
def test_plain_text_has_one_example_per_line(write_file, lines):
    assert [example.text for example in stream_tagged(write_file("\n".join(lines)), labeled=False)] == lines


def test_tokens_without_tags_are_joined_into_sentences(write_file):
    examples = stream_tagged(write_file("去\n大\n理\n\n看\n雪\n"), labeled=False)
    assert [example.text for example in examples] == ["去大理", "看雪"]


def test_saved_column_is_optional():
    options = ReaderOptions("body", optional_flags=("text_column",))
    examples = stream_tagged([{"body": "甲", "text": "乙"}, {"text": "丙"}], labeled=False, options=options)
    assert [example.text for example in examples] == ["甲", "丙"]


def test_text_above_limit_raises():
    with pytest.raises(TiankongError, match="at most 1,000,000 characters, got 1,000,001"):
        list(stream_tagged(["字" * (text_records.MAX_TEXT_CHARACTERS + 1)], labeled=False))


def test_cluener_f1_is_macro_average_over_distinct_strings():
    task = TaggingTask()
    examples = task.read_examples(
        [{"text": "甲乙甲丙", "label": [[0, 1, "a"], [2, 3, "a"], [1, 2, "b"]]}], labeled=True
    )
    spans = [{"start": n, "end": n + 1, "type": span_type} for n, span_type in [(0, "a"), (1, "b"), (3, "b")]]
    metrics = task.compute_metrics(examples, [{"spans": spans}])
    assert (metrics["cluener_f1"], metrics["span_f1"]) == pytest.approx(((100 + 200 / 3) / 2, 200 / 3))
