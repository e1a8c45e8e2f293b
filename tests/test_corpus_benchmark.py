from corpus_scale import write_varied_corpus
from support.data import fill_blanks, read_records


def test_varied_corpus_has_distinct_lines_that_keep_their_idioms(tmp_path):
    rows = read_records("train")
    idioms = {idiom for row in rows for idiom in row["groundTruth"]}
    write_varied_corpus(tmp_path / "corpus.txt", "".join(f"{fill_blanks(row)}\n" for row in rows), idioms, 100_000)
    lines = (tmp_path / "corpus.txt").read_text(encoding="utf-8").splitlines()
    assert 100_000 <= (tmp_path / "corpus.txt").stat().st_size < 101_000
    assert len(set(lines)) == len(lines) > 2 * len(rows)
    assert all(any(idiom in line for idiom in idioms) for line in lines)
