"""Preparing the dictionary, and downloading from a mock of the hub and GitHub on loopback."""

import hashlib
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import transformers
from support.data import ROOT, SAMPLE, write_records
from support.legacy_checkpoints import save_legacy_copy
from support.models import make_backbone
from support.processes import run_successfully, start_process, wait_for_process

import tiankong
from tiankong import TiankongError
from tiankong.tasks.cloze.data.download import complete_flags, get_chid
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary, read_dictionary

COMMIT = "a" * 40
CHID = {f"original/{split}_data.txt": (SAMPLE / f"{split}.jsonl").read_bytes() for split in ("train", "dev", "test")}
CHID["competition/train.txt"] = b"{}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    listing = {"id": "thu-coai/chid", "sha": COMMIT, "siblings": [{"rfilename": name} for name in CHID]}
    pages = {f"/datasets/thu-coai/chid/resolve/main/{name}": content for name, content in CHID.items()}
    pages["/api/datasets/thu-coai/chid"] = json.dumps(listing).encode()
    pages["/idiom.json"] = (SAMPLE / "idiom.json").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            content = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound")
            if self.path.endswith((".bin", "train_data.txt")):  # a mirror forwards the hub's headers for large files
                self.send_header("X-Xet-Hash", hashlib.sha256(content).hexdigest())
                self.send_header("X-Xet-Refresh-Route", f"{url}/xet-token")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(pages.get(self.path.partition("?")[0], b""))

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    url = f"http://127.0.0.1:{server.server_port}"
    server.pages, server.requests = pages, []
    server.variables = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": 0, "HF_HOME": tmp_path / "hf"}
    server.variables["HF_HUB_ETAG_TIMEOUT"] = 10
    server.variables["DICTIONARY"] = f"{url}/idiom.json"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def test_second_download_makes_no_request(tmp_path, hub):
    command = [sys.executable, ROOT / "preprocess/download_data.py", "--data_dir", tmp_path / "data"]
    files = json.loads(run_successfully(*command, **hub.variables).stdout)
    for flag, name in [("train_file", "train.jsonl"), ("test_file", "test.jsonl"), ("dictionary_file", "idiom.json")]:
        assert (tmp_path / files[flag]).read_bytes() == (SAMPLE / name).read_bytes()
    assert not any("competition" in path or "xet" in path for path in hub.requests)
    hub.requests.clear()
    assert json.loads(run_successfully(*command, **hub.variables).stdout) == files
    assert not hub.requests


def test_script_downloads_prepares_and_trains(tmp_path, hub, backbone):
    script = ["sh", ROOT / "train_CoMEK.sh", "--max_steps", 1, "--projection_layers", 0]
    result = run_successfully(*script, cwd=tmp_path, DATA_DIR="data", MODEL=backbone, **hub.variables)
    assert json.loads(result.stdout)["test"]["test_data.txt"]["count"] == 52
    assert "finished" in result.stderr.splitlines()[-1]  # no library prints a warning at exit


def test_legacy_backbone_downloads_from_mirror_then_loads_from_cache(tmp_path, hub, backbone):
    for path in save_legacy_copy(backbone, tmp_path / "legacy").iterdir():
        for revision in ("main", COMMIT):
            hub.pages[f"/owner/legacy/resolve/{revision}/{path.name}"] = path.read_bytes()
    hub.pages["/api/models/owner/legacy"] = json.dumps({"id": "owner/legacy", "sha": COMMIT}).encode()
    hub.pages[f"/api/models/owner/legacy/tree/{COMMIT}"] = b"[]"
    command = [sys.executable, "-m", "tiankong", "eval", "owner/legacy", SAMPLE / "dev.jsonl"]
    expected = tiankong.load(backbone).evaluate(SAMPLE / "dev.jsonl")
    assert json.loads(run_successfully(*command, **hub.variables).stdout) == expected
    assert not any("xet" in path for path in hub.requests)
    hub.requests.clear()
    assert json.loads(run_successfully(*command, **hub.variables).stdout) == expected
    assert not any("owner/legacy" in path for path in hub.requests)


def test_backbone_is_validated_before_chid_download(tmp_path, backbone, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: pytest.fail("ChID was requested"))
    corrupt = shutil.copytree(backbone, tmp_path / "corrupt")
    os.truncate(corrupt / "model.safetensors", 100)
    for source in (tmp_path / "missing", corrupt):
        with pytest.raises(TiankongError, match=f"the model {source}"):
            complete_flags({}, tmp_path / "data", backbone=str(source), needs_idioms=False)


def test_lm_head_is_validated_before_chid_download(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: pytest.fail("ChID was requested"))
    backbone = make_backbone(tmp_path / "backbone", untrained_lm_head=True)
    with pytest.raises(TiankongError, match="no trained LM head"):
        complete_flags({}, tmp_path / "data", backbone=str(backbone), needs_idioms=False, needs_lm_head=True)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_download_errors_include_root_cause(tmp_path, monkeypatch, is_wrapped):
    def raise_error(*arguments, **options):
        cause = ImportError("Using SOCKS proxy, but the 'socksio' package is not installed.")
        if is_wrapped:
            raise OSError("An error happened while trying to locate the file.") from cause
        raise cause

    monkeypatch.setattr(huggingface_hub, "HfApi", raise_error)
    monkeypatch.setattr("tiankong.modeling.backbone.get_hf_file_metadata", raise_error)
    with pytest.raises(TiankongError, match="socksio"):
        get_chid(tmp_path, ["train_file"])
    with pytest.raises(TiankongError, match="socksio"):
        tiankong.load("owner/uncached")


def test_failed_chid_download_names_expected_files(tmp_path, hub, backbone):
    hub.pages.clear()
    result = wait_for_process(
        start_process("sh", ROOT / "train_CoM.sh", cwd=tmp_path, DATA_DIR="data", MODEL=backbone, **hub.variables)
    )
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "test_data.txt in data" in line
    assert "quickstart.sh" in line


def test_error_page_is_not_saved_as_dictionary(tmp_path, hub):
    hub.pages["/idiom.json"] = b"<html>Please log in</html>"
    result = wait_for_process(
        start_process(sys.executable, "-m", "tiankong", "download", "--data_dir", tmp_path, **hub.variables)
    )
    assert "Set DICTIONARY" in result.stderr
    assert not (tmp_path / "idiom.json").exists()


def test_explicit_flags_are_kept_and_edited_dictionary_is_prepared_again(tmp_path, backbone):
    def prepare_explanation():
        explicit_flags = {"train_file": ["a"], "validation_file": "b"}
        flags = complete_flags(explicit_flags, tmp_path, backbone=str(backbone), needs_idioms=True)
        assert flags == explicit_flags | {"idiom_dir": tmp_path / "my_tokenizer"}
        return IdiomVocabulary.load(flags["idiom_dir"]).idioms[0].explanation

    for text in ("甲", "乙"):
        write_records(tmp_path / "idiom.json", [{"word": "一心一意", "explanation": text}])
        assert prepare_explanation() == text
    custom_dictionary = write_records(tmp_path / "custom_dictionary.json", [{"word": "一心一意", "explanation": "丙"}])
    tiankong.prepare(custom_dictionary, backbone, tmp_path / "my_tokenizer")
    assert prepare_explanation() == "丙"


def test_prepared_tokenizer_has_one_id_per_idiom_and_same_text_encoding(idiom_dir, backbone):
    extended, original = map(transformers.AutoTokenizer.from_pretrained, (idiom_dir, backbone))
    words = [idiom.word for idiom in read_dictionary(SAMPLE / "idiom.json")]
    assert extended.convert_tokens_to_ids(words) == list(range(len(original), len(original) + len(words)))
    assert list(IdiomVocabulary.load(idiom_dir).index) == words
    assert extended("他" + words[0]) == original("他" + words[0])


def test_prepare_counts_duplicates_and_rejects_invalid_entry(tmp_path, backbone):
    entries = [{"word": "一心一意", "explanation": "甲", "example": "无"}, {"word": "一心一意", "explanation": "乙"}]
    counts = tiankong.prepare(write_records(tmp_path / "d.json", entries), backbone, tmp_path / "out")
    assert counts == {"idioms": 1, "repeated_entries": 1}
    assert IdiomVocabulary.load(tmp_path / "out").idioms == [("一心一意", "甲", "", "")]
    with pytest.raises(TiankongError, match=r"d\.json, line 3: expected an object"):
        tiankong.prepare(write_records(tmp_path / "d.json", [*entries, {"word": "好"}]), backbone, tmp_path / "out")


def test_prepare_rejects_directory_with_other_files(tmp_path, backbone):
    model = shutil.copytree(backbone, tmp_path / "model")
    with pytest.raises(TiankongError, match="contains other files"):
        tiankong.prepare(SAMPLE / "idiom.json", backbone, model)
    assert {path.name for path in model.iterdir()} == {path.name for path in backbone.iterdir()}
