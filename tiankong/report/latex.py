"""Format the score table for a paper, as a LaTeX `table` with booktabs rules."""

import re
from collections.abc import Sequence

from tiankong.io.terminal import escape_controls
from tiankong.report.groups import SeedGroup, is_best_on_dev, list_label_names
from tiankong.report.runs import Split
from tiankong.report.table import ScoreTable, format_deviation

ESCAPES = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    | {char: "{" + char + "}" for char in "[]*"}  # at the start of a row, they would be arguments of \\ or \midrule
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        # The default font encoding has other glyphs at the code points of these.
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
    }
)
PACKAGE_COMMENT = r"% Requires \usepackage{booktabs}."
CHINESE_COMMENT = (
    r"% Chinese requires \usepackage{ctex} with XeLaTeX or, with pdfLaTeX, \usepackage{CJKutf8} and"
    "\n"
    r"% \begin{CJK*}{UTF8}{gbsn} ... \end{CJK*} around this table."
)
MIN_P_VALUE = 0.001  # a smaller one is printed as an upper bound


def format_latex(table: ScoreTable) -> str:
    """Return one row per group, followed by a line of its differences if `table` has a reference."""
    names, splits = list_label_names(table.groups), table.split_labels
    lines = [
        r"\begin{table}",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\begin{{tabular}}{{{'l' * len(names)}{'c' * (1 + len(splits))}}}",
        r"\toprule",
        _format_row([escape_latex(name) for name in (*names, "seeds", *splits.values())]),
        r"\midrule",
    ]
    for group in table.groups:
        cells = [escape_latex(group.settings[name]) for name in names]
        cells[-1] += "" if group.runs[0].is_finished else " (stopped)"
        cells[-1] += " (reference)" if group is table.reference else ""
        lines.append(_format_row([*cells, str(len(group.runs)), *(_format_score(table, group, s) for s in splits)]))
        if any(differences := [_format_comparison(table, group, split) for split in splits]):
            lines.append(_format_row([""] * (len(names) + 1) + differences))
        if table.reference and group is not table.groups[-1]:
            lines.append(r"\addlinespace")
    lines += [r"\bottomrule", r"\end{tabular}", rf"\caption{{{_format_caption(table)}}}", r"\end{table}"]
    body = "\n".join(lines)
    return "\n".join([PACKAGE_COMMENT, *([] if body.isascii() else [CHINESE_COMMENT]), body, ""])


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally. Characters outside ASCII stay UTF-8."""
    return re.sub(r"-(?=-)", "-{}", escape_controls(text).translate(ESCAPES))  # "--" would be a dash ligature


def _format_caption(table: ScoreTable) -> str:
    sentences = [r"Accuracy, or the named score, in percent: mean $\pm$ standard deviation over seeds."]
    if any(is_best_on_dev(group, split, table.groups) for group in table.groups for split in group.splits):
        sentences.append("Bold marks the best setting on dev.")
    if table.comparisons:
        sentences.append(
            "Below each score are its difference from the reference and the $p$-value, "
            "adjusted by Holm's method within each column."
        )
    return " ".join([*sentences, *map(escape_latex, table.list_seed_caveats())])


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_score(table: ScoreTable, group: SeedGroup, split: Split) -> str:
    if split not in group.splits:
        return "--"
    mean, deviation = f"{group.compute_mean_score(split):.2f}", format_deviation(group.list_scores(split))
    if is_best_on_dev(group, split, table.groups):
        mean = rf"\mathbf{{{mean}}}"
    return rf"${mean} \pm {deviation}$" if deviation else f"${mean}$"


def _format_comparison(table: ScoreTable, group: SeedGroup, split: Split) -> str:
    if not (comparison := table.comparisons.get((group, split))):
        return ""
    p_value = comparison.adjusted_p_value
    relation = f"< {MIN_P_VALUE}" if p_value < MIN_P_VALUE else f"= {p_value:.3f}"
    return rf"{{\scriptsize ${comparison.difference:+.2f}$, $p {relation}$}}"
