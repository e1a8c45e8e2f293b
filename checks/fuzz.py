"""Feed mutated files to the readers, and fail on any exception other than a one-line `TiankongError`.

python checks/fuzz.py --seconds 180
"""

import argparse
import bz2
import gzip
import io
import itertools
import json
import logging
import lzma
import random
import re
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from compression import zstd
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
from pyarrow import parquet

from tiankong.audit.policies import read_policy
from tiankong.cli.convert import CONVERTERS, run_convert
from tiankong.errors import TiankongError
from tiankong.io.records import list_text_files, read_documents
from tiankong.tasks.classification.readers import stream_labeled
from tiankong.tasks.cloze.data.readers import stream_passages
from tiankong.tasks.cloze.data.vocabulary import read_dictionary
from tiankong.tasks.common.reader_options import read_label_names
from tiankong.tasks.mlm.sentences import read_sentences
from tiankong.tasks.mlm.words import read_user_words
from tiankong.tasks.qa.readers import stream_questions
from tiankong.tasks.tagging.readers import stream_tagged

SAMPLE = Path(__file__).parents[1] / "data/sample"
SQUAD_QUESTION = {"id": 1, "question": "谁", "answers": [{"text": "他", "answer_start": 0}]}
COURSE_QUESTION = {"paragraph_id": 0, "question_text": "谁", "answer_text": "他", "answer_start": 0}
LABEL_STUDIO_SPAN = {"type": "labels", "value": {"start": 0, "end": 2, "text": "北京", "labels": ["LOC"]}}
LABEL_STUDIO_CHOICE = {"type": "choices", "from_name": "mood", "value": {"choices": ["好评"]}}


def read_directory(path: Path) -> list[str]:
    return [text for file in list_text_files([path.parent]) for text in read_documents(file)]


SEED_INPUTS: dict[Callable[..., Any], list[Any]] = {
    stream_passages: [
        {"content": "他#idiom#。", "candidates": [["一心一意", "三心二意"]], "groundTruth": ["一心一意"]},
        {"content": ["他#idiom000001#。"], "candidates": ["一心一意", "三心二意"]},
        {"content": ["#idiom1#"], "candidates": ["甲", "乙"], "answers": {"text": ["乙"], "candidate_id": [1]}},
        {"content": "#idiom#", "candidates": [["甲"]], "groundTruth": ["甲"], "blank_tags": ["#idiom1#"]},
        {"text": json.dumps({"content": "#idiom#", "candidates": [["甲"]], "groundTruth": ["甲"]})},
        "content,candidates,answer\n他#idiom#,['甲' '乙'],1\n",
    ],
    stream_questions: [
        {"data": [{"paragraphs": [{"context": "他来了", "qas": [SQUAD_QUESTION]}]}]},
        {"paragraphs": ["他来了"], "questions": [COURSE_QUESTION]},
        {"context": "他来了", "question": "谁", "answers": {"text": ["他"], "answer_start": [0]}},
        ",context,query,label\n0,他来了,谁,['他']\n",
        {"context": "他来了", "question": "来了吗", "answer": "YES", "answer_start": -1, "is_impossible": "false"},
        "context\tquestion\tanswers\n他来了\t谁\t{'text': array(['他'], dtype=object), 'answer_start': array([0])}\n",
    ],
    stream_tagged: [
        {"text": "北京好", "label": {"city": {"北京": [[0, 1]]}}},
        {"text": "北京好", "spans": [{"start": 0, "end": 2, "type": "city", "text": "北京"}]},
        ',x,labels\n0,北京好,"[1, 2, 0]"\n',
        "北 B-LOC\n京 E-LOC\n\n好 O\n",
        "1 北0 B-LOC\n2 京1 I-LOC\n3 好0\n\n1 去0 O\n",
        "北 京 好\tB-LOC I-LOC O\n",
        {"tokens": ["北京", "好"], "ner_tags": ["B-LOC", "O"]},
        {"text": "北京好", "label": [[0, 2, "LOC"]]},
        {"text": "北京好", "entities": [{"start_idx": 0, "end_idx": 1, "type": "LOC", "entity": "北京"}]},
        {"data": {"text": "北京好"}, "annotations": [{"result": [LABEL_STUDIO_SPAN]}]},
    ],
    stream_labeled: [
        {"text": "好", "labels": ["甲"]},
        {"sentence": "好", "label": 1},
        {"data": {"text": "好"}, "annotations": [{"result": [LABEL_STUDIO_CHOICE]}]},
        ",x,A,B\n0,好,1.0,0.0\n1,坏,,\n",
        "好\t[0, 1]\n坏\t[1, 1]\n",
        "球队加时赛获胜了\t7\n新款手机即将发售\t4\n",
        "label,review\n甲#乙,好\n甲,坏\n",
        'text\tlabels\n"好\t甲、乙\n坏"\t{"choices": ["甲"]}\n',
    ],
    read_label_names: [[{"id": 0, "name": "甲"}, "乙"], {"id2label": {"0": "甲"}}, {"甲": 0}, "甲\n乙\n"],
    read_dictionary: [json.loads((SAMPLE / "idiom.json").read_bytes())[:2]],
    read_directory: [{"text": "好"}, '<doc id="1">\n一行\n</doc>\n', "id,text\n1,好\n"],
    read_sentences: [{"text": "好"}, "一行。又一行\n", "id,text\n1,好\n"],
    read_user_words: ["个人信息 99 n\n"],
    read_policy: ["<!DOCTYPE html><p>我们<b>收集</b>&amp;<![CDATA[x]]><script>1</script><!-- -->"],
}
TASK_NAMES = {
    "stream_passages": "cloze",
    "stream_questions": "qa",
    "stream_tagged": "tag",
    "stream_labeled": "classify",
    "read_sentences": "mlm",
}
COLUMN_NAMES = ["text", "label", "context", "x", "A,B", "0", "1", "2", "9"]
COMPRESSORS: list[Callable[[bytes], bytes]] = [
    partial(gzip.compress, mtime=0),
    bz2.compress,
    partial(lzma.compress, preset=0),
    zstd.compress,
]
EDGE_CASE_VALUES: list[Any] = [
    None,
    True,
    -1,
    0,
    10**30,
    1.5,
    float("nan"),
    "",
    " ",
    "[",
    "[1]",
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"": {}},
]
EDGE_CASE_BYTES = [bytes([byte]) for byte in b"\0\n\r\t ,;\"'\\[]{}<>!&#-09\xff\xfe"] + [
    b"\xef\xbb\xbf",
    b"\x1f\x8b",
    b"\xed\xa0\xbd",
    b"\xa3\xe1",
    "²".encode(),
    b"[" * 300,
]


def mutate_value(value: Any, generator: random.Random) -> Any:
    """Return a copy of `value` with one element, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or generator.random() < 0.1:
        return generator.choice(EDGE_CASE_VALUES)
    copy, key = value.copy(), generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutate_value(copy[key], generator)
    if generator.random() < 0.05:
        del copy[key]
    return copy


def mutate_file(seed: Any, generator: random.Random) -> bytes:
    if generator.random() < 0.1:
        with suppress(pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError):  # it is not a table
            return mutate_table(seed, generator)
    if not isinstance(seed, str):
        if generator.random() < 0.6:
            return json.dumps(mutate_value(seed, generator), indent=generator.choice([None, 1])).encode()
        seed = json.dumps(seed, ensure_ascii=False, indent=generator.choice([None, 1]))
    content = seed.encode(generator.choices(["utf-8", "utf-16", "gb18030", "cp950"], [12, 1, 1, 1])[0], "replace")
    return mutate_bytes(generator.choice(COMPRESSORS)(content) if generator.random() < 0.05 else content, generator)


def mutate_table(seed: Any, generator: random.Random) -> bytes:
    """Return `seed` as Parquet or xlsx, with a mutated cell or mutated bytes."""
    if isinstance(seed, str):
        header, *rows = (re.split("[,\t]", line) for line in seed.splitlines())
        records = [dict(zip(header, row, strict=False)) for row in rows]
    else:
        records = [seed]
    mutates_cell, stream = generator.random() < 0.6, io.BytesIO()
    records = [mutate_value(record, generator) for record in records] if mutates_cell else records
    if generator.random() < 0.7:
        parquet.write_table(pa.Table.from_pylist(records), stream)
        return stream.getvalue() if mutates_cell else mutate_bytes(stream.getvalue(), generator)
    workbook = openpyxl.Workbook()
    for row in [*map(list, records[:1]), *(record.values() for record in records)]:
        workbook.active.append(
            [
                cell if isinstance(cell, float | int | None) else str(cell).encode(errors="replace").decode()
                for cell in row
            ]
        )
    workbook.save(stream)
    return stream.getvalue() if mutates_cell else mutate_archive(stream, generator)


def mutate_archive(stream: io.BytesIO, generator: random.Random) -> bytes:
    """Mutate one member of a ZIP archive. Mutating the archive's own bytes would only fail its checksum."""
    with zipfile.ZipFile(stream) as source, zipfile.ZipFile(output := io.BytesIO(), "w") as target:
        mutated_name = generator.choice(source.namelist())
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, mutate_bytes(content, generator) if name == mutated_name else content)
    return output.getvalue()


def mutate_bytes(content: bytes, generator: random.Random) -> bytes:
    for _ in range(generator.randint(1, 3)):
        start, copy_start = generator.randint(0, len(content)), generator.randint(0, len(content))
        replacement = generator.choice([*EDGE_CASE_BYTES, *[b""] * 8, content[copy_start : copy_start + 12]])
        content = content[:start] + replacement + content[start + generator.choice([0, 0, 1, 3, 9, 999]) :]
    return content


def fuzz_readers(directory: Path, seed: int, should_continue: Callable[[int], bool]) -> Counter[str]:
    """Count the inputs that are accepted, rejected or crash, while `should_continue(iteration)` is true."""
    generator, counts = random.Random(seed), Counter[str]()
    for _ in itertools.takewhile(should_continue, itertools.count()):
        reader = generator.choice(list(SEED_INPUTS))
        path = directory / "input" / generator.choice(["data", "data", "data.txt", "data.csv", "data.tsv"])
        content = mutate_file(generator.choice(SEED_INPUTS[reader]), generator)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        try:
            if reader.__name__ in TASK_NAMES and generator.random() < 0.3:
                convert_file(TASK_NAMES[reader.__name__], path, directory / "output", generator)
            else:
                list(reader(path, labeled=generator.random() < 0.8) if "stream" in reader.__name__ else reader(path))
            counts["accepted"] += 1
        except Exception as error:
            is_expected = isinstance(error, TiankongError) and "\n" not in str(error) and names_input(error, path)
            counts["rejected" if is_expected else "crashed"] += 1
            if not is_expected:
                print(f"{reader.__name__} on {content[:300]!r}: {error!r}", file=sys.stderr)
        path.unlink()
    return counts


def convert_file(task: str, path: Path, output: Path, generator: random.Random) -> None:
    names = [name for name in CONVERTERS[task][1] if name.endswith("column") and generator.random() < 0.2]
    with redirect_stderr(io.StringIO()):
        run_convert(
            task, str(path), output, unlabeled=False, **{name: generator.choice(COLUMN_NAMES) for name in names}
        )


def names_input(error: Exception, path: Path) -> bool:
    """Return whether `error` names the file, its directory or a column flag."""
    return str(path.parent) in str(error) or "_column" in str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    deadline = time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as directory:
        counts = fuzz_readers(Path(directory), args.seed, lambda _: time.monotonic() < deadline)
    print(dict(counts))
    sys.exit(bool(counts["crashed"]))


if __name__ == "__main__":
    main()
