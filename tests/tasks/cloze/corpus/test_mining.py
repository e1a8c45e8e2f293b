import json

import pytest
from support.data import MODELS, SAMPLE, fill_blanks, read_records, write_records

import tiankong
from tiankong import TiankongError
from tiankong.tasks.cloze.data.readers import read_passages

TRAIN = [fill_blanks(row) for row in read_records("train")]
IDIOM = read_records("train")[0]["groundTruth"][0]


@pytest.fixture
def mine_text(tmp_path, idiom_dir):
    def mine_text(text, **flags):
        (tmp_path / "raw.txt").write_text(text, encoding="utf-8")
        counts = tiankong.mine(tmp_path / "raw.txt", idiom_dir=idiom_dir, output=tmp_path / "mined.jsonl", **flags)
        return counts, read_passages(tmp_path / "mined.jsonl", labeled=True)

    return mine_text


def test_each_occurrence_becomes_blank_with_seven_candidates(mine_text):
    counts, passages = mine_text("\n".join(TRAIN))
    assert counts == {"passages": 208, "idioms": 104}
    assert {passage.text.replace("#idiom#", passage.gold[0]) for passage in passages} == set(TRAIN)
    assert {len(set(passage.candidates[0])) for passage in passages} == {7}
    assert {passage.answers[0] for passage in passages} == set(range(7))


def test_output_depends_on_seed_but_not_input_format(mine_text):
    wrapped = "\n".join(json.dumps({"text": text[:9] + "\n" + text[9:]}) for text in TRAIN)
    assert mine_text(wrapped) == mine_text("\n".join(TRAIN)) != mine_text("\n".join(TRAIN), seed=1)


def test_context_is_truncated_at_sentence_boundaries(mine_text):
    _, [passage] = mine_text(f"{'远' * 99}。前一句。大家都说他{IDIOM}，真的。后一句。{'远' * 99}", context_chars=20)
    assert passage.text == "前一句。大家都说他#idiom#，真的。后一句。"


@pytest.mark.parametrize("context_chars", range(24, 36))
def test_question_mark_in_url_is_not_a_sentence_boundary(mine_text, context_chars):
    url = "http://a.cn/b?c=1"
    text = f"{'远' * 99}见{url}。大家都说他{IDIOM}，真的，一点也不假。详见{url}{'远' * 99}"
    _, [passage] = mine_text(text, context_chars=context_chars)
    assert passage.text == "大家都说他#idiom#，真的，一点也不假。"


def test_dropped_occurrences_are_counted(mine_text):
    lines = [TRAIN[0], TRAIN[0], IDIOM + "。", f"他说{IDIOM}，我也跟着说{IDIOM}。", f"他说#idiom#，我也跟着说{IDIOM}。"]
    counts, _ = mine_text("\n".join(lines))
    reasons = {"repeated": 1, "too_short": 1, "answer_visible": 2, "holds_a_blank": 1}
    assert counts == {"passages": 1, "idioms": 1} | {f"dropped_{reason}": n for reason, n in reasons.items()}


def test_evaluation_text_is_excluded_regardless_of_punctuation(mine_text):
    leaked = [fill_blanks(row).replace("，", ", ") for row in read_records("dev")]
    counts, passages = mine_text("\n".join(TRAIN + leaked), exclude=SAMPLE / "dev.jsonl")
    assert counts["dropped_excluded"] == 52
    assert len(passages) == 208


def test_similar_distractors_exclude_synonyms(tmp_path, backbone):
    entries = {"兴高采烈": "心情愉快兴致很高", "兴高彩烈": "心情愉快兴致很高", "心旷神怡": "心里开阔精神愉快"}
    entries |= {chr(0x5000 + 9 * i) * 4: chr(0x6000 + 9 * i) * 4 for i in range(40)}
    write_records(tmp_path / "d.json", [{"word": word, "explanation": text} for word, text in entries.items()])
    tiankong.prepare(tmp_path / "d.json", backbone, tmp_path / "idioms")
    (tmp_path / "raw.txt").write_text("".join(f"第{i}天，孩子们兴高采烈地出发了。\n" for i in range(200)), "utf-8")
    flags = {"idiom_dir": tmp_path / "idioms", "output": tmp_path / "out.jsonl", "similar_distractors": 12}
    tiankong.mine(tmp_path / "raw.txt", **flags)
    for passage in read_passages(tmp_path / "out.jsonl", labeled=True):
        assert "心旷神怡" in passage.candidates[0]
        assert "兴高彩烈" not in passage.candidates[0]


def test_invalid_input_writes_no_output(tmp_path, mine_text, idiom_dir):
    with pytest.raises(TiankongError, match="no usable idiom"):
        mine_text("这里没有成语。")
    with pytest.raises(TiankongError, match=r"raw\.txt, line 2: expected an object"):
        mine_text(json.dumps({"text": TRAIN[0]}) + '\n{"body": "好"}')
    assert not (tmp_path / "mined.jsonl").exists()
    with pytest.raises(TiankongError, match="is the input file"):
        tiankong.mine(tmp_path / "raw.txt", idiom_dir=idiom_dir, output=tmp_path / "raw.txt")


@pytest.mark.parametrize("name", MODELS)
def test_each_model_trains_on_mined_text(tmp_path, mine_text, flags, name):
    mine_text("\n".join(TRAIN))
    settings = flags(name, train_file=tmp_path / "mined.jsonl", output_dir=tmp_path / "run")
    assert tiankong.train(name, **settings)["train"]["steps"] == 4


def test_visible_idiom_is_not_a_distractor(mine_text):
    idioms = sorted({row["groundTruth"][0] for row in read_records("train")})[:12]
    _, passages = mine_text("\n".join(f"第{index}组：{'、'.join(idioms[index % 4 :])}。" for index in range(20)))
    assert {len(passage.candidates[0]) for passage in passages} == {7}
    assert not [word for passage in passages for word in passage.candidates[0] if word in passage.text]


def test_directory_is_mined_with_cap(tmp_path, idiom_dir):
    (tmp_path / "text/nested").mkdir(parents=True)
    (tmp_path / "text/a.txt").write_text("\n".join(TRAIN[:100]), encoding="utf-8")
    write_records(tmp_path / "text/nested/b.jsonl", [{"text": text} for text in TRAIN[100:]])
    counts = tiankong.mine(tmp_path / "text", idiom_dir=idiom_dir, output=tmp_path / "out", max_blanks_per_idiom=1)
    assert counts == {"passages": 104, "idioms": 104, "dropped_over_cap": 104}
