"""Format a table as aligned text or as Markdown."""

import re
import unicodedata

from tiankong.report.table import Rows


def format_text(rows: Rows) -> str:
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]
    padded = (
        [cell + " " * (width - _get_display_width(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    )
    return "".join("  ".join(row).rstrip() + "\n" for row in padded)


def format_markdown(rows: Rows) -> str:
    header, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\|<>*`&~]|\b_|_\b|\](?=[(\[])", r"\\\g<0>", " ".join(text.split()))


def _get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
