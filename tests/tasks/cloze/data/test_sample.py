import re

from support.data import SAMPLE

from tiankong.tasks.cloze.data.blanks import collect_candidates
from tiankong.tasks.cloze.data.readers import read_passages
from tiankong.tasks.cloze.data.vocabulary import read_dictionary


def test_sample_has_enough_defined_idioms_and_disjoint_splits():
    splits = [read_passages(SAMPLE / f"{name}.jsonl", labeled=True) for name in ("train", "dev", "test")]
    passages = [passage for split in splits for passage in split]
    answers = [options[answer] for p in passages for options, answer in zip(p.candidates, p.answers, strict=True)]
    assert len(answers) >= 300
    assert len(set(answers)) >= 100
    defined = {idiom.word for idiom in read_dictionary(SAMPLE / "idiom.json") if idiom.explanation}
    assert collect_candidates(passages) <= defined
    train, dev, test = ({s for p in split for s in re.findall("[^。！？]{4,}", p.text)} for split in splits)
    assert not (train & dev or train & test or dev & test)
