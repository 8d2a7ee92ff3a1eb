"""Read the text that a pack holds, without torch and without its slots."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kvpack.errors import PackError
from kvpack.format.container import read_header
from kvpack.format.document import Document
from kvpack.format.header import METADATA_KEY, Header, SourceInfo, damaged, decode_header


def read_texts(path: Path) -> tuple[Header, list[str]]:
    """The header and each part's text, checked against the source's hash."""
    if not read_header(path).source.has_text:
        raise PackError(f"{path} holds no text. To have it, rebuild it from its document without --no-text.")
    try:
        with safe_open(path, "np", backend="pread") as file:
            header = decode_header((file.metadata() or {}).get(METADATA_KEY, ""), str(path))
            return header, texts_in(header, file.get_tensor, str(path))
    except (SafetensorError, OSError) as error:
        raise damaged(str(path), f"its table is broken ({error})") from error


def texts_in(header: Header, read: Callable[[str], Any], name: str) -> list[str]:
    """read gives a tensor by its name, as an array."""
    try:
        texts = [read(f"parts.{index}.text").tobytes().decode() for index in range(len(header.parts))]
    except (SafetensorError, OSError, TypeError, UnicodeDecodeError) as error:
        raise damaged(name, f"its text cannot be read ({error})") from error
    whole = document_of(header, texts).text
    if digest(whole) != header.source.sha256:
        raise damaged(name, "its text does not match its checksum")
    spans = [part.span or (0, len(whole)) for part in header.parts]
    starts = (0, *header.source.pages, *(heading.start for heading in header.source.headings))
    has_spans = all(text.endswith(whole[slice(*span)]) for text, span in zip(texts, spans, strict=True))
    if not (has_spans and max(starts) <= spans[-1][1] == len(whole)):
        raise damaged(name, "its parts, pages or headings do not match its text")
    return texts


def document_of(header: Header, texts: Sequence[str]) -> Document:
    """Put the parts together again, without the context and the overlap that each starts with."""
    bodies, done = [], 0
    for info, text in zip(header.parts, texts, strict=True):
        end = len(text) if info.span is None else info.span[1]
        bodies.append(text[len(text) - (end - done) :])
        done = end
    source = header.source
    return Document("".join(bodies), source.name, source.title, source.pages, source.headings, header.fields)


def source_of(document: Document, *, keep_text: bool = True) -> SourceInfo:
    """What a pack records of its document. A pack without text has no title or headings either."""
    return SourceInfo(
        name=document.name,
        sha256=digest(document.text),
        has_text=keep_text,
        title=document.title if keep_text else None,
        pages=document.pages,
        headings=document.headings if keep_text else (),
    )


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def is_held_by(path: Path, text: str) -> bool:
    """Whether this text starts with all of the pack's, so that a pack of it can take that one's place."""
    try:
        header = read_header(path)
        if header.conversation is not None:
            return False
        return header.source.sha256 == digest(text) or text.startswith(document_of(*read_texts(path)).text)
    except PackError:
        return False
