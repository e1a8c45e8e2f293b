import gzip
import json
import sys

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from support.documents import write_docx, write_pdf

from tiankong import TiankongError
from tiankong.audit.policies import Policy, iter_policies, read_policy


def test_html_is_read_as_its_visible_text(tmp_path):
    html = "<!DOCTYPE html><title>题</title><style>p{}</style>"
    html += "<p>收集<b>姓名</b>&amp;手机\n  <i>\n号码</i>、Android\nID<br>等"
    html += "<script>x<y</script><table><tr><td>甲<td>乙<tr><td>丙</table>"
    (tmp_path / "policy").write_bytes(html.encode("gb18030"))
    assert read_policy(tmp_path / "policy") == "收集姓名&手机号码、Android ID\n等\n\n甲 乙\n\n丙"


def test_each_record_is_a_policy(tmp_path):
    records = [{"text": "收集姓名。", "name": "甲"}, {"content": "<p>收集\n电话。</p>"}, {"url": "无"}, {"text": " "}]
    path = tmp_path / "policies.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join([*map(json.dumps, records), '{"text": }']).encode()))
    entries = list(iter_policies(path))
    assert entries[:2] == [Policy(f"{path}:1 (甲)", "收集姓名。"), Policy(f"{path}:2", "收集电话。")]
    assert [entry["policy"] for entry in entries[2:]] == [f"{path}:3", f"{path}:4", f"{path}, line 5"]


def test_each_table_row_is_a_policy(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n7,收集姓名。\n8,收集电话。\n", encoding="utf-8")
    assert [policy.text for policy in iter_policies(tmp_path / "a.csv")] == ["收集姓名。", "收集电话。"]


def test_docx_has_tables_and_accepted_changes(tmp_path):
    document = docx.Document()
    paragraph = document.add_paragraph("我们收集")._p
    paragraph.append(parse_xml(f"<w:ins {nsdecls('w')}><w:r><w:t>姓名</w:t></w:r></w:ins>"))
    paragraph.append(parse_xml(f"<w:moveFrom {nsdecls('w')}><w:r><w:t>指纹</w:t></w:r></w:moveFrom>"))
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ["相机", "扫码"], strict=True):
        cell.text = text
    document.add_paragraph("完")
    document.save(tmp_path / "a.docx")
    assert read_policy(tmp_path / "a.docx") == "我们收集姓名\n\n相机 扫码\n\n完"


def test_pdf_omits_margins_and_names_scanned_pages(tmp_path):
    path = tmp_path / "a.pdf"
    write_pdf(path, [["青禾公司", "我们收集您的手机", "第 1 页"], ["青禾公司", "号码。", "- 2 -"], []])
    policy, skipped = iter_policies(path)
    assert policy.text == "我们收集您的手机\n号码。"
    assert skipped["policy"] == f"{path}, page 3"
    write_pdf(path, [[], []])
    with pytest.raises(TiankongError, match="scanned PDF with no text layer"):
        read_policy(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%PDF-1.7", "damaged or encrypted PDF"),
        (b"PK\x03\x04", "not a valid DOCX"),
        (rb"{\rtf1 a}", "not text, HTML, PDF or DOCX"),
        (b"<p> </p>", "has no text"),
    ],
)
def test_unreadable_policy_is_rejected(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(TiankongError, match=message):
        read_policy(tmp_path / "a.txt")


def test_missing_extra_is_named(tmp_path, monkeypatch):
    write_docx(tmp_path / "a.docx", ["姓名"])
    monkeypatch.delitem(sys.modules, "tiankong.audit.formats.word", raising=False)
    monkeypatch.setitem(sys.modules, "docx", None)
    with pytest.raises(TiankongError, match="requires the extra `documents`"):
        read_policy(tmp_path / "a.docx")
