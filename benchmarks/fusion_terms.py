"""Ablate a trained Fusion model: measure its accuracy with each term set to zero, without retraining.

python benchmarks/fusion_terms.py RUN dev_data.txt
"""

import argparse

import torch

from tiankong import Fusion
from tiankong.data.batching import move_to_device
from tiankong.report.statistics import compare_paired
from tiankong.tasks.cloze.models.fusion import INITIAL_WEIGHTS


def compute_ablation_outcomes(model: Fusion, file: str) -> dict[str, list[bool]]:
    """Return, for each zeroed term, whether each blank's prediction is correct."""
    weights = dict(zip(INITIAL_WEIGHTS, model.start_weights, strict=True))
    terms = {"nothing": torch.zeros(1), **weights, "residuals": model.residuals, "query map": model.query_map}
    is_correct: dict[str, list[bool]] = {name: [] for name in terms}
    passages = model.task.read_examples(file, labeled=True)
    plan = model.build_scorer(passages).build_plan(range(len(passages)))
    for batch in move_to_device(plan.microbatches, model.device):
        encoded = model.encode_blanks(batch.text)
        for name, term in terms.items():
            original = term.clone()
            term.zero_()
            logits = batch.select_candidates(model.compute_logits(batch, encoded))
            is_correct[name] += (logits.argmax(1) == batch.answers).tolist()
            term.copy_(original)
    return is_correct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("file")
    args = parser.parse_args()
    model = Fusion.load(args.run)
    with torch.no_grad(), model.autocast():
        is_correct = compute_ablation_outcomes(model, args.file)
    print("| Without | Accuracy | Change [95% interval] |\n|---|---|---|")
    for name, outcomes in is_correct.items():
        change, accuracy = compare_paired(is_correct["nothing"], outcomes), 100 * sum(outcomes) / len(outcomes)
        print(f"| {name} | {accuracy:.1f} | {change.difference:+.1f} [{change.low:+.1f}, {change.high:+.1f}] |")


if __name__ == "__main__":
    main()
