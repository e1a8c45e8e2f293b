"""Measure `check` and `suggest` on a labeled cloze file, whose wrong candidates stand for misused idioms.

python benchmarks/idiom_check.py RUN dev_data.txt [--synonyms relations.jsonl]
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence

import numpy as np
from scipy.stats import mannwhitneyu

from tiankong import Checker, Fusion
from tiankong.data.sentences import find_sentence_spans
from tiankong.io.records import read_json_records
from tiankong.tasks.cloze.data.frequencies import get_jieba_count
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.fit import convert_logits, iter_answers, iter_raw_scores

TIMED_SENTENCES = 40


def measure_scores(checker: Checker, model: Fusion, passages: Sequence[Passage]) -> dict[str, object]:
    """Score all candidates of a blank from one forward pass, as `check` scores the one that a text has.

    An unjudged idiom gets an infinite score, since it is never flagged.
    """
    answers = [answer for passage in passages for answer in iter_answers(passage)]
    candidates = [options for passage in passages for options in passage.candidates]
    words, index, calibration = checker.suggester.words, model.dictionary.index, checker.calibration
    correct, wrong, ranks, dictionary_ranks = list[float](), list[float](), [], []
    size, threshold = len(model.vocabulary), checker.threshold or -np.inf
    for answer, options, row in zip(answers, candidates, iter_raw_scores(model, words, answers, None), strict=True):
        gold_score = row[index[answer.idiom]] if answer.idiom in index else -np.inf
        dictionary_ranks.append(int((row > gold_score).sum()))
        ranks.append(int((row[:size] > gold_score).sum()) if answer.idiom in model.vocabulary.index else size)
        raw_scores = convert_logits(row[:size])
        for idiom in options:
            score = (
                calibration.compute_score(idiom, raw_scores[index[idiom]].item())
                if calibration.is_judged(idiom)
                else np.inf
            )
            (correct if idiom == answer.idiom else wrong).append(score)
    correct_scores, wrong_scores = np.array(correct), np.array(wrong)
    thirds = np.array_split(np.argsort([get_jieba_count(answer.idiom) for answer in answers], kind="stable"), 3)
    return {
        "blanks": len(answers),
        "auc": mannwhitneyu(correct_scores, wrong_scores).statistic / len(correct) / len(wrong),
        "flagged_at_5_percent_false_alarms": np.mean(wrong_scores < np.sort(correct_scores)[len(correct) // 20]),
        "flagged_at_saved_threshold": np.mean(wrong_scores < threshold),
        "false_alarms_at_saved_threshold": np.mean(correct_scores < threshold),
        "false_alarms_from_rare_to_common": [np.mean(correct_scores[part] < threshold) for part in thirds],
        "unjudged_correct_and_wrong": [np.mean(np.isinf(scores)) for scores in (correct_scores, wrong_scores)],
        "vocabulary_top_1_and_10": [np.mean(np.array(ranks) < top) for top in (1, 10)],
        "dictionary_top_1_and_10": [np.mean(np.array(dictionary_ranks) < top) for top in (1, 10)],
    }


def measure_latency(checker: Checker, passages: Sequence[Passage]) -> dict[str, object]:
    texts = ["".join(next(iter_answers(passage))) for passage in passages[:TIMED_SENTENCES]]
    sentences = [text[start:end] for text in texts for start, end in find_sentence_spans(text)]
    sentences = [text for text in sentences if checker.matcher.find_matches_as_indexes(text)][:TIMED_SENTENCES]
    checker.check(sentences[0])
    seconds = []
    for text in [*sentences, "\n".join(sentences)]:
        start_time = time.perf_counter()
        checker.check(text)
        seconds.append(time.perf_counter() - start_time)
    return {
        "sentence_characters": statistics.mean(map(len, sentences)),
        "sentence_seconds_median_and_max": [statistics.median(seconds[:-1]), max(seconds[:-1])],
        "batched_seconds_per_sentence": seconds[-1] / len(sentences),
    }


def measure_synonyms(checker: Checker, model: Fusion, path: str) -> dict[str, object]:
    """Count the idioms with a synonym in the vocabulary, and those with one among their ten nearest."""
    index, is_hit = model.vocabulary.index, []
    for _, record in read_json_records(path):
        synonyms = (set(record["synonyms"]) - {record["idiom"]}) & index.keys()
        if record["idiom"] in index and synonyms:
            is_hit.append(any(row["idiom"] in synonyms for row in checker.suggester.nearest(record["idiom"], 10)))
    return {"idioms_with_synonym": len(is_hit), "synonym_in_nearest_10": statistics.mean(is_hit)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("file")
    parser.add_argument("--synonyms", help='JSON Lines with "idiom" and "synonyms"')
    args = parser.parse_args()
    model = Fusion.load(args.run)
    checker, passages = Checker(model), model.task.read_examples(args.file, labeled=True)
    results = measure_latency(checker, passages) | measure_scores(checker, model, passages)
    print(json.dumps(results | (measure_synonyms(checker, model, args.synonyms) if args.synonyms else {}), indent=1))


if __name__ == "__main__":
    main()
