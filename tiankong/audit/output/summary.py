"""The terminal summary of an audit."""

from collections.abc import Iterable, Iterator

from tiankong.audit.categories import CategoryTable
from tiankong.audit.output import wording
from tiankong.audit.output.groups import group_mentions
from tiankong.audit.results import Clause, Mention, PolicyAudit, SkippedInput
from tiankong.io.terminal import CONTROLS

MAX_ITEMS_SHOWN = 30  # of each category


def format_preamble(skipped: Iterable[SkippedInput], *, demonstration: bool) -> str:
    lines = [f"未分析：{entry['policy']}（{entry['reason']}）" for entry in skipped]
    return _join_lines(wording.get_notices(demonstration=demonstration) + lines)


def format_summary(audit: PolicyAudit, table: CategoryTable) -> str:
    lines = ["", f"{audit['policy']}（{len(audit['text']):,} 字）"]
    if "tagger" in audit["models"]:
        lines += _iter_item_lines(wording.COLLECTED_TITLE, audit["personal_data"], table)
    if audit["denied_personal_data"]:
        lines += _iter_item_lines(wording.DENIED_TITLE, audit["denied_personal_data"], table)
    if audit["clauses"]:
        lines += ["条款：", *(line for clause in audit["clauses"] for line in _iter_clause_lines(clause))]
    for result in audit["questions"]:
        answers = [
            f"  {answer['score']:.2f}  {wording.truncate_text(answer['answer'])}" for answer in result["answers"]
        ]
        lines += [f"问：{result['question']}", *(answers or [f"  {wording.format_no_answer(result)}"])]
    return _join_lines(lines)


def _iter_item_lines(title: str, mentions: list[Mention], table: CategoryTable) -> Iterator[str]:
    groups = group_mentions(mentions, table)
    yield f"{title}：{sum(map(len, groups.values()))} 项" if groups else f"{title}：未找到"
    for category, items in groups.items():
        names = ["/".join(item.spellings) + "【敏感】" * item.is_sensitive for item in items[:MAX_ITEMS_SHOWN]]
        yield f"  {category or wording.UNCATEGORIZED}：{'、'.join(names)}" + "……" * (len(items) > MAX_ITEMS_SHOWN)


def _iter_clause_lines(clause: Clause) -> Iterator[str]:
    if evidence := clause["evidence"]:
        yield f"  {clause['name']}：{len(evidence)} 句，如：{wording.truncate_text(evidence[0]['sentence'])}"
        return
    yield f"  {clause['name']}：未找到（{wording.format_recall(clause)}）"
    if closest := clause["closest"]:
        yield f"    最接近的句子（{closest['probability']:.2f}）：{wording.truncate_text(closest['sentence'])}"


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(CONTROLS.sub(" ", line) + "\n" for line in lines)
