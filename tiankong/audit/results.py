"""The result of an audit, as `--format json` prints it. Offsets are character indices into the policy's text."""

from typing import Literal, TypedDict

from tiankong.tasks.qa.task import Answer

type DataStatus = Literal["collected", "denied"]


class Sentence(TypedDict):
    start: int
    end: int  # exclusive
    sentence: str  # with wrapped lines joined


class Mention(TypedDict):
    """An occurrence of an item of personal data."""

    start: int
    end: int
    type: str
    text: str  # the policy's text from `start` to `end`
    item: str  # with wrapped lines joined
    name: str  # the item's name in the category table, or else `item`
    category: str | None  # None if the table doesn't have the item
    sensitive: bool | None
    status: DataStatus
    sentence_index: int


class Evidence(Sentence):
    text: str
    sentence_index: int
    probability: float


class Clause(TypedDict):
    label: str
    name: str
    evidence: list[Evidence]  # by descending probability
    closest: Evidence | None  # the most probable sentence, if there is no evidence
    dev_recall: float | None  # in percent; None if the dev set has no such sentence
    dev_recall_interval: list[float] | None
    dev_support: int


class QuestionResult(TypedDict):
    question: str
    answers: list[Answer]  # empty if the reader abstains
    no_answer_score: float | None  # None if the reader can't abstain


class Audit(TypedDict):
    text: str
    demonstration: bool
    models: dict[str, str]  # the paths of the provided models, by "tagger", "classifier" and "reader"
    sentences: list[Sentence]
    personal_data: list[Mention]
    denied_personal_data: list[Mention]
    clauses: list[Clause]
    questions: list[QuestionResult]


class PolicyAudit(Audit):
    """The audit of a file or of a record in it."""

    policy: str


class SkippedInput(TypedDict):
    """A file, or a part of one, that was not audited."""

    policy: str
    reason: str


def list_mentions(audit: Audit) -> list[Mention]:
    """Return the collected and the denied mentions, in the order of the text."""
    return sorted(audit["personal_data"] + audit["denied_personal_data"], key=lambda mention: mention["start"])
