"""EPUB: its chapters in reading order."""

import functools

from kvpack.errors import DocumentError
from kvpack.readers.archives import Archive, attribute, beside, descendants
from kvpack.readers.html import read_html
from kvpack.readers.report import PICTURES
from kvpack.readers.text import decode
from kvpack.readers.writer import Writer


def read_epub(data: bytes, out: Writer) -> None:
    archive = Archive(data, label := out.report.label)
    main = attribute(next(descendants(archive.tree("META-INF/container.xml"), "rootfile")), "full-path") or ""
    book = archive.tree(main)
    out.title = next((each.text for each in descendants(book, "title")), None)
    items = {each.get("id"): each for each in descendants(book, "item")}
    # Fonts are often scrambled in books that are otherwise open.
    locked = {
        beside("", each.get("URI", ""))
        for each in descendants(archive.tree("META-INF/encryption.xml"), "CipherReference")
    }

    @functools.lru_cache(16)
    def text_of(part: str) -> str:
        return decode(archive.read(part), label, None, is_markup=True)[0]

    for entry in descendants(book, "itemref"):
        item = items[entry.get("idref")]
        if (part := beside(main, item.get("href"))) in locked:
            raise DocumentError(f"{label} is locked with DRM. Get a copy without it.")
        if "ml" not in item.get("media-type", "html"):
            out.report.left_out(PICTURES, part)
            continue

        def sheet(address: str, chapter: str = part) -> str:
            return text_of(own) if (own := beside(chapter, address)) in archive and own not in locked else ""

        read_html(text_of(part), out, sheet)
