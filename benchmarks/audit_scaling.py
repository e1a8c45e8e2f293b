"""Measure the CPU time and peak memory of `tiankong audit --format csv --html` on 10 and on 100 policies.

    python benchmarks/audit_scaling.py policies.jsonl --output_dir runs/audit-scaling

The policies are a seeded sample of the file's. Without --tagger and --classifier, two tiny models are trained on the
privacy sample, so that the audit's own work dominates. Each size runs in a new process, and its page is kept.
"""

import argparse
import random
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from synthetic import TINY, get_sample_file, save_random_backbone
from timing import get_peak_gigabytes, run_in_new_process

import tiankong
from tiankong.cli.main import main as run_command
from tiankong.io.files import write_json_lines
from tiankong.io.records import read_documents


def train_tiny_models(directory: Path) -> tuple[str, str]:
    for task in (task for task in ("tag", "classify") if not (directory / task).exists()):
        tiankong.train(
            task,
            model_name_or_path=save_random_backbone(directory / "backbone", "bert", **TINY),
            train_file=get_sample_file(task, "train"),
            validation_file=get_sample_file(task, "dev"),
            output_dir=directory / task,
            learning_rate=3e-3,
            max_steps=150,
            eval_steps=150,
        )
    return str(directory / "tag"), str(directory / "classify")


def measure_audit(arguments: tuple[Path, str, str]) -> list[str]:
    """Audit a file, and return the table cells of the sentence counts, CPU seconds and peak memory."""
    path, tagger, classifier = arguments
    counts = {"all": 0, "scored": 0}
    start = 0.0
    predict, iter_audits = tiankong.Tagger.predict, tiankong.Auditor.iter_audits

    def count_scored(model: tiankong.Tagger, sentences: list[str]) -> object:
        counts["scored"] += len(sentences)
        return predict(model, sentences)

    def count_all(auditor: tiankong.Auditor, texts: list[str], questions: list[str]) -> object:
        nonlocal start
        start = time.process_time()  # after the imports and the models' loading
        for audit in iter_audits(auditor, texts, questions):
            counts["all"] += len(audit["sentences"])
            yield audit

    command = ["audit", str(path), "--tagger", tagger, "--classifier", classifier, "--format", "csv"]
    with (
        patch.object(tiankong.Tagger, "predict", count_scored),
        patch.object(tiankong.Auditor, "iter_audits", count_all),
        path.with_suffix(".csv").open("w", encoding="utf-8") as output,
        redirect_stdout(output),
    ):
        run_command([*command, "--html", str(path.with_suffix(".html"))])
    seconds = time.process_time() - start
    return [
        f"{counts['all']:,}",
        f"{counts['scored']:,}",
        f"{start:.1f}",
        f"{seconds:.1f}",
        f"{get_peak_gigabytes():.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policies", help="JSON Lines with a policy in each record")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--tagger")
    parser.add_argument("--classifier")
    args = parser.parse_args()
    tagger, classifier = args.tagger, args.classifier
    if not tagger or not classifier:  # not in this process, since a child inherits its parent's peak memory
        tagger, classifier = run_in_new_process(train_tiny_models, args.output_dir)
    texts = random.Random(0).sample(list(read_documents(args.policies)), max(args.sizes))
    print("| Policies | Characters | Sentences | Scored | Start-up, s | Audit, s | Peak memory, GB | Page, MB |")
    print("|---" * 8 + "|")
    for size in args.sizes:
        path = args.output_dir / f"{size}.jsonl"
        write_json_lines(path, ({"text": text} for text in texts[:size]))
        cells = run_in_new_process(measure_audit, (path, tagger, classifier))
        page_size = path.with_suffix(".html").stat().st_size / 1e6
        print(f"| {size} | {sum(map(len, texts[:size])):,} | {' | '.join(cells)} | {page_size:.1f} |", flush=True)


if __name__ == "__main__":
    main()
