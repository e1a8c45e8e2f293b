"""Encoding each idiom's dictionary entry with Fusion's initial backbone, through the feature cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tiankong.core.feature_cache import FeatureCache, Prompt, encode_prompts, get_feature_directory
from tiankong.io.log import logger
from tiankong.tasks.cloze.data.readers import BLANK
from tiankong.tasks.cloze.data.vocabulary import Idiom
from tiankong.tasks.cloze.models.base import ClozeModel
from tiankong.tasks.cloze.settings import FusionSettings

type EntryEncoder = ClozeModel[FusionSettings, Any]

EMBEDDING_KINDS = ("definition", "characters", "example")
PROMPT_CONTEXT_CHARS = 48  # on each side of the blank


def encode_dictionary_entries(model: EntryEncoder, idioms: Sequence[Idiom]) -> Tensor:
    """Return [idioms, EMBEDDING_KINDS, hidden], with zeros where an entry has no explanation or no example."""
    prompts = {
        (index, kind): prompt
        for index, idiom in enumerate(idioms)
        for kind, prompt in enumerate(_build_prompts(model, idiom))
        if prompt
    }
    embeddings = torch.zeros(len(idioms), len(EMBEDDING_KINDS), model.backbone.config.hidden_size)
    if prompts:
        embeddings[tuple(torch.tensor(list(prompts)).T)] = _encode_with_cache(model, list(prompts.values()))
    return embeddings.to(model.device)


def _build_prompts(model: EntryEncoder, idiom: Idiom) -> list[Prompt | None]:
    """Return a prompt for each of EMBEDDING_KINDS."""
    tokenizer, tokens = model.text_tokenizer, model.tokenize_idiom(idiom.word)[: model.max_length - 2]
    return [
        _build_cloze_prompt(model, f"所谓{BLANK}，就是{idiom.explanation}") if idiom.explanation else None,
        Prompt([tokenizer.cls, *tokens, tokenizer.sep], list(range(1, len(tokens) + 1))),
        _build_cloze_prompt(model, idiom.example_text.replace(idiom.word, BLANK)) if idiom.example_text else None,
    ]


def _build_cloze_prompt(model: EntryEncoder, text: str) -> Prompt:
    before, after = text.split(BLANK)[:2]
    [[window]] = model.splitter.split_texts([[before[-PROMPT_CONTEXT_CHARS:] + BLANK + after[:PROMPT_CONTEXT_CHARS]]])
    return Prompt(window.ids.tolist(), [window.mask_starts[0] + offset for offset in range(window.width)])


def _encode_with_cache(model: EntryEncoder, prompts: list[Prompt]) -> Tensor:
    directory, pool = get_feature_directory(model, model.settings.cache_dir) / "idioms", partial(torch.mean, dim=0)
    try:
        cache = FeatureCache(directory, (model.backbone.config.hidden_size,))
        cache.encode_missing(model, prompts, len(prompts), pool)
    except OSError as error:
        logger.info(f"can't cache the idiom embeddings in {directory}: {error.strerror}")
        return encode_prompts(model, prompts, pool).float()
    return cache.read_records(prompts).float()
