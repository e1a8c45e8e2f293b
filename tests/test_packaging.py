"""The package's structure, and the content of its wheel."""

import zipfile
from collections import Counter

from hatchling.builders.wheel import WheelBuilder
from support.data import ROOT

import tiankong

MAX_MODULES_PER_DIRECTORY = 14


def test_wheel_contains_exactly_the_package_with_symlinks_resolved(tmp_path):
    [wheel_file] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel_file) as wheel:
        metadata_directory = f"tiankong-{tiankong.__version__}.dist-info/"
        names = [name for name in wheel.namelist() if not name.startswith(metadata_directory)]
        contents = {name: wheel.read(name) for name in names}
    paths = [path for path in (ROOT / "tiankong").rglob("[!.]*") if path.is_file() and path.suffix != ".pyc"]
    assert sorted(names) == sorted(path.relative_to(ROOT).as_posix() for path in paths)
    assert {"tiankong/py.typed", "tiankong/source_manifest.json"} <= contents.keys()
    assert any(name.startswith("tiankong/templates/") for name in names)
    assert contents["tiankong/tasks/cloze/models/baseline.py"] == (ROOT / "model.py").read_bytes()
    assert contents["tiankong/tasks/cloze/models/contrastive.py"] == (ROOT / "contrastive_model.py").read_bytes()


def test_directories_are_within_module_limit():
    module_counts = Counter(path.parent for path in (ROOT / "tiankong").rglob("*.py"))
    assert max(module_counts.values()) <= MAX_MODULES_PER_DIRECTORY, module_counts.most_common(3)


def test_public_names_resolve():
    assert [getattr(tiankong, name).__name__ for name in tiankong.__all__] == tiankong.__all__
