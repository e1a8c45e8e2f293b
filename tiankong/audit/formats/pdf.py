"""The text of a PDF. PDFium is used since pypdf returns radicals for the characters of a browser's PDF: ⼿ for 手."""

import re
from collections import Counter
from contextlib import closing
from pathlib import Path

import pypdfium2

from tiankong.errors import TiankongError, get_first_line

MARGIN_LINE_COUNT = 2  # at each end of a page's text, which may be a running header or footer
PAGE_NUMBER = re.compile(r"[-—–\s]*(第\s*)?\d{1,4}\s*页?([\s/，,]*共?\s*\d{1,4}\s*页?)?[-—–\s]*")
MIN_PAGE_CHARACTERS = 20  # a page with an image and less text, such as a scanner's watermark, is a scan
SOFT_HYPHEN = re.compile("[\x02\ufffe]")  # PDFium's markers for a hyphen at the end of a line


def extract_pdf_text(path: Path) -> tuple[str, list[int]]:
    """Return the text without running headers and footers, and the numbers of the scanned pages."""
    pages, image_pages = [], []
    try:
        with pypdfium2.PdfDocument(path) as document:
            for page_number, page in enumerate(document, 1):
                with closing(page):
                    text = SOFT_HYPHEN.sub("-", page.get_textpage().get_text_bounded())
                    pages.append([line.strip() for line in text.splitlines() if line.strip()])
                    if any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])):
                        image_pages.append(page_number)
    except pypdfium2.PdfiumError as error:
        raise TiankongError(f"this is a damaged or encrypted PDF: {get_first_line(error)}") from None
    pages = _remove_margins(pages)
    scanned_pages = [number for number in image_pages if sum(map(len, pages[number - 1])) < MIN_PAGE_CHARACTERS]
    text = "\n".join(line for number, lines in enumerate(pages, 1) if number not in scanned_pages for line in lines)
    if not text:
        raise TiankongError("this is a scanned PDF with no text layer; run OCR on it")
    return text, scanned_pages


def _remove_margins(pages: list[list[str]]) -> list[list[str]]:
    """Remove page numbers, and lines that repeat at the ends of most pages, since they interrupt sentences."""
    counts = Counter(
        key for lines in pages for key in set(map(_mask_digits, lines[:MARGIN_LINE_COUNT] + lines[-MARGIN_LINE_COUNT:]))
    )

    def is_margin(line: str) -> bool:
        is_repeated = counts[_mask_digits(line)] > max(1, len(pages) / 2)
        return bool(PAGE_NUMBER.fullmatch(line)) or (is_repeated and not line.endswith("。"))

    return [
        [
            line
            for index, line in enumerate(lines)
            if MARGIN_LINE_COUNT <= index < len(lines) - MARGIN_LINE_COUNT or not is_margin(line)
        ]
        for lines in pages
    ]


def _mask_digits(line: str) -> str:
    return re.sub(r"\d+", "0", line)
