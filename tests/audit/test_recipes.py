import json

import pytest
from support.data import PRIVACY, ROOT
from support.processes import run_successfully

from tiankong import TiankongError
from tiankong.audit.download import FILES, get_combert
from tiankong.tasks.classification.readers import stream_labeled
from tiankong.tasks.qa.readers import stream_questions
from tiankong.tasks.tagging.readers import stream_tagged


def test_demo_recipe_shows_demonstration_notice(tmp_path, backbone, forking_python):
    result = run_successfully(
        "sh",
        ROOT / "recipes/audit_demo.sh",
        "--frozen_layers",
        1,
        "--max_steps",
        1,
        cwd=tmp_path,
        PYTHON=forking_python,
        MODEL=backbone,
    )
    assert result.stdout.startswith("演示")
    assert "演示" in (tmp_path / "runs/audit-demo/audit.html").read_text(encoding="utf-8")


@pytest.fixture
def combert_clone(tmp_path):
    texts = [f"第{n:02}条：姓名" for n in range(40)] * 2
    rows = {
        "spans": [",x,labels", *(f'{n},{text},"[0, 0, 0, 0, 0, 1, 2]"' for n, text in enumerate(texts))],
        "clauses": [",x,SDK,Aging", *(f"{n},{text},{n % 2}.0,0.0" for n, text in enumerate(texts))],
        "qa": [",context,query,label", *(f"{n},{text},什么,['姓名']" for n, text in enumerate(texts))],
    }
    for name, (path, _) in FILES.items():
        (tmp_path / "clone" / path).parent.mkdir(parents=True)
        (tmp_path / "clone" / path).write_text("\n".join(rows[name]), encoding="utf-8-sig")
    return tmp_path / "clone"


def test_combert_is_split_by_text_and_fetched_once(tmp_path, combert_clone, monkeypatch):
    with pytest.raises(TiankongError, match="Set COMBERT"):
        get_combert(tmp_path / "data")
    monkeypatch.setenv("COMBERT", str(combert_clone))
    files = get_combert(tmp_path / "data")
    for name, stream in {"spans": stream_tagged, "clauses": stream_labeled, "qa": stream_questions}.items():
        train, dev = ([row.text for row in stream(files[f"{name}_{s}"], labeled=True)] for s in ("train", "dev"))
        assert len(train) + len(dev) == 80
        assert len(dev) < 40
        assert not set(train) & set(dev)
    monkeypatch.delenv("COMBERT")
    assert get_combert(tmp_path / "data") == files


def test_privacy_recipe_trains_three_models_from_raw_policies(tmp_path, backbone, combert_clone, forking_python):
    command = ["sh", ROOT / "recipes/train_privacy.sh", PRIVACY / "policy.txt", "--max_steps", 1]
    result = run_successfully(
        *command, cwd=tmp_path, PYTHON=forking_python, MODEL=backbone, DATA_DIR=tmp_path / "data", COMBERT=combert_clone
    )
    for task, metric in {"tag": "span_f1", "classify": "macro_f1", "qa": "exact_match"}.items():
        run = json.loads((tmp_path / "runs/privacy" / task / "run.json").read_bytes())
        assert run["settings"]["model_name_or_path"] == "runs/privacy/mlm"
        assert f"dev {metric}" in result.stdout
