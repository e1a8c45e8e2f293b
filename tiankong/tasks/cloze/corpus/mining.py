"""`tiankong mine`: each occurrence of an idiom in raw text becomes a passage in ChID's format."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tiankong.artifacts.protected import validate_output_path
from tiankong.errors import TiankongError
from tiankong.io.files import write_json_lines
from tiankong.io.records import list_text_files
from tiankong.tasks.cloze.corpus.distractors import DistractorSampler
from tiankong.tasks.cloze.corpus.mined_corpus import CorpusWriter, MinedCorpus
from tiankong.tasks.cloze.corpus.mining_settings import MiningSettings
from tiankong.tasks.cloze.data.readers import Passage, stream_passages
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary


def mine(files: Iterable[str | os.PathLike[str]] | str, /, **flags: object) -> dict[str, int]:
    """Write passages to `output`, and return counts of them and of dropped occurrences. See `tiankong mine --help`."""
    settings = MiningSettings.create(flags)
    paths = [os.fspath(files)] if isinstance(files, str | os.PathLike) else [os.fspath(file) for file in files]
    text_files = list_text_files(paths)
    validate_output_path(Path(settings.output), [*text_files, *settings.exclude])
    vocabulary = IdiomVocabulary.load(settings.idiom_dir)
    excluded = (passage for path in settings.exclude for passage in stream_passages(path, labeled=False))
    # Distractors are sampled by the final idiom counts, so the blanks are stored first.
    with tempfile.TemporaryDirectory() as directory:
        writer = CorpusWriter(Path(directory), vocabulary)
        if not writer.mine_files(text_files, excluded, settings.context_chars):
            raise TiankongError(f"no usable idiom of --idiom_dir {settings.idiom_dir} was found in {', '.join(paths)}")
        metadata = writer.write_stores(settings.max_blanks_per_idiom, hold_out=False, keep_order=True)
        corpus = MinedCorpus.open(Path(directory), metadata, vocabulary)
    sampler = DistractorSampler(
        vocabulary, corpus.train_counts, settings.seed, settings.similar_distractors, settings.random_distractors
    )
    write_json_lines(Path(settings.output), (_build_record(passage, sampler) for passage in corpus.train))
    return {"passages": len(corpus.train), "idioms": len(corpus.train_counts), **corpus.drop_counts}


def _build_record(passage: Passage, sampler: DistractorSampler) -> dict[str, object]:
    [idiom] = passage.gold
    candidates = sampler.sample_candidates(idiom, passage.text)
    return {"content": passage.text, "candidates": [candidates], "groundTruth": [idiom], "realCount": 1}
