"""Run the models over a policy's sentences."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from scipy.stats import binomtest

from tiankong.artifacts.layout import read_metadata
from tiankong.audit.categories import CategoryTable
from tiankong.audit.denial import classify_mentions, iter_list_introductions
from tiankong.audit.results import Audit, Clause, Evidence, Mention, QuestionResult, Sentence
from tiankong.audit.sample import is_trained_on_sample
from tiankong.audit.store import TemporaryStore
from tiankong.audit.unwrapping import UnwrappedText, unwrap_text
from tiankong.data.sentences import find_sentence_spans
from tiankong.errors import TiankongError
from tiankong.tasks.classification.model import Classifier
from tiankong.tasks.qa.model import Reader
from tiankong.tasks.qa.task import Answer
from tiankong.tasks.tagging.model import Tagger

type ModelPath = str | os.PathLike[str]
DEFAULT_QUESTION = "请问采集了哪些信息？"
MAX_ANSWERS = 3
N_BEST_SIZE = 200  # candidates among which the non-overlapping answers are selected
# Wrapping a line drops a space beside a Chinese character, so an item's name has none.
ITEM_PADDING = re.compile(r"(?<![!-~])\s+|\s+(?![!-~])")
# ComBERT's labels, which follow China's 2019 self-assessment guide for apps. Any other label is shown as it is.
CLAUSE_NAMES = {
    "exceedlimit": "超期处理方式",
    "storageregion": "存储地",
    "storagetime": "存储时间",
    "aging": "政策时效",
    "query": "查询",
    "correct": "更正",
    "delete": "删除",
    "logout": "注销后的处置",
    "sdk": "SDK 使用说明",
    "repeal": "撤销授权",
}


class Auditor:
    """Load the models once, to audit many policies. Any one model is enough.

    `categories` is a category table or its file. Other keyword arguments, such as `precision`, apply to each model.
    """

    def __init__(
        self,
        tagger: ModelPath | None = None,
        classifier: ModelPath | None = None,
        reader: ModelPath | None = None,
        *,
        categories: CategoryTable | str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        paths = {"tagger": tagger, "classifier": classifier, "reader": reader}
        self.model_paths = {role: os.fspath(path) for role, path in paths.items() if path}
        if not self.model_paths:
            raise TiankongError("an audit requires a tagger, a classifier or a reader")
        self.categories = categories if isinstance(categories, CategoryTable) else CategoryTable(categories)
        self.tagger = Tagger.load(tagger, **settings) if tagger else None
        self.classifier = Classifier.load(classifier, **settings) if classifier else None
        self.reader = Reader.load(reader, **settings, n_best_size=N_BEST_SIZE) if reader else None
        self.is_demonstration = any(map(is_trained_on_sample, self.model_paths.values()))
        self._empty_clauses: list[Clause] = []
        if self.classifier:
            self._empty_clauses = _build_empty_clauses(self.model_paths["classifier"], self.classifier.labels)

    def audit(self, text: str, questions: Sequence[str] = ()) -> Audit:
        """Return the personal data, clauses and answers in `text`, with character offsets into it."""
        [audit] = self.iter_audits([text], questions)
        return audit

    def iter_audits(self, texts: Iterable[str], questions: Sequence[str] = ()) -> Iterator[Audit]:
        """Audit each of `texts`, in constant memory. A sentence that repeats in any of them is scored once."""
        questions = [questions] if isinstance(questions, str) else questions
        if questions and not self.reader:
            raise TiankongError("questions require a reader (--reader)")
        with closing(TemporaryStore()) as cache:
            for text in texts:
                yield self._audit_text(text, questions or [DEFAULT_QUESTION], cache)

    def _audit_text(self, text: str, questions: Sequence[str], cache: TemporaryStore) -> Audit:
        unwrapped = unwrap_text(text)
        spans = find_sentence_spans(unwrapped.text)
        sentences = []
        for start, end in spans:
            original_start, original_end = unwrapped.get_original_span(start, end)
            sentences.append(Sentence(start=original_start, end=original_end, sentence=unwrapped.text[start:end]))
        mentions = list(self._iter_mentions(text, unwrapped, spans, cache))
        return {
            "text": text,
            "demonstration": self.is_demonstration,
            "models": dict(self.model_paths),
            "sentences": sentences,
            "personal_data": [mention for mention in mentions if mention["status"] == "collected"],
            "denied_personal_data": [mention for mention in mentions if mention["status"] == "denied"],
            "clauses": list(self._iter_clauses(text, sentences, cache)),
            "questions": list(self._iter_answers(text, unwrapped, questions)),
        }

    def _iter_mentions(
        self, text: str, unwrapped: UnwrappedText, sentence_spans: list[tuple[int, int]], cache: TemporaryStore
    ) -> Iterator[Mention]:
        if not self.tagger:
            return
        sentences = [unwrapped.text[start:end] for start, end in sentence_spans]
        predictions = cache.compute_cached("tagger", sentences, self.tagger.predict)
        for index, introduction in enumerate(iter_list_introductions(sentences)):
            spans, offset = predictions[index]["spans"], sentence_spans[index][0]
            statuses = classify_mentions(
                sentences[index], [(span["start"], span["end"]) for span in spans], introduction
            )
            for span, status in zip(spans, statuses, strict=True):
                start, end = unwrapped.get_original_span(offset + span["start"], offset + span["end"])
                item = ITEM_PADDING.sub("", span["text"])
                entry = self.categories.find_entry(item)
                yield {
                    "start": start,
                    "end": end,
                    "type": span["type"],
                    "text": text[start:end],
                    "item": item,
                    "name": entry.name if entry else item,
                    "category": entry.category if entry else None,
                    "sensitive": entry.is_sensitive if entry else None,
                    "status": status,
                    "sentence_index": index,
                }

    def _iter_clauses(self, text: str, sentences: list[Sentence], cache: TemporaryStore) -> Iterator[Clause]:
        if not self.classifier:
            return
        texts = [sentence["sentence"] for sentence in sentences]
        predictions = cache.compute_cached("classifier", texts, self.classifier.predict)

        def build_evidence(index: int, label: str) -> Evidence:
            sentence, probability = sentences[index], predictions[index]["probabilities"][label]
            original_text = text[sentence["start"] : sentence["end"]]
            return {**sentence, "text": original_text, "sentence_index": index, "probability": probability}

        for clause in self._empty_clauses:
            label = clause["label"]
            ranking = sorted(range(len(texts)), key=lambda index: -predictions[index]["probabilities"][label])
            evidence = [build_evidence(index, label) for index in ranking if label in predictions[index]["labels"]]
            closest = build_evidence(ranking[0], label) if ranking and not evidence else None
            yield {**clause, "evidence": evidence, "closest": closest}

    def _iter_answers(self, text: str, unwrapped: UnwrappedText, questions: Sequence[str]) -> Iterator[QuestionResult]:
        if not self.reader:
            return
        predictions = self.reader.predict([{"context": unwrapped.text, "question": question} for question in questions])
        for question, prediction in zip(questions, predictions, strict=True):
            candidates = [answer for answer in prediction["best"] if answer["answer"]] if prediction["answer"] else []
            answers: list[Answer] = []
            for answer in _select_non_overlapping(candidates):
                start, end = unwrapped.get_original_span(answer["start"], answer["end"])
                answers.append({**answer, "answer": text[start:end], "start": start, "end": end})
            no_answer_score = prediction["no_answer_score"] if self.reader.can_abstain else None
            yield {"question": question, "answers": answers, "no_answer_score": no_answer_score}


def _build_empty_clauses(classifier: str, labels: list[str]) -> list[Clause]:
    """Return a clause without evidence for each label, with its dev recall and that recall's 95% Wilson interval."""
    dev_scores = (read_metadata(classifier) or {}).get("dev", {}).get("labels", {})
    clauses: list[Clause] = []
    for label in labels:
        support, recall, interval = dev_scores.get(label, {}).get("support", 0), None, None
        if support:
            recall = dev_scores[label]["recall"]
            bounds = binomtest(round(recall * support / 100), support).proportion_ci(method="wilson")
            interval = [100 * float(bound) for bound in bounds]
        clauses.append(
            {
                "label": label,
                "name": CLAUSE_NAMES.get(label.lower(), label),
                "evidence": [],
                "closest": None,
                "dev_recall": recall,
                "dev_recall_interval": interval,
                "dev_support": support,
            }
        )
    return clauses


def _select_non_overlapping(answers: Iterable[Answer]) -> list[Answer]:
    """Greedily select up to `MAX_ANSWERS` disjoint spans from `answers`, which are sorted by descending score."""
    selected: list[Answer] = []
    for answer in answers:
        if all(answer["end"] <= other["start"] or other["end"] <= answer["start"] for other in selected):
            selected.append(answer)
    return selected[:MAX_ANSWERS]
