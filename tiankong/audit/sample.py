"""Recognize the models that were trained on the privacy sample."""

from pathlib import Path

from tiankong.artifacts.layout import BEST_DIRECTORY, read_description

# SHA-256 of the labeled files in data/sample/privacy, which the wheel doesn't include.
SAMPLE_HASHES = {
    "d83236a3d54cc0dc0dd2a51cca6977bc4869cc4d1dee2ba4202de043a9868606",
    "33b5bc8710ef06b688f2e530d2f3445978ea7cb484fc1bc0bd5f51fe41c14ce0",
    "3e332b9da298c42a8a2b8664d760be0889b1765b4d3f4af2c3f730a0c45b5484",
    "d9df63d5911f087d43eff62d31010f4c0300dc23252b91a6d261502fecd54470",
}


def is_trained_on_sample(model: str) -> bool:
    """Return whether every training file of a run, or of the run around a `best/`, is a sample file."""
    path = Path(model).expanduser().resolve()
    description = read_description(path) or (read_description(path.parent) if path.name == BEST_DIRECTORY else {})
    hashes = {file["sha256"] for file in description.get("data", {}).get("train_file", [])}
    return bool(hashes) and hashes <= SAMPLE_HASHES
