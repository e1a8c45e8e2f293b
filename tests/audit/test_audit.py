import csv
import io
import json
import re
import shutil
import textwrap
from html.parser import HTMLParser

import pytest
from support.data import PRIVACY, write_records
from support.documents import write_docx, write_pdf

from tiankong import Auditor, TiankongError
from tiankong.audit.output.page import write_page
from tiankong.audit.output.summary import format_summary
from tiankong.audit.output.tables import format_row, iter_finding_rows
from tiankong.audit.policies import read_policy
from tiankong.audit.sample import SAMPLE_HASHES, is_trained_on_sample
from tiankong.cli.main import main
from tiankong.io.files import hash_file
from tiankong.tasks.qa.model import Reader
from tiankong.tasks.tagging.model import Tagger

MARKUP_TEXT = '=我们收集<script>alert(1)</script>和"姓名"&amp;\x1b[2J。\n</div><img src=x onerror=alert(1)>😀。'
WRAPPED_TEXT = "在您注册账号的时候，我们会收集您的手机\n号码、电话号码和宠物品种。我们不会收集\n身份证号。"


@pytest.fixture(scope="module")
def auditor(runs):
    """Return an auditor that tags every token, and finds five clauses in every sentence and five in none."""
    auditor = Auditor(runs / "tag", runs / "classify", runs / "qa")
    auditor.classifier.thresholds[:5], auditor.classifier.thresholds[5:] = 0, 1
    auditor.tagger.head.bias.data[0] = -9
    return auditor


@pytest.fixture
def tagged_texts(runs, monkeypatch):
    """Replace the tagger's predictions with matches of a word list, and return the texts that it is called on."""
    texts = []

    def predict(self, source):
        texts.extend(source)
        matches = [re.finditer("手机号码|电话号码|宠物品种|身份证号", text) for text in source]
        return [
            {"spans": [{"start": m.start(), "end": m.end(), "type": "a", "text": m[0]} for m in row]} for row in matches
        ]

    assert (runs / "tag").is_dir()
    monkeypatch.setattr(Tagger, "predict", predict)
    return texts


def run_audit(capsys, *arguments):
    main(["audit", *map(str, arguments)])
    return capsys.readouterr().out


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.ids, self.links, self.policy, self.marked, self.open_elements = set(), set(), set(), "", "", []
        self.html = path.read_text(encoding="utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.ids.add(dict(attrs).get("id"))
        self.links.add(dict(attrs).get("href"))
        self.open_elements.append("policy" if ("class", "policy") in attrs else tag)

    def handle_endtag(self, tag):
        self.open_elements.pop()

    def handle_data(self, data):
        if "policy" in self.open_elements:
            self.policy += data
            self.marked += data * (self.open_elements[-1] == "mark")


def test_offsets_index_policy_text(auditor):
    audit = auditor.audit(MARKUP_TEXT + "\n\n" + WRAPPED_TEXT, ["谁"])
    evidence = [sentence for clause in audit["clauses"] for sentence in clause["evidence"]]
    answers = [answer | {"text": answer["answer"]} for answer in audit["questions"][0]["answers"]]
    assert (len(evidence), len(answers), len(audit["clauses"])) == (5 * 4, 3, 10)
    for span in [*audit["personal_data"], *audit["denied_personal_data"], *evidence, *answers]:
        assert audit["text"][span["start"] : span["end"]] == span["text"]
    assert max(span["start"] for span in audit["personal_data"]) > len(MARKUP_TEXT)


def test_policy_stays_text_in_every_output(auditor, tmp_path):
    audit = {"policy": "<u>.txt", **auditor.audit(MARKUP_TEXT * 2, ["<i>谁"])}
    write_page(tmp_path / "a.html", lambda: [audit] * 2, [{"policy": "<s>", "reason": "<s>"}], auditor.categories)
    page = PageParser(tmp_path / "a.html")
    assert page.policy == MARKUP_TEXT * 4
    assert page.marked == "".join(span["text"] for span in audit["personal_data"]) * 2
    assert not page.tags & {"script", "img", "u", "i", "s"}
    assert {link[1:] for link in page.links if link} <= page.ids
    table = "".join(map(format_row, iter_finding_rows([audit], [])))
    assert parse_csv(table)[0]["sentence"].startswith("'=我们")
    assert "\x1b" not in format_summary(audit, auditor.categories) + table


def test_missing_clause_has_recall_interval_and_closest_sentence(auditor):
    audit = auditor.audit(WRAPPED_TEXT)
    predictions = auditor.classifier.predict([sentence["sentence"] for sentence in audit["sentences"]])
    for clause in audit["clauses"][5:]:
        best = max(predictions, key=lambda prediction: prediction["probabilities"][clause["label"]])
        assert clause["closest"]["sentence"] == best["text"]
        assert clause["closest"]["probability"] == best["probabilities"][clause["label"]]
        expected = {0: [0, 65.76], 50: [9.45, 90.55], 100: [34.24, 100]}[clause["dev_recall"]]  # of 2 sentences
        assert clause["dev_recall_interval"] == pytest.approx(expected, abs=0.01)
    summary = format_summary({"policy": "a", **audit}, auditor.categories)
    assert len(re.findall(r"未找到（.*置信区间 \d+%–\d+%，共 2 句）\n +最接近的句子", summary)) == 5


def test_all_formats_give_the_same_items_and_clauses(auditor, tagged_texts, tmp_path):
    paragraphs = [*(PRIVACY / "policy.txt").read_text(encoding="utf-8").splitlines(), "我们不会收集您的身份证号。"]
    wrapped = [textwrap.fill(paragraph, 22) for paragraph in paragraphs]
    contents = {
        "plain.txt": "\n".join(paragraphs),
        "wrapped.txt": "\n".join(wrapped),
        "source.html": "".join(f"<p>\n{paragraph}\n</p>" for paragraph in wrapped),
        "pre.html": "<pre>{}</pre>".format("\n".join(wrapped)),
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    write_docx(tmp_path / "a.docx", paragraphs)
    lines = "\n".join(wrapped).split()
    write_pdf(tmp_path / "a.pdf", [[*lines[:5], "1 / 2"], [*lines[5:], "2 / 2"]])
    findings = []
    for path in tmp_path.iterdir():
        rows = iter_finding_rows([{"policy": "", **auditor.audit(read_policy(path))}], [])
        findings.append([(*row[:5], row[7]) for row in rows if row[1] != "question"])
    assert findings == [findings[0]] * 6
    assert {row[4] for row in findings[0][1:]} == {"collected", "denied", "found", "not_found"}


def test_tagger_alone_reports_status_and_category(tmp_path, runs, tagged_texts, capsys):
    (tmp_path / "a.txt").write_text(WRAPPED_TEXT, encoding="utf-8")
    command = [tmp_path / "a.txt", "--tagger", runs / "tag"]
    rows = parse_csv(run_audit(capsys, *command, "--format", "csv", "--html", tmp_path / "a.html"))
    assert ",".join(rows[0]) == "policy,kind,item,category,status,start,end,sentence"
    assert [(row["item"], row["category"], row["status"]) for row in rows] == [
        ("手机号码", "联系方式", "collected"),
        ("电话号码", "联系方式", "collected"),
        ("宠物品种", "uncategorized", "collected"),
        ("身份证号", "身份证件", "denied"),
    ]
    assert WRAPPED_TEXT[int(rows[0]["start"]) : int(rows[0]["end"])] == "手机\n号码"
    page = PageParser(tmp_path / "a.html")
    assert page.policy == WRAPPED_TEXT.replace("\n", "")
    _, collected, denied, _ = page.html.split("<h3>")
    assert ("手机号码、电话号码" in collected, "身份证" in collected, "敏感" in denied) == (True, False, True)
    (tmp_path / "table.csv").write_text("category,item,sensitive\n宠物,宠物品种,yes\n", encoding="utf-8")
    assert "  宠物：宠物品种【敏感】\n  未分类：手机号码、电话号码\n" in run_audit(
        capsys, *command, "--categories", tmp_path / "table.csv"
    )


def test_matrix_has_a_row_per_record_and_repeats_are_scored_once(tmp_path, runs, tagged_texts, capsys):
    texts = ["收集手机号码。收集手机号码。不收集身份证号。", "收集身份证号。不收集身份证号。"]
    write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    models = ["--tagger", runs / "tag", "--classifier", runs / "classify"]
    rows = parse_csv(run_audit(capsys, tmp_path / "a.jsonl", *models, "--format", "matrix"))
    assert [(row["data:联系方式"], row["data:身份证件"]) for row in rows] == [
        ("collected", "denied"),
        ("not_found", "collected"),
    ]
    assert sum(column.startswith("clause:") for column in rows[0]) == 10
    assert tagged_texts == ["收集手机号码。", "不收集身份证号。", "收集身份证号。"]


@pytest.mark.parametrize("format", ["text", "json", "csv", "matrix"])
def test_skipped_files_appear_in_every_output(tmp_path, runs, capsys, format):
    for name in ("甲.txt", "乙.HTML", "old.doc"):
        shutil.copy(PRIVACY / "policy.txt", tmp_path / name)
    write_pdf(tmp_path / "scan.pdf", [[]])
    page = tmp_path / "output/a.html"
    output = run_audit(capsys, tmp_path, "--classifier", runs / "classify", "--format", format, "--html", page)
    for text in (output, page.read_text(encoding="utf-8")):
        assert all(name in text for name in ("甲.txt", "乙.HTML", "old.doc", "scan.pdf", "scanned PDF"))
        assert "会收集的个人信息" not in text


def test_abstaining_reader_reports_silence(tmp_path, runs, monkeypatch, capsys):
    command = [PRIVACY / "policy.txt", "--reader", runs / "qa", "--question", "谁", "--question", "何时"]
    audit = json.loads(run_audit(capsys, *command, "--format", "json"))
    assert [(row["question"], len(row["answers"]), row["no_answer_score"]) for row in audit["questions"]] == [
        ("谁", 3, None),
        ("何时", 3, None),
    ]
    prediction = {"answer": "", "no_answer_score": 0.9, "best": audit["questions"][0]["answers"]}
    monkeypatch.setattr(Reader, "can_abstain", True)
    monkeypatch.setattr(Reader, "load", lambda *_, **__: Reader.__new__(Reader))
    monkeypatch.setattr(Reader, "predict", lambda self, source: [prediction] * len(source))
    output = run_audit(capsys, *command, "--html", tmp_path / "a.html")
    assert (
        output.count("政策未提及（无答案得分 0.90）") == PageParser(tmp_path / "a.html").html.count("政策未提及") == 2
    )


def test_only_sample_models_are_demonstrations(tmp_path, runs, capsys):
    assert set(map(hash_file, PRIVACY.glob("*.jsonl"))) == SAMPLE_HASHES
    assert is_trained_on_sample(runs / "tag/best")
    run = shutil.copytree(runs / "tag", tmp_path / "run")
    command = [PRIVACY / "policy.txt", "--tagger", run, "--html", tmp_path / "a.html"]
    assert run_audit(capsys, *command).startswith("演示")
    description = json.loads((run / "run.json").read_bytes())
    description["data"]["train_file"][0]["sha256"] = "0" * 64
    (run / "run.json").write_text(json.dumps(description))
    assert "演示" not in run_audit(capsys, *command) + PageParser(tmp_path / "a.html").html
    assert run_audit(capsys, *command, "--demonstration").startswith("演示")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.txt", "at least one of --tagger"),
        ("a.txt --tagger MODEL", "not a Tagger"),
        ("a.txt --classifier MODEL --question 谁", "requires --reader"),
        (". --classifier MODEL --html a.txt", "is the input"),
        ("a.txt missing.txt --classifier MODEL", "missing.txt"),
        ("scan.pdf --classifier MODEL", "scan.pdf: this is a scanned PDF"),
    ],
)
def test_invalid_command_is_rejected(tmp_path, runs, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PRIVACY / "policy.txt", "a.txt")
    write_pdf(tmp_path / "scan.pdf", [[]])
    with pytest.raises(SystemExit):
        run_audit(capsys, *(runs / "classify" if word == "MODEL" else word for word in arguments.split()))
    assert message in capsys.readouterr().err


def test_auditor_requires_a_model():
    with pytest.raises(TiankongError, match="requires a tagger"):
        Auditor()
