import os
import tempfile

# The tests run on the CPU and offline, whatever the machine has. The libraries read these variables on import.
os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
os.environ["OMP_NUM_THREADS"] = "1"  # tests run in parallel, on models too small to gain from threads
os.environ["HF_HOME"] = tempfile.mkdtemp()  # empty, so that no test depends on a model that the user has downloaded

import gc
import io
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support.data import ALL_TASKS, SAMPLE, TEXT_TASKS, get_sample_file
from support.models import make_backbone

import tiankong
from tiankong.artifacts.manifest import MANIFEST_VARIABLE, build_manifest
from tiankong.io.files import write_json

HUB_DIRECTORY = os.environ["HF_HOME"]
# They take much longer than their test count suggests, and don't use `forking_python`.
SLOW_FILES = {"test_benchmarks.py", "test_download.py", "test_encoder.py", "test_speed_benchmarks.py"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Order the files by estimated duration, longest first, so that the xdist workers finish together."""
    costs = Counter()
    for item in items:
        costs[item.path] += 20 if "forking_python" in item.fixturenames or item.path.name in SLOW_FILES else 1
    items.sort(key=lambda item: (-costs[item.path], item.path))


def pytest_unconfigure():
    gc.unfreeze()  # or nanobind reports frozen objects as leaks at exit
    shutil.rmtree(HUB_DIRECTORY)


def pytest_collection_finish():
    gc.freeze()  # each full collection would traverse all objects of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def released_source(tmp_path_factory):
    """Treat the current source as released, so that the tests pass in an edited checkout."""
    manifest_file = tmp_path_factory.mktemp("manifest") / "source_manifest.json"
    write_json(manifest_file, build_manifest())
    os.environ[MANIFEST_VARIABLE] = str(manifest_file)


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """Return the directory of a tiny random BERT without dropout."""
    return make_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def dropout_backbone(tmp_path_factory):
    return make_backbone(tmp_path_factory.mktemp("dropout_backbone"), dropout=0.1)


@pytest.fixture(scope="session")
def idiom_dir(tmp_path_factory, backbone):
    directory = tmp_path_factory.mktemp("idioms") / "my_tokenizer"
    tiankong.prepare(SAMPLE / "idiom.json", backbone, directory)
    return directory


@pytest.fixture(scope="session")
def flags(backbone, idiom_dir):
    """Return a factory for the settings of a short run on the sample."""

    def build_flags(name, **overrides):
        values = {
            "model_name_or_path": backbone,
            "train_file": get_sample_file(name, "train"),
            "validation_file": get_sample_file(name, "dev"),
            "batch_size": 8,
            "max_steps": 4,
            "learning_rate": 1e-3,
            "precision": "fp32",
        }
        if name in TEXT_TASKS:
            values |= {"batch_size": 6}  # so that the four steps are within one epoch
        elif name == "fusion":
            values |= {"idiom_dir": idiom_dir, "frozen_layers": 0}
        elif name.startswith("com"):
            values |= {"idiom_dir": idiom_dir, "projection_layers": 2}
        return values | overrides

    return build_flags


@pytest.fixture(scope="session")
def runs(tmp_path_factory, flags):
    """Return a directory in which `runs / task` is a finished run, trained on first use.

    Evaluate `runs / task` before patching the package or the environment.
    """
    trained_tasks = set()

    class LazyRuns(Path):
        def with_segments(self, *segments):
            return Path(*segments)

        def __truediv__(self, relative_path):
            task = Path(relative_path).parts[0]
            if task in ALL_TASKS and task not in trained_tasks:
                # The requesting test's stderr and random state must not depend on the order of the tests.
                with redirect_stderr(io.StringIO()), torch.random.fork_rng():
                    test_file = get_sample_file(task, "test")
                    tiankong.train(task, **flags(task, output_dir=Path(self, task), test_file=test_file))
                trained_tasks.add(task)
            return Path(self, relative_path)

        def rglob(self, pattern):
            return (path for task in ALL_TASKS for path in (self / task).rglob(pattern))

    return LazyRuns(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def forking_python():
    """Return a `python` that skips the imports of a run, its launcher and its ranks; see support/fork_server.py."""
    if sys.platform != "linux":
        yield sys.executable
        return
    script = [sys.executable, "-P", str(Path(__file__).parent / "support/fork_server.py")]
    with tempfile.TemporaryDirectory() as directory:  # tmp_path can exceed the length limit of a socket's path
        address, launcher = f"{directory}/socket", Path(directory, "python")
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*script, "connect", address])} "$@"\n')
        launcher.chmod(0o755)
        environment = os.environ | {"PYTHONPATH": ""}
        with subprocess.Popen([*script, "serve", address], stdout=subprocess.PIPE, env=environment) as server:
            server.stdout.readline()
            yield launcher
            server.kill()
