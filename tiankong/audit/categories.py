"""The table that groups items of personal data into categories and marks the sensitive ones."""

import os
import re
from dataclasses import dataclass
from fnmatch import translate
from pathlib import Path

from tiankong.audit.normalization import normalize_text
from tiankong.errors import TiankongError
from tiankong.io.tables import read_table_records
from tiankong.io.text_file import TextFile

DEFAULT_CATEGORY_FILE = Path(__file__).with_name("categories.csv")
COLUMNS = ("category", "item", "sensitive", "synonyms")
BOOLEANS = dict.fromkeys(["yes", "true", "1", "是"], True) | dict.fromkeys(["no", "false", "0", "否", ""], False)
SYNONYM_SEPARATOR = re.compile(r"[、,，;；|]")
AFFIXES = re.compile(r"^(?:[您你]的?|用户的?|个人)|(?:相关)?(?:信息|资讯|数据|资料|权限)$")


@dataclass(frozen=True)
class Entry:
    category: str
    name: str
    is_sensitive: bool


class CategoryTable:
    """Look up an item by its name or a synonym, and otherwise by the first synonym with a `*` that matches."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or DEFAULT_CATEGORY_FILE)
        self.entries: list[Entry] = []
        self._entries_by_name: dict[str, Entry] = {}
        self._patterns: list[tuple[re.Pattern[str], Entry]] = []
        file = TextFile(self.path)
        for line_number, row in read_table_records(file, ["item"], COLUMNS) or ():
            try:
                self._add_row(row)
            except TiankongError as error:
                raise file.build_error(line_number, str(error)) from None
        if not self.entries:
            raise TiankongError(f"{self.path}: expected a table with the columns {', '.join(COLUMNS)} and a row")

    def find_entry(self, item: str) -> Entry | None:
        name = normalize_text(item)
        names = [name, AFFIXES.sub("", name)]
        matches = [self._entries_by_name[name] for name in names if name in self._entries_by_name]
        matches = matches or [entry for pattern, entry in self._patterns if any(map(pattern.match, names))]
        return matches[0] if matches else None

    def _add_row(self, row: dict[str, str]) -> None:
        if not row.get("category", "").strip() or not row["text"].strip() or "sensitive" not in row:
            raise TiankongError("expected a category, an item and a column named sensitive")
        if (is_sensitive := BOOLEANS.get(row["sensitive"].strip().lower())) is None:
            raise TiankongError(f"sensitive must be yes or no, got {row['sensitive']!r}")
        entry = Entry(row["category"].strip(), row["text"].strip(), is_sensitive)
        self.entries.append(entry)
        for synonym in [entry.name, *SYNONYM_SEPARATOR.split(row.get("synonyms", ""))]:
            name = "*".join(map(normalize_text, synonym.split("*")))
            if "*" in name:
                self._patterns.append((re.compile(translate(name)), entry))
            elif name and (previous := self._entries_by_name.setdefault(name, entry)) != entry:
                raise TiankongError(f"{synonym.strip()!r} already belongs to {previous.category}/{previous.name}")
