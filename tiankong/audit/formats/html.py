"""The visible text of an HTML page."""

import re
from html.parser import HTMLParser

INVISIBLE_TAGS = {"script", "style", "template", "title", "svg"}
BLOCK_TAGS = {"p", "div", "hr", "li", "tr", "dt", "dd", "pre", "table", "ul", "ol", "blockquote", "caption"}
BLOCK_TAGS |= {"section", "article", "header", "footer", "main", "nav", "summary", "h1", "h2", "h3", "h4", "h5", "h6"}
SEPARATORS = dict.fromkeys(BLOCK_TAGS, "\n\n") | {"br": "\n", "td": " ", "th": " "}
SOURCE_BREAK = "\r"  # marks a line break of the source until its neighbors, which may be in other elements, are known
SOURCE_BREAKS = re.compile(r" ?\r[\r ]*")
BREAK_BETWEEN_WORDS = re.compile(r"(?<=[!-~])\r(?=[!-~])")


def extract_visible_text(html: str) -> str:
    """Return the displayed text, with a blank line between block elements. A source line break splits no word."""
    parser = _TextCollector()
    parser.feed(html.replace("<![", "<! ["))  # a comment to a browser, but html.parser may raise on it
    parser.close()
    text = SOURCE_BREAKS.sub(SOURCE_BREAK, re.sub(r"[ \t]+", " ", "".join(parser.parts)))
    text = BREAK_BETWEEN_WORDS.sub(" ", text).replace(SOURCE_BREAK, "")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.strip() for line in text.split("\n"))).strip()


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.depths = dict.fromkeys([*INVISIBLE_TAGS, "pre"], 0)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in self.depths:
            self.depths[tag] += 1
        self.parts.append(SEPARATORS.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        if tag in self.depths:
            self.depths[tag] = max(0, self.depths[tag] - 1)
        if tag in BLOCK_TAGS:
            self.parts.append(SEPARATORS[tag])

    def handle_data(self, data: str) -> None:
        if not any(self.depths[tag] for tag in INVISIBLE_TAGS):
            self.parts.append(re.sub(r"\r\n?|\n", "\n" if self.depths["pre"] else SOURCE_BREAK, data))
