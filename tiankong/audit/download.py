"""Download ComBERT's public files (CC BY-NC-SA 4.0), and split each into training and dev data."""

import csv
import hashlib
import io
import os
from functools import partial
from pathlib import Path

from tiankong.errors import TiankongError
from tiankong.io.download import fetch_url, lock_directory
from tiankong.io.files import open_atomic_file
from tiankong.io.tables import build_header_error, read_table_records
from tiankong.io.text_file import TextFile

COMBERT_URL = "https://raw.githubusercontent.com/alipay/ComBERT/HEAD"
FILES = {
    "spans": ("dataset/ner/open_source_ner_test.csv", "x"),
    "clauses": ("dataset/cls/open_source_multilabel_test.csv", "x"),
    "qa": ("dataset/qa/open_source_qa_test.csv", "context"),
}
HASH_BUCKET_COUNT = 5  # one bucket is the dev set


def get_combert(data_dir: Path) -> dict[str, Path]:
    """Return the six files by name, keeping existing ones. $COMBERT may name a mirror's URL or a clone."""
    source, directory = os.environ.get("COMBERT", ""), data_dir / "privacy"
    if source and "://" not in source:
        source = Path(source).resolve().as_uri()
    advice = f"Set COMBERT to a clone of alipay/ComBERT or a mirror's URL, or put your own files in {directory}"
    files: dict[str, Path] = {}
    for name, (path, column) in FILES.items():
        targets = {split: directory / f"{name}_{split}.csv" for split in ("train", "dev")}
        files |= {target.stem: target for target in targets.values()}
        if all(target.exists() for target in targets.values()):
            continue
        url = f"{source.rstrip('/') or COMBERT_URL}/{path}"
        contents = fetch_url(
            url, partial(_split_train_dev, column=column), is_user_provided=bool(source), advice=advice
        )
        with lock_directory(directory):
            for split, target in targets.items():
                if not target.exists():
                    with open_atomic_file(target) as file:
                        file.write(contents[split])
    return files


def _split_train_dev(path: Path, column: str) -> dict[str, bytes]:
    """Return each split as CSV. Rows are assigned by a hash of the text, so duplicates share a split."""
    file = TextFile(path)
    records = read_table_records(file, [column])
    if records is None:
        raise build_header_error(file, [column])
    rows = [row for _, row in records]
    if not rows:
        raise TiankongError("it has no rows")
    buffers = {"train": io.StringIO(), "dev": io.StringIO()}
    writers = {split: csv.writer(text) for split, text in buffers.items()}
    for writer in writers.values():
        writer.writerow(column if name == "text" else name for name in rows[0])
    for row in rows:
        is_dev = int(hashlib.sha256(row["text"].encode()).hexdigest(), 16) % HASH_BUCKET_COUNT == 0
        writers["dev" if is_dev else "train"].writerow(row.values())
    return {split: text.getvalue().encode("utf-8-sig") for split, text in buffers.items()}
