import json

import pytest

from tiankong.errors import TiankongError
from tiankong.tasks.classification.conversion import iter_converted_records
from tiankong.tasks.classification.labels import LabelSet
from tiankong.tasks.classification.readers import stream_labeled
from tiankong.tasks.common.reader_options import ReaderOptions, read_label_names

TEXTS = ["房间宽敞而且很安静", "早餐的种类实在太少", "前台办理入住很迅速"]
STUDIO_HEADER = "annotation_id,annotator,id,lead_time,mood,text\n"


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data.txt"):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        for number, example_text in enumerate(TEXTS, 1):
            text = text.replace(f"<{number}>", example_text)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return write_content


def build_records(field, values, **fields):
    return [{"text": text, field: value, **fields} for text, value in zip(TEXTS, values, strict=True)]


FORMATS = {  # each row's expected labels have spaces between them
    "doccano": ("id,text,label,Comments\n1,<1>,甲#乙,[]\n2,<2>,甲,[]\n3,<3>,C#,[]", ["甲 乙", "甲", "C#"]),
    "enumeration comma": ("text,labels\n<1>,甲、乙\n<2>,甲、乙\n<3>,乙", ["甲 乙", "甲 乙", "乙"]),
    "doccano without a label alone": (
        "id,text,label,Comments\n1,<1>,甲#乙,[]\n2,<2>,甲#乙,[]\n3,<3>,甲#乙,[]",
        ["甲 乙"] * 3,
    ),
    "recurring name": ("text,label\n<1>,甲、乙\n<2>,甲、乙\n<3>,甲、乙", ["甲、乙"] * 3),
    "slash": ("text,labels\n<1>,甲/乙\n<2>,甲;丙/丁\n<3>,乙", ["甲 乙", "甲 丙/丁", "乙"]),
    "line break": ('text,labels\n<1>,"甲\n乙"\n<2>,set()\n<3>,()', ["甲 乙", "", ""]),
    "class column of 0 and 1": ("text,sentiment\n<1>,1\n<2>,0\n<3>,1", ["1", "0", "1"]),
    "class column of mostly 0 and 1": ("text,class\n<1>,0\n<2>,1\n<3>,2", ["0", "1", "2"]),
    "count beside the class": ("text,label,likes\n<1>,1,0\n<2>,0,1\n<3>,1,35", ["1", "0", "1"]),
    "label beside a category": (
        "text,category,agreement\n<1>,甲,1\n<2>,乙,0\n<3>,甲,1",
        ["agreement", "", "agreement"],
    ),
    "JSON fields of 0 and 1": (build_records("A", [1, 0, 1], B=0), ["A", "", "A"]),
    "unused control": ("annotation_id,label,mood,text\n1,,好,<1>\n2,,差,<2>\n3,,好,<3>", ["好", "差", "好"]),
    "NumPy": ("text,labels\n<1>,['甲' '乙']\n<2>,[]\n<3>,['甲、乙']", ["甲 乙", "", "甲、乙"]),
    "NumPy 0/1": ("text,labels\n<1>,[1. 0.]\n<2>,[0. 0.]\n<3>,[1. 1.]", ["0", "", "0 1"]),
    "Label Studio CSV": (
        STUDIO_HEADER + '1,1,1,2.5,好,<1>\n2,1,2,1,"{""choices"": [""差"", ""贵""]}",<2>\n3,1,3,1,,<3>\n,,4,,,未标注',
        ["好", "差 贵", ""],
    ),
    "JSON-MIN": (
        build_records("mood", ["好", {"choices": ["差", "贵"]}, "好"], annotation_id=1),
        ["好", "差 贵", "好"],
    ),
    "Label Studio": (
        [
            {"data": {"text": text}, "annotations": [{"result": [{"type": "choices", "value": {"choices": ["好"]}}]}]}
            for text in TEXTS
        ],
        ["好"] * 3,
    ),
    "class numbers": ("text,label\n<1>,0\n<2>,1.0\n未标注,\n<3>,2.00E+00", ["0", "1", "2"]),
    "negative class": ("text,label\n<1>,-1\n<2>,0\n<3>,+1", ["-1", "0", "1"]),
    "binary CSV": ("text,label\n<1>,1\n<2>,0\n<3>,TRUE", ["1", "0", "1"]),
    "binary JSON": (build_records("label", [1, 0, 1.0]), ["1", "0", "1"]),
    "boolean CSV": ("text,label\n<1>,TRUE\n<2>,FALSE\n<3>,TRUE", ["true", "false", "true"]),
    "boolean JSON": (build_records("label", [True, False, True]), ["true", "false", "true"]),
    "three answers": ("text,label\n<1>,是\n<2>,否\n<3>,不确定", ["是", "否", "不确定"]),
    "THUCNews": ("<1>\t3\n<2>\t0\n<3>\t9\n", ["3", "0", "9"]),
    "class first": ("家居\t<1>\n评论\t<2>\n旅游\t<3>\n", ["家居", "评论", "旅游"]),
    "headerless CSV": ("1,<1>\n0,<2>\n1,<3>\n", ["1", "0", "1"]),
    "ChnSentiCorp": ("cat,label,review\n酒店,1,<1>\n酒店,0,<2>\n酒店,1,<3>", ["1", "0", "1"]),
    "PaddleNLP": ("qid\tlabel\ttext_a\n0\t1\t<1>\n1\t0\t<2>\n2\t1\t<3>", ["1", "0", "1"]),
    "Chinese header": ("序号,留言,类别\n1,<1>,好\n2,<2>,差\n3,<3>,好", ["好", "差", "好"]),
    "TNEWS": ([{"label": "102", "label_desc": "news", "sentence": text} for text in TEXTS], ["102"] * 3),
    "no positive": ("text,A,B\n<1>,,\n<2>,,\n<3>,,", [""] * 3),
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_formats_convert_to_expected_labels_and_round_trip(write_file, format_name):
    content, labels = FORMATS[format_name]
    records = list(iter_converted_records(write_file(content)))
    assert records == build_records("labels", map(str.split, labels))
    assert list(iter_converted_records(write_file(records))) == records


@pytest.mark.parametrize(
    ("content", "options", "labels"),
    [
        ("text,mood,source\n<1>,好,网页", {"label_column": "Mood"}, ["好"]),
        ("text,category,is_top\n<1>,好,1", {"label_column": "category"}, ["好"]),
        ("text,label,verified\n<1>,0,1", {"label_column": "label"}, ["0"]),
        ("text,label,A\n<1>,1,1", {"label_column": "label,A"}, ["label", "A"]),
        ("text,mood,checked\n<1>,好,1\n<2>,差,1", {"label_column": "mood"}, ["好"]),
        ("annotation_id,mood,topic2,text\n1,好,吃,<1>", {"label_column": "mood"}, ["好"]),
        ([{"text": "<1>", "mood": "好"}], {"label_column": "mood"}, ["好"]),
        ("label,text_a,text_b\n好,<1>,<2>", {"text_column": "text_a"}, ["好"]),
        ("留言,星级\n<1>,5\n<2>,1", {"text_column": "留言", "label_column": "星级"}, ["5"]),
        ("7\t<1>\t好", {"text_column": "2", "label_column": "3"}, ["好"]),
        ("text,label\n<1>,甲、乙\n<2>,甲、乙", {"label_file": "甲、乙"}, ["甲、乙"]),
        ("text,label\n<1>,甲、乙\n<2>,甲、乙", {"label_file": "甲\n乙"}, ["甲", "乙"]),
        (build_records("labels", [[0, 2], [1], []]), {"label_file": "甲\n乙\n丙"}, ["甲", "丙"]),
        (build_records("labels", [[1], [0, 1], [0]]), {"label_file": "甲\n乙"}, ["乙"]),
    ],
)
def test_ambiguous_file_names_the_flag_that_resolves_it(write_file, content, options, labels):
    path = write_file(content)
    with pytest.raises(TiankongError, match=f"--{next(iter(options))}"):
        list(iter_converted_records(path))
    if "label_file" in options:
        options = {"label_file": write_file(options["label_file"], "names")}
    assert next(iter_converted_records(path, **options)) == {"text": TEXTS[0], "labels": labels}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label\n<1>,好", {"label_column": "lable"}, "--label_column must be among"),
        ("text,label\n<1>,好", {"text_column": "txet"}, "--text_column must name a column"),
        ("text,label\n<1>,1\n<2>,0\n<3>,l", {}, "line 4: 'label' must be a class number"),
        ("text,label\n<1>,7\n<2>,#N/A\n<3>,4", {}, "line 3: 'label' must be a class number"),
        ("0\t<1>\n1\t<2>\n2\t<3>", {}, "--text_column and --label_column"),
        ("<1>\t3\n<2>\n<3>\t9", {}, "line 2: expected 2 cells"),
        ("text,A\n<1>,1\n甲,0\n乙,0\n<2>,?\n<3>,!", {}, "2 records are invalid"),
    ],
)
def test_invalid_file_or_flag_raises(write_file, content, options, message):
    with pytest.raises(TiankongError, match=message):
        list(iter_converted_records(write_file(content), **options))


@pytest.mark.parametrize(
    "content",
    [
        "差\n好\n",
        '["差", "好"]',
        {"好": 1, "差": 0},
        {"id2label": {"1": "好", "0": "差"}},
        [{"label": "0", "label_desc": "差"}, {"label": "1", "label_desc": "好"}],
    ],
)
def test_label_file_formats_give_same_names(write_file, content):
    assert list(read_label_names(write_file(content)).items()) == [("0", "差"), ("1", "好")]


def test_empty_column_in_table_of_ones_is_negative(write_file):
    [example] = stream_labeled(write_file("text,A,B\n<1>,1,"), labeled=True)
    assert LabelSet(["A", "B", "C"]).get_omitted_names(example) == ["C"]


@pytest.mark.parametrize("texts", [["[图]列车今日通车[图]", "股指午后回升"], ["股指午后回升", "比较, x, y 三种方案"]])
def test_headerless_text_may_resemble_a_list_or_a_header(write_file, texts):
    records = iter_converted_records(write_file(f"{texts[0]}\t3\n{texts[1]}\t5\n"))
    assert list(records) == [{"text": texts[0], "labels": ["3"]}, {"text": texts[1], "labels": ["5"]}]


def test_rare_name_is_not_split_beside_recurring_names():
    records = [{"text": "字", "label": name} for name in ["甲、乙"] * 3 + ["丙、丁"]]
    assert [example.labels for example in stream_labeled(records, labeled=True)][2:] == [("甲、乙",), ("丙、丁",)]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("text,label\n<1>,甲、乙\n<2>,甲、乙", ["甲、乙"]),
        ("text,label\n<1>,甲、乙\n<2>,甲、乙", ["甲", "乙"]),
        ("text,source,A\n<1>,网页,1\n<2>,邮件,1", ["A"]),
        ("text,category,is_spam\n<1>,甲,1\n<2>,乙,0", ["is_spam"]),
        ("text,label,A\n<1>,1,1\n<2>,0,0", ["label", "A"]),
    ],
)
def test_model_labels_resolve_ambiguous_file(write_file, content, labels):
    example = next(stream_labeled(write_file(content), labeled=True))
    with pytest.raises(TiankongError, match=r"line 2: .*--label_"):
        LabelSet(["其他"]).validate_reading(example)
    LabelSet(labels).validate_reading(example)
    assert LabelSet(labels).get_gold_names(example) == labels


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("text,label\n<1>,1\n<2>,0", ["label"]),
        ("text,sentiment\n<1>,1\n<2>,0", ["sentiment"]),
        ("text,label\n<1>,甲#乙\n<2>,甲", ["甲#乙", "甲"]),
        ("text,label\n<1>,2.0\n<2>,+3", ["2.0", "+3"]),
    ],
)
def test_model_with_literal_label_scores_it(write_file, content, labels):
    examples = stream_labeled(write_file(content), labeled=True)
    assert list(map(LabelSet(labels).get_gold_names, examples)) == [labels[:1], labels[1:]]


@pytest.mark.parametrize(
    ("content", "is_table"),
    [
        ("<1>\t甲\n<2>\t乙", True),
        ("label,review\n1,<1>\n0,<2>", True),
        ("<1>\t丙\n<2>\t乙", False),
        ("<1>,甲\n<2>,乙", False),
    ],
)
def test_unlabeled_file_is_plain_text_unless_it_is_clearly_a_table(write_file, content, is_table):
    path = write_file(content)
    examples = stream_labeled(path, labeled=False, options=ReaderOptions(model_labels=("甲", "乙")))
    lines = content.replace("<1>", TEXTS[0]).replace("<2>", TEXTS[1]).splitlines()
    assert [example.text for example in examples] == (TEXTS[:2] if is_table else lines)
