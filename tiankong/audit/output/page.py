"""Audits as one HTML page, in Chinese."""

import datetime
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tiankong.audit.categories import DEFAULT_CATEGORY_FILE, CategoryTable
from tiankong.audit.output import wording
from tiankong.audit.output.groups import group_mentions, list_categories
from tiankong.audit.results import Audit, DataStatus, Mention, PolicyAudit, SkippedInput, list_mentions
from tiankong.io.files import open_atomic_file
from tiankong.io.pages import ENVIRONMENT
from tiankong.version import __version__

MAX_TITLE_LENGTH = 16
WRAP_BREAK = re.compile(r"(?<![!-~])\n\s*|\n\s*+(?![!-~])")  # in a sentence, unless between Latin words


@dataclass
class MarkedSentence:
    separator: str  # the whitespace before the sentence, without blank lines
    segments: list[tuple[str, DataStatus | None]]
    is_evidence: bool
    is_cited: bool


def write_page(
    path: Path, iter_audits: Callable[[], Iterable[PolicyAudit]], skipped: Sequence[SkippedInput], table: CategoryTable
) -> None:
    """Stream the page to `path`. `iter_audits` is called once for each pass, and yields at least one audit."""
    policy_count, used_categories = 0, set()
    for audit in iter_audits():
        policy_count += 1
        used_categories |= {mention["category"] for mention in list_mentions(audit)}
    chunks = ENVIRONMENT.get_template("audit.html").generate(
        iter_audits=iter_audits,
        first_audit=next(iter(iter_audits())),
        policy_count=policy_count,
        skipped=skipped,
        categories=[category for category in list_categories(table) if category in used_categories],
        category_file=None if table.path == DEFAULT_CATEGORY_FILE else table.path,
        date=datetime.date.today(),
        version=__version__,
        wording=wording,
        group_mentions=partial(group_mentions, table=table),
        iter_marked_sentences=iter_marked_sentences,
        find_sentence_index=find_sentence_index,
        find_title=find_title,
    )
    with open_atomic_file(path) as file:
        file.writelines(chunk.encode(errors="replace") for chunk in chunks)


def find_title(audit: Audit) -> str:
    """Return the start of the first sentence with a word, which identifies a record that has no name."""
    title = next(
        (sentence["sentence"] for sentence in audit["sentences"] if re.search(r"\w", sentence["sentence"])), ""
    )
    return wording.truncate_text(title.strip("#* "), MAX_TITLE_LENGTH)


def find_sentence_index(audit: Audit, offset: int) -> int:
    return next(index for index, sentence in enumerate(audit["sentences"]) if offset < sentence["end"])


def iter_marked_sentences(audit: Audit) -> Iterator[MarkedSentence]:
    """Yield the policy's sentences, each split at the boundaries of its mentions."""
    text, offset = audit["text"], 0
    mentions: dict[int, list[Mention]] = defaultdict(list)
    for mention in list_mentions(audit):
        mentions[mention["sentence_index"]].append(mention)
    evidence = {sentence["sentence_index"] for clause in audit["clauses"] for sentence in clause["evidence"]}
    cited = {*evidence, *mentions}
    cited |= {clause["closest"]["sentence_index"] for clause in audit["clauses"] if clause["closest"]}
    cited |= {
        find_sentence_index(audit, answer["start"]) for result in audit["questions"] for answer in result["answers"]
    }
    for index, sentence in enumerate(audit["sentences"]):
        separator, offset = re.sub(r"(?s).*\n", "\n", text[offset : sentence["start"]], count=1), sentence["start"]
        segments: list[tuple[str, DataStatus | None]] = []
        for mention in mentions[index]:
            segments += [(text[offset : mention["start"]], None), (mention["text"], mention["status"])]
            offset = mention["end"]
        segments.append((text[offset : sentence["end"]], None))
        offset = sentence["end"]
        segments = [(WRAP_BREAK.sub("", segment), status) for segment, status in segments]
        yield MarkedSentence(separator, segments, index in evidence, index in cited)
