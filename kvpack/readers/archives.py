"""ZIP files of XML, as Office, OpenDocument and EPUB use them, read in bounded memory."""

import functools
import io
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from lxml import etree

from kvpack.errors import DocumentError

MAX_UNPACKED_BYTES = 100_000_000
MAX_TREE_BYTES = 15_000_000  # Of XML that is held as one tree, which takes up to 50 times its size.

_CHUNK_BYTES = 1 << 16
_SAFE = {"resolve_entities": False, "remove_comments": True, "remove_pis": True}

Element = Any  # One of lxml's.


class Link(NamedTuple):
    kind: str
    """The last word of the relationship's type, such as "styles"."""
    part: str


class Archive:
    def __init__(self, data: bytes, label: str) -> None:
        if data.startswith(b"\xd0\xcf\x11\xe0"):  # Office wraps an encrypted file in its older format.
            raise DocumentError(f"{label} is locked with a password, or is in an old format. Save a plain copy.")
        self._zip, self.label, self._num_read = zipfile.ZipFile(io.BytesIO(data)), label, 0
        self._items = {item.filename.replace("\\", "/").lower(): item for item in self._zip.infolist()}
        texts = (item for name, item in self._items.items() if name.endswith((".xml", "html", ".htm")))
        self._check(sum(item.file_size for item in texts))

    def __contains__(self, part: str) -> bool:
        return part.lower() in self._items

    def read(self, part: str) -> bytes:
        return b"".join(self._chunks(part))

    def tree(self, part: str | None) -> Element:
        """An empty element stands for a part that is not there."""
        if part is None or part not in self:
            return etree.Element("missing")
        self._check_tree(self._items[part.lower()].file_size)
        return etree.fromstring(self.read(part), etree.XMLParser(**_SAFE))

    def stream(self, part: str, *names: str) -> Iterator[Element]:
        """Each whole element of these names that is in no other. It is emptied once the next is asked for."""
        parser = etree.XMLPullParser(("start", "end"), tag=[f"{{*}}{name}" for name in names], **_SAFE)
        depth = num_held = 0
        for chunk in self._chunks(part):
            self._check_tree(num_held := num_held + len(chunk))
            parser.feed(chunk)
            for event, element in parser.read_events():
                depth += 1 if event == "start" else -1
                if depth == 0:
                    yield element
                    element.clear()
                    num_held = 0
                    while element.getprevious() is not None:
                        del element.getparent()[0]
        parser.close()

    def links(self, part: str) -> dict[str, Link]:
        """An Office part's relationships by their ids. The package's own are those of ""."""
        folder, name = posixpath.split(part)
        return {
            each.get("Id"): Link(each.get("Type", "").rpartition("/")[2], beside(part, each.get("Target", "")))
            for each in self.tree(posixpath.join(folder, "_rels", f"{name}.rels"))
            if each.get("TargetMode") != "External"
        }

    def linked(self, part: str, kind: str) -> str | None:
        return next((link.part for link in self.links(part).values() if link.kind == kind), None)

    def main_part(self) -> str:
        if (part := self.linked("", "officeDocument")) is None:
            raise ValueError("The package names no document.")
        return part

    def _chunks(self, part: str) -> Iterator[bytes]:
        """A part counts each time that it is read, since a file can name one many times."""
        with self._zip.open(self._items[part.lower()]) as file:
            while chunk := file.read(_CHUNK_BYTES):
                self._num_read += len(chunk)
                self._check(self._num_read - MAX_TREE_BYTES)
                yield chunk

    def _check(self, num_bytes: int) -> None:
        if num_bytes > MAX_UNPACKED_BYTES:
            raise DocumentError(f"{self.label} unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB of text. Split it.")

    def _check_tree(self, num_bytes: int) -> None:
        if num_bytes > MAX_TREE_BYTES:
            raise DocumentError(
                f"{self.label} has a paragraph, row, slide or style sheet that unpacks to over "
                f"{MAX_TREE_BYTES // 10**6} MB. Split that, or save the file as PDF."
            )


def beside(part: str, target: str) -> str:
    """The part that a link in this one names."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(part), unquote(target))).lstrip("/")


def name_of(element: Element) -> str:
    """Namespaces are passed over, since the strict and the transitional Office formats differ only in those."""
    return _local(element.tag)


@functools.lru_cache(1024)
def _local(tag: object) -> str:
    return tag.rpartition("}")[2] if isinstance(tag, str) else ""


def child(element: Element | None, *names: str) -> Element | None:
    """The first child of the first name, then its child of the second, and so on."""
    for name in names:
        if element is None:
            break
        for each in element:
            if _local(each.tag) == name:
                element = each
                break
        else:
            return None
    return element


def children(element: Element | None, name: str) -> list[Element]:
    return [] if element is None else [each for each in element if _local(each.tag) == name]


def descendants(element: Element | None, name: str) -> Iterator[Element]:
    return iter(()) if element is None else element.iter(f"{{*}}{name}")


def attribute(element: Element | None, name: str) -> str | None:
    """Where an element has the name with and without a namespace, as a slide's id does, the former is meant."""
    found = None
    for key, value in () if element is None else element.items():
        if _local(key) == name and (found is None or key != name):
            found = value
    return found


def is_true(value: str | None) -> bool:
    return value in ("1", "true", "on")
