"""Reports on several settings and seeds."""

import csv
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from support.data import SAMPLE, read_json_lines, write_records

import tiankong
from tiankong.cli.main import main
from tiankong.report.chart import average_curves
from tiankong.report.latex import escape_latex
from tiankong.report.statistics import adjust_p_values, compute_welch_p_value

SPECIAL_TEXT = r"""[*a_b&c%d$e#f{g}h~i^j\k<l>m|n--o"p'q`r]"""


@pytest.fixture
def write_run(tmp_path, runs):
    """Return a factory for a run whose first `dev_count` and `test_count` of 100 items are correct."""
    source = runs / "baseline"

    def write(name, dev_count, test_count=50, **settings):
        directory = tmp_path / name
        shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors", "*.pt"))
        metadata, metrics = (
            json.loads((source / file).read_bytes()) for file in ("best/tiankong.json", "metrics.json")
        )
        metadata["settings"] |= settings
        metadata["dev"] = metrics["dev"] = {"accuracy": float(dev_count), "count": 100}
        metrics["test"] = {"test.jsonl": {"accuracy": float(test_count), "count": 100}}
        write_records(directory / "best/tiankong.json", [metadata])
        write_records(directory / "metrics.json", [metrics])
        for file, count in {"dev_outcomes.jsonl": dev_count, "test_outcomes.jsonl": test_count}.items():
            template = read_json_lines(source / file)[0]
            write_records(directory / file, [template | {"line": i, "right": i < count} for i in range(100)])
        return directory

    return write


@pytest.fixture
def grid(write_run):
    """Return three learning rates with two seeds each. The best on dev is neither best on test nor the best run."""
    counts = {0.001: [(40, 40), (70, 44)], 0.002: [(60, 50), (62, 52)], 0.003: [(30, 80), (34, 84)]}
    return [
        write_run(f"{learning_rate}-{seed}", *pair, learning_rate=learning_rate, seed=seed)
        for learning_rate, pairs in counts.items()
        for seed, pair in enumerate(pairs)
    ]


def run_report(capsys, *arguments):
    capsys.readouterr()
    main(["report", *map(str, arguments)])
    return capsys.readouterr()


def read_csv_report(capsys, *arguments):
    return list(csv.DictReader(run_report(capsys, *arguments, "--format", "csv").out.splitlines()))


@given(st.lists(st.floats(0, 1) | st.just(0.01), max_size=7))
def test_holm_matches_closed_testing_with_bonferroni(p_values):
    subsets = [[i for i in range(len(p_values)) if mask >> i & 1] for mask in range(1, 2 ** len(p_values))]
    expected = [
        min(1, max(len(subset) * min(p_values[i] for i in subset) for subset in subsets if index in subset))
        for index in range(len(p_values))
    ]
    assert adjust_p_values(p_values) == pytest.approx(expected)


def test_welch_p_value_matches_scipy_in_each_limit():
    first, second = [50.0, 52.0, 55.0], [56.0, 61.0, 57.5, 70.0]
    assert compute_welch_p_value(first, second, 0, 100) == pytest.approx(
        scipy.stats.ttest_ind(first, second, equal_var=False).pvalue
    )
    assert compute_welch_p_value(first, [60.0], 0, 100) == pytest.approx(scipy.stats.ttest_ind(first, [60.0]).pvalue)
    before, after = np.random.default_rng(0).random((2, 30))
    assert compute_welch_p_value([before.mean()], [after.mean()], scipy.stats.sem(after - before) ** 2, 30) == (
        pytest.approx(scipy.stats.ttest_rel(before, after).pvalue)
    )
    assert compute_welch_p_value([50.0, 50.0], [50.0, 50.0], 0, 100) == 1


def test_single_runs_get_mcnemar_with_holm(write_run, capsys):
    directories = [write_run(str(count), count, batch_size=count) for count in (56, 50, 60, 49)]
    rows = read_csv_report(capsys, *directories, "--reference", directories[1])
    assert [row["dev difference"] for row in rows] == ["6.00", "", "10.00", "-1.00"]
    # With n discordant items, all in one direction, McNemar's exact p-value is 2 / 2**n.
    assert [float(row["dev p"]) for row in rows if row["dev p"]] == pytest.approx([2**-5, 2**-9, 1], rel=1e-3)
    assert [float(row["dev adjusted p"]) for row in rows if row["dev p"]] == pytest.approx(
        [2 * 2**-5, 3 * 2**-9, 1], rel=1e-3
    )


def test_comparison_includes_variance_of_seeds_and_items(grid, capsys):
    noisy, _, stable = read_csv_report(capsys, *grid, "--reference", grid[3])
    assert float(noisy["dev p"]) > 0.5  # 40 and 70 against 60 and 62
    items = np.arange(100)[:, None]
    item_differences = 100 * ((items < [30, 34]).mean(1) - (items < [60, 62]).mean(1))
    expected = compute_welch_p_value([60, 62], [30, 34], item_differences.var() / 100, 100)
    assert np.log10(float(stable["dev p"])) == pytest.approx(np.log10(expected), abs=0.4)


def test_reference_must_be_a_reported_run(grid, capsys):
    with pytest.raises(SystemExit):
        run_report(capsys, *grid[1:], "--reference", grid[0])
    assert capsys.readouterr().err.startswith("error: --reference must be one of")


def test_best_mean_on_dev_is_marked_and_csv_stays_numeric(grid, capsys):
    [line] = [line for line in run_report(capsys, *grid).out.splitlines() if "(best)" in line]
    assert re.search(r"0\.002 .* 61\.00 ± 1\.41 \[[^]]*\] \(best\) +51\.00", line)
    output = run_report(capsys, *grid, "--format", "csv")
    assert [row["dev"] for row in csv.DictReader(output.out.splitlines())] == ["55.00", "61.00", "32.00"]
    assert output.err == "Best on dev: learning_rate=0.002.\n"


def test_latex_rows_are_labeled_by_settings(grid, capsys):
    lines = run_report(capsys, *grid, "--format", "latex", "--reference", grid[0]).out.splitlines()
    header, reference, best, differences, last, _ = (line for line in lines if line.endswith(r"\\"))
    assert header == r"learning\_rate & seeds & dev & test.jsonl \\"
    assert reference == r"0.001 (reference) & 2 & $55.00 \pm 21.21$ & $42.00 \pm 2.83$ \\"
    assert best == r"0.002 & 2 & $\mathbf{61.00} \pm 1.41$ & $51.00 \pm 1.41$ \\"
    assert re.findall(r"\$([+-][\d.]+)\$", differences) == ["+6.00", "+9.00"]
    assert "mathbf" not in last


def test_latex_escapes_special_characters():
    assert escape_latex("[a_b] 50% & \\input{成语}--") == r"{[}a\_b{]} 50\% \& \textbackslash{}input\{成语\}-{}-"


@pytest.mark.skipif(not shutil.which("kpsewhich"), reason="TeX is not installed")
@pytest.mark.parametrize("text", [SPECIAL_TEXT, "成语_词典"], ids=["ascii", "chinese"])
def test_latex_compiles(tmp_path, write_run, capsys, text):
    for file in ["booktabs.sty", *([] if text.isascii() else ["CJKutf8.sty", "gbsnu62.tfm"])]:
        if subprocess.run(["kpsewhich", file], capture_output=True).returncode:
            pytest.skip(f"{file} is not installed")
    directories = [write_run(name, 50, model_name_or_path=name + text) for name in ("*", "[")]
    table = run_report(capsys, *directories, "--format", "latex", "--reference", directories[0]).out
    assert ("CJKutf8" in table) != text.isascii()
    preamble = r"\documentclass{article}\usepackage{booktabs}\tracinglostchars=3"
    if not text.isascii():
        preamble, table = preamble + r"\usepackage{CJKutf8}", rf"\begin{{CJK*}}{{UTF8}}{{gbsn}}{table}\end{{CJK*}}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{table}\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout
    assert (tmp_path / "paper.pdf").is_file()


def test_curves_are_averaged_over_their_common_steps():
    series = average_curves([[(0, 1.0), (4, 5.0), (8, 9.0)], [(0, 3.0), (2, 3.0), (4, 1.0)]])
    assert series.line == [(0, 2), (2, 3), (4, 3)]
    expected_band = [(0, 2 + 2**0.5), (2, 3), (4, 3 + 8**0.5), (4, 3 - 8**0.5), (2, 3), (0, 2 - 2**0.5)]
    np.testing.assert_allclose(series.band, expected_band)
    assert average_curves([[(1, 2.0)]]).band == []


def test_page_has_one_band_and_a_distinct_style_per_setting(tmp_path, write_run, capsys):
    directories = [write_run(f"{n}-{seed}", 50, batch_size=n, seed=seed) for n in range(1, 13) for seed in (1, 2)]
    run_report(capsys, *directories, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    legend = re.findall(r'<li .*?(color="[^"]*" stroke-dasharray="[^"]*").*</svg> (.*)</li>', page)
    assert [label for _, label in legend] == [f"batch_size={n}" for n in range(1, 13)]
    assert len(dict(legend)) == 12
    assert re.findall(r"<g .*?(color=.*)>\s*<title>(.*)</title>", page) == legend * 2
    assert page.count("<polygon") == 24


def save_scores(directory, data_file):
    main(["eval", str(directory), str(data_file), "--save"])


def test_saved_scores_of_some_seeds_keep_the_row_whole(tmp_path, flags, capsys):
    directories = [tmp_path / "1", tmp_path / "2"]
    for directory in directories:
        tiankong.train("baseline", **flags("baseline", seed=int(directory.name), output_dir=directory))
    save_scores(directories[1], SAMPLE / "dev.jsonl")  # already shown as dev
    save_scores(directories[1], SAMPLE / "test.jsonl")
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])["accuracy"]
    [row] = read_csv_report(capsys, *directories)
    assert (row["seeds"], row["test.jsonl"], row["test.jsonl sd"]) == ("1 2", f"{expected:.2f}", "")
    assert "dev.jsonl" not in row
    for format in ("text", "latex"):
        assert "test.jsonl covers 1 of 2 seeds" in run_report(capsys, *directories, "--format", format).out


def test_stopped_run_with_saved_scores_has_its_own_row(tmp_path, runs, capsys):
    finished, stopped = runs / "baseline", shutil.copytree(runs / "baseline", tmp_path / "stopped")
    for file in ("metrics.json", "test_outcomes.jsonl"):
        (stopped / file).unlink()
    with (stopped / "log.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    assert "is skipped" in run_report(capsys, finished, stopped).err

    save_scores(stopped, SAMPLE / "test.jsonl")
    first, second = read_csv_report(capsys, finished, stopped, "--reference", finished, "--html", tmp_path / "a.html")
    assert (second["dev"], second["test.jsonl"], second["test.jsonl p"]) == (first["dev"], first["test.jsonl"], "1")
    assert f"{stopped} stopped before it finished" in run_report(capsys, stopped).out
    assert "(stopped) & 1 &" in run_report(capsys, stopped, "--format", "latex").out


def test_run_without_dev_is_reported(tmp_path, flags, runs, capsys):
    directory, page = tmp_path / "run", tmp_path / "page.html"
    tiankong.train("baseline", **flags("baseline", validation_file="", output_dir=directory))
    [row] = read_csv_report(capsys, directory, "--html", page)
    assert list(row) == ["run", "model", "seeds", "seconds"]
    assert re.findall(r"<figcaption>(.*)<", page.read_text(encoding="utf-8")) == ["Training loss"]

    save_scores(directory, SAMPLE / "test.jsonl")
    row, _ = read_csv_report(capsys, directory, runs / "baseline", "--reference", runs / "baseline", "--html", page)
    assert (row["dev"], row["dev p"]) == ("", "")
    assert 0 < float(row["test.jsonl p"]) <= 1
    assert "(best)" not in page.read_text(encoding="utf-8")


def test_run_that_predates_a_setting_is_grouped_with_its_default(write_run, capsys):
    previous, current = write_run("previous", 40, seed=1), write_run("current", 50, seed=2)
    [metadata] = read_json_lines(previous / "best/tiankong.json")
    del metadata["settings"]["early_stopping_rounds"]
    write_records(previous / "best/tiankong.json", [metadata])
    [row] = read_csv_report(capsys, previous, current)
    assert row["dev"] == "45.00"
