"""`tiankong convert`: its records, its counts, and that training reads them back."""

import json
import subprocess
import sys

import pytest

from tiankong.cli.main import main

CASES = {
    "cloze": (
        '{"content": ["他#idiom000007#。"], "candidates": ["甲", "乙"], "answers": {"candidate_id": [1]}}',
        {
            "content": "他#idiom#。",
            "candidates": [["甲", "乙"]],
            "groundTruth": ["乙"],
            "blank_tags": ["#idiom000007#"],
        },
        "blanks: 1",
    ),
    "qa": (
        "id,context,question,answer\nq,他住在成都,哪里,成都\n",
        {"id": "q", "context": "他住在成都", "question": "哪里", "answers": [{"text": "成都", "answer_start": 3}]},
        "answers: 1",
    ),
    "tag": (
        "去 O\n成 B-LOC\n都 I-LOC\n",
        {"text": "去成都", "spans": [{"start": 1, "end": 3, "type": "LOC", "text": "成都"}]},
        "(LOC 1)",
    ),
    "classify": ("text,labels\n很好,甲;乙\n", {"text": "很好", "labels": ["甲", "乙"]}, "(甲 1, 乙 1)"),
    "mlm": (
        '<doc id="1" title="茶">\n&lt;templatestyles src="a/b.css" /&gt;\n茶很香\n</doc>\n',
        {"text": "茶很香"},
        "records: 1",
    ),
}


@pytest.fixture
def convert(tmp_path, capsys):
    def run(task, content, *flags):
        (tmp_path / "data").write_text(content, encoding="utf-8")
        main(["convert", task, str(tmp_path / "data"), *map(str, flags)])
        captured = capsys.readouterr()
        return list(map(json.loads, captured.out.splitlines())), captured.err

    return run


@pytest.mark.parametrize("task", CASES)
def test_converted_records_are_read_back(convert, tmp_path, task):
    content, expected, count = CASES[task]
    records, summary = convert(task, content, "--output", tmp_path / "out.jsonl")
    assert (records, count in summary) == ([], True)
    output = (tmp_path / "out.jsonl").read_text(encoding="utf-8")
    assert convert(task, output)[0] == [json.loads(output)] == [expected]


@pytest.mark.parametrize(
    ("task", "content", "expected"),
    [
        ("cloze", '{"content": "#idiom#", "candidates": ["甲"]}', {"content": "#idiom#", "candidates": [["甲"]]}),
        ("qa", "id,context,question,answer\nq,成都,哪里,\n", {"id": "q", "context": "成都", "question": "哪里"}),
        ("tag", "他去了成都。\n", {"text": "他去了成都。"}),
        ("classify", "id,text\n1,很好\n", {"text": "很好"}),
    ],
)
def test_unlabeled_file_has_no_label_field(convert, task, content, expected):
    records, summary = convert(task, content)
    assert (records, "no labels were found" in summary) == ([expected], True)


@pytest.mark.parametrize("task", ["tag", "classify"])
@pytest.mark.parametrize(
    "lines",
    [
        ["外套 L", "衬衫 M"],
        ["好", "差"],
        ["你好,朋友", "好久不见,最近怎样"],
        ["售价1,200元", "很贵"],
        ["Hi,text,me", "好的"],
        ["标题\t副标题", "正文"],
    ],
)
def test_plain_text_needs_no_unlabeled_flag(convert, task, lines):
    assert convert(task, "\n".join(lines))[0] == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    ("task", "content", "flags", "message"),
    [
        ("classify", "留言,星级\n很香,5\n太咸,2\n", [], "--text_column"),
        ("classify", "text,mood,source\n很好,喜,微博\n", [], "--label_column"),
        ("classify", '{"text": "甲"}\n{"text": "乙", "labels": [{}]}\n', [], "line "),
        ("tag", "成 B-LOC\n都 I-LOC\n很 ??\n", [], "line 3"),
        ("cloze", CASES["cloze"][0] + '\n{"content": "#idiom#", "candidates": ["甲"]}', [], "line 2: no answer"),
        ("cloze", CASES["cloze"][0], ["--label_file", "x"], "--label_file does not apply"),
        ("qa", CASES["qa"][0] + "合计,,,\n", [], "line 3: question '合计': the passage and the question"),
        ("mlm", "", [], "no records"),
    ],
)
def test_invalid_file_prints_only_the_error(convert, capsys, task, content, flags, message):
    with pytest.raises(SystemExit):
        convert(task, content, *flags)
    captured = capsys.readouterr()
    assert (captured.out, message in captured.err) == ("", True)


def test_flags_reach_the_reader(convert, tmp_path):
    (tmp_path / "names").write_text("差\n中\n好\n", encoding="utf-8")
    table, flags = "body,stars\n很香,2\n太咸,0\n", ["--text_column", "body"]
    records, _ = convert("classify", table, *flags, "--label_column", "stars", "--label_file", tmp_path / "names")
    assert records == [{"text": "很香", "labels": ["好"]}, {"text": "太咸", "labels": ["差"]}]
    expected = [{"text": "很香"}, {"text": "太咸"}]
    assert convert("mlm", table, *flags)[0] == convert("classify", table, *flags, "--unlabeled")[0] == expected


def test_output_cannot_replace_input(convert, tmp_path):
    with pytest.raises(SystemExit):
        convert("mlm", "茶\n", "--output", tmp_path / "data")
    assert (tmp_path / "data").read_text(encoding="utf-8") == "茶\n"


def test_convert_imports_no_torch(tmp_path):
    for task, (content, *_) in CASES.items():
        (tmp_path / task).write_text(content, encoding="utf-8")
    code = (
        "import sys; from tiankong.cli.main import main\n"
        "for task in sys.argv[2:]: main(['convert', task, f'{sys.argv[1]}/{task}'])\n"
        "sys.exit(bool({'torch', 'transformers', 'pyarrow', 'openpyxl'} & sys.modules.keys()))"
    )
    result = subprocess.run([sys.executable, "-c", code, tmp_path, *CASES], capture_output=True)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, len(CASES)), result.stderr
