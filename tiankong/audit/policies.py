"""Find policy files and read the policies in them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tiankong.audit.formats.html import extract_visible_text
from tiankong.audit.results import SkippedInput
from tiankong.errors import TiankongError
from tiankong.io.records import is_json_file, iter_json_records, replace_surrogates
from tiankong.io.tables import SUFFIXES as TABLE_SUFFIXES
from tiankong.io.tables import TEXT_COLUMNS, build_header_error, read_table_records
from tiankong.io.text_file import TextFile, remove_compression_suffix

HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (".txt", ".md", *HTML_SUFFIXES, ".pdf", ".docx", ".json", ".jsonl")  # of the files read from a directory
HTML_START = re.compile(r"\s*<(!doctype|html|head|body|meta|div|p|pre|h\d|section|article|!--|\?xml)\b", re.IGNORECASE)
BINARY_SIGNATURE = re.compile(r"^%PDF|^\{\\rtf|\x00")
SIGNATURE_SIZE = 4
NAME_FIELDS = ("name", "title", "id")


@dataclass
class Policy:
    name: str
    text: str


def list_policy_files(paths: Iterable[Path]) -> tuple[list[Path], list[SkippedInput]]:
    """Return the distinct files to read, and the files in directories that have an unsupported suffix."""
    files: dict[Path, Path] = {}
    skipped_files = []
    for path in paths:
        path.stat()  # a missing path is an error, not a skipped file
        is_directory = path.is_dir()
        for file in sorted(filter(Path.is_file, path.rglob("[!.]*"))) if is_directory else [path]:
            if not is_directory or remove_compression_suffix(file.name).lower().endswith(SUFFIXES):
                files.setdefault(file.resolve(), file)
            else:
                skipped_files.append(file)
    reason = f"the suffix is not one of {', '.join(SUFFIXES)}"
    skipped = [SkippedInput(policy=str(file), reason=reason) for file in skipped_files if file.resolve() not in files]
    return list(files.values()), skipped


def iter_policies(path: Path) -> Iterator[Policy | SkippedInput]:
    """Yield the policies in a file, and the parts of it that can't be read."""
    try:
        yield from _iter_file(path)
    except (TiankongError, OSError) as error:
        yield SkippedInput(policy=str(path), reason=str(error).removeprefix(str(path)).lstrip(" ,:"))


def read_policy(path: Path) -> str:
    """Return the text of a file that holds exactly one policy."""
    match list(iter_policies(path)):
        case [Policy(text=text)]:
            return text
        case [{"policy": name, "reason": reason}]:
            raise TiankongError(f"{name}: {reason}")
        case entries:
            raise TiankongError(f"{path}: expected one complete policy, got {len(entries)} parts")


def _iter_file(path: Path) -> Iterator[Policy | SkippedInput]:
    signature = _read_signature(path)
    is_docx = signature.startswith(b"PK") and path.suffix.lower() != ".xlsx"
    if signature == b"%PDF" or is_docx:
        yield from _iter_document(path, is_docx=is_docx)
        return
    file = TextFile(path)
    if BINARY_SIGNATURE.search(file.head):
        raise TiankongError("the format is not text, HTML, PDF or DOCX; save it as one of those")
    if is_json_file(file) or file.suffix in TABLE_SUFFIXES:
        yield from _iter_records(file)
        return
    lines, size = [], 0
    for line in file.iter_lines():
        lines.append(line)
        size += len(line)
        file.validate_size(len(lines), size)
    yield _build_policy(str(path), "".join(lines), is_html=file.suffix in HTML_SUFFIXES)


def _read_signature(path: Path) -> bytes:
    if not path.is_file():  # a pipe can be read only once
        return b""
    with path.open("rb") as file:
        return file.read(SIGNATURE_SIZE)


def _iter_document(path: Path, *, is_docx: bool) -> Iterator[Policy | SkippedInput]:
    try:
        from tiankong.audit.formats.pdf import extract_pdf_text
        from tiankong.audit.formats.word import extract_docx_text
    except ModuleNotFoundError:
        raise TiankongError("reading PDF and DOCX requires the extra `documents`: pypdfium2 and python-docx") from None
    text, scanned_pages = (extract_docx_text(path), []) if is_docx else extract_pdf_text(path)
    yield _build_policy(str(path), text)
    if scanned_pages:
        name = f"{path}, page {', '.join(map(str, scanned_pages))}"
        yield SkippedInput(policy=name, reason="scanned pages have no text layer; run OCR on them")


def _iter_records(file: TextFile) -> Iterator[Policy | SkippedInput]:
    """Yield a policy for each record. Its name has the record's number, from 1, and its name field if any."""
    invalid_lines: list[SkippedInput] = []
    file.error_handler = lambda line, cause: invalid_lines.append(
        {"policy": f"{file.path}, line {line}", "reason": cause}
    )
    records = iter_json_records(file) if is_json_file(file) else read_table_records(file, TEXT_COLUMNS, NAME_FIELDS)
    if records is None:
        raise build_header_error(file, TEXT_COLUMNS)
    record_count = 0
    for record_count, (_, record) in enumerate(records, 1):
        fields = record if isinstance(record, dict) else {"text": record}
        titles = [f" ({fields[field]})" for field in NAME_FIELDS if fields.get(field) not in (None, "")]
        name = f"{file.path}:{record_count + len(invalid_lines)}{''.join(titles[:1])}"
        if isinstance(text := fields.get("text", fields.get("content")), str):
            yield _build_policy(replace_surrogates(name), text)
        else:
            yield SkippedInput(policy=name, reason='expected an object whose "text" or "content" is a string')
    yield from invalid_lines
    if not record_count and not invalid_lines:
        raise TiankongError("the file has no records")


def _build_policy(name: str, source: str, *, is_html: bool = False) -> Policy | SkippedInput:
    is_html = is_html or bool(HTML_START.match(source))
    text = replace_surrogates(extract_visible_text(source) if is_html else source)
    if not text.strip():
        advice = "; a script may load it, so save it from a browser" * is_html
        return SkippedInput(policy=name, reason=f"the policy has no text{advice}")
    return Policy(name, text)
