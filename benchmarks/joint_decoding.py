"""Regroup a labeled ChID file into the competition format, and score it with joint and with greedy decoding.

    python benchmarks/joint_decoding.py RUN dev_data.txt

A group is up to seven blanks with different answers, selected to share candidates, and ten candidates in all.
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

import tiankong
from tiankong.report.statistics import compare_paired
from tiankong.tasks.cloze.data.readers import BLANK, Passage, read_passages

MAX_BLANKS, CANDIDATE_COUNT = 7, 10


def build_groups(passages: list[Passage]) -> Iterator[dict[str, Any]]:
    generator = random.Random(0)
    remaining = [passage for passage in passages if 0 < len(set(passage.gold)) == len(passage.gold) <= MAX_BLANKS]
    while remaining:
        group: list[Passage] = []
        gold: list[str] = []
        candidate_counts: Counter[str] = Counter()
        while eligible := [p for p in remaining if len(gold) + len(p.gold) <= MAX_BLANKS and not {*gold} & {*p.gold}]:
            closest = max(eligible, key=lambda passage: sum(candidate_counts[idiom] for idiom in passage.gold))
            remaining.remove(closest)
            group.append(closest)
            gold += closest.gold
            candidate_counts.update(idiom for options in closest.candidates for idiom in options)
        candidates = list(dict.fromkeys([*gold, *(idiom for idiom, _ in candidate_counts.most_common())]))[
            :CANDIDATE_COUNT
        ]
        generator.shuffle(candidates)
        yield {"content": [p.text.replace(BLANK, "#idiom0#") for p in group], "candidates": candidates, "gold": gold}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file")
    args = parser.parse_args()
    records = list(build_groups(read_passages(args.file, labeled=True)))
    greedy, joint = [], []
    for record, prediction in zip(records, tiankong.load(args.model).predict(records), strict=True):
        for gold, answer, row in zip(record["gold"], prediction["answers"], prediction["probabilities"], strict=True):
            greedy.append(record["candidates"][row.index(max(row))] == gold)
            joint.append(answer == gold)
    gain = compare_paired(greedy, joint)
    print(
        f"{len(joint):,} blanks in {len(records):,} groups: greedy {100 * sum(greedy) / len(greedy):.2f}, "
        f"joint {100 * sum(joint) / len(joint):.2f}, gain {gain.difference:+.2f} [{gain.low:+.1f}, {gain.high:+.1f}]"
    )


if __name__ == "__main__":
    main()
