"""Users' classes and edits in model.py and contrastive_model.py, and classes in other files."""

import json
import re
import shutil
import sys

import pytest
from support.data import ROOT, SAMPLE, read_log
from support.processes import capture_error, run_successfully, start_process, to_arguments, wait_for_process

import contrastive_model
import model
import tiankong
from tiankong.artifacts.identity import describe_run, get_default_directory
from tiankong.artifacts.layout import describe_class
from tiankong.cli.main import main
from tiankong.registry import TASKS, needs_lm_head
from tiankong.training.run import run_training

DEV_FILE = SAMPLE / "dev.jsonl"
DOCS_EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(encoding="utf-8"), re.DOTALL)
CUSTOM_BASELINE = """
class SharpBaseline(Baseline):
    def forward(self, batch, shared=None):
        return 2 * super().forward(batch)
"""
# Runs in a checkout, with a GatedCoM run's directory, the dev file and the baseline's settings as arguments.
USE_CUSTOM_CLASSES = """
import json, sys
import contrastive_model, model, tiankong
from tiankong.cli.main import main

run, dev_file, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
main(["eval", run, dev_file, "--precision", "fp32"])
main(["predict", run, dev_file, "--output", "predictions.jsonl"])
main(["suggest", run, "他__。", "--top", "1"])
main(["nearest", run, "废寝忘食", "--top", "1"])
main(["vectors", run, "--output", "idioms.vec"])
main(["report", run])
tiankong.train(model.SharpBaseline, **settings, output_dir="sharp")
tiankong.train(contrastive_model.UniformCoM, **settings, projection_layers=0, output_dir="uniform")
print(*(type(tiankong.load(path)).__name__ for path in (run, f"{run}/best", "sharp", "uniform")))
try:
    tiankong.load("namesake")
except tiankong.TiankongError as error:
    print(error)
"""
# Prints each model's source hash: as the scripts import it, and as `tiankong train` does.
PRINT_SOURCE_HASHES = """
import json
import contrastive_model, model, tiankong
from tiankong.artifacts.source import collect_source
from tiankong.training.run import run_training

classes = [model.Baseline, contrastive_model.CoM, contrastive_model.CoMEK, tiankong.Fusion]
pairs = {cls.__name__: (cls, getattr(tiankong, cls.__name__)) for cls in classes}
print(json.dumps({name: [collect_source(cls, run_training).sha256 for cls in pair] for name, pair in pairs.items()}))
"""
EMPTY_HASH = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "checkout"
    for name in ("tiankong", "scripts"):
        shutil.copytree(ROOT / name, directory / name, symlinks=True)
    for path in [*ROOT.glob("*.py"), *ROOT.glob("train_*.sh")]:
        shutil.copy(path, directory)
    return directory


@pytest.fixture
def import_model_file(tmp_path, monkeypatch):
    """Return a function that writes and imports a user's module, which imports a file beside it."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write_and_import(class_name):
        (tmp_path / "user_constants.py").write_text("SCALE = 2\n")
        source = CUSTOM_BASELINE.replace("SharpBaseline(", f"{class_name}(tiankong.").replace("2 *", "SCALE *")
        (tmp_path / "user_models.py").write_text(f"import tiankong\nfrom user_constants import SCALE\n{source}")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            return getattr(__import__("user_models"), class_name)

    yield write_and_import
    for name in ("user_models", "user_constants"):
        sys.modules.pop(name, None)


def edit_file(path, pattern, replacement):
    text, count = re.subn(pattern, lambda _: replacement, path.read_text(encoding="utf-8"))
    assert count
    path.write_text(text, encoding="utf-8")


def read_class_record(run_directory):
    return json.loads((run_directory / "best/tiankong.json").read_bytes())["class"]


@pytest.mark.parametrize("name", TASKS)
def test_built_in_class_record_matches_release_0_4(name):
    assert describe_class(TASKS[name].load_model_class()) == {"name": TASKS[name].class_name, "built_in": True}


@pytest.mark.parametrize("root_class", [model.Baseline, contrastive_model.CoM, contrastive_model.CoMEK])
def test_default_directory_is_independent_of_import_name(root_class):
    settings = root_class.Settings.create({"train_file": DEV_FILE})
    defaults = root_class.Settings().get_result_settings()
    descriptions = [
        describe_run(cls, settings, run_training) for cls in (root_class, getattr(tiankong, root_class.__name__))
    ]
    assert descriptions[0] == descriptions[1]
    assert descriptions[0]["class_source"] == EMPTY_HASH
    assert get_default_directory(descriptions[0], defaults) == get_default_directory(descriptions[1], defaults)
    assert needs_lm_head(root_class) == (root_class is model.Baseline)


def test_classes_added_to_root_files_train_and_load(checkout, flags, import_model_file, forking_python):
    assert len(DOCS_EXAMPLES[0].splitlines()) < 30
    edit_file(checkout / "contrastive_model.py", r"\Z", "\n\n" + "\n\n".join(DOCS_EXAMPLES))
    edit_file(checkout / "idiom_token.py", r"\bCoM\b", "GatedCoM")
    edit_file(checkout / "model.py", r"(?=\nif __name__)", CUSTOM_BASELINE)
    options = {"cwd": checkout, "PYTHONPATH": "", "PYTHON": forking_python}
    run_directory = checkout / "gated"
    arguments = to_arguments(flags("com", alignment_weight=0.5, output_dir=run_directory, logging_steps=1))
    metrics = json.loads(run_successfully("sh", "train_CoM.sh", *arguments, **options).stdout)
    assert read_class_record(run_directory) == {"name": "GatedCoM", "built_in": False}
    assert b"projection.gate.weight" in (run_directory / "best/head.safetensors").read_bytes()
    assert "alignment" in json.dumps(read_log(run_directory))
    source = json.loads((run_directory / "run.json").read_bytes())["source"]
    assert (source["files"], source["package_edited"]) == (["contrastive_model.py"], False)

    tiankong.train(import_model_file("GatedCoM"), **flags("baseline", output_dir=checkout / "namesake", max_steps=1))
    settings = json.dumps(flags("baseline", max_steps=1), default=str)
    result = run_successfully(sys.executable, "-c", USE_CUSTOM_CLASSES, run_directory, DEV_FILE, settings, **options)
    scores, suggestion, neighbor, *report, class_names, error = result.stdout.splitlines()
    assert json.loads(scores) == metrics["dev"]
    assert suggestion.count("\t") == neighbor.count("\t") == 3
    assert f"{metrics['dev']['accuracy']:.1f}" in "".join(report)
    assert class_names == "GatedCoM GatedCoM SharpBaseline UniformCoM"
    assert "--model_file" in error
    assert (checkout / "predictions.jsonl").read_bytes().count(b"\n") == DEV_FILE.read_bytes().count(b"\n")
    assert "废寝忘食" in (checkout / "idioms.vec").read_text(encoding="utf-8")
    assert "uniformity" in json.dumps(read_log(checkout / "uniform"))
    assert read_class_record(checkout / "sharp") == {"name": "SharpBaseline", "built_in": False}


@pytest.mark.parametrize(
    ("edits", "expected_classes"),
    [
        ({"model.py": r"(?<=masks_per_blank = )", "contrastive_model.py": r"(?<=_idiom = )(?=2)"}, "Baseline CoMEK"),
        ({"contrastive_model.py": r"(?<=EMBEDDING_STD = )"}, "CoM CoMEK"),
    ],
)
def test_root_file_edit_changes_identity_of_affected_models(checkout, edits, expected_classes):
    for file_name, pattern in edits.items():
        edit_file(checkout / file_name, pattern, "1 * ")
    edit_file(checkout / "contrastive_model.py", r"\Z", "\n\n" + DOCS_EXAMPLES[0])  # no built-in model uses it
    hashes = json.loads(run_successfully(sys.executable, "-c", PRINT_SOURCE_HASHES, cwd=checkout, PYTHONPATH="").stdout)
    assert all(script_hash == command_hash for script_hash, command_hash in hashes.values())
    assert [name for name, (digest, _) in hashes.items() if digest != EMPTY_HASH] == expected_classes.split()


def test_script_resumes_run_of_command_until_model_is_edited(checkout, flags, forking_python):
    settings = flags("baseline", output_dir=checkout / "run")
    tiankong.train("baseline", **settings)
    (checkout / "run/metrics.json").unlink()
    command, options = (
        ["sh", "train_baseline.sh", *to_arguments(settings)],
        {"cwd": checkout, "PYTHONPATH": "", "PYTHON": forking_python},
    )
    assert "resuming after step 4" in run_successfully(*command, **options).stderr
    edit_file(checkout / "model.py", r"(?<=masks_per_blank = )", "1 * ")
    result = wait_for_process(start_process(*command, **options))
    assert "other source code for Baseline (see model.py)" in result.stderr


@pytest.mark.parametrize("class_name", ["SharpBaseline", "Baseline"])
def test_class_from_another_file_requires_model_file(tmp_path, flags, import_model_file, capsys, class_name):
    run_directory, model_file = tmp_path / "run", tmp_path / "user_models.py"
    model_class = import_model_file(class_name)
    metrics = tiankong.train(model_class, **flags("baseline", output_dir=run_directory, max_steps=1))
    expected = model_class.load(run_directory).predict(DEV_FILE)
    assert read_class_record(run_directory) == {"name": class_name, "built_in": False}
    del sys.modules["user_models"], sys.modules["user_constants"]
    (run_directory / "source/user_models.py").write_text("raise SystemExit('a run must not supply code')")
    capsys.readouterr()

    assert "--model_file" in capture_error(capsys, "eval", run_directory, DEV_FILE)
    main(["eval", str(run_directory), str(DEV_FILE), "--model_file", str(model_file), "--precision", "fp32"])
    assert json.loads(capsys.readouterr().out) == metrics["dev"]
    assert tiankong.load(run_directory, model_file=model_file).predict(DEV_FILE) == expected
    predict = ["predict", run_directory, DEV_FILE, "--model_file", model_file, "--output", model_file]
    assert "is the input file" in capture_error(capsys, *predict)


@pytest.mark.parametrize(
    ("file_name", "message"),
    [
        ("absent.py", "--model_file must be an existing .py file"),
        ("notes.txt", "--model_file must be an existing .py file"),
        ("empty.py", "defines no model class CoM"),
        ("invalid.py", "invalid.py, line 1"),
    ],
)
def test_invalid_model_file_is_rejected(tmp_path, runs, backbone, capsys, monkeypatch, file_name, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, text in {"notes.txt": "", "empty.py": "", "invalid.py": "class"}.items():
        (tmp_path / name).write_text(text)
    arguments = [DEV_FILE, "--model_file", tmp_path / file_name]
    assert message in capture_error(capsys, "eval", runs / "com", *arguments)
    assert "--model_file requires a run directory" in capture_error(capsys, "eval", backbone, *arguments)
