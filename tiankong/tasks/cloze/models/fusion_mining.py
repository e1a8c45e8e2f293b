"""What Fusion takes from --raw_text_file: the mined corpus, and the stages that train on it."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tiankong.core.stage import CachedFeatures, Stage
from tiankong.data.store_views import ChainedSequence
from tiankong.io.log import logger
from tiankong.io.paths import get_cache_directory
from tiankong.tasks.cloze.corpus.mined_corpus import MinedCorpus, mine_corpus
from tiankong.tasks.cloze.corpus.occurrences import find_occurrences
from tiankong.tasks.cloze.corpus.overlap import iter_blank_contexts
from tiankong.tasks.cloze.data.readers import BLANK, Passage, stream_passages
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary
from tiankong.tasks.cloze.settings import FusionSettings

if TYPE_CHECKING:
    from tiankong.tasks.cloze.models.fusion_base import FusionModel

EXAMPLES_SOURCE = "the dictionary's examples"  # the `file` of the passages that are mined from them


def open_corpus(settings: FusionSettings, dictionary: IdiomVocabulary) -> MinedCorpus:
    """Mine the idioms of `dictionary` from the raw text, excluding text that overlaps the dev or test set."""
    corpus = mine_corpus(
        settings.raw_text_file,
        dictionary,
        _read_evaluation_passages(settings),
        context_chars=settings.raw_context_chars,
        max_blanks_per_idiom=settings.max_blanks_per_idiom,
        hold_out=settings.hold_out,
        cache_directory=get_cache_directory(settings.cache_dir),
    )
    drops = "".join(f"; {reason.replace('_', ' ')}: {count:,}" for reason, count in sorted(corpus.drop_counts.items()))
    logger.info(
        f"mined {len(corpus.train):,} blanks from raw text, of {len(corpus.train_counts):,} idioms; "
        f"held out: {len(corpus.held_out):,}{drops}"
    )
    return corpus


def build_mined_stages(
    model: FusionModel, corpus: MinedCorpus, features: CachedFeatures[Passage]
) -> list[Stage[Passage]]:
    """Return the stage on cached features and the one that fine-tunes the backbone, unless their epochs are 0."""
    settings, stages = model.settings, list[Stage[Passage]]()
    if settings.cached_epochs:
        stage = Stage(corpus.train, settings.cached_batch_size, settings.cached_epochs, name="cached")
        stage.learning_rate_multiplier, stage.features = settings.cached_rate_factor, features
        stages.append(stage)
    if settings.raw_epochs:
        examples = ChainedSequence(corpus.train, _mine_dictionary_examples(model, corpus))
        stage = Stage(examples, settings.raw_batch_size, settings.raw_epochs, name="mined")
        stage.learning_rate_multiplier = settings.raw_rate_factor
        stages.append(stage)
    return stages


def exclude_labeled_blanks(held_out: Sequence[Passage], train: Sequence[Passage]) -> list[Passage]:
    """Drop the held-out blanks that are also blanks of `train`, as in a file that `mine` wrote from the same text."""
    passages = {context: passage for passage in held_out for context in iter_blank_contexts(passage.text)}
    for passage in train if passages else ():
        for context in iter_blank_contexts(passage.text):
            passages.pop(context, None)
    return list(passages.values())


def _mine_dictionary_examples(model: FusionModel, corpus: MinedCorpus) -> list[Passage]:
    vocabulary, excluded = model.vocabulary, [*_read_evaluation_passages(model.settings), *corpus.held_out]
    texts = (idiom.example_text for idiom in vocabulary.idioms)
    occurrences = find_occurrences(texts, vocabulary, excluded, model.settings.raw_context_chars, Counter())
    return [
        Passage(before + BLANK + after, EXAMPLES_SOURCE, 0, ((idiom,),), (0,)) for before, idiom, after in occurrences
    ]


def _read_evaluation_passages(settings: FusionSettings) -> list[Passage]:
    paths = filter(None, (settings.validation_file, *settings.test_file))
    return [passage for path in paths for passage in stream_passages(path, labeled=False)]
