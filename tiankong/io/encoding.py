"""Detect the encoding of a text file, or the MIME type of a binary file, from its first block."""

import codecs
import re

import chardet

UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# The Windows code pages 936 and 950 have a euro sign that these codecs lack.
EURO_SIGNS = {"gb18030": b"\x80", "big5hkscs": b"\xa3\xe1"}
FOREIGN_ENCODINGS = ["euc_kr", "euc_jis_2004"]  # not read; their bytes are also valid in GB18030
MIN_UNICODE_CONFIDENCE = 0.5
MIN_LEGACY_CONFIDENCE = 0.05
DOUBLE_BYTE_CHARACTER = re.compile(rb"[\x81-\xfe][\x30-\xfe]")
SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
ERROR_HANDLER = "tiankong.extensions"


def detect_format(sample: bytes) -> tuple[str | None, str]:
    """Return the encoding, which is None for a binary file, and the MIME type.

    With a low confidence the encoding is UTF-8, so that decoding fails at the first line that is not.
    """
    detection = chardet.detect(
        SURROGATE.sub("\ufffd".encode(), sample),
        include_encodings=UNICODE_ENCODINGS,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding, mime_type = detection["encoding"], detection["mime_type"] or "application/octet-stream"
    if encoding is None or detection["confidence"] >= MIN_UNICODE_CONFIDENCE or sample.isascii():
        return encoding, mime_type
    # ASCII markup, such as CoNLL tags, would dilute the detector's statistics.
    characters = b"".join(char for char in DOUBLE_BYTE_CHARACTER.findall(sample) if char not in EURO_SIGNS.values())
    detection = chardet.detect(
        characters,
        include_encodings=[*EURO_SIGNS, *FOREIGN_ENCODINGS, "utf-8"],
        no_match_encoding="utf-8",
        compat_names=False,
    )
    is_chinese = detection["encoding"] in EURO_SIGNS and detection["confidence"] >= MIN_LEGACY_CONFIDENCE
    return detection["encoding"] if is_chinese else "utf-8", mime_type


def _decode_extension(error: UnicodeError) -> tuple[str, int]:
    """Decode a euro sign of a Windows code page, or a surrogate that was encoded as UTF-8."""
    if isinstance(error, UnicodeDecodeError):
        content, start = error.object, error.start
        if (euro_sign := EURO_SIGNS.get(error.encoding)) and content.startswith(euro_sign, start):
            return "€", start + len(euro_sign)
        if error.encoding == "utf-8" and (match := SURROGATE.match(content, start)):
            return match[0].decode(errors="surrogatepass"), match.end()
    raise error


codecs.register_error(ERROR_HANDLER, _decode_extension)
