"""Bytes as text."""

import re

from kvpack.errors import DocumentError, OptionError

# These differ from Windows-1252 in a few letters, so a detector often takes the one for the other.
_LATIN_RIVALS = ("cp1250", "cp1254", "cp1257", "cp1258")
_DECLARATION = re.compile(rb"(?i)<meta[^>]*charset|<\?xml[^>]*encoding")


def decode(data: bytes, label: str, encoding: str | None, *, is_markup: bool = False) -> tuple[str, tuple[str, ...]]:
    """The text, without a BOM and with line feeds for every kind of line end, and a note if the encoding is a guess."""
    import chardet

    check_encoding(encoding)
    is_declared = is_markup and bool(_DECLARATION.search(data, 0, 4096))
    era = chardet.EncodingEra.MODERN_WEB
    options = {} if is_declared else {"encoding_era": era, "exclude_encodings": _LATIN_RIVALS, "prefer_superset": True}
    used = encoding or chardet.detect(data, max_bytes=len(data) or 1, **options)["encoding"] or "utf-8"  # type: ignore[arg-type]
    if is_declared and encoding is None and not used.lower().startswith("utf"):
        used = web_encoding(used) or used
    try:
        text = data.decode(used)
        text.encode()
    except UnicodeError as error:
        raise _not_text(label, encoding) from error
    if "\0" in text:
        raise _not_text(label, encoding)
    is_guess = encoding is None and not (is_declared or data.isascii() or used.lower().startswith("utf"))
    notes = [f"{label} is not Unicode, and was read as {used}. If that is wrong, give --encoding."] if is_guess else []
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), tuple(notes)


def web_encoding(name: str) -> str | None:
    """The codec that a browser takes for this name: Windows-1252 for ISO-8859-1, say."""
    import webencodings

    return known.codec_info.name if (known := webencodings.lookup(name)) else None


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise OptionError(f"{encoding!r} is not an encoding. Name one such as utf-8, cp1252 or gb18030.") from error


def _not_text(label: str, encoding: str | None) -> DocumentError:
    if encoding is not None:
        return DocumentError(f"{label} is not {encoding} text. Name another encoding, or leave --encoding out.")
    return DocumentError(
        f"{label} is binary, or in an encoding that was not recognised. For text, give --encoding. Otherwise save it "
        "as PDF, DOCX or text."
    )
