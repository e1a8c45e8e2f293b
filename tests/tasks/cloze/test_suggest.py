import importlib

import pytest
import torch
from support.data import MODELS

import tiankong
from tiankong import Suggester, TiankongError
from tiankong.cli.main import main
from tiankong.core import tensor_cache
from tiankong.core.tensor_cache import build_model_key

TEXT = "他#idiom#地钻研棋谱，成绩一向#idiom#。"


@pytest.mark.parametrize("name", MODELS)
def test_suggestions_match_prediction_over_vocabulary(runs, idiom_dir, name):
    model = tiankong.load(runs / name)
    suggester = Suggester(model, idiom_dir if name == "baseline" else "")
    words = list(suggester.vocabulary.index)
    [prediction] = model.predict([{"content": TEXT, "candidates": [words, words]}])
    for best, probabilities in zip(suggester.suggest(TEXT, top=3), prediction["probabilities"], strict=True):
        expected = sorted(zip(probabilities, words, strict=True), reverse=True)[:3]
        assert [(row["probability"], row["idiom"]) for row in best] == [(pytest.approx(p), w) for p, w in expected]
        assert all(row["pinyin"] and row["explanation"] for row in best)
    assert suggester.suggest(TEXT.replace("#idiom#", "____")) == suggester.suggest(TEXT)


@pytest.mark.parametrize("name", ["com", "comek", "fusion"])
def test_nearest_matches_exported_vectors(runs, tmp_path, capsys, name):
    main(["vectors", str(runs / name), "--output", str(tmp_path / "idioms.vec")])
    header, *lines = (line.split(" ") for line in (tmp_path / "idioms.vec").read_text(encoding="utf-8").splitlines())
    words, vectors = [line[0] for line in lines], torch.tensor([list(map(float, line[1:])) for line in lines])
    assert list(map(int, header)) == list(vectors.shape)
    main(["nearest", str(runs / name), words[7], "--top", "4"])
    expected = torch.cosine_similarity(vectors, vectors[7:8]).argsort(descending=True)[1:5]
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == [words[i] for i in expected]


def test_suggest_command_prints_one_block_per_blank(runs, capsys):
    main(["suggest", str(runs / "fusion"), TEXT, "--top", "2"])
    blocks = capsys.readouterr().out.split("\n\n")
    assert [[len(line.split("\t")) for line in block.splitlines()] for block in blocks] == [[4, 4], [4, 4]]


@pytest.mark.parametrize(
    ("name", "action", "message"),
    [
        ("fusion", lambda model, _: Suggester(model).suggest("没有空。"), "no blank"),
        ("fusion", lambda model, _: Suggester(model).suggest(TEXT, top=0), "at least 1"),
        ("fusion", lambda model, _: Suggester(model).nearest("不是成语"), "not in the model's idiom vocabulary"),
        ("baseline", lambda model, _: Suggester(model), "--idiom_dir"),
        ("baseline", lambda model, directory: Suggester(model, directory).nearest("废寝忘食"), "have vectors"),
    ],
)
def test_invalid_query_is_rejected(runs, idiom_dir, name, action, message):
    with pytest.raises(TiankongError, match=message):
        action(tiankong.load(runs / name), idiom_dir)


def test_export_vectors_does_not_replace_a_file_of_the_run(runs):
    metrics = (runs / "com" / "metrics.json").read_bytes()
    with pytest.raises(TiankongError, match="the output"):
        Suggester(tiankong.load(runs / "com")).export_vectors(runs / "com" / "metrics.json")
    assert (runs / "com" / "metrics.json").read_bytes() == metrics


@pytest.fixture
def comek(runs, tmp_path, monkeypatch):
    """Return a CoMEK model, with an empty cache in `tmp_path`."""
    model = tiankong.load(runs / "comek")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return model


def query_model(model):
    suggester = Suggester(model)
    return suggester.suggest(TEXT, top=len(suggester.words)), suggester.nearest(suggester.words[1])


def test_second_start_encodes_only_the_probe_idioms(comek, runs, tmp_path):
    expected, model, row_counts = query_model(comek), tiankong.load(runs / "comek"), []
    model.projection.register_forward_hook(lambda _, __, output: row_counts.append(len(output)))
    assert query_model(model) == expected
    assert row_counts == [4, 4]
    assert len(list(tmp_path.glob("tiankong/*"))) == 1  # `suggest` and `nearest` share the table


def edit_explanation(model):
    model.vocabulary.idioms[1] = model.vocabulary.idioms[1]._replace(explanation="天空")


# The first two change only idiom 1, which is not in the probe.
MODEL_EDITS = {
    "weights": lambda model: model.idiom_embedding.data[1].neg_(),
    "vocabulary": edit_explanation,
    "hook": lambda model: model.projection.register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.parametrize("edit", MODEL_EDITS.values(), ids=MODEL_EDITS)
def test_cached_table_is_not_used_for_an_edited_model(comek, runs, tmp_path, monkeypatch, edit):
    original, model = query_model(comek), tiankong.load(runs / "comek")
    edit(model)
    result = query_model(model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    assert query_model(model) == result != original


def test_model_key_covers_settings_precision_tokenizer_and_release(comek, runs, monkeypatch):
    overrides = [{}, {"max_explanation_length": 9}, {"precision": "bf16"}]
    keys = [build_model_key(tiankong.load(runs / "comek", **settings)) for settings in overrides]
    assert build_model_key(comek) == keys[0]
    comek.tokenizer.add_tokens(["天空"])
    keys.append(build_model_key(comek))
    monkeypatch.setattr(tensor_cache, "read_manifest", dict)
    keys.append(build_model_key(comek))
    assert len(set(map(repr, keys))) == 5


def test_model_key_covers_a_module_that_the_class_imports(comek, tmp_path, monkeypatch):
    (tmp_path / "cached_model_scale.py").write_text("SCALE = 1\n")
    (tmp_path / "cached_model.py").write_text(
        "from cached_model_scale import SCALE\nfrom tiankong import CoMEK\n\nclass Scaled(CoMEK):\n    scale = SCALE\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    comek.__class__ = importlib.import_module("cached_model").Scaled
    key = build_model_key(comek)
    (tmp_path / "cached_model_scale.py").write_text("SCALE = 2\n")
    assert build_model_key(comek) != key
