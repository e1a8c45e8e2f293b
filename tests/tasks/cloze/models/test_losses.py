"""Compare each model with a reference implementation of its formula, unbatched and on stock transformers."""

import pytest
import torch
from support.cloze import build_masked_input, list_blanks
from support.data import MODELS, PUBLISHED, build_varied_records
from support.models import assert_same_gradients, compute_step_gradients, create_test_model, take_gradients

from tiankong import CoMEK
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.blanks import collect_candidates


def score_characters(model, passage, blank_index, idiom):
    ids, start = build_masked_input(model, passage, blank_index, len(idiom), 4)
    log_probabilities = model.backbone(ids).logits[0].log_softmax(-1)
    return torch.stack(
        [log_probabilities[start + i, model.tokenizer.convert_tokens_to_ids(char)] for i, char in enumerate(idiom)]
    )


def compute_baseline_loss(model, passages):
    total = 0
    for passage, blank_index, options, gold in list_blanks(passages):
        values = {idiom: score_characters(model, passage, blank_index, idiom) for idiom in options}
        for mask in range(4):
            probabilities = {
                idiom: (row[mask] if len(idiom) == 4 else row.mean()).exp() for idiom, row in values.items()
            }
            total = total - (probabilities[gold] / sum(probabilities.values())).log() / 4
    return {"characters": total}


def compute_t(model, passage, blank_index):
    ids, start = build_masked_input(model, passage, blank_index, 1, 1)
    return model.backbone.bert(ids).last_hidden_state[0, start]


def compute_c(model, idiom):
    c = model.idiom_embedding[model.vocabulary.index[idiom]]
    if model.settings.projection_reads == "both":
        for ids in model.text_tokenizer.encode(
            [idiom, model.vocabulary.idioms[model.vocabulary.index[idiom]].explanation or idiom]
        ):
            mean = model.backbone.bert.embeddings.word_embeddings.weight[ids].mean(0)
            c = c + 0.05 * (mean - mean.mean()) / (mean.var(correction=0) + 1e-5).sqrt()
    for norm, up_projection, _, down_projection in model.projection:
        c = c + down_projection(torch.nn.functional.gelu(up_projection(norm(c))))
    return c


def compute_k(model, idiom):
    text = model.vocabulary.idioms[model.vocabulary.index[idiom]].explanation or idiom
    ids = [
        model.text_tokenizer.cls,
        *model.text_tokenizer.encode([text])[0][: model.settings.max_explanation_length - 2],
        model.text_tokenizer.sep,
    ]
    return model.backbone.bert(torch.tensor([ids])).last_hidden_state[0, 0]


def compute_cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def compute_info_nce(query, keys, pool, gold):
    return -(
        (20 * compute_cosine(query, keys[gold])).exp()
        / sum((20 * compute_cosine(query, keys[idiom])).exp() for idiom in pool)
    ).log()


def compute_contrastive_loss(model, passages, terms, group_size, extra=()):
    blanks = list_blanks(passages)
    idioms = {idiom for _, _, options, _ in blanks for idiom in options} | set(extra)
    keys = {"idiom": {idiom: compute_c(model, idiom) for idiom in idioms}}
    if isinstance(model, CoMEK):
        keys["explanation"] = {idiom: compute_k(model, idiom) for idiom in idioms}
    totals = dict.fromkeys(terms, 0)
    for index, (passage, blank_index, _, gold) in enumerate(blanks):
        group = [blank for other, blank in enumerate(blanks) if other // group_size == index // group_size]
        pool = {idiom for _, _, options, _ in group for idiom in options} | set(extra)
        queries = {"blank": compute_t(model, passage, blank_index), "idiom": keys["idiom"][gold]}
        for term in terms:
            query, key = term.split("_")
            totals[term] += compute_info_nce(queries[query], keys[key], pool, gold)
    return totals


def assert_step_matches(model, passages, expected, weights):
    (sum(weights.get(term, 1) * value for term, value in expected.items()) / len(list_blanks(passages))).backward()
    expected_gradients = take_gradients(model)
    terms, actual_gradients = compute_step_gradients(model, passages)
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(actual_gradients, expected_gradients)


def test_baseline_loss_matches_reference(flags):
    model, passages = create_test_model("baseline", flags("baseline"), build_varied_records())
    assert_step_matches(model, passages, compute_baseline_loss(model, passages), {})


@pytest.mark.parametrize("name", ["com", "comek"])
@pytest.mark.parametrize(
    ("overrides", "group_size"),
    [
        ({}, 1000),
        ({"negatives": "sample", "projection_layers": 0}, 1),
        ({"negative_group_size": 3}, 3),
        ({"negatives": "sample", "negative_group_size": 3}, 1),
        ({"negatives": "table", "projection_reads": "both"}, 1000),
    ],
)
def test_contrastive_losses_match_reference(flags, name, overrides, group_size):
    extra = {"max_explanation_length": 14} if name == "comek" else {}
    model, passages = create_test_model(
        name, flags(name, blank_idiom_weight=0.5, **overrides, **extra), build_varied_records()
    )
    # Unrelated vectors would make CoM's second term too small to check.
    model.idiom_embedding.data += 0.3
    terms = ["blank_idiom", "blank_explanation" if name == "comek" else "idiom_idiom"]
    others = model.vocabulary.index if overrides.get("negatives") == "table" else ()
    expected = compute_contrastive_loss(model, passages, terms, group_size, others)
    assert min(expected.values()) > 0.1
    assert_step_matches(model, passages, expected, {"blank_idiom": 0.5})


def test_custom_term_weights_match_reference(flags):
    weights = {"blank_explanation": 1, "idiom_idiom": 0.5, "idiom_explanation": 2}
    overrides = {f"{term}_weight": weight for term, weight in weights.items()}
    model, passages = create_test_model(
        "comek", flags("comek", blank_idiom_weight=0, **overrides), build_varied_records()
    )
    assert_step_matches(model, passages, compute_contrastive_loss(model, passages, weights, 1000), weights)
    before = model.predict(build_varied_records())
    model.idiom_embedding.data.normal_()  # `t` is not trained against `c`, so `c` must not affect predictions
    assert model.predict(build_varied_records()) == before


def test_extra_negatives_apply_to_every_blank(flags):
    model, passages = create_test_model(
        "com", flags("com", negatives="sample", extra_negatives=9), build_varied_records()
    )
    ids = {
        index
        for chunk in model.build_step(passages, DistributedContext(), 0).shared.chunks
        for index in chunk.ids.tolist()
    }
    extra = {model.vocabulary.idioms[index].word for index in ids} - collect_candidates(passages)
    assert len(extra) == 9
    expected = compute_contrastive_loss(model, passages, ["blank_idiom", "idiom_idiom"], 1, extra)
    assert_step_matches(model, passages, expected, {})


@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_predictions_match_reference(flags, name):
    model, passages = create_test_model(name, flags(name, max_tokens_per_pass=90), build_varied_records())

    def compute_logit(passage, blank_index, idiom):
        if name == "baseline":
            return 4 * score_characters(model, passage, blank_index, idiom).mean()
        vectors = [compute_c(model, idiom)] + ([compute_k(model, idiom)] if name == "comek" else [])
        return (
            20
            * sum(compute_cosine(compute_t(model, passage, blank_index), vector) for vector in vectors)
            / len(vectors)
        )

    predictions = model.predict(build_varied_records())
    answers = [answer for prediction in predictions for answer in prediction["answers"]]
    rows = [row for prediction in predictions for row in prediction["probabilities"]]
    for (passage, blank_index, options, _), answer, row in zip(list_blanks(passages), answers, rows, strict=True):
        expected = torch.stack([compute_logit(passage, blank_index, idiom) for idiom in options]).softmax(0)
        assert answer == options[expected.argmax()]
        repeats = [0] * (len(passage.candidates[blank_index]) - len(options))
        assert row == pytest.approx(expected.tolist() + repeats, abs=1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("max_tokens", [1, 100, 400])
def test_gradients_are_independent_of_microbatch_size(flags, name, max_tokens):
    _, expected = compute_step_gradients(*create_test_model(name, flags(name), build_varied_records()))
    _, actual = compute_step_gradients(
        *create_test_model(name, flags(name, max_tokens_per_pass=max_tokens), build_varied_records())
    )
    assert_same_gradients(actual, expected)


def test_microbatches_respect_max_tokens(flags):
    model, passages = create_test_model("comek", flags("comek", max_tokens_per_pass=200), build_varied_records())
    step = model.build_step(passages, DistributedContext(), 0)
    retained, *recomputed = (chunk.explanations.token_count for chunk in step.shared.chunks)
    assert max(recomputed) <= 200
    assert retained + max(batch.text.token_count for batch in step.microbatches) <= 200


def test_gradient_cache_matches_finite_difference_with_dropout(flags, dropout_backbone):
    """The two agree only if the recomputation uses the dropout masks of the first forward pass."""
    settings = flags("comek", model_name_or_path=dropout_backbone, max_tokens_per_pass=120)
    model, passages = create_test_model("comek", settings, build_varied_records())
    name = "backbone.bert.encoder.layer.0.output.dense.weight"
    parameter, gradient = model.get_parameter(name), compute_step_gradients(model, passages)[1][name]
    original, losses = parameter.data.clone(), []
    for sign in (1, -1):
        parameter.data = original + sign * 0.01 * gradient / gradient.norm()
        losses.append(sum(compute_step_gradients(model, passages)[0].values()) / len(list_blanks(passages)))
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(gradient.norm().item(), rel=0.01)


@pytest.mark.parametrize("negatives", ["sample", "table"])
def test_negative_group_size_is_ignored_without_batch_negatives(negatives):
    assert CoMEK.Settings(negatives=negatives, negative_group_size=7) == CoMEK.Settings(negatives=negatives)
