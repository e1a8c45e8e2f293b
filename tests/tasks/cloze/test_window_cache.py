"""Passages keep their token windows between epochs."""

from unittest import mock

import pytest
from support.data import MODELS, build_varied_records
from support.models import create_test_model

from tiankong.runtime.distributed import DistributedContext


def describe_step(model, passages):
    """Return the tokens, output positions and blank indices of each microbatch."""
    return [
        (batch.text.tokens.tolist(), batch.text.output_indices.tolist(), batch.blank_indices)
        for batch in model.build_step(passages, DistributedContext(), 0).microbatches
    ]


def read_uncached_passages(model):
    return model.task.read_examples(build_varied_records(), labeled=True)


@pytest.mark.parametrize("name", MODELS)
def test_second_epoch_tokenizes_nothing(flags, name):
    model, passages = create_test_model(name, flags(name, max_seq_length=24), build_varied_records())
    with mock.patch.object(model.text_tokenizer, "encode", wraps=model.text_tokenizer.encode) as encode:
        describe_step(model, passages)
        assert any(call.args[0] for call in encode.call_args_list)
        encode.reset_mock()
        actual = describe_step(model, passages[::-1])  # reversed, so that each passage has other blank indices
        assert not any(call.args[0] for call in encode.call_args_list)
    assert actual == describe_step(model, read_uncached_passages(model)[::-1])


@pytest.mark.parametrize(
    ("name", "overrides"), [("baseline", {}), ("com", {"max_seq_length": 16}), ("com", {"context_chars": 3})]
)
def test_models_that_share_passages_keep_separate_windows(flags, name, overrides):
    first, passages = create_test_model("com", flags("com"), build_varied_records())
    second, _ = create_test_model(name, flags(name, **overrides), build_varied_records())
    expected = [describe_step(model, read_uncached_passages(model)) for model in (first, second)]
    assert expected[0] != expected[1]
    assert [describe_step(model, passages) for model in (first, second, first, second)] == 2 * expected
