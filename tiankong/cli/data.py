"""The commands that produce data: `download`, `prepare` and `mine`."""

from pathlib import Path

from tiankong.cli.common import AddCommand, print_json
from tiankong.config.settings import TrainSettings
from tiankong.tasks.cloze.corpus.mining_settings import MiningSettings


def add_commands(add_command: AddCommand) -> None:
    parser = add_command("download", run_download, "download ChID and the Xinhua dictionary, or ComBERT's privacy data")
    parser.add_argument("--data_dir", type=Path, default="data", help="output directory (default: data)")
    parser.add_argument("--dictionary", default="", help="URL or path of idiom.json (default: $DICTIONARY or GitHub)")
    parser.add_argument("--only", choices=["chid", "dictionary", "privacy"])

    parser = add_command("prepare", run_prepare, "write the idiom tokenizer and the explanations")
    for name, default in [
        ("dictionary_file", "data/idiom.json"),
        ("model_name_or_path", TrainSettings.model_name_or_path),
        ("output_dir", "data/my_tokenizer"),
    ]:
        parser.add_argument(f"--{name}", default=default, metavar="PATH", help=f"(default: {default})")

    parser = add_command("mine", run_mine, "turn the idioms in raw text into training blanks")
    parser.add_argument("files", metavar="FILE", nargs="+", help='text, JSON Lines with a "text" field, or a directory')
    MiningSettings.add_arguments(parser)


def run_download(data_dir: Path, dictionary: str, only: str | None) -> None:
    from tiankong.audit.download import get_combert
    from tiankong.tasks.cloze.data.download import get_chid, get_dictionary

    files = get_combert(data_dir) if only == "privacy" else {}
    if only in (None, "dictionary"):
        files["dictionary_file"] = get_dictionary(data_dir, dictionary)
    if only in (None, "chid"):
        files |= get_chid(data_dir, ["train_file", "validation_file"])
    print_json({name: str(path) for name, path in files.items()})


def run_prepare(dictionary_file: str, model_name_or_path: str, output_dir: str) -> None:
    from tiankong.tasks.cloze.data.prepare import prepare

    print_json(prepare(dictionary_file, model_name_or_path, output_dir))


def run_mine(files: list[str], **flags: object) -> None:
    from tiankong.tasks.cloze.corpus.mining import mine

    print_json(mine(files, **flags))
