"""Score the rule that tells collected items from denied ones, beside always saying "collected".

    python benchmarks/audit_status.py labeled.jsonl

A record is {"text": SENTENCE, "spans": [{"start", "end", "status"}]}, and a status is "collected" or "denied".
"""

import argparse
from collections import Counter

from tiankong.audit.denial import classify_mentions
from tiankong.io.records import read_json_records


def score_file(path: str) -> str:
    """Return the file's table row. A sentence is correct if all of its items are."""
    items, sentences = Counter[tuple[str, str]](), Counter[str]()
    for _, record in read_json_records(path):
        expected = [span["status"] for span in record["spans"]]
        predicted = classify_mentions(record["text"], [(span["start"], span["end"]) for span in record["spans"]])
        items.update(zip(expected, predicted, strict=True))
        sentences.update(all=1, correct=predicted == expected, baseline="denied" not in expected)
    found, missed, spurious = items["denied", "denied"], items["denied", "collected"], items["collected", "denied"]
    cells = [
        f"{sentences['correct']:d} / {sentences['baseline']:d} / {sentences['all']}",
        f"{items.total() - missed - spurious} / {items.total() - found - missed} / {items.total()}",
        f"{found} of {found + missed}",
    ]
    return f"| {path} | {' | '.join(cells)} | {spurious} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    paths = parser.parse_args().files
    print("| File | Sentences: rule / baseline / all | Items: rule / baseline / all | Denials found | False denials |")
    print("|---" * 5 + "|", *map(score_file, paths), sep="\n")


if __name__ == "__main__":
    main()
