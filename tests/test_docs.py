import gzip
import re
import shlex
import shutil

import pytest
from support.data import ROOT, SAMPLE, fill_blanks, read_records
from support.models import make_backbone

from tiankong.cli.main import main


@pytest.fixture(scope="module")
def backbone_of_docs(tmp_path_factory):
    return make_backbone(tmp_path_factory.mktemp("docs"), num_hidden_layers=5)  # Fusion's default --frozen_layers is 4


def read_page(page, backbone):
    """Return the text of `page`, with `backbone` in place of the hub model that the docs use."""
    return (ROOT / page).read_text(encoding="utf-8").replace("google-bert/bert-base-chinese", str(backbone))


def test_python_examples_run(tmp_path, monkeypatch, backbone_of_docs):
    (tmp_path / "data").symlink_to(SAMPLE.parent)
    monkeypatch.chdir(tmp_path)
    page = read_page("docs/python.md", backbone_of_docs)
    namespace = {"__name__": "example"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert namespace["metrics"]["dev"]["count"] == 52
    assert len(namespace["best"]) == 3
    assert "length" in (tmp_path / "runs/small/train.log").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", ["README.md", "README.zh.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
)
def test_shell_commands_run(tmp_path, monkeypatch, runs, backbone_of_docs, idiom_dir, page):
    """Run the `tiankong` commands on tiny models, and check that the scripts, which have their own tests, exist."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLE, "data/sample")
    shutil.copytree(idiom_dir, "data/my_tokenizer")
    shutil.copytree(runs / "fusion", "runs/fusion")
    for name, split in {"passages": "dev", "dev": "dev", "test": "test"}.items():
        shutil.copy(SAMPLE / f"{split}.jsonl", f"{name}.jsonl")
    (tmp_path / "news.txt").write_text("\n".join(map(fill_blanks, read_records("train"))), encoding="utf-8")
    (tmp_path / "books.jsonl.gz").write_bytes(gzip.compress(b'{"text": ""}'))

    blocks = re.findall(r"```sh\n(.*?)```", read_page(page, backbone_of_docs), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        arguments = shlex.split(line, comments=True)
        if arguments[:2] == ["tiankong", "sweep"]:  # it starts a process for each run; tests/sweep runs a smaller grid
            continue
        for script in (argument for argument in arguments if argument.endswith((".sh", ".py"))):
            assert (ROOT / script).is_file()
        if not arguments or not arguments[0].endswith("tiankong"):
            continue
        if arguments[1] == "train":
            arguments += ["--max_steps", "1"]
            if "--model_name_or_path" not in arguments:
                arguments += ["--model_name_or_path", str(backbone_of_docs)]
        expansions = (tmp_path.glob(argument) if "*" in argument else [argument] for argument in arguments[1:])
        main([str(argument) for expansion in expansions for argument in expansion])


def test_relative_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
