"""Compression, Parquet, xlsx, encodings, table quoting, list cells and directories of text."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from compression import zstd

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from tiankong.data.examples import get_field, parse_records
from tiankong.errors import TiankongError
from tiankong.io import records, text_file
from tiankong.io.cells import parse_list_cell
from tiankong.io.records import iter_plain_lines, list_text_files, read_documents, read_json_object
from tiankong.io.tables import is_plain_text, read_table_records
from tiankong.io.text_file import TextFile

COLUMNS = {"text": ['他说："好,\r\n再见"', "007"], "labels": ["甲", None], "score": [1.0, 0.5]}
CSV = 'text,labels,score\n"他说：""好,\r\n再见""",甲,1\n007,,0.5\n'.encode()
ROWS = [{"text": COLUMNS["text"][0], "labels": "甲", "score": "1"}, {"text": "007", "labels": "", "score": "0.5"}]


def encode_parquet(columns, metadata=None):
    parquet.write_table(pa.table(columns, metadata=metadata), stream := io.BytesIO())
    return stream.getvalue()


def encode_xlsx(*sheets):
    workbook = openpyxl.Workbook()  # its default sheet stays empty
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture
def read_records(tmp_path):
    def read(content, name="data", labeled=True):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(
            parse_records(
                tmp_path / name,
                lambda record, *_: [get_field(record, str, "text") and record],
                lambda file: (
                    iter_plain_lines(file)
                    if not labeled and is_plain_text(file)
                    else read_table_records(file, ["text"])
                ),
            )
        )

    return read


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_compressed_csv_and_parquet_give_same_rows(read_records, compress):
    assert read_records(compress(CSV)) == read_records(compress(encode_parquet(COLUMNS))) == ROWS


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_truncated_compressed_file_is_rejected(read_records, compress):
    with pytest.raises(TiankongError, match="data: Compressed file ended"):
        read_records(compress(CSV)[:-12])


def test_xlsx_matches_csv(read_records):
    rows = [["标题"], [], list(COLUMNS), ['他说："好,_x000D_\n再见"', "甲", 1.0], ["007", None, 0.5], ["短"]]
    assert read_records(encode_xlsx(rows)) == [*ROWS, {"text": "短", "labels": "", "score": ""}]


def test_xlsx_documents_skip_notes_sheet_and_title(tmp_path):
    table = [["语料"], ["ID", "Text"], [1, "茶"], [2, None], [3, 2024]]
    (tmp_path / "data").write_bytes(encode_xlsx([["说明"], ["仅供研究"]], table))
    assert list(read_documents(tmp_path / "data")) == ["茶", "", "2024"]


def test_xlsx_with_two_data_sheets_is_rejected(read_records):
    with pytest.raises(TiankongError, match=r"2 sheets have data \('Sheet1', 'Sheet2'\)"):
        read_records(encode_xlsx([["text"], ["甲"]], [["text"], ["乙"]]))


def test_parquet_keeps_nested_cells_and_names_class_indices(read_records):
    features = {"tags": {"feature": {"names": ["O", "B-LOC"], "_type": "ClassLabel"}}, "text": {"dtype": "string"}}
    columns = {"text": ["去京"], "tags": [[0, 1]], "answers": [{"start": [1]}], "__index_level_0__": [1]}
    content = encode_parquet(columns, {"huggingface": json.dumps({"info": {"features": features}})})
    assert read_records(content) == [{"text": "去京", "tags": ["O", "B-LOC"], "answers": {"start": [1]}}]


def test_binary_file_error_names_its_type(read_records):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("train.csv", CSV)
    for content, name in [(archive.getvalue(), "ZIP"), (b"%PDF-1.7\n", "PDF"), (b"\x89PNG\r\n\x1a\n\0", "image/png")]:
        with pytest.raises(TiankongError, match=f"this is a.* {name}"):
            read_records(content)


@pytest.mark.parametrize(
    ("text", "encode"),
    [
        ("每張門票售價12€，兒童可以免費入場。", lambda text: text.encode("cp950")),
        ("每张门票售价12€，儿童可以免费入场。", lambda text: b"\x80".join(p.encode("gbk") for p in text.split("€"))),
        ("北 B-LOC\n京 I-LOC\n很 O\n好 O\n", lambda text: text.encode("gbk")),
        ("真\ud83d\n\ude00好", lambda text: text.encode(errors="surrogatepass")),
    ],
    ids=["cp950", "cp936", "mostly ASCII", "surrogates"],
)
def test_encoding_is_detected(tmp_path, text, encode):
    (tmp_path / "data").write_bytes(encode(text))
    assert TextFile(tmp_path / "data").head == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("très bien, déjà", "cp1252"),
        ("こんにちは、元気ですか", "shift_jis"),
        ("これは日本語のテキストです", "euc_jp"),
        ("이 식당은 정말 맛있습니다", "euc_kr"),
    ],
)
def test_uncertain_encoding_is_rejected(read_records, text, encoding):
    with pytest.raises(TiankongError, match=r"line 2: .*save the file as UTF-8"):
        read_records(f"text,labels\n{text},a\n".encode(encoding))


def test_crlf_at_block_boundary_is_one_line_ending(tmp_path):
    line = "a" * (text_file.BLOCK_SIZE - 1)
    (tmp_path / "data").write_bytes(f"{line}\r\n{line}\rb".encode())
    assert list(TextFile(tmp_path / "data").iter_lines()) == [f"{line}\n", f"{line}\n", "b"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('"开头\tA\n\n中间\tB\n结尾"\tC\n', [['"开头', "A"], ["中间", "B"], ['结尾"', "C"]]),
        ('"好"他说\tA\n5"屏\tB\n"完\tC', [['"好"他说', "A"], ['5"屏', "B"], ['"完', "C"]]),
        ('"引文"\tA\n甲\tB\n乙\tB\n"一,二"\tC\n', [['"引文"', "A"], ["甲", "B"], ["乙", "B"], ["一,二", "C"]]),
        ('"甲"\tA\nNA\tB\n"乙"\tB\n', [["甲", "A"], ["NA", "B"], ["乙", "B"]]),
        ('"甲"\t"A"\n乙\tB\n', [["甲", "A"], ["乙", "B"]]),
        ('甲\t"\n乙\t"\n', [["甲", '"'], ["乙", '"']]),
        ('"一\n""二"""\tA\n三\t"B\nC"\n"四\t五"\tD\n', [['一\n"二"', "A"], ["三", "B\nC"], ["四\t五", "D"]]),
    ],
)
def test_tsv_quotes_are_text_unless_they_quote_a_cell(read_records, body, expected):
    assert [list(row.values()) for row in read_records("text\tlabels\n" + body)] == expected


@pytest.mark.parametrize("row", ["合计,,1", ",Total:,1", "总计,2,50%"])
def test_final_totals_row_raises(read_records, row):
    assert len(read_records(f"id,text,label\n{row}\n1,合计,1\n")) == 2
    with pytest.raises(TiankongError, match="line 3: the last row holds totals"):
        read_records(f"id,text,label\n1,好,1\n{row}\n\n")


@pytest.mark.parametrize("content", ['"text"\tlabels\n一,二\tA\n', 'labels\t text\nA\t "一,二"\n'])
def test_tsv_header_quotes_and_padded_quotes_are_removed(read_records, content):
    assert read_records(content) == [{"text": "一,二", "labels": "A"}]


@pytest.mark.parametrize("lines", [["第一句", "a,text,b", "c,d,e"], ["Hi, text, me", "一, 二, 三"], ["text", "好"]])
def test_unlabeled_prose_is_one_text_per_line(read_records, lines):
    assert read_records("\n".join(lines), "in.txt", labeled=False) == [{"text": line} for line in lines]


def test_unlabeled_table_needs_no_suffix(read_records):
    assert read_records("id,text\n7,好\n", labeled=False) == [{"id": "7", "text": "好"}]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (str(np.array(["查 询", "it's"] * 20)), ["查 询", "it's"] * 20),
        (str(np.array([0.0, 1.0, -1.0])), [0, 1, -1]),
        (str(np.array([{"a": 1}, {"a": 2}])), [{"a": 1}, {"a": 2}]),
        (str({"text": np.array(["甲"]), "start": np.array([], "int32")}), {"text": ["甲"], "start": []}),
        (str([np.str_("array(1)"), np.int64(2), np.True_]), ["array(1)", 2, True]),
        ("[(0, 2, 'LOC')]", [[0, 2, "LOC"]]),
        ('{"choices": ["\\ud83d\\ude00", null]}', {"choices": ["😀", None]}),
        ('("引文")之后', '("引文")之后'),
        ('("引文")', '("引文")'),
    ],
)
def test_list_cell_is_parsed(cell, expected):
    assert parse_list_cell(cell) == expected


def test_abbreviated_numpy_cell_is_rejected():
    with pytest.raises(TiankongError, match="NumPy abbreviated it"):
        parse_list_cell(str(np.zeros(2000, int)))


def test_error_counts_invalid_records_and_lists_first_three(read_records):
    with pytest.raises(TiankongError) as error:
        read_records('{"text": "好"}\n{}\n{oops}\n{"text": "好"}\n' + "{}\n" * 1200)
    assert 'line 2: "text" is missing or not a string (1,202 records are invalid; line 3: broken JSON' in str(
        error.value
    )
    assert str(error.value).endswith("; line 5: the same)")
    with pytest.raises(TiankongError, match=r"line 2: the row has 1 cells .*\(2 records are invalid; line 4: "):
        read_records("text,labels\n甲\n乙,A\n丙,A,B\n")


def test_directory_lists_text_files_and_logs_skipped_count(tmp_path, monkeypatch):
    expected = {"a/2.txt": b"a", "a/b/1.bz2": bz2.compress(b"b"), "c.parquet": encode_parquet(COLUMNS)}
    for name, content in (expected | {".DS_Store": b"\0", ".git/HEAD": b"x", "a/x.txt": b"%PDF-1.7"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "a/cycle").symlink_to(tmp_path)
    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(records.logger, "warning", (messages := []).append)
    files = list_text_files([tmp_path])
    assert files == [tmp_path / name for name in expected]
    assert [text for file in files for text in read_documents(file)] == ["a", "b", *COLUMNS["text"]]
    assert "3 hidden or binary files are skipped" in messages[0]
    with pytest.raises(TiankongError, match="empty: the directory has no text file"):
        list_text_files([tmp_path / "empty"])


def test_documents_have_no_markup_or_surrogates(tmp_path):
    (tmp_path / "wiki_00").write_text('<doc id="7" url="u" title="茶>">\n茶\n<doctor>来了\n</doc>\n', "utf-8")
    assert list(read_documents(tmp_path / "wiki_00")) == ["茶\n", "<doctor>来了\n"]
    (tmp_path / "posts").write_text(json.dumps({"text": "好\ud83d"}))
    assert list(read_documents(tmp_path / "posts")) == ["好\ufffd"]


def test_last_array_of_object_is_streamed(tmp_path):
    path = tmp_path / "data.json"
    path.write_text('{"step": 3, "metrics": {"rows": []},\n "rows": [{"a": 1}, {"a": 2}, broken')
    content = read_json_object(path, "rows")
    rows = content.pop("rows")
    assert (content, next(rows), next(rows)) == ({"step": 3, "metrics": {"rows": []}}, {"a": 1}, {"a": 2})
    with pytest.raises(TiankongError, match="line 2: broken JSON"):
        next(rows)
    path.write_text('{"step": 3}')
    with pytest.raises(TiankongError, match='ends with the array "rows"'):
        read_json_object(path, "rows")
