"""Measure the time and peak memory of training on raw text up to the first step, by corpus size (Linux).

    python benchmarks/corpus_scale.py corpus.txt --idiom_dir data/my_tokenizer --sizes 100 1000

The corpus repeats `files`, with every third Chinese character outside an idiom replaced at random, so that its
sentences are distinct. The backbone is a random one-layer BERT, and each run starts with an empty cache. Other flags
are passed to `tiankong train`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from ahocorasick_rs import AhoCorasick
from synthetic import TINY, save_random_backbone

from tiankong.data.ngrams import encode_code_points
from tiankong.io.records import list_text_files, read_documents
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary

REPLACEMENT_STRIDE = 3
CORPUS_FLAGS = {"mlm": "--train_file", "fusion": "--raw_text_file"}


def write_varied_corpus(path: Path, text: str, idioms: Iterable[str], byte_count: int) -> None:
    code_points, generator = encode_code_points(text).astype("<u4"), np.random.default_rng(0)
    is_replaceable = (code_points >= ord("一")) & (code_points <= ord("鿿"))
    for _, start, end in AhoCorasick(list(idioms)).find_matches_as_indexes(text, overlapping=True):
        is_replaceable[start:end] = False
    positions = np.flatnonzero(is_replaceable)
    with path.open("wb") as file:
        while file.tell() < byte_count:
            varied, replaced = (
                code_points.copy(),
                positions[generator.integers(REPLACEMENT_STRIDE) :: REPLACEMENT_STRIDE],
            )
            varied[replaced] = code_points[generator.choice(positions, len(replaced))]
            content = varied.tobytes().decode("utf-32-le").encode()
            file.write(content[: content.find(b"\n", byte_count - file.tell()) + 1 or None])


def measure_first_step(command: list[str]) -> tuple[float, float, float]:
    """Return the wall and CPU seconds until the first step is logged, and the peak resident megabytes by then."""
    start, previous = time.perf_counter(), os.times()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = ""
        for line in process.stderr or ():
            if re.search(r"\bstep 1/", line):
                seconds, status = time.perf_counter() - start, Path(f"/proc/{process.pid}/status").read_text()
                process.kill()
                break
        else:
            sys.exit(line)
    current = os.times()
    cpu_seconds = current.children_user + current.children_system - previous.children_user - previous.children_system
    return seconds, cpu_seconds, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--idiom_dir", default="data/my_tokenizer")
    parser.add_argument("--models", nargs="+", choices=CORPUS_FLAGS, default=list(CORPUS_FLAGS))
    parser.add_argument("--sizes", type=float, nargs="+", default=[100, 1000], help="in megabytes")
    args, flags = parser.parse_known_args()
    text = "".join(f"{line.strip()}\n" for path in list_text_files(args.files) for line in read_documents(path))
    idioms = IdiomVocabulary.load(args.idiom_dir).index
    print("| Model | MB of text | Seconds to the first step | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as directory:
            backbone = save_random_backbone(Path(directory, "backbone"), "bert", **TINY | {"num_hidden_layers": 1})
            write_varied_corpus(Path(directory, "corpus.txt"), text, idioms, round(size * 1e6))
            for model in args.models:
                command = [sys.executable, "-m", "tiankong", "train", model, f"--model_name_or_path={backbone}"]
                command += [f"{CORPUS_FLAGS[model]}={directory}/corpus.txt", f"--output_dir={directory}/{model}"]
                command += [f"--cache_dir={directory}/cache", "--frozen_layers=0"]
                command += [f"--idiom_dir={args.idiom_dir}"] if model == "fusion" else []
                seconds, cpu_seconds, megabytes = measure_first_step([*command, *flags])
                print(f"| {model} | {size:,g} | {seconds:.1f} | {cpu_seconds:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
