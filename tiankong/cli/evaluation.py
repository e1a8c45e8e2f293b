"""Scoring several files with one model, and adding the results to its run."""

from collections.abc import Sequence

from tiankong.artifacts.evaluations import write_evaluation
from tiankong.artifacts.run_directory import RunDirectory
from tiankong.core.acceleration import enable_optimizations
from tiankong.core.inference import predict_distributed
from tiankong.core.model import AnyModel
from tiankong.core.task import Metrics
from tiankong.io.files import hash_file
from tiankong.runtime.distributed import DistributedContext
from tiankong.training.splits import label_files, validate_regular_files


def evaluate_files(model: AnyModel, paths: Sequence[str], run: RunDirectory | None) -> dict[str, Metrics]:
    """Return the metrics by file name, and save them with the outcomes in `run`, if provided."""
    if run:
        validate_regular_files(paths)
    files = label_files(paths)
    splits = {name: model.task.read_examples(path, labeled=True) for name, path in files.items()}
    all_examples = [example for examples in splits.values() for example in examples]
    model.validate_examples(all_examples)
    character_count = sum(len(example.text) for example in all_examples)
    enable_optimizations(model, DistributedContext(), token_count=character_count, has_backward=False)
    metrics = {}
    for name, examples in splits.items():
        predictions = predict_distributed(model, examples, DistributedContext())
        metrics[name] = model.task.compute_metrics(examples, predictions)
        if run and (best := run.read_best_metadata()):
            write_evaluation(
                run.path,
                {
                    "file": name,
                    "path": files[name],
                    "sha256": hash_file(files[name]),
                    "step": best["step"],
                    "metrics": metrics[name],
                    "outcomes": list(model.task.iter_outcomes(examples, predictions, ())),
                },
            )
    return metrics
