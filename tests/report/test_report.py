import csv
import json
import re
import statistics
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from support.data import ALL_TASKS, SAMPLE, read_records, write_records
from support.processes import run_successfully

import tiankong
from tiankong.cli.main import main
from tiankong.report.bootstrap import bootstrap_scores
from tiankong.report.outcomes import summarize_outcomes
from tiankong.report.runs import Run, Split
from tiankong.report.statistics import compare_paired, compute_wilson_interval


def run_report(capsys, *arguments):
    capsys.readouterr()
    main(["report", *map(str, arguments)])
    return capsys.readouterr().out


@given(st.integers(0, 300), st.integers(1, 300))
def test_intervals_and_p_values_agree_with_scipy(gain_count, loss_count):
    reference = scipy.stats.binomtest(gain_count, gain_count + loss_count)
    interval = compute_wilson_interval(100 * gain_count / (gain_count + loss_count), gain_count + loss_count)
    assert interval == pytest.approx([100 * end for end in reference.proportion_ci(method="wilson")], abs=1e-4)
    test = compare_paired(
        [False] * gain_count + [True] * (loss_count + 9), [True] * gain_count + [False] * loss_count + [True] * 9
    )
    assert test.p_value == pytest.approx(reference.pvalue)
    assert test.difference == pytest.approx(100 * (gain_count - loss_count) / (gain_count + loss_count + 9))
    assert test.low < test.difference < test.high


def test_wilson_interval_of_mean_accuracy_matches_closed_form():
    # Two seeds with 25 and 26 correct of 52. The expected values are Wilson's formula at p = 25.5 / 52.
    assert compute_wilson_interval(100 * 25.5 / 52, 52) == pytest.approx((35.9927, 62.2165), abs=0.01)


def test_identical_outcomes_have_p_value_one():
    assert compare_paired([True, False], [True, False]).p_value == 1


def test_seeds_are_grouped_and_only_differing_settings_shown(tmp_path, flags, capsys):
    cases = {"a": {"seed": 1}, "b": {"seed": 2, "logging_steps": 1}, "c": {"temperature": 0.1}}
    dev = {
        name: tiankong.train("com", **flags("com", **c, output_dir=tmp_path / name))["dev"] for name, c in cases.items()
    }
    grouped, single = csv.DictReader(run_report(capsys, *sorted(tmp_path.iterdir()), "--format", "csv").splitlines())
    assert list(grouped) == ["run", "model", "temperature", "seeds", "dev", "dev sd", "dev low", "dev high", "seconds"]
    accuracies = [dev["a"]["accuracy"], dev["b"]["accuracy"]]
    assert grouped["seeds"] == "1 2"
    assert (grouped["dev"], grouped["dev sd"]) == (
        f"{statistics.mean(accuracies):.2f}",
        f"{statistics.stdev(accuracies):.2f}",
    )
    assert (single["temperature"], single["dev"], single["dev sd"]) == ("0.1", f"{dev['c']['accuracy']:.2f}", "")


def test_two_runs_are_paired_only_on_the_same_data(tmp_path, flags, runs, capsys):
    first, second = (json.loads((runs / name / "metrics.json").read_text()) for name in ("baseline", "com"))
    text = run_report(capsys, runs / "baseline", runs / "com")
    assert f"is {second['dev']['accuracy'] - first['dev']['accuracy']:+.2f} [" in text
    assert text.count("McNemar") == 2

    tiankong.train("com", **flags("com", validation_file=SAMPLE / "test.jsonl", output_dir=tmp_path))
    text = run_report(capsys, runs / "com", tmp_path)
    assert "McNemar" not in text
    assert "dev (2)" in text


def test_user_text_is_escaped(tmp_path, flags, capsys):
    rows = [row | {"content": "<img src=x>" + row["content"]} for row in read_records("dev")]
    run = tmp_path / "=1+1|<b>"
    tiankong.train("com", **flags("com", validation_file=write_records(tmp_path / "dev.jsonl", rows), output_dir=run))
    assert run_report(capsys, run, "--format", "csv").splitlines()[1].startswith("'=1+1")
    assert r"=1+1\|\<b\>" in run_report(capsys, run, "--format", "markdown", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page
    assert "<img" not in page
    assert "<b>" not in page
    assert page.count("<figure") == 2
    assert "default-src 'none'" in page


def test_table_prints_in_ascii_locale(runs):
    assert (
        "±"
        in run_successfully(sys.executable, "-m", "tiankong", "report", runs / "com", PYTHONIOENCODING="ascii").stdout
    )


def test_bootstrap_matches_naive_resampling():
    random = np.random.default_rng(1)
    gold, predicted = random.random((2, 60, 3)) < 0.3
    outcomes = [
        {
            "line": index,
            "text": str(index),
            "right": False,
            "tallies": {str(n): [int(a & b), int(b), int(a)] for n, (a, b) in enumerate(zip(*pair, strict=True))},
        }
        for index, pair in enumerate(zip(gold, predicted, strict=True))
    ]
    for average in ("micro", "macro"):
        random = np.random.default_rng(0)
        naive = [
            100 * f1_score(gold[rows], predicted[rows], average=average)
            for rows in (random.integers(60, size=60) for _ in range(5))
        ]
        assert bootstrap_scores([summarize_outcomes(outcomes)], macro=average == "macro")[:5] == pytest.approx(naive)


def test_outcome_summary_keeps_top_errors_without_retaining_other_texts():
    outcomes = (
        {"line": line, "text": str(line) + "字" * 500, "passage": 0, "right": line % 2 == 1, "probability": line % 1000}
        for line in range(20_000)
    )
    tracemalloc.start()
    summary = summarize_outcomes(outcomes)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 6_000_000  # the texts of the errors alone take 10 MB
    assert (len(summary), summary.is_correct.sum(), summary.requires_bootstrap) == (20_000, 10_000, False)
    assert [error["line"] for error in summary.top_errors] == list(range(998, 20_000, 1000))


@pytest.mark.parametrize("outcome", [{"line": 1}, {"line": 1, "right": True, "text": "", "tallies": {"a": [1]}}])
def test_damaged_outcomes_are_rejected(tmp_path, outcome):
    split = Split("dev", "", "accuracy")
    write_records(tmp_path / "dev_outcomes.jsonl", [outcome])
    with pytest.raises(tiankong.TiankongError, match=r"dev_outcomes\.jsonl is damaged"):
        Run(tmp_path, {}, "accuracy", is_finished=True, dev_split=split).read_outcomes(split)


@pytest.mark.parametrize("task", ["qa", "tag", "classify"])
def test_duplicate_dev_rows_do_not_narrow_interval(tmp_path, flags, capsys, task):
    widths = []
    for copies in (2, 8):
        settings = flags(task, max_steps=150, eval_steps=150, learning_rate=0.005, output_dir=tmp_path / f"run{copies}")
        dev = tmp_path / f"dev{copies}.jsonl"
        train_rows, dev_rows = (Path(settings[name]).read_bytes() for name in ("train_file", "validation_file"))
        dev.write_bytes((train_rows + dev_rows) * copies)
        tiankong.train(task, **settings | {"validation_file": dev})
        [_, [*_, low, high, _]] = csv.reader(run_report(capsys, settings["output_dir"], "--format", "csv").splitlines())
        widths.append(float(high) - float(low))
    assert widths[0] > 0
    assert widths[1] == pytest.approx(widths[0])


def test_each_task_is_reported_with_its_metric(tmp_path, runs, flags, capsys):
    main(["report", *(str(runs / name) for name in ALL_TASKS), "--html", str(tmp_path / "all.html")])
    header = capsys.readouterr().out.splitlines()[0]
    assert all(f"dev {metric}" in header for metric in ("exact_match", "span_f1", "macro_f1"))
    assert "请问采集了哪些信息" in (tmp_path / "all.html").read_text(encoding="utf-8")

    other = tiankong.train("tag", **flags("tag", max_steps=60, eval_steps=60, output_dir=tmp_path / "longer"))
    main(["report", str(runs / "tag"), str(tmp_path / "longer")])
    gain = other["dev"]["span_f1"] - json.loads((runs / "tag/metrics.json").read_bytes())["dev"]["span_f1"]
    assert re.search(rf"is {re.escape(f'{gain:+.2f}')} \[.*\] \(paired bootstrap\)", capsys.readouterr().out)
