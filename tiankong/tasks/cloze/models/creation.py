"""Creating a model that has a row of weights for each idiom: its vocabulary, and its warm start."""

from collections.abc import Callable, Iterable, Sequence

import torch

from tiankong.artifacts.layout import find_model_directory
from tiankong.core.model import AnyModel
from tiankong.core.serialization import get_head_state, load_head_state, read_head_state
from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.tasks.cloze.data.blanks import collect_candidates
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.data.vocabulary import VOCABULARY_FILE, Idiom, IdiomVocabulary
from tiankong.tasks.cloze.settings import VocabularySettings


def load_dictionary(settings: VocabularySettings) -> IdiomVocabulary:
    return IdiomVocabulary.load(settings.idiom_dir) if settings.idiom_dir else IdiomVocabulary()


def create_with_vocabulary[ModelT: AnyModel](
    model_class: Callable[..., ModelT],
    settings: VocabularySettings,
    examples: Sequence[Passage],
    per_idiom_keys: Sequence[str],
    entries: Iterable[Idiom],
) -> ModelT:
    """Create a model for the training candidates and the dictionary's `entries`.

    From a run whose head has `per_idiom_keys`, the vocabulary and the head are kept, and new idioms get new rows.
    """
    source = settings.model_name_or_path
    directory = find_model_directory(source)
    previous = read_head_state(directory) if directory and (directory / VOCABULARY_FILE).exists() else {}
    directory = directory if per_idiom_keys[0] in previous else None
    vocabulary = IdiomVocabulary.load(directory) if directory else IdiomVocabulary()
    vocabulary.extend(entries)
    added_count = vocabulary.extend(map(Idiom, sorted(collect_candidates(examples))))
    logger.info(
        f"the vocabulary has {len(vocabulary):,} idioms; "
        f"{added_count:,} candidates that the dictionary lacks were added"
    )
    model = model_class(settings, *model_class.load_backbone(source), vocabulary=vocabulary)  # type: ignore[attr-defined]
    if directory:
        state = get_head_state(model)
        if any(name.startswith("projection.") for name in state.keys() ^ previous.keys()):
            raise TiankongError(f"a warm start from {source} needs its projection and its --projection_layers")
        for name in per_idiom_keys:
            previous[name] = torch.cat([previous[name], state[name][len(previous[name]) :]])
        load_head_state(model, {name: previous.get(name, tensor) for name, tensor in state.items()}, directory)
    return model
