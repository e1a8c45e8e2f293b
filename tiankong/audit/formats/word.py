"""The text of a DOCX file."""

from pathlib import Path

import docx
from docx.oxml.ns import qn
from docx.oxml.xmlchemy import BaseOxmlElement

from tiankong.errors import TiankongError, get_first_line

# `Document.paragraphs` and `Paragraph.text` omit tables, content controls, text boxes and tracked insertions.
IS_VISIBLE = "not(ancestor::w:del or ancestor::w:moveFrom or ancestor::*[local-name()='Fallback'])"


def extract_docx_text(path: Path) -> str:
    """Return the body with tracked changes accepted, and a blank line between paragraphs and between table rows."""
    try:
        body = docx.Document(str(path)).element.body
        blocks = body.xpath(f".//w:p[not(ancestor::w:tr)][{IS_VISIBLE}] | .//w:tr[not(ancestor::w:tr)][{IS_VISIBLE}]")
    except Exception as error:  # zipfile, zlib, lxml and python-docx each raise their own types
        raise TiankongError(f"this is not a valid DOCX file: {get_first_line(error)}") from None
    texts = (
        " ".join(map(_get_paragraph_text, block.iter(qn("w:p"))))
        if block.tag == qn("w:tr")
        else _get_paragraph_text(block)
        for block in blocks
    )
    return "\n\n".join(text.strip() for text in texts if text.strip())


def _get_paragraph_text(paragraph: BaseOxmlElement) -> str:
    runs = paragraph.xpath(f".//w:r[{IS_VISIBLE}]")
    return "".join(run.text for run in runs if next(run.iterancestors(qn("w:p"))) is paragraph)
