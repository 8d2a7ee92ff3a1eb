"""Hold a pack against what its source says now. docs/documents.md has the rules."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from kvpack.documents.ignoring import LEADS_OUT, Rules, SecretError, check_not_secret
from kvpack.documents.ledger import LEDGER_FILE, Entry, Key, Root, read_ledger, readable_entries
from kvpack.documents.sources import record_jobs
from kvpack.documents.splitting import split_roughly
from kvpack.errors import DocumentError, KvpackError
from kvpack.format.container import Stamp, settled_stamp
from kvpack.format.document import Document, joined
from kvpack.format.header import FORMAT_VERSION, UNMEASURED, Header, PartInfo
from kvpack.format.provenance import decode_path, is_gone, real, unescape
from kvpack.format.text import digest, document_of, source_of
from kvpack.readers.reading import read_document

Freshness = Literal["current", "changed", "gone", "excluded", "unchecked", "unknown"]

_PART_TOKENS = 1024
_MOST_BYTES_PER_TOKEN = 3


class Link(NamedTuple):
    """What can be known of a pack's source without opening either."""

    name: str | None
    """The source's name in the pack's header. None stands for any."""
    freshness: Freshness | None = None
    """None where only reading the file can tell."""
    problem: str | None = None
    stamp: Stamp | None = None
    proof: str = ""
    """That of the pack which is known to hold what the file says."""
    root: str = ""
    file: str = ""
    is_named: bool = False

    @property
    def version(self) -> str:
        """Equal for links that give one pack the same standing, wherever the folders are."""
        return repr(self[:5])


class Standing(NamedTuple):
    freshness: Freshness
    problem: str | None = None
    """Why the pack may not answer."""
    document: Document | None = None
    """What a changed source says now."""


class Follower:
    """One look at the sources of some packs. It reads each ledger and ignore file once, so it is for one moment."""

    def __init__(self, look: Callable[[str], Stamp | None] = settled_stamp) -> None:
        """look gives a path's stamp. It hears of every path that a link rests on."""
        self._look, self._key = functools.cache(look), Key()
        self._ledger = functools.cache(self._read_ledger)
        self._rules = functools.cache(lambda root: Rules(Path(root), self._look))
        self._records = functools.lru_cache(1)(_records_in)
        self._roots: dict[tuple[str, Root, bool], str | None] = {}
        self._has_documents = functools.cache(self._find_documents)

    def link(self, pack: str) -> Link | None:
        """None if no build has noted a source for the pack, or the folder of documents is not there."""
        folder, name = os.path.split(pack)
        try:
            entries = self._ledger(folder)
            if name not in entries and os.path.islink(pack) and os.path.exists(pack):  # noqa: PTH114
                return self.link(os.path.realpath(pack))
            return self._link(folder, entries[name]) if name in entries else None
        except KvpackError as error:
            return Link(None, "unchecked", f"its source cannot be checked: {str(error).rstrip('.')}")

    def standing(self, link: Link | None, header: Header, *, rereads: bool = False) -> Standing:
        """With rereads, the source is read even if its stamp is as the build saw it."""
        own = header.source.file
        if link is None or own is None or link.name not in (None, header.source.name):
            return Standing("unknown")
        if link.freshness is not None:
            return Standing(link.freshness, link.problem)
        if link.proof and link.proof == self._key.proof_of(header) and not rereads:
            return Standing("current")
        path = Path(link.root, link.file)
        if not link.is_named and self._rules(link.root).target_of(link.file) is None:
            return Standing("excluded", f"its source is {LEADS_OUT}")
        try:
            if not os.path.isfile(path):
                raise DocumentError(f"Cannot read {path}. Check that it is a file, and its permissions.")
            if not own.is_record:
                document = read_document(path, encoding=own.encoding)
                document = msgspec.structs.replace(document, name=link.name, fields=header.fields)
            elif (record := self._records(path, own.encoding).get(link.name or "")) is None:
                return Standing("gone", f"{path} no longer has its record, or that cannot be read")
            else:
                document = record
            if not link.is_named or own.is_record:
                check_not_secret(document.text, str(path))
        except KvpackError as error:
            freshness: Freshness = "excluded" if isinstance(error, SecretError) else "changed"
            return Standing(freshness, f"its source has changed: {str(error).rstrip('.')}")
        if (digest(document.text), document.fields) == (own.sha256, header.fields):
            return Standing("current")
        if not header.source.has_text:
            return Standing("changed", "its source has changed, and it may hold no text. Build it again")
        return Standing("changed", document=document)

    def _read_ledger(self, folder: str) -> dict[str, Entry]:
        return read_ledger(folder) if self._look(os.path.join(folder, LEDGER_FILE)) else {}  # noqa: PTH118

    def _link(self, folder: str, entry: Entry) -> Link | None:
        if entry.kind == "excluded":
            return Link(entry.name, "excluded", "its source is left out of the folder")
        is_sealed, file = self._key.has_sealed(entry), unescape(entry.file)
        if (place := (folder, entry.root, is_sealed)) not in self._roots:
            self._roots[place] = self._find_root(folder, entry, is_sealed)
        if (root := self._roots[place]) is None:
            return None
        if is_sealed and entry.kind == "found" and (reason := self._rules(root).why_skipped(file)):
            return Link(entry.name, "excluded", f"its source is {reason}")
        stamp = self._look(path := f"{root}/{file}")
        if stamp is None and is_gone(Path(path)):
            return Link(entry.name, "gone", "its source is gone")
        if is_sealed:
            proof = entry.proof if stamp == entry.stamp else ""
            return Link(entry.name, None, None, stamp, proof, root, file, entry.kind == "named")
        # Someone else built this pack, so its source is never opened. A copy keeps only its size.
        compared = slice(1, 4) if self._inode(root) == entry.root.inode else slice(2, 3)
        if stamp is not None and (entry.stamp is None or stamp[compared] != entry.stamp[compared]):
            return Link(entry.name, "changed", "its source has changed, and another user built it. Build it again")
        return Link(entry.name, "unchecked")

    def _find_root(self, folder: str, entry: Entry, is_sealed: bool) -> str | None:
        """The folder of documents, if it is there. An empty mount point or another folder in its place is not."""
        root, absolute = str(decode_path(entry.root.relative, Path(folder))), unescape(entry.root.absolute)
        if self._inode(root) == entry.root.inode:
            return root
        if self._inode(folder or ".") == entry.root.packs_inode and self._inode(absolute) == entry.root.inode:
            return absolute  # The packs were moved, not copied, and the documents stayed.
        home = real(Path(folder)).joinpath(*[".."] * entry.file.count("/"))
        is_copy = os.path.isdir(root) and os.path.realpath(root) == root
        return root if is_copy and self._has_documents(root, real(home), entry.root.inode, is_sealed) else None

    def _find_documents(self, root: str, home: Path, inode: int, is_sealed: bool) -> bool:
        """Whether root has any of the documents. For another user's packs, a file's name alone may be chance."""
        for entry in _entries_under(home):
            stamp = self._look(f"{root}/{unescape(entry.file)}") if entry.root.inode == inode else None
            if stamp is not None and (is_sealed or (entry.stamp is not None and stamp[2] == entry.stamp[2])):
                return True
        return False

    def _inode(self, path: str) -> int | None:
        return stamp[3] if (stamp := self._look(path)) else None


def _entries_under(home: Path) -> Iterator[Entry]:
    for folder, _, files in os.walk(home):
        if LEDGER_FILE in files:
            yield from readable_entries(Path(folder)).values()


def _records_in(file: Path, encoding: str | None) -> dict[str, Document]:
    jobs = record_jobs(file, Path(), "", encoding)
    return {job.name: job.content for job in jobs if isinstance(job.content, Document)}


def with_present_text(header: Header, texts: list[str], document: Document) -> tuple[Header, list[str]]:
    """The header and the texts of a pack that has what the source says now, and no slots yet.

    No tokenizer is at hand, so its parts' lengths are estimates. Text that was appended to the pack stays.
    """
    if (appended := _appended_text(header, texts)) and appended not in document.text:
        document = joined(document, Document(appended))
    size = min(_MOST_BYTES_PER_TOKEN, max(1, sum(len(text.encode()) for text in texts) // header.num_tokens))
    usual = max(part.tokens for part in header.parts) if header.parts[1:] else _PART_TOKENS
    pieces = split_roughly(document, header.settings.part_tokens or max(usual, 64), size)
    parts = tuple(
        PartInfo(
            kind="document",
            tokens=len(text.encode()) // size + 1,
            slots=0,
            estimate=UNMEASURED,
            checksum="",
            span=span if pieces[1:] else None,
            storage="text",
        )
        for text, span in pieces
    )
    changes = {"format": FORMAT_VERSION, "source": source_of(document), "fields": document.fields, "parts": parts}
    return msgspec.structs.replace(header, **changes), [text for text, _ in pieces]


def _appended_text(header: Header, texts: list[str]) -> str:
    """A pack records only the hash of its source's text. That text ends beside white space."""
    if not header.source.is_appended or header.source.file is None:
        return ""
    text, hashed, done = document_of(header, texts).text, hashlib.sha256(), 0
    for match in re.finditer(r"(?=\s)|(?<=\s)", text):
        hashed.update(text[done : match.start()].encode())
        done = match.start()
        if hashed.hexdigest() == header.source.file.sha256:
            return text[done:].strip()
    return ""
