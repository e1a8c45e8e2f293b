"""Models with a user's loss terms, and a single-pass reference implementation of their `batch_losses`."""

import math

import torch
import torch.nn.functional as F

from support.data import build_varied_records, read_tagged_records
from support.models import compute_step_gradients, create_test_model, take_gradients
from tiankong import CoM, CoMEK, Tagger


def compute_uniformity(vectors):
    """Return the log of the mean Gaussian kernel over all pairs (Wang and Isola 2020)."""
    unit_vectors = F.normalize(vectors, dim=1)
    return (4 * unit_vectors @ unit_vectors.T - 4).logsumexp((0, 1)) - 2 * math.log(len(vectors))


def run_stock_encoder(model, token_ids):
    return model.backbone.base_model(input_ids=torch.tensor(token_ids)[None]).last_hidden_state[0]


def encode_blanks(model, passages):
    """Return [blanks, hidden] from transformers' own forward pass, one passage at a time."""
    tokenizer, hidden_states = model.text_tokenizer, []
    for passage in passages:
        first, *others = tokenizer.encode(passage.text.split("#idiom#"))
        ids = [tokenizer.cls, *first, *(token for chunk in others for token in (tokenizer.mask, *chunk)), tokenizer.sep]
        hidden_states.append(run_stock_encoder(model, ids)[torch.tensor(ids) == tokenizer.mask])
    return torch.cat(hidden_states)


def encode_gold_idioms(model, passages):
    ids = [model.vocabulary.index[idiom] for passage in passages for idiom in passage.gold]
    return model.projection(model.idiom_embedding[ids])


class BlankUniformity(CoMEK):
    """Reads `batch.hidden_states`. The alignment term depends on their order."""

    def compute_terms(self, hidden_states, gold_idioms):
        alignment = -F.cosine_similarity(hidden_states, gold_idioms).mean()
        return {"uniformity": compute_uniformity(hidden_states), "alignment": alignment}

    def batch_losses(self, batch, idioms):
        return self.compute_terms(batch.hidden_states, idioms[batch.gold, 0])

    def compute_reference_terms(self, passages):
        return self.compute_terms(encode_blanks(self, passages), encode_gold_idioms(self, passages))


class IdiomUniformity(CoM):
    """Reads only the shared table."""

    def batch_losses(self, batch, idioms):
        return {"uniformity": compute_uniformity(idioms[batch.gold, 0])}

    def compute_reference_terms(self, passages):
        return {"uniformity": compute_uniformity(encode_gold_idioms(self, passages))}


class TextUniformity(Tagger):
    """Has no shared table. The second term uses the head's parameters, and depends on the order of the examples."""

    def compute_terms(self, hidden_states):
        weighted = self.head(hidden_states).logsumexp(1) * torch.linspace(1, 2, len(hidden_states))
        return {"uniformity": compute_uniformity(hidden_states), "log_partition": weighted.mean()}

    def batch_losses(self, batch, shared):
        return self.compute_terms(batch.hidden_states)

    def compute_reference_terms(self, examples):
        means = []
        for example, tokens in zip(examples, self.text_tokenizer.tokenize([row.text for row in examples]), strict=True):
            windows = self.build_scoring_windows(example, tokens)
            means.append(torch.cat([run_stock_encoder(self, window.ids)[1:-1] for window in windows]).mean(0))
        return self.compute_terms(torch.stack(means))


BATCH_LOSS_MODELS = {"comek": BlankUniformity, "com": IdiomUniformity, "tag": TextUniformity}


def build_batch_loss_case(name, flags, **overrides):
    """Return the model class, settings and records for a key of `BATCH_LOSS_MODELS`."""
    if name == "tag":  # short windows, so that one example spans several microbatches
        return BATCH_LOSS_MODELS[name], flags(name, max_seq_length=24, **overrides), read_tagged_records()
    return BATCH_LOSS_MODELS[name], flags(name, **overrides), build_varied_records()


def compute_reference_step(model_class, settings, rows, selection):
    """Return the `batch_losses` terms of the examples in the slice `selection`, and the gradients of the total loss."""
    model, examples = create_test_model(model_class, settings, rows)
    terms = model.compute_reference_terms(examples[selection])
    sum(terms.values()).backward()
    gradients = take_gradients(model)
    base_model, _ = create_test_model(model_class.__base__, settings | {"max_tokens_per_pass": 0}, rows)
    for name, gradient in compute_step_gradients(base_model, examples[selection])[1].items():
        gradients[name] = gradient + gradients.get(name, 0)
    return {name: term.item() for name, term in terms.items()}, gradients


class EmbeddingPenalty(CoM):
    """Reads every row of `idiom_embedding` in `losses`, in the steps where `is_enabled` is true."""

    is_enabled = True

    def losses(self, batch, idioms):
        penalty = {"penalty": len(batch.gold) * self.idiom_embedding.square().sum()} if self.is_enabled else {}
        return super().losses(batch, idioms) | penalty


class RandomEmbeddingPenalty(CoM):
    """Reads every row of `idiom_embedding` in `batch_losses`, with random draws that all ranks must share."""

    def batch_losses(self, batch, idioms):
        similarities = batch.hidden_states @ self.idiom_embedding.T
        return {"penalty": (similarities * torch.randn_like(similarities)).sum(1).mean()}
