"""Time each command, start-up included, and its Python call on a loaded model, on a small input and a 10x larger one.

    python benchmarks/commands.py --run runs/qa questions.jsonl --run runs/tag sentences.csv --raw_text policies.txt \\
        --dictionary data/idiom.json

Each run's file has one record per line, after a header if it is a .csv. `eval`, `train` and `report` use the first
run. --raw_text is mined, and it is audited if the runs include a tagger and a classifier.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from timing import measure_seconds

import tiankong
from tiankong.audit.policies import read_policy
from tiankong.io.records import read_documents, read_json_records
from tiankong.io.text_file import TextFile
from tiankong.registry import TASKS
from tiankong.tasks.cloze.models.base import ClozeModel
from tiankong.tasks.cloze.suggest import VocabularyModel

SCALES = (1, 10)
RECORD_COUNT = 10


def run_command(arguments: list[str]) -> None:
    subprocess.run([sys.executable, "-m", "tiankong", *arguments], check=True, capture_output=True)


def print_timings[T](
    label: str,
    size: str,
    inputs: Sequence[T],
    build_arguments: Callable[[T], Sequence[object]],
    function: Callable[[T], object] | None = None,
) -> None:
    """Print a table row with the seconds of the command, and of the equivalent `function`, on each of `inputs`."""
    commands = [partial(run_command, list(map(str, build_arguments(value)))) for value in inputs]
    calls = [partial(function, value) for value in inputs] if function else []
    cells = [label, size]
    for jobs, digits in ((commands, 1), (calls, 2)):
        cells += [f"{measure_seconds(job):.{digits}f}" for job in jobs] + [""] * (len(SCALES) - len(jobs))
    print(f"| {' | '.join(cells)} |", flush=True)


def write_scaled_files(directory: Path, suffix: str, build_text: Callable[[int], str]) -> list[Path]:
    paths = [directory / f"{scale}{suffix}" for scale in SCALES]
    for scale, path in zip(SCALES, paths, strict=True):
        path.write_text(build_text(scale), encoding="utf-8")
    return paths


def time_model(run: str, file: Path, directory: Path, *, is_first: bool) -> str:
    """Time the commands that read `run`, and return the name of its model's class."""
    model, header_count = tiankong.load(run), int(file.suffix == ".csv")
    lines = list(islice(TextFile(file).iter_lines(), header_count + RECORD_COUNT * SCALES[-1]))
    files = write_scaled_files(directory, file.suffix, lambda n: "".join(lines[: header_count + RECORD_COUNT * n]))
    name, size = type(model).__name__, f"{RECORD_COUNT} records"
    model.predict(files[0])  # warm-up
    print_timings(f"`predict`, {name}", size, files, lambda path: ["predict", run, path], model.predict)
    if is_first:
        print_timings(f"`eval`, {name}", size, files, lambda path: ["eval", run, path], model.evaluate)
        [task] = (key for key, entry in TASKS.items() if entry.class_name == name)
        train = ["train", task, "--model_name_or_path", run, "--num_train_epochs", 1, "--validation_file", files[0]]
        label = f"`train {task}`, 1 epoch"
        print_timings(label, size, files, lambda path: [*train, "--train_file", path, "--output_dir", f"{path}.run"])
        weights = shutil.ignore_patterns("*.safetensors", "*.pt")
        copies = [shutil.copytree(run, directory / f"copy{index}", ignore=weights) for index in range(SCALES[-1])]
        page = directory / "page.html"
        print_timings("`report --html`", "1 run", SCALES, lambda count: ["report", *copies[:count], "--html", page])
    if isinstance(model, ClozeModel) and isinstance(model, VocabularyModel):
        time_suggester(run, tiankong.Suggester(model), directory)
    return name


def time_suggester(run: str, suggester: tiankong.Suggester, directory: Path) -> None:
    texts, size = ["他__地钻研棋谱。" * scale for scale in SCALES], f"{len(suggester.words):,} idioms"
    suggester.suggest(texts[0])  # warm-up
    label, outputs = f"`suggest`, {type(suggester.model).__name__}", [directory / "vectors"]
    print_timings(label, "1 blank", texts, lambda text: ["suggest", run, text], suggester.suggest)
    print_timings("`nearest`", size, suggester.words[:1], lambda word: ["nearest", run, word], suggester.nearest)
    print_timings("`vectors`", size, outputs, lambda path: ["vectors", run, "--output", path], suggester.export_vectors)


def time_audit(tagger: str, classifier: str, text: str, directory: Path) -> None:
    auditor = tiankong.Auditor(tagger, classifier)
    flags = ["--tagger", tagger, "--classifier", classifier, "--html", directory / "page.html"]
    print_timings(
        "`audit`",
        "1,000 characters",
        write_scaled_files(directory, ".txt", lambda scale: text[: 1000 * scale]),
        lambda path: ["audit", path, *flags],
        lambda path: auditor.audit(read_policy(path)),
    )


def time_prepare_and_mine(dictionary: str, backbone: str, text: str, directory: Path) -> None:
    entries = [entry for _, entry in read_json_records(dictionary)]
    idiom_directory, mined_file = directory / "idioms", directory / "mined.jsonl"
    print_timings(
        "`prepare`",
        f"{len(entries) // SCALES[-1]:,} idioms",
        write_scaled_files(directory, ".json", lambda scale: json.dumps(entries[: len(entries) * scale // SCALES[-1]])),
        lambda path: [
            "prepare",
            "--model_name_or_path",
            backbone,
            "--output_dir",
            idiom_directory,
            "--dictionary_file",
            path,
        ],
        lambda path: tiankong.prepare(path, backbone, idiom_directory),
    )
    print_timings(
        "`mine`",
        "100,000 characters",
        write_scaled_files(directory, ".txt", lambda scale: text[: 100_000 * scale]),
        lambda path: ["mine", path, "--idiom_dir", idiom_directory, "--output", mined_file],
        partial(tiankong.mine, idiom_dir=idiom_directory, output=mined_file),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", nargs=2, action="append", required=True, metavar=("RUN", "FILE"))
    parser.add_argument("--raw_text", required=True)
    parser.add_argument("--dictionary", required=True)
    args = parser.parse_args()
    print("| Work | Small input | Command, s | on 10x | Python, s | on 10x |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, text = Path(temporary_directory), "".join(read_documents(args.raw_text))
        runs = {
            time_model(run, Path(file), directory, is_first=index == 0): run
            for index, (run, file) in enumerate(args.run)
        }
        if runs.keys() >= {"Tagger", "Classifier"}:
            time_audit(runs["Tagger"], runs["Classifier"], text, directory)
        time_prepare_and_mine(args.dictionary, args.run[0][0], text, directory)


if __name__ == "__main__":
    main()
