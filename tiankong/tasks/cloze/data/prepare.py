"""`tiankong prepare`: from a dictionary to the idiom vocabulary and a tokenizer with one id for each idiom."""

import json
import os
from itertools import count
from pathlib import Path

from tiankong.errors import TiankongError
from tiankong.io.files import create_atomic_directory, hash_file, write_json, write_json_lines
from tiankong.modeling.backbone import load_tokenizer
from tiankong.tasks.cloze.data.vocabulary import VOCABULARY_FILE, IdiomVocabulary, read_dictionary

SOURCE_FILE = "source.json"
UNIGRAM_IDIOM_SCORE = -1e4  # a log-probability below that of any segmentation, so that text keeps its tokens


def prepare(
    dictionary_file: str | os.PathLike[str],
    model_name_or_path: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
) -> dict[str, int]:
    """Write the directory for `--idiom_dir`, and return counts. A repeated idiom keeps its first explanation."""
    dictionary = Path(dictionary_file)
    entries, vocabulary = read_dictionary(dictionary), IdiomVocabulary()
    vocabulary.extend(entries)
    tokenizer = load_tokenizer(os.fspath(model_name_or_path))
    target = Path(output_dir).resolve()
    with create_atomic_directory(target) as directory:
        tokenizer.save_pretrained(directory)
        _extend_tokenizer(directory / "tokenizer.json", vocabulary, tokenizer.get_vocab())
        vocabulary.save(directory)
        write_json(directory / SOURCE_FILE, {"path": str(dictionary.resolve()), "sha256": hash_file(dictionary)})
        existing = {path.name for path in target.iterdir()} if target.exists() else set()
        if existing and (VOCABULARY_FILE not in existing or existing - {path.name for path in directory.iterdir()}):
            raise TiankongError(f"--output_dir {output_dir} contains other files; choose a new or empty directory")
    return {"idioms": len(vocabulary), "repeated_entries": len(entries) - len(vocabulary)}


def read_dictionary_source(directory: Path) -> dict[str, str]:
    """Return the path and hash of the dictionary that `directory` was prepared from, or {} if there is none."""
    return json.loads((directory / SOURCE_FILE).read_bytes()) if (directory / SOURCE_FILE).exists() else {}


def _extend_tokenizer(path: Path, vocabulary: IdiomVocabulary, token_ids: dict[str, int]) -> None:
    """Add the idioms to the tokenizer model's vocabulary: 30,000 added tokens would take minutes to load."""
    content = json.loads(path.read_bytes())
    entries = content["model"]["vocab"]
    # Added tokens that follow the model's vocabulary are entered first, or loading would renumber them.
    tokens = sorted(token_ids, key=token_ids.__getitem__)[len(entries) :]
    tokens += [word for word in vocabulary.index if word not in token_ids]
    if content["model"]["type"] == "Unigram":
        entries += [[token, UNIGRAM_IDIOM_SCORE] for token in tokens]
    else:
        new_ids = count(max(token_ids.values()) + 1)
        entries.update({token: token_ids[token] if token in token_ids else next(new_ids) for token in tokens})
    write_json_lines(path, [content])
