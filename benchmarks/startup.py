"""Measure the time and peak memory of `tiankong train` up to its first step, on files of up to ChID's size (Linux).

    python benchmarks/startup.py dev_data.txt --idiom_dir data/my_tokenizer

The large files are generated from the passages of `file`. Other flags are passed to `tiankong train`.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tiankong.io.files import write_json_lines
from tiankong.tasks.cloze.data.readers import Passage, read_passages


def generate_records(passages: list[Passage], count: int) -> Iterator[dict[str, object]]:
    generator = random.Random(0)
    for index, passage in enumerate(generator.choices(passages, k=count)):
        candidates = [generator.sample(options, len(options)) for options in passage.candidates]
        yield {"content": f"{index}、{passage.text}", "candidates": candidates, "groundTruth": passage.gold}


def measure_startup(command: list[str]) -> tuple[float, float]:
    """Return the seconds until the first step, and the peak resident memory in gigabytes by then."""
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = ""
        for line in process.stderr or ():
            if " steps of " in line:
                seconds, status = time.perf_counter() - start, Path(f"/proc/{process.pid}/status").read_text()
                process.kill()
                return seconds, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9
    sys.exit(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="comek")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 50_000, 500_000])
    args, flags = parser.parse_known_args()
    passages = read_passages(args.file, labeled=True)
    print("| Passages | Seconds to the first step | Peak GB |\n|---|---|---|")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as directory:
            write_json_lines(Path(directory, "train.jsonl"), generate_records(passages, size))
            command = [sys.executable, "-m", "tiankong", "train", args.model, f"--output_dir={directory}/run"]
            command += [f"--train_file={directory}/train.jsonl", f"--validation_file={args.file}"]
            command += ["--model_name_or_path=google-bert/bert-base-chinese", *flags]
            seconds, gigabytes = measure_startup(command)
        print(f"| {size:,} | {seconds:.1f} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
