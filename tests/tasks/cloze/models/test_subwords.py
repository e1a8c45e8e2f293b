"""The cloze models with a SentencePiece vocabulary, in which an idiom has from one to four tokens."""

import pytest
import torch
import transformers
from support.data import SAMPLE, write_records
from support.models import create_test_model, make_backbone
from synthetic import read_sample_characters
from tokenizers.pre_tokenizers import PreTokenizer

import tiankong
from tiankong.data.tokenization import TextTokenizer
from tiankong.modeling.backbone import load_tokenizer
from tiankong.tasks.cloze.data.vocabulary import read_dictionary
from tiankong.tasks.cloze.data.windows import WindowSplitter

PIECES = {
    "一心一意": ["一心一意"],
    "高高兴兴": ["高高", "兴兴"],
    "人山人海": ["人", "山", "人海"],
    "千方百计": ["千", "方", "百", "计"],
}
ROW = {"content": "他#idiom#地说", "candidates": [[*PIECES]], "groundTruth": ["高高兴兴"]}


@pytest.fixture(scope="module")
def subword_backbone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("subword_backbone")
    pieces = ["▁", "▁他", "▁地", "▁千", "▁高高", "一心一意", "高高", "兴兴", "人海"]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *pieces, *read_sample_characters()]  # <mask> is an added token
    make_backbone(directory, "xlm-roberta", vocab_size=len(tokens) + 1, pad_token_id=1, type_vocab_size=1)
    transformers.XLMRobertaTokenizer(vocab=[(token, -5.0) for token in tokens]).save_pretrained(directory)
    return directory


def test_only_the_start_of_a_window_and_spaces_get_a_word_start_marker(subword_backbone):
    tokenizer = load_tokenizer(str(subword_backbone))
    [[window]] = WindowSplitter(TextTokenizer(tokenizer), 64, 0, 1).split_texts([["他#idiom#地 地#idiom# 地#idiom#😀"]])
    expected = ["<s>", "▁他", "<mask>", "地", "▁地", "<mask>", "▁地", "<mask>", "<unk>", "</s>"]
    assert tokenizer.convert_ids_to_tokens(window.ids.tolist()) == expected


def compute_log_probabilities(model, tokens):
    """Return the log-probability of each of `tokens`, with as many masks in the blank of ROW."""
    get_ids = model.tokenizer.convert_tokens_to_ids
    ids = get_ids(["<s>", "▁他", *["<mask>"] * len(tokens), "地", "说", "</s>"])
    return model.backbone(torch.tensor([ids])).logits[0, 2:].log_softmax(1)[range(len(tokens)), get_ids(tokens)]


def test_baseline_scores_each_candidate_at_its_own_token_count(flags, subword_backbone):
    model, _ = create_test_model("baseline", flags("baseline", model_name_or_path=subword_backbone), [ROW])
    scores = torch.stack([4 * compute_log_probabilities(model, tokens).mean() for tokens in PIECES.values()])
    assert model.predict([ROW])[0]["probabilities"] == [pytest.approx(scores.softmax(0).tolist(), rel=1e-3)]


def test_fusion_spreads_tokens_over_four_masks(flags, subword_backbone):
    model, _ = create_test_model("fusion", flags("fusion", model_name_or_path=subword_backbone, idiom_dir=""), [ROW])
    expected = {
        "一心一意": ["一心一意"] * 4,
        "高高兴兴": ["高高", "高高", "兴兴", "兴兴"],
        "人山人海": ["人", "山", "山", "人海"],
        "千方百计": ["千", "方", "百", "计"],
    }
    token_ids = model.token_ids[model.token_indices % len(model.token_ids)]
    assert (
        dict(zip(model.vocabulary.index, map(model.tokenizer.convert_ids_to_tokens, token_ids.tolist()), strict=True))
        == expected
    )


@pytest.mark.parametrize("task", ["baseline", "fusion"])
def test_training_fits_gold_idioms_of_each_token_count(tmp_path, flags, subword_backbone, task):
    rows = [
        ROW | {"content": f"{context}#idiom#地说", "groundTruth": [idiom]}
        for context, idiom in zip("他我你大", PIECES, strict=True)
    ]
    file = write_records(tmp_path / "rows.jsonl", rows * 4)
    settings = flags(task, model_name_or_path=subword_backbone, train_file=file, validation_file=file, batch_size=16)
    tiankong.train(
        task, **settings | {"max_steps": 30, "learning_rate": 5e-3, "eval_steps": 30}, output_dir=tmp_path / "run"
    )
    assert [row["answers"] for row in tiankong.load(tmp_path / "run").predict(rows)] == [[idiom] for idiom in PIECES]


def test_prepare_gives_each_idiom_an_id_and_keeps_other_ids(tmp_path, subword_backbone):
    tiankong.prepare(SAMPLE / "idiom.json", subword_backbone, tmp_path / "idioms")
    extended, original = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "idioms", subword_backbone))
    words = [idiom.word for idiom in read_dictionary(SAMPLE / "idiom.json")]
    assert extended.convert_ids_to_tokens(extended.convert_tokens_to_ids(words)) == words
    assert original.get_vocab().items() <= extended.get_vocab().items()
    assert extended("他<mask>" + "".join(words)) == original("他<mask>" + "".join(words))


class PairSplitter:
    def pre_tokenize(self, text):
        text.split(lambda _, part: [part[start : start + 2] for start in range(0, len(str(part)), 2)])


def test_python_pre_tokenizer_is_used():
    """RoFormer's tokenizer has one, which calls rjieba."""
    vocabulary = {token: index for index, token in enumerate(["[UNK]", "我们", "我", "们", "§"])}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, tokenize_chinese_chars=False)
    tokenizer.backend_tokenizer.pre_tokenizer = PreTokenizer.custom(PairSplitter())
    assert TextTokenizer(tokenizer).encode(["我们我们"]) == [[1, 1]]
    assert tokenizer.tokenize("我们我们") == ["我们", "我们"]
