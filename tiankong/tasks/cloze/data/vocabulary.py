"""The idiom vocabulary: dictionary entries in the order of their ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tiankong.errors import TiankongError
from tiankong.io.files import read_versioned_json, write_json_lines
from tiankong.io.records import read_json_records

VOCABULARY_FILE = "explanations.json"
FORMAT_VERSION = 1
NULL_VALUE = "无"  # chinese-xinhua's placeholder for an empty field


class Idiom(NamedTuple):
    word: str
    explanation: str = ""
    pinyin: str = ""
    example: str = ""

    @property
    def example_text(self) -> str:
        """The example as plain text, without its citation. Empty if the idiom doesn't occur in it."""
        text = self.example.partition("★")[0].replace("～", self.word)
        return text if self.word in text else ""


class IdiomVocabulary:
    def __init__(self, idioms: Iterable[Idiom] = ()) -> None:
        self.idioms: list[Idiom] = []
        self.index: dict[str, int] = {}
        self.extend(idioms)

    def __len__(self) -> int:
        return len(self.idioms)

    def extend(self, idioms: Iterable[Idiom]) -> int:
        """Append the new idioms and return their count. An existing entry is replaced only to gain an explanation."""
        previous_size = len(self)
        for idiom in idioms:
            index = self.index.setdefault(idiom.word, len(self))
            if index == len(self):
                self.idioms.append(idiom)
            elif not self.idioms[index].explanation and idiom.explanation:
                self.idioms[index] = idiom
        return len(self) - previous_size

    def save(self, directory: Path, file_name: str = VOCABULARY_FILE) -> None:
        content = {"format_version": FORMAT_VERSION, "idioms": [idiom._asdict() for idiom in self.idioms]}
        write_json_lines(directory / file_name, [content])

    @classmethod
    def load(cls, directory: str | Path) -> IdiomVocabulary:
        return cls.read(get_vocabulary_file(directory))

    @classmethod
    def read(cls, path: Path) -> IdiomVocabulary:
        vocabulary = cls()
        try:
            vocabulary.extend(Idiom(**entry) for entry in read_versioned_json(path, FORMAT_VERSION)["idioms"])
        except KeyError, TypeError:
            raise TiankongError(f'{path} is corrupt: "idioms" must be a list of dictionary entries') from None
        return vocabulary


def get_vocabulary_file(directory: str | Path) -> Path:
    path = Path(directory) / VOCABULARY_FILE
    if not path.is_file():
        raise TiankongError(f"{directory} has no {VOCABULARY_FILE}; `tiankong prepare` writes one")
    return path


def read_dictionary(path: str | Path) -> list[Idiom]:
    """Return the entries of a dictionary in the format of chinese-xinhua's idiom.json."""
    entries = [_parse_entry(record, f"{path}, line {line}") for line, record in read_json_records(path)]
    if not entries:
        raise TiankongError(f"{path}: the dictionary has no entries")
    return entries


def _parse_entry(record: object, origin: str) -> Idiom:
    if not isinstance(record, dict) or "explanation" not in record:
        raise TiankongError(f'{origin}: expected an object with "word" and "explanation"')
    fields = {}
    for name in Idiom._fields:
        value = "" if record.get(name) is None else record[name]
        if not isinstance(value, str):
            raise TiankongError(f'{origin}: "{name}" is not a string, got {type(value).__name__}')
        fields[name] = "" if value.strip() == NULL_VALUE else value.strip()
    if not fields["word"]:
        raise TiankongError(f'{origin}: "word" is missing or empty')
    return Idiom(**fields)
