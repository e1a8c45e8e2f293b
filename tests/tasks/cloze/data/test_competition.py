import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import read_records, write_records

import tiankong
from tiankong import TiankongError
from tiankong.cli.main import main
from tiankong.tasks.cloze.data.competition import decode_jointly
from tiankong.tasks.cloze.data.readers import read_passages

ROWS = sorted(read_records("dev"), key=lambda row: -row["realCount"])[:5]
GOLD = [idiom for row in ROWS for idiom in row["groundTruth"]]
OPTIONS = sorted(GOLD)
TAGS = [f"#idiom{number:06}#" for number in range(len(GOLD))]
ANSWERS = {tag: OPTIONS.index(idiom) for tag, idiom in zip(TAGS, GOLD, strict=True)}


@pytest.fixture
def file(tmp_path):
    tags = iter(TAGS)
    texts = [row["content"].replace("#idiom#", "{}").format(*itertools.islice(tags, row["realCount"])) for row in ROWS]
    return write_records(tmp_path / "dev.txt", [{"content": ["没有空。", *texts], "candidates": OPTIONS}])


@given(st.lists(st.lists(st.floats(0.001, 1), min_size=5, max_size=5), min_size=1, max_size=4))
def test_joint_decoding_matches_brute_force(rows):
    def compute_likelihood(answers):
        return math.prod(row["甲乙丙丁乙".index(idiom)] for row, idiom in zip(rows, answers, strict=True))

    decoded = decode_jointly(rows, list("甲乙丙丁乙"))
    assert len(set(decoded)) == len(rows)
    assert compute_likelihood(decoded) == pytest.approx(
        max(map(compute_likelihood, itertools.permutations("甲乙丙丁", len(rows))))
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dev_answer.csv", "".join(f"{tag},{index}\n" for tag, index in ANSWERS.items())),
        ("dev_answer.csv", "\ufeffblank;answer\r\n" + "".join(f'"{tag}";{i}\r\n;\r\n' for tag, i in ANSWERS.items())),
        ("dev_answer.json", json.dumps(ANSWERS, indent=1)),
    ],
    ids=["csv", "spreadsheet", "json"],
)
def test_answers_are_read_from_sibling_file(file, name, content):
    with pytest.raises(TiankongError, match=r"needs its answers in .*dev_answer\.csv"):
        read_passages(file, labeled=True)
    file.with_name(name).write_text(content, encoding="utf-8")
    assert read_passages(file, labeled=True)[0].gold == GOLD


@pytest.mark.parametrize(
    ("content", "message"),
    [("#idiom000000#,0\n", "has no #idiom000001#"), ("#idiom000000#,0\n#idiom000001#,-1\n", r"csv, line 2: expected")],
)
def test_invalid_answer_file_is_rejected(file, content, message):
    file.with_name("dev_answer.csv").write_text(content)
    with pytest.raises(TiankongError, match=message):
        read_passages(file, labeled=True)


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_submission_has_distinct_answers_and_passages_are_encoded_separately(file, runs, capsys, suffix):
    submission = file.with_name(f"submission.{suffix}")
    main(["predict", str(runs / "com"), str(file), "--submission", str(submission), "--precision", "fp32"])
    prediction = json.loads(capsys.readouterr().out)
    assert prediction["blanks"] == TAGS
    assert sorted(prediction["answers"]) == OPTIONS

    submission.rename(file.with_name(f"dev_answer.{suffix}"))
    model = tiankong.load(runs / "com", precision="fp32")
    assert model.evaluate(file) == {"accuracy": 100, "count": len(TAGS)}  # scored against its own submission
    separate = model.predict([row | {"candidates": [OPTIONS] * row["realCount"]} for row in ROWS])
    expected = [pytest.approx(row, abs=1e-5) for line in separate for row in line["probabilities"]]
    assert prediction["probabilities"] == expected
