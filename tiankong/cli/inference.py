"""The commands that load a model: `eval`, `predict`, `suggest`, `nearest` and `vectors`."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiankong.artifacts.layout import list_run_inputs, read_description
from tiankong.artifacts.protected import validate_output_path
from tiankong.cli.common import AddCommand, print_json
from tiankong.config.flags import Flags
from tiankong.config.settings import ReaderSettings
from tiankong.errors import TiankongError
from tiankong.io.files import open_atomic_file
from tiankong.io.terminal import encode_json_line, escape_controls
from tiankong.tasks.cloze.data.competition import list_answer_files
from tiankong.tasks.cloze.settings import ClozeInferenceSettings
from tiankong.tasks.qa.settings import QAInferenceSettings

if TYPE_CHECKING:
    from tiankong.artifacts.run_directory import RunDirectory
    from tiankong.core.model import AnyModel
    from tiankong.tasks.cloze.suggest import Suggester

type LoadFlags = dict[str, Any]  # argparse's values for `load`: the settings, `model_file` and `ensemble`


class AnyModelSettings(QAInferenceSettings, ClozeInferenceSettings, ReaderSettings):
    """The flags of `eval` and `predict`. A model rejects those of other tasks."""


def add_commands(add_command: AddCommand) -> None:
    eval_parser = add_command("eval", run_eval, "score a model on labeled files, as one JSON object")
    predict_parser = add_command("predict", run_predict, "write a model's predictions as JSON Lines, in input order")
    for parser in (eval_parser, predict_parser):
        add_model_flags(parser, AnyModelSettings, allows_zero_shot=True)
        parser.add_argument(
            "--ensemble", nargs="+", default=argparse.SUPPRESS, metavar="RUN", help="QA: average logits with these runs"
        )
    eval_parser.add_argument("files", metavar="FILE", nargs="+")
    eval_parser.add_argument("--save", action="store_true", help="add the scores and outcomes to the run, for `report`")
    predict_parser.add_argument("file", metavar="FILE", type=Path)
    predict_parser.add_argument("--output", type=Path, metavar="F", help="output file (default: stdout)")
    predict_parser.add_argument("--submission", type=Path, metavar="F", help="also write a competition's .csv or .json")

    suggest_parser = add_command("suggest", run_suggest, "show the best idioms for a blank, with their explanations")
    add_model_flags(suggest_parser, ClozeInferenceSettings, allows_zero_shot=True)
    suggest_parser.add_argument("text", metavar="TEXT", help="with #idiom# or __ for each blank")
    suggest_parser.add_argument("--idiom_dir", default="", metavar="DIR", help="idioms to rank; the baseline needs it")

    nearest_parser = add_command("nearest", run_nearest, "show the idioms whose vectors are closest to one idiom's")
    add_model_flags(nearest_parser, ClozeInferenceSettings, allows_zero_shot=False)
    nearest_parser.add_argument("idiom", metavar="IDIOM")
    for parser in (suggest_parser, nearest_parser):
        parser.add_argument("--top", type=int, default=5, metavar="N", help="number of idioms (default: 5)")

    vectors_parser = add_command("vectors", run_vectors, "write the idiom vectors in word2vec's text format")
    add_model_flags(vectors_parser, ClozeInferenceSettings, allows_zero_shot=False)
    vectors_parser.add_argument("--output", type=Path, required=True, metavar="F")


def run_eval(model: str, files: list[str], save: bool, **flags: object) -> None:
    run = _lock_run(model, flags) if save else None
    try:
        loaded_model = load_model(model, flags)
        from tiankong.cli.evaluation import evaluate_files

        metrics = evaluate_files(loaded_model, files, run)
    finally:
        if run:
            run.release()
    print_json(metrics if len(files) > 1 else metrics.popitem()[1])


def run_predict(model: str, file: Path, output: Path | None, submission: Path | None, **flags: object) -> None:
    answer_files = list_answer_files(str(file))
    for path in filter(None, [output, submission]):
        validate_output_path(path, [file, *answer_files, *_list_model_inputs(model, flags)])
        if path.resolve() in map(Path.resolve, answer_files):
            raise TiankongError(f"the output {path} would be read as the gold answers of {file}; choose another path")
    if output and submission and output.resolve() == submission.resolve() and not output.is_char_device():
        raise TiankongError(f"--output and --submission must differ, got {output} for both")
    loaded_model = load_model(model, flags)
    predictions = _write_submission(loaded_model, file, submission) if submission else loaded_model.iter_predict(file)
    if output:
        with open_atomic_file(output) as output_file:
            output_file.writelines(map(encode_json_line, predictions))
    else:
        for prediction in predictions:
            print_json(prediction)


def run_suggest(model: str, text: str, idiom_dir: str, top: int, **flags: object) -> None:
    blanks = _load_suggester(model, flags, idiom_dir).suggest(text, top)
    sys.stdout.write("\n".join(_format_idioms(idioms, "probability") for idioms in blanks))


def run_nearest(model: str, idiom: str, top: int, **flags: object) -> None:
    sys.stdout.write(_format_idioms(_load_suggester(model, flags).nearest(idiom, top), "cosine"))


def run_vectors(model: str, output: Path, **flags: object) -> None:
    validate_output_path(output, _list_model_inputs(model, flags))
    _load_suggester(model, flags).export_vectors(output)


def add_model_flags(parser: argparse.ArgumentParser, settings_class: type[Flags], *, allows_zero_shot: bool) -> None:
    alternative = ", or a pretrained LM to use zero-shot" if allows_zero_shot else ""
    parser.add_argument("model", metavar="MODEL", help=f"a run directory{alternative}")
    parser.add_argument(
        "--model_file",
        metavar="F",
        help="Python file to execute for the run's class, if that is not in model.py or contrastive_model.py",
    )
    settings_class.add_arguments(parser, show_defaults=False)


def _lock_run(model: str, flags: LoadFlags) -> RunDirectory:
    """Return the run that --save writes to, locked so that training can't replace its model during scoring."""
    from tiankong.artifacts.run_directory import RunDirectory

    run = RunDirectory(Path(model).expanduser())
    if not read_description(run.path):
        raise TiankongError(f"--save requires a run directory as MODEL, got {model}")
    result_names = {"ensemble", *AnyModelSettings().get_result_settings()} - {*ReaderSettings.get_names()}
    if names := sorted(flags.keys() & result_names):
        raise TiankongError(f"--save records the scores of the run's own settings; remove --{names[0]}")
    run.lock()
    return run


def _list_model_inputs(model: str, flags: LoadFlags) -> list[str | Path]:
    files = filter(None, [flags["model_file"], flags.get("label_file")])
    return [*list_run_inputs([model, *flags.get("ensemble", [])]), *files]


def load_model(model: str, flags: LoadFlags) -> AnyModel:
    AnyModelSettings.create({name: value for name, value in flags.items() if name not in ("ensemble", "model_file")})
    from tiankong.api import load

    return load(model, **flags)


def _load_suggester(model: str, flags: LoadFlags, idiom_dir: str = "") -> Suggester:
    loaded_model = load_model(model, flags)
    from tiankong.tasks.cloze.suggest import Suggester

    return Suggester(loaded_model, idiom_dir)  # type: ignore[arg-type]  # it rejects another task's model


def _write_submission(model: AnyModel, file: Path, submission: Path) -> list[object]:
    """Write the competition's format to `submission`, and return the predictions."""
    from tiankong.core.inference import iter_predictions

    examples = model.task.read_examples(file, labeled=False)
    model.task.validate_submission(examples)
    predictions = list(iter_predictions(model, examples))
    model.task.write_submission(submission, examples, predictions)
    return predictions


def _format_idioms(idioms: Iterable[Mapping[str, Any]], score_key: str) -> str:
    rows = ([idiom["idiom"], f"{idiom[score_key]:.3f}", idiom["pinyin"], idiom["explanation"]] for idiom in idioms)
    return "".join("\t".join(escape_controls(" ".join(cell.split())) for cell in row) + "\n" for row in rows)
