"""Audits as CSV: a row for each finding, or a matrix with a row for each policy."""

from collections.abc import Iterable, Iterator, Sequence

from tiankong.audit.categories import CategoryTable
from tiankong.audit.output.groups import list_categories
from tiankong.audit.results import Clause, PolicyAudit, SkippedInput, list_mentions
from tiankong.io.tables import format_csv
from tiankong.io.terminal import escape_controls

FINDING_COLUMNS = ("policy", "kind", "item", "category", "status", "start", "end", "sentence")
UNCATEGORIZED = "uncategorized"

type Row = Sequence[object]


def format_row(row: Row) -> str:
    return format_csv([[escape_controls(str(cell)) for cell in row]])


def iter_finding_rows(audits: Iterable[PolicyAudit], skipped: Iterable[SkippedInput]) -> Iterator[Row]:
    yield FINDING_COLUMNS
    for entry in skipped:
        yield entry["policy"], "file", "", "", "skipped", "", "", entry["reason"]
    for audit in audits:
        yield from ((audit["policy"], *row) for row in _iter_findings(audit))


def _iter_findings(audit: PolicyAudit) -> Iterator[Row]:
    for mention in list_mentions(audit):
        category, sentence = mention["category"] or UNCATEGORIZED, audit["sentences"][mention["sentence_index"]]
        yield (
            "data",
            mention["item"],
            category,
            mention["status"],
            mention["start"],
            mention["end"],
            sentence["sentence"],
        )
    for clause in audit["clauses"]:
        locations: list[Row] = [
            (evidence["start"], evidence["end"], evidence["sentence"]) for evidence in clause["evidence"]
        ]
        for location in locations or [("", "", "")]:
            yield "clause", clause["label"], clause["name"], _get_clause_status(clause), *location
    for result in audit["questions"]:
        for answer in result["answers"]:
            yield "question", result["question"], "", "found", answer["start"], answer["end"], answer["answer"]
        if not result["answers"]:
            yield "question", result["question"], "", "not_found", "", "", ""


def iter_matrix_rows(
    audits: Iterable[PolicyAudit], skipped: Iterable[SkippedInput], table: CategoryTable
) -> Iterator[Row]:
    """Yield a column for each clause and each category. A category is denied if all of its mentions are."""
    cells: dict[str, str] = {}
    for index, audit in enumerate(audits):
        cells = {f"clause:{clause['label']}": _get_clause_status(clause) for clause in audit["clauses"]}
        if "tagger" in audit["models"]:
            mentions = audit["denied_personal_data"] + audit["personal_data"]
            statuses = {mention["category"]: mention["status"] for mention in mentions}
            cells |= {f"data:{key or UNCATEGORIZED}": statuses.get(key, "not_found") for key in list_categories(table)}
        if index == 0:
            yield "policy", *cells, "skipped"
        yield audit["policy"], *cells.values(), ""
    for entry in skipped:
        yield entry["policy"], *[""] * len(cells), entry["reason"]


def _get_clause_status(clause: Clause) -> str:
    return "found" if clause["evidence"] else "not_found"
