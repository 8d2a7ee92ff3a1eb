"""ZIP files of XML, as Office, OpenDocument and EPUB use them, read in bounded memory.

Elements and attributes are found without their namespaces, since the strict and the transitional Office formats differ
only in those. The functions that find them take None for a missing element, so that look-ups can be chained.
"""

import functools
import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from kvpack.errors import DocumentError

MAX_UNPACKED_BYTES = 100_000_000
MAX_TREE_BYTES = 15_000_000  # Of XML that is held as one tree, which takes up to 50 times its size.
ZIP_SIGNATURE = b"PK\3\4"
OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"

_CHUNK_BYTES = 1 << 16
_PARSER_OPTIONS = {"resolve_entities": False, "remove_comments": True, "remove_pis": True}

Element = Any  # An lxml element.


class Link(NamedTuple):
    """An Office file's relationship."""

    kind: str
    """The last word of its type, such as "styles"."""
    path: str


Links = dict[str | None, Link]  # By their ids.


class Archive:
    def __init__(self, data: bytes, label: str) -> None:
        if data.startswith(OLD_OFFICE_SIGNATURE):  # Office wraps an encrypted file in its older format.
            raise DocumentError(f"{label} is locked with a password, or is in an old format. Save a plain copy.")
        self._zip, self._label, self._num_read = zipfile.ZipFile(io.BytesIO(data)), label, 0
        self._members = {each.filename.replace("\\", "/").lower(): each for each in self._zip.infolist()}
        texts = (each for name, each in self._members.items() if name.endswith((".xml", "html", ".htm")))
        self._check_total(sum(each.file_size for each in texts))

    def __contains__(self, path: str) -> bool:
        return path.lower() in self._members

    def read(self, path: str) -> bytes:
        return b"".join(self._chunks(path))

    def tree(self, path: str | None) -> Element:
        """The member's root element, or an empty element if there is no such member."""
        from lxml import etree  # Imported late, so that commands start quickly.

        if path is None or path not in self:
            return etree.Element("missing")
        self._check_tree(self._members[path.lower()].file_size)
        return etree.fromstring(self.read(path), etree.XMLParser(**_PARSER_OPTIONS))

    def stream(self, path: str, *names: str) -> Iterator[Element]:
        """The outermost elements of these names. Each is freed when the next is asked for."""
        from lxml import etree

        parser = etree.XMLPullParser(("start", "end"), tag=[f"{{*}}{name}" for name in names], **_PARSER_OPTIONS)
        depth = num_held = 0
        for chunk in self._chunks(path):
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

    def links(self, path: str) -> Links:
        """A member's relationships. The path "" gives those of the file as a whole."""
        folder, name = posixpath.split(path)
        return {
            each.get("Id", ""): Link(each.get("Type", "").rpartition("/")[2], resolve(path, each.get("Target", "")))
            for each in self.tree(posixpath.join(folder, "_rels", f"{name}.rels"))
            if each.get("TargetMode") != "External"
        }

    def linked(self, path: str, kind: str) -> str | None:
        return next((link.path for link in self.links(path).values() if link.kind == kind), None)

    def main_path(self) -> str:
        if (path := self.linked("", "officeDocument")) is None:
            raise ValueError("The package names no document.")
        return path

    def _chunks(self, path: str) -> Iterator[bytes]:
        """A member counts towards the limit each time that it is read, since a file can link to it many times."""
        with self._zip.open(self._members[path.lower()]) as file:
            while chunk := file.read(_CHUNK_BYTES):
                self._num_read += len(chunk)
                self._check_total(self._num_read - MAX_TREE_BYTES)
                yield chunk

    def _check_total(self, num_bytes: int) -> None:
        if num_bytes > MAX_UNPACKED_BYTES:
            raise DocumentError(f"{self._label} unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB of text. Split it.")

    def _check_tree(self, num_bytes: int) -> None:
        if num_bytes > MAX_TREE_BYTES:
            raise DocumentError(
                f"{self._label} has a paragraph, row, slide or style sheet that unpacks to over "
                f"{MAX_TREE_BYTES // 10**6} MB. Split that, or save the file as PDF."
            )


def resolve(source: str, target: str) -> str:
    """The path of the member that a link in the member source points to."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(source), unquote(target))).lstrip("/")


def name_of(element: Element) -> str:
    return _local_name(element.tag)


@functools.lru_cache(1024)
def _local_name(tag: object) -> str:
    return tag.rpartition("}")[2] if isinstance(tag, str) else ""


def child(element: Element | None, *names: str) -> Element | None:
    """The first child of the first name, then its child of the second, and so on."""
    for name in names:
        for each in () if element is None else element:
            if _local_name(each.tag) == name:
                element = each
                break
        else:
            return None
    return element


def children(element: Element | None, name: str) -> list[Element]:
    return [] if element is None else [each for each in element if _local_name(each.tag) == name]


def descendants(element: Element | None, name: str) -> Iterator[Element]:
    return iter(()) if element is None else element.iter(f"{{*}}{name}")


def descendant(element: Element | None, name: str) -> Element | None:
    return next(descendants(element, name), None)


def outermost(parent: Element, names: tuple[str, ...], skipped: set[str]) -> Iterator[Element]:
    """The outermost elements of these names within the parent, except those in a skipped element."""
    for element in parent:
        if (name := name_of(element)) in names:
            yield element
        elif name not in skipped:
            yield from outermost(element, names, skipped)


def attribute(element: Element | None, name: str) -> str | None:
    """If an element has the name both with and without a namespace, as a slide's id does, the former is meant."""
    found = None
    for key, text in () if element is None else element.items():
        if _local_name(key) == name and (found is None or key != name):
            found = text
    return found


def value(element: Element | None, *names: str) -> str | None:
    """Office stores most settings in the attribute val of a child."""
    return attribute(child(element, *names), "val")


def is_on(switch: Element | None) -> bool:
    """An Office switch such as <w:strike/> is on unless its val says otherwise."""
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


def is_true(element: Element | None, name: str) -> bool:
    return attribute(element, name) in ("1", "true", "on")


def integer(text: str | None, default: int = 0) -> int:
    """The whole number that an attribute's text starts with."""
    return int(match[0]) if text and (match := re.match(r"\s*-?\d{1,9}", text)) else default
