import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import classification_report
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import precision_recall_fscore_support
from support.data import AWKWARD_TEXT
from support.models import create_test_model

import tiankong
from tiankong import Tagger, TiankongError
from tiankong.tasks.tagging.decoding import decode_best_tags
from tiankong.tasks.tagging.spans import parse_tag_spans

TAGS = st.sampled_from(["O", "O", "B-a", "I-a", "B-b", "I-b"])


@pytest.fixture(scope="module")
def tagger(runs):
    return tiankong.load(runs / "tag", max_seq_length=10)


@given(length=st.integers(1, 4), seed=st.integers(0, 9999))
def test_decoding_matches_brute_force(length, seed):
    scores = np.random.default_rng(seed).normal(size=(length, 9))
    chunks = [[0], [4], [8], *([b, *[b + 1] * inner, b + 2] for b in (1, 5) for inner in range(3))]

    def list_valid_sequences(size):
        return [
            chunk + rest for chunk in chunks if len(chunk) <= size for rest in list_valid_sequences(size - len(chunk))
        ] or [[]]

    assert decode_best_tags(scores).tolist() == max(
        list_valid_sequences(length), key=lambda tags: scores[range(length), tags].sum()
    )


@given(st.lists(st.sampled_from(["O", *(f"{role}-{span_type}" for role in "BIES" for span_type in "ab")])))
def test_parsed_spans_match_seqeval(tags):
    assert [(span_type, start, end - 1) for start, end, span_type in parse_tag_spans(tags)] == get_entities(tags)


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=12), min_size=1, max_size=6))
def test_metrics_match_seqeval_and_scikit_learn(tagger, sentences):
    gold, predicted = ([["B-a", *(pair[side] for pair in sentence)] for sentence in sentences] for side in (0, 1))
    examples = Tagger.task.read_examples([{"text": "字" * len(tags), "tags": tags} for tags in gold], labeled=True)
    scores = tagger.task.compute_metrics(
        examples, [{"spans": [span._asdict() for span in parse_tag_spans(tags)]} for tags in predicted]
    )
    expected = classification_report(gold, predicted, output_dict=True, zero_division=0)
    for name, seqeval_name in {"precision": "precision", "recall": "recall", "f1": "f1-score"}.items():
        assert scores[f"span_{name}"] == pytest.approx(100 * expected["micro avg"][seqeval_name])
        for span_type, type_scores in scores["types"].items():
            assert (type_scores[name], type_scores["support"]) == pytest.approx(
                (100 * expected[span_type][seqeval_name], expected[span_type]["support"])
            )

    def convert_to_untyped_tags(tags):
        roles = dict.fromkeys(range(len(tags)), "O")
        for _, first, last in get_entities(tags):
            roles |= dict.fromkeys(range(first, last), "I") | {last: "E", first: "B"}
        return roles.values()

    flat = (list(itertools.chain(*map(convert_to_untyped_tags, side))) for side in (gold, predicted))
    macro = precision_recall_fscore_support(*flat, average="macro", zero_division=0)[:3]
    assert [scores[f"tag_macro_{name}"] / 100 for name in ("precision", "recall", "f1")] == pytest.approx(macro)


@given(chunks=st.lists(AWKWARD_TEXT, min_size=3, max_size=3))
def test_gold_tags_decode_to_gold_span_across_windows(tagger, chunks):
    span_text = f"北{chunks[1]}京"
    span = {"start": len(chunks[0]), "end": len(chunks[0] + span_text), "type": "personal_data", "text": span_text}
    [example] = Tagger.task.read_examples([{"text": chunks[0] + span_text + chunks[2], "spans": [span]}], labeled=True)
    [tokens] = tagger.text_tokenizer.tokenize([example.text])
    windows = [window for [window] in tagger.build_training_groups(example, tokens, None)]
    assert max(len(window.ids) for window in windows) <= 10
    outputs = [torch.eye(5)[window.targets] for window in windows]
    assert tagger.decode(example, tokens, windows, outputs)["spans"] == [span]


@given(text=AWKWARD_TEXT)
def test_predicted_spans_are_substrings_and_round_trip(tagger, text):
    [prediction] = tagger.predict([text])
    assert all(span["text"] == text[span["start"] : span["end"]] != "" for span in prediction["spans"])
    assert len(Tagger.task.read_examples([prediction], labeled=True)[0].labels) == len(prediction["spans"])


FORMATS = {
    "ComBERT": ',x,labels\n0,去北京市 了,"[0, 1, 3, 2, 0, 1]"\n',
    "ComBERT without an E": ',x,labels\n0,去北京市 了,"[0, 1, 3, 3, 0, 1]"\n',
    "named tags in a table": "text\ttags\n去北京市 了\tO B I E O S\n",
    "CLUENER": json.dumps({"text": "去北京市 了", "label": {"span": {"了": [[5, 5]], "北京市": [[1, 3]]}}}),
    "BIO": "-DOCSTART- -X- O\n\n去 v O\n北 n B\n京 n I\n市 n I\n  O\n了 u B",
    "BMES": "去\tO\n北\tB-span\n京\tM-span\n市\tE-span\n \tO\n了\tS-span\n\n\n",
    "word-level BIOES": "去 O\n北京 B\n市 E\n  O\n了 S\n",
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_formats_give_same_examples(tmp_path, format_name):
    (tmp_path / "data.txt").write_bytes(FORMATS[format_name].encode())
    [example] = Tagger.task.read_examples(tmp_path / "data.txt", labeled=True)
    assert (example.text, example.labels) == ("去北京市 了", ((1, 4, "span"), (5, 6, "span")))
    assert [example.text for example in Tagger.task.read_examples(tmp_path / "data.txt", labeled=False)] == [
        "去北京市 了"
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,labels\n好,[0]\n北京,"[1, 2, 0]"\n', "line 3: the text has 2 characters but there are 3 tags"),
        ("x,labels\n好,[7]\n", "line 2: 7 is not a tag"),
        ('{"text": "北京", "label": {"a": {"北": [[1, 1]]}}}', "line 1: the span '北' has the offsets of '京'"),
        ('{"text": "北京", "spans": [{"start": 1, "end": 3}]}', "line 1: the span from 1 to 3"),
        ("北 B\n京 E\n\n好 O\n的 X\n", "line 5: expected a token and a tag"),
        ("北京很大。\n", "line 1: expected JSON, or a table"),
    ],
)
def test_invalid_labels_raise_with_line_number(tmp_path, content, message):
    (tmp_path / "data").write_bytes(content.encode())
    with pytest.raises(TiankongError, match=message):
        Tagger.task.read_examples(tmp_path / "data", labeled=True)


def test_plain_text_line_is_not_parsed_as_header(tmp_path):
    (tmp_path / "lines.txt").write_text("第一行\ncontent\n第三行\n", encoding="utf-8")
    assert [example.text for example in Tagger.task.read_examples(tmp_path / "lines.txt", labeled=False)] == [
        "第一行",
        "content",
        "第三行",
    ]


def test_many_types_limit_microbatch_and_text_length(flags):
    rows = [{"text": "字", "label": [[0, 1, f"type{index}"]]} for index in range(2000)]
    model, _ = create_test_model("tag", flags("tag"), rows)
    assert model.max_microbatch_tokens == 499
    with pytest.raises(TiankongError, match="at most 3,124 characters, got 3,125"):
        model.predict(["字" * 3125])
