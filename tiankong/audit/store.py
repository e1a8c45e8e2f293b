"""Temporary storage on disk, so that memory doesn't grow with the number of policies."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any


class TemporaryStore:
    """Lists and cached predictions in a private SQLite file, which is deleted when it is closed."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE items (namespace TEXT, key TEXT, value TEXT, UNIQUE (namespace, key))")

    def close(self) -> None:
        self._database.close()

    def append(self, namespace: str, value: object) -> None:
        self._database.execute("INSERT INTO items VALUES (?, NULL, ?)", (namespace, json.dumps(value)))

    def iter_values(self, namespace: str) -> Iterator[Any]:
        """Yield the appended values in order."""
        query = "SELECT value FROM items WHERE namespace = ? AND key IS NULL ORDER BY rowid"
        return (json.loads(value) for (value,) in self._database.execute(query, (namespace,)))

    def compute_cached[T](
        self, namespace: str, keys: Sequence[str], compute: Callable[[list[str]], list[T]]
    ) -> list[T]:
        """Return a value for each key, calling `compute` on the distinct keys that have none yet."""
        values, query = {}, "SELECT value FROM items WHERE namespace = ? AND key = ?"
        for key in keys:
            if row := self._database.execute(query, (namespace, json.dumps(key))).fetchone():
                values[key] = json.loads(row[0])
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in values]:
            values |= zip(missing_keys, compute(missing_keys), strict=True)
            rows = ((namespace, json.dumps(key), json.dumps(values[key])) for key in missing_keys)
            self._database.executemany("INSERT INTO items VALUES (?, ?, ?)", rows)
        return [values[key] for key in keys]
