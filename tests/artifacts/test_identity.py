"""A run is resumed, reused or averaged only with the same source, data, settings and backbone."""

import csv
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.data import PRIVACY, ROOT
from support.processes import run_successfully, start_process, to_arguments, wait_for_process

import tiankong
from tiankong import TiankongError
from tiankong.artifacts import source
from tiankong.artifacts.manifest import MANIFEST_VARIABLE, read_manifest
from tiankong.artifacts.migrations import hash_class_text
from tiankong.cli.main import main
from tiankong.registry import TASKS
from tiankong.training.run import run_training

EMPTY_HASH = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
DRIVER = '''
import tiankong
import user_patches
from user_library import helpers
from user_library.nested.constants import OFFSET

OPTIONS = {"power": 1}
OPTIONS["power"] = 2


def get_scale(seed):
    return helpers.compute_scale(seed) ** OPTIONS["power"] + OFFSET


class Unrelated:
    size = 1


class Mine(tiankong.Tagger):
    """A docstring."""

    def get_loss_weight(self, term):
        from user_lazy import BIAS

        seed = 3  # a comment
        return get_scale(seed) + BIAS


if __name__ == "__main__":
    for seed in (1, 2):
        tiankong.train(Mine, seed=seed, learning_rate=1e-3)
'''
USER_FILES = {
    "user_driver.py": DRIVER,
    "user_lazy.py": "BIAS = 0.0\n",
    "user_patches.py": "import os\nos.user_option = 10\n",
    "user_library/__init__.py": "",
    "user_library/helpers.py": "from .inner import *\ndef compute_scale(x):\n    return x * UNIT\nUNUSED = 5\n",
    "user_library/inner.py": "UNIT = 0.5\n",
    "user_library/nested/constants.py": "OFFSET = 0.25\n",
}


@pytest.fixture
def import_driver(tmp_path, monkeypatch):
    """Write the user's files with one substring replaced, and reimport the driver."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(os, "user_option", 0, raising=False)

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith("user_")]:
            del sys.modules[name]

    def import_edited(old="", new="", driver=DRIVER):
        files = USER_FILES | {"user_driver.py": driver}
        assert old in "".join(files.values())
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace(old, new))
        unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module("user_driver")

    yield import_edited
    unload_modules()


def hash_source(model_class):
    return source.collect_source(model_class, run_training).sha256


def remove_identity_fields(run_directory):
    """Rewrite run.json in the format of 0.4.0."""
    record = json.loads((run_directory / "run.json").read_bytes())
    for name in ("source", "git_commit", "backbone_sha256"):
        del record[name]
    (run_directory / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("seed = 3", "seed = 4", True),
        ("+ OFFSET", "- OFFSET", True),
        ('["power"] = 2', '["power"] = 3', True),
        ("x * UNIT", "x / UNIT", True),
        ("UNIT = 0.5", "UNIT = 0.6", True),
        ("OFFSET = 0.25", "OFFSET = 0.5", True),
        ("BIAS = 0.0", "BIAS = 1.0", True),
        ("user_option = 10", "user_option = 11", True),
        ("a comment", "another comment", False),
        ("A docstring", "Another docstring", False),
        ("get_scale(seed) + BIAS", "(\n get_scale( seed )\n + BIAS)", False),
        ("size = 1", "size = 2", False),
        ("UNUSED = 5", "UNUSED = 6", False),
        ("(1, 2)", "(1, 2, 3)", False),
        ("1e-3", "1e-4", False),
    ],
)
def test_identity_covers_exactly_the_source_that_the_model_uses(import_driver, old, new, is_changed):
    original_hash = hash_source(import_driver().Mine)
    assert (hash_source(import_driver(old, new).Mine) != original_hash) == is_changed


def test_identity_of_a_nested_class_follows_its_closure_and_ignores_the_loop(import_driver):
    driver = """
import tiankong
def build_classes():
    for scale in (1, 2):
        class Mine(tiankong.Tagger):
            def get_loss_weight(self, term):
                return scale
        yield Mine
"""
    first, second = map(hash_source, import_driver(driver=driver).build_classes())
    assert first != second
    assert list(map(hash_source, import_driver("(1, 2)", "(2, 1)", driver).build_classes())) == [second, first]


def test_edited_helper_is_a_different_run(tmp_path, import_driver, flags, capsys):
    tiankong.train(import_driver().Mine, **flags("tag", output_dir=tmp_path / "a"))
    edited_class = import_driver("x * UNIT", "x / UNIT").Mine
    with pytest.raises(TiankongError, match=r"other source code for Mine .*user_library/helpers\.py"):
        tiankong.train(edited_class, **flags("tag", output_dir=tmp_path / "a"))
    assert "x * UNIT" in (tmp_path / "a/source/user_library/helpers.py").read_text()

    tiankong.train(edited_class, **flags("tag", output_dir=tmp_path / "b", seed=1))
    main(["report", str(tmp_path / "a"), str(tmp_path / "b"), "--format", "csv"])
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [(row["model"], row["seeds"]) for row in rows] == [("Mine (1)", "42"), ("Mine (2)", "1")]


def test_run_records_git_commit(tmp_path, import_driver, flags):
    model_class = import_driver().Mine
    git = ["git", "-C", tmp_path, "-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    tiankong.train(model_class, **flags("tag", output_dir=tmp_path / "run", max_steps=1))
    expected = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert json.loads((tmp_path / "run/run.json").read_bytes())["git_commit"] == expected


def test_legacy_run_of_subclass_keeps_its_default_directory(tmp_path, import_driver, flags, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_class = import_driver().Mine
    with monkeypatch.context() as patch:  # 0.4.0 named the directory from the hash of the class's text
        legacy_hash = hash_class_text(model_class)
        patch.setattr("tiankong.artifacts.identity.collect_source", lambda *_: source.Source(legacy_hash, False, {}))
        tiankong.train(model_class, **flags("tag", max_steps=1))
    [run_directory] = Path("runs").iterdir()
    remove_identity_fields(run_directory)
    with pytest.raises(TiankongError, match=f"{run_directory} is finished"):
        tiankong.train(model_class, **flags("tag", max_steps=1))


@pytest.mark.parametrize("name", TASKS)
def test_unedited_package_contributes_nothing(name):
    assert source.collect_source(TASKS[name].load_model_class(), run_training) == source.Source(EMPTY_HASH, False, {})


@pytest.mark.parametrize(
    ("definition", "expected_tasks"),
    [
        ("CoMEK", {"comek"}),
        ("Tagger", {"tag"}),
        ("PackedEncoder", set(TASKS)),
        ("run_training", set(TASKS)),
        ("build_table", set()),
        ("Auditor", set()),
        ("train_command", set()),
    ],
)
def test_package_edit_affects_only_the_models_that_use_it(monkeypatch, definition, expected_tasks):
    manifest = {file: hashes | {definition: "released"} for file, hashes in read_manifest().items()}
    monkeypatch.setattr(source, "read_manifest", lambda: manifest)
    assert {
        name for name, task in TASKS.items() if hash_source(task.load_model_class()) != EMPTY_HASH
    } == expected_tasks


def test_edited_model_does_not_resume_until_manifest_is_updated(tmp_path, flags, forking_python):
    tiankong.train("com", **flags("com", output_dir=tmp_path / "run"))
    (tmp_path / "run/metrics.json").unlink()
    checkout = tmp_path / "checkout"
    for name in ("tiankong", "scripts"):
        shutil.copytree(ROOT / name, checkout / name, symlinks=True)
    shutil.copy(ROOT / "model.py", checkout)
    (checkout / "contrastive_model.py").write_bytes((ROOT / "contrastive_model.py").read_bytes() + b"CoM.scale = 2\n")

    train = [forking_python, "-m", "tiankong", "train", "com", *to_arguments(flags("com", output_dir=tmp_path / "run"))]
    assert "other source code for CoM" in wait_for_process(start_process(*train, cwd=checkout)).stderr

    update = [sys.executable, "scripts/update_manifest.py"]
    options = {"cwd": checkout, MANIFEST_VARIABLE: checkout / "tiankong/source_manifest.json"}
    assert "models/contrastive.py" in wait_for_process(start_process(*update, "--check", **options)).stderr
    run_successfully(*update, **options)
    run_successfully(*update, "--check", **options)
    assert "resuming after step 4" in run_successfully(*train, **options).stderr


@pytest.mark.parametrize("is_legacy", [False, True])
def test_finished_run_is_reused_until_its_backbone_is_retrained(tmp_path, flags, capsys, is_legacy):
    tiankong.train("mlm", **flags("mlm", output_dir=tmp_path / "mlm"))
    settings = flags("tag", model_name_or_path=tmp_path / "mlm", output_dir=tmp_path / "tag")
    metrics = tiankong.train("tag", **settings)
    if is_legacy:
        remove_identity_fields(tmp_path / "tag")
    command = ["train", "tag", "--reuse_finished", *to_arguments(settings)]
    main(command)
    assert json.loads(capsys.readouterr().out) == metrics

    shutil.rmtree(tmp_path / "mlm")
    tiankong.train("mlm", **flags("mlm", output_dir=tmp_path / "mlm", train_file=PRIVACY / "policy.txt"))
    with pytest.raises(SystemExit):
        main(command)
    assert "mlm has changed since" in capsys.readouterr().err
