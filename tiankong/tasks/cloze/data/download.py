"""Downloading ChID and the Xinhua dictionary to a data directory. Existing files cause no request."""

import os
import sys
from itertools import chain
from pathlib import Path
from typing import Any

from tiankong.errors import TiankongError
from tiankong.io.download import TIMEOUT_SECONDS, configure_hub_mirror, fetch_url, format_error_chain, lock_directory
from tiankong.io.files import hash_file, open_atomic_file
from tiankong.tasks.cloze.data.split_files import (
    SPLIT_PATTERNS,
    find_split_files,
    find_test_files,
    find_unlabeled_test_files,
)
from tiankong.tasks.cloze.data.vocabulary import read_dictionary

CHID_REPOSITORY = "thu-coai/chid"
DOWNLOAD_SUBDIRECTORY = "chid/original"
DICTIONARY_URL = "https://raw.githubusercontent.com/pwxcoo/chinese-xinhua/master/data/idiom.json"
QUICKSTART = "To try Tiankong without it, run `sh quickstart.sh`"


def complete_flags(
    flags: dict[str, Any], data_dir: Path, *, backbone: str, needs_idioms: bool, needs_lm_head: bool = False
) -> dict[str, Any]:
    """Return `flags` with defaults for the data flags from `data_dir`, downloading and preparing missing files."""
    defaults: dict[str, Any] = {}
    required = [name for name in ("train_file", "validation_file") if name not in flags]
    if flags.get("raw_text_file"):  # labeled files are optional: those that exist are used, and none is downloaded
        available = find_split_files(_find_chid_directory(data_dir) or data_dir)
        required = [name for name in required if name in available]
    if required:
        if not _find_chid_directory(data_dir):
            _validate_backbone(backbone, needs_lm_head=needs_lm_head)
        defaults |= get_chid(data_dir, required)
        if "test_file" not in flags:
            directory = defaults[required[0]].parent
            defaults["test_file"] = find_test_files(directory)
            _report_unlabeled_files({data_dir, directory})
    if needs_idioms and "idiom_dir" not in flags:
        defaults["idiom_dir"] = _get_idiom_dir(data_dir, backbone)
    return defaults | flags


def get_chid(data_dir: Path, required: list[str]) -> dict[str, Path]:
    """Return the data files by flag name. ChID is downloaded only if `data_dir` has no data files."""
    if not _find_chid_directory(data_dir):
        with lock_directory(data_dir):
            if not _find_chid_directory(data_dir):
                _download_chid(data_dir)
    directory = _find_chid_directory(data_dir) or data_dir / DOWNLOAD_SUBDIRECTORY
    files = find_split_files(directory)
    if missing := [name for name in required if name not in files]:
        file_names = ", ".join(path.name for path in files.values()) or "no recognized file name"
        raise TiankongError(f"{directory} has {file_names} but no file for --{missing[0]}; pass that flag")
    return files


def get_dictionary(data_dir: Path, source: str = "") -> Path:
    """Return the dictionary's path. `source` is a URL or a path; it defaults to $DICTIONARY, then DICTIONARY_URL."""
    target, source = data_dir / "idiom.json", source or os.environ.get("DICTIONARY", "")
    if source and "://" not in source:
        return Path(source)
    if not target.exists():
        with lock_directory(data_dir):
            if not target.exists():
                _download_dictionary(source or DICTIONARY_URL, target)
    return target


def _find_chid_directory(data_dir: Path) -> Path | None:
    """Return the directory with the user's data files, or else with a complete download."""
    for directory in (data_dir, data_dir / "chid", data_dir / "original"):
        if find_split_files(directory):
            return directory
    directory = data_dir / DOWNLOAD_SUBDIRECTORY
    return directory if find_split_files(directory).keys() == SPLIT_PATTERNS.keys() else None


def _validate_backbone(backbone: str, *, needs_lm_head: bool) -> None:
    from tiankong.modeling.backbone import get_lm_head, load_masked_lm, load_tokenizer

    load_tokenizer(backbone)
    model = load_masked_lm(backbone)
    if needs_lm_head:
        get_lm_head(model)


def _report_unlabeled_files(directories: set[Path]) -> None:
    from tiankong.runtime.launch import is_primary_process

    if is_primary_process():
        for path in chain.from_iterable(map(find_unlabeled_test_files, sorted(directories))):
            print(f"{path} has no labels and is not scored; `tiankong predict` writes its answers", file=sys.stderr)


def _download_chid(data_dir: Path) -> None:
    from huggingface_hub import HfApi, constants, hf_hub_download

    configure_hub_mirror()
    try:
        listing = HfApi().dataset_info(CHID_REPOSITORY, timeout=TIMEOUT_SECONDS).siblings or []
        # The training file sorts last, so an interrupted download is never taken for a complete one.
        for name in sorted(file.rfilename for file in listing if file.rfilename.startswith("original/")):
            print(f"downloading {CHID_REPOSITORY}/{name}", file=sys.stderr)
            hf_hub_download(CHID_REPOSITORY, name, repo_type="dataset", local_dir=data_dir / "chid")
    except Exception as error:  # each HTTP client raises its own types
        raise TiankongError(
            f"can't download {CHID_REPOSITORY} from {constants.ENDPOINT} ({format_error_chain(error)}). "
            "Set HF_ENDPOINT to a mirror, or put ChID's train_data.txt, dev_data.txt and test_data.txt in "
            f"{data_dir}. {QUICKSTART}"
        ) from None


def _download_dictionary(url: str, target: Path) -> None:
    def read_validated(path: Path) -> bytes:
        read_dictionary(path)
        return path.read_bytes()

    advice = f"Set DICTIONARY to another URL or a path, or save the dictionary as {target}. {QUICKSTART}"
    content = fetch_url(url, read_validated, is_user_provided=url != DICTIONARY_URL, advice=advice)
    with open_atomic_file(target) as file:
        file.write(content)


def _get_idiom_dir(data_dir: Path, backbone: str) -> Path:
    from tiankong.tasks.cloze.data.prepare import prepare, read_dictionary_source

    directory = data_dir / "my_tokenizer"
    source = read_dictionary_source(directory)
    # A directory that was prepared from another dictionary stays in sync with that file.
    keeps_source = source and not os.environ.get("DICTIONARY")
    dictionary = Path(source["path"]) if keeps_source else get_dictionary(data_dir)
    if keeps_source and not dictionary.is_file():
        return directory

    def is_current() -> bool:
        return read_dictionary_source(directory).get("sha256") == hash_file(dictionary)

    if not is_current():
        with lock_directory(data_dir):
            if not is_current():
                counts = prepare(dictionary, backbone, directory)
                print(f"prepared {counts['idioms']:,} idioms from {dictionary} in {directory}", file=sys.stderr)
    return directory
