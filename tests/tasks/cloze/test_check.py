"""`check`: its scores against `suggest`, its threshold, and its output."""

import json
import math
import re

import numpy as np
import pytest
from scipy.stats import entropy
from support.data import fill_blanks, read_records

import tiankong
from tiankong import Checker, Suggester, TiankongError
from tiankong.cli.check import format_marked_text
from tiankong.cli.main import main
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze import check, fit
from tiankong.tasks.cloze.data.frequencies import get_jieba_count
from tiankong.tasks.cloze.fit import FitCalibration, Occurrence

TEXT = "开头没有成语。\r😀他废寝忘食地钻研棋谱，终于名列前茅。"
DEV_LINES = [fill_blanks(row) for row in read_records("dev")]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("check") / "run"
    tiankong.train("fusion", **flags("fusion"), output_dir=directory)
    return directory


@pytest.fixture
def model(run):
    return tiankong.load(run)


@pytest.mark.parametrize("name", ["fusion", "com", "comek"])
def test_score_matches_formula(runs, name):
    model = tiankong.load(runs / name)
    checker = Checker(model, threshold=0)
    checker.calibration = FitCalibration(slope=0.5)
    first, second = checker.check(TEXT)
    assert [(row["line"], row["start"], row["end"]) for row in (first, second)] == [(2, 2, 6), (2, 14, 18)]
    rows = Suggester(model).suggest("😀他__地钻研棋谱，终于名列前茅。", top=10_000)[0]
    probabilities = {row["idiom"]: row["probability"] for row in rows if row["idiom"] in model.vocabulary.index}
    expected = (
        math.log(probabilities["废寝忘食"] / sum(probabilities.values())) + entropy([*probabilities.values()]) / 2
    )
    assert first["score"] == pytest.approx(expected - 0.5 * math.log1p(get_jieba_count("废寝忘食")), abs=1e-3)
    checker.calibration.answer_counts = {"废寝忘食": 4}
    assert checker.check(TEXT)[0]["score"] == pytest.approx(first["score"] + 2.5 / 2, abs=1e-3)


def test_saved_threshold_flags_five_percent_of_its_blanks(model):
    answers = [
        row
        for passage in model.task.read_examples(read_records("dev"), labeled=True)
        for row in fit.iter_answers(passage)
    ]
    checker = Checker(model)
    findings = [
        next(row for row in checker.check("".join(answer)) if row["start"] == len(answer.before)) for answer in answers
    ]
    flags = [row["flagged"] for row in findings if row["score"] is not None]
    assert len(flags) >= fit.MIN_CALIBRATION_SIZE
    assert abs(sum(flags) - 0.05 * len(flags)) <= 1


def test_calibration_removes_frequency_and_sparsity_trends(model, monkeypatch):
    frequencies = np.array([math.log1p(get_jieba_count(word)) for word in model.vocabulary.index])
    counts = np.arange(len(frequencies)) + 1
    raw_scores = 0.7 * frequencies - 2.5 / np.sqrt(counts) - 9
    monkeypatch.setattr(fit, "iter_raw_scores", lambda _, words, rows, table: [raw_scores] * len(rows))
    calibration = FitCalibration(dict(zip(model.vocabulary.index, counts.tolist(), strict=True)))
    passages = model.task.read_examples(read_records("dev"), labeled=True)
    calibration.fit(model, model.vocabulary, passages, DistributedContext())
    assert (calibration.slope, calibration.threshold) == pytest.approx((0.7, -9))


def test_alternatives_score_higher_than_the_flagged_idiom(model):
    checker = Checker(model, threshold=math.inf)
    finding = min(checker.check(TEXT), key=lambda row: row["score"])
    assert finding["flagged"] and 0 < len(finding["alternatives"]) <= 3
    for idiom in finding["alternatives"]:
        [replaced] = [row for row in checker.check(TEXT.replace(finding["idiom"], idiom)) if row["idiom"] == idiom]
        assert replaced["score"] > finding["score"]
    assert not any(row["flagged"] or row["alternatives"] for row in Checker(model, threshold=-math.inf).check(TEXT))


def test_untrained_idiom_and_idiom_without_context_are_unjudged(model):
    model.fit_calibration.answer_counts |= {"废寝忘食": 0, "名列前茅": 1}
    findings = Checker(model, threshold=math.inf).check(TEXT + "\n“名列前茅”")
    assert [(row["score"] is None, row["flagged"]) for row in findings] == [(True, False), (False, True), (True, False)]


def test_batched_lines_match_single_lines(model, monkeypatch):
    checker, lines = Checker(model), DEV_LINES[:12]
    expected = [row | {"line": number} for number, line in enumerate(lines, 1) for row in checker.check(line)]
    monkeypatch.setattr(check, "BATCH_SIZE", 5)
    findings = checker.check("\n".join(lines))
    assert [row["score"] for row in findings] == pytest.approx([row["score"] for row in expected], abs=1e-3)
    assert [(row["line"], row["start"]) for row in findings] == [(row["line"], row["start"]) for row in expected]


def test_context_hides_repetitions_and_literal_blanks(model):
    assert Occurrence.extract("甲废寝忘食乙废寝忘食丙废寝忘食丁", 6, 10) == ("乙", "废寝忘食", "丙")
    [finding] = Checker(model).check("#idiom#\ud83d他废寝忘食地#idiom000001#")
    assert (finding["start"], finding["end"]) == (9, 13)


def test_command_prints_json_lines_for_text_and_file(run, model, tmp_path, capsysbinary):
    (tmp_path / "text.txt").write_bytes(TEXT.encode("utf-16"))
    for arguments in ([TEXT], ["--file", str(tmp_path / "text.txt")]):
        main(["check", str(run), *arguments])
        assert list(map(json.loads, capsysbinary.readouterr().out.splitlines())) == Checker(model).check(TEXT)


def test_terminal_output_marks_idioms_and_escapes_controls():
    def build_finding(start, idiom, score, alternatives):
        flags = {"flagged": bool(alternatives), "alternatives": alternatives}
        return {"line": 1, "start": start, "end": start + 4, "idiom": idiom, "score": score, **flags}

    findings = [build_finding(1, "差强人意", -9, ["不尽人意"]), build_finding(6, "名列前茅", None, [])]
    lines = format_marked_text([(2, "无"), (2, "他差强人意\x1b名列前茅。\n")], findings)
    assert [re.sub(r"\x1b\[[\d;]+m", "", line) for line in lines] == [
        "2: 他【差强人意 → 不尽人意】\\u001b名列前茅(?)。",
        "1 flagged, 0 passed, 1 unjudged (?)",
    ]


def test_model_without_threshold_flags_nothing(runs):
    findings = Checker(tiankong.load(runs / "com")).check(TEXT)
    assert [(row["score"] is None, row["flagged"]) for row in findings] == [(False, False)] * 2


def test_model_without_vocabulary_is_rejected(runs):
    with pytest.raises(TiankongError, match="expected a Fusion"):
        Checker(tiankong.load(runs / "baseline"))
