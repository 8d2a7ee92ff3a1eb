"""Tell whether a pack still says what its source file says.

A build notes each pack's source in a ledger beside the packs. Anyone can write a pack's header, so kvpack never opens
the path in it. It opens only a path from the ledger, and only if the entry is sealed with this user's own key, which
shows that this user's build wrote it.
"""

import functools
import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from kvpack.documents.selection import LEADS_OUT, IgnoreRules, SecretError, check_not_secret, read_records
from kvpack.documents.splitting import DEFAULT_PART_TOKENS, split_roughly
from kvpack.errors import DocumentError, KvpackError, PackError
from kvpack.format.document import Document, digest, document_of, joined, source_of
from kvpack.format.files import Stamp, decode_path, escape, is_gone, real_path, settled_stamp, unescape
from kvpack.format.guard import EVERYONE, OWNER, ConflictError, Guard
from kvpack.format.header import FEWEST_PART_TOKENS, FORMAT_VERSION, UNMEASURED, Header, PartInfo, SourceFile
from kvpack.machine import state_folder
from kvpack.readers.reading import read_document

LEDGER_FILE = ".kvpack-sources"
_MOST_BYTES_PER_TOKEN = 3

Freshness = Literal["current", "changed", "gone", "excluded", "unchecked", "unknown"]


class SourceRoot(msgspec.Struct, frozen=True, array_like=True):
    """Where a folder of packs finds its folder of documents. The inodes tell which of the two has been moved."""

    relative: str
    absolute: str
    inode: int
    packs_inode: int


class LedgerEntry(msgspec.Struct, frozen=True, array_like=True):
    name: str
    """The source's name in the pack's header. If the header has another, the pack has been swapped."""
    root: SourceRoot
    file: str
    """The source's path within the root."""
    kind: Literal["found", "named", "excluded"]
    """A file that the user named is read whatever the folder's rules say."""
    stamp: Stamp | None = None
    """The file's stamp when the pack was last brought up to date."""
    proof: str = ""
    """A keyed hash of what the pack held at that stamp. A plain hash would let others test guesses at the text."""
    seal: str = ""
    """A keyed hash of the other fields."""


class LedgerKey:
    """This user's secret for sealing entries. If it cannot be stored, nothing is sealed."""

    def __init__(self, *, create: bool = False) -> None:
        self._create = create

    @functools.cached_property
    def _secret(self) -> bytes:
        path = state_folder() / "key"
        if self._create and not os.path.lexists(path):
            with suppress(OSError, PackError):  # Another build may have been first.
                path.parent.mkdir(parents=True, exist_ok=True)
                Guard(path, None).write(methodcaller("write", secrets.token_bytes(32)), OWNER)
        try:
            return path.read_bytes()
        except OSError:
            return b""

    def sealed(self, entry: LedgerEntry) -> LedgerEntry:
        return msgspec.structs.replace(entry, seal=self._sign(msgspec.structs.astuple(entry)[:-1]))

    def has_sealed(self, entry: LedgerEntry) -> bool:
        return bool(entry.seal) and entry.seal == self.sealed(entry).seal

    def proof_of(self, header: Header) -> str:
        return self._sign([header.source.file and header.source.file.sha256, header.fields])

    def _sign(self, value: object) -> str:
        return hmac.digest(self._secret, msgspec.json.encode(value), "sha256")[:16].hex() if self._secret else ""


def read_ledger(folder: Path | str) -> dict[str, LedgerEntry]:
    """The entries by the names of their packs' files."""
    path = Path(folder, LEDGER_FILE)
    try:
        entries = msgspec.json.decode(path.read_bytes(), type=dict[str, LedgerEntry]) if os.path.isfile(path) else {}
    except (OSError, ValueError, RecursionError) as error:
        raise PackError(f"Cannot read {path}, which names the packs' sources. Build the folder again.") from error
    return {unescape(name): entry for name, entry in entries.items()}


def readable_entries(folder: Path) -> dict[str, LedgerEntry]:
    """A damaged ledger counts as empty here, so that a build can replace it."""
    try:
        return read_ledger(folder)
    except PackError:
        return {}


def edit_ledger(folder: Path, changes: Mapping[str, LedgerEntry | None]) -> None:
    """changes has the new entries by the names of their packs' files. None removes an entry."""
    while True:
        guard, old = Guard.begin(folder / LEDGER_FILE).without_link(), readable_entries(folder)
        new = {name: entry for name, entry in sorted({**old, **changes}.items()) if entry is not None}
        with suppress(ConflictError):  # Another build has just changed the ledger, so try again.
            if new and new != old:
                data = msgspec.json.encode({escape(name): entry for name, entry in new.items()})
                guard.write(methodcaller("write", data), EVERYONE)
            elif not new and guard.seen is not None:
                guard.remove()
            return


class SourceLink(NamedTuple):
    """What the ledger and the file system say about a pack's source, without opening the pack or the source."""

    name: str | None
    """The name that the source must have in the pack's header. None accepts any."""
    freshness: Freshness | None = None
    """None if only the pack's header, or reading the source, can tell. Only then are the fields from stamp on set."""
    problem: str | None = None
    stamp: Stamp | None = None
    proof: str = ""
    """The ledger's proof, if the source still has the stamp that the build saw."""
    root: str = ""
    file: str = ""
    is_named: bool = False

    @property
    def version(self) -> str:
        """Equal for two links that give a pack the same status, even if the folders have been moved."""
        return repr((self.name, self.freshness, self.problem, self.stamp and tuple(self.stamp), self.proof))


class SourceStatus(NamedTuple):
    freshness: Freshness
    problem: str | None = None
    """Why the pack must not answer, if so."""
    document: Document | None = None
    """What a changed source says now."""


class Follower:
    """Checks the sources of packs. It reads each ledger and ignore file only once, so make a new one for each check."""

    def __init__(self, look: Callable[[str], Stamp | None] = settled_stamp) -> None:
        """look returns a path's stamp. It is called for every path that a link depends on."""
        self._look, self._key = functools.cache(look), LedgerKey()
        self._ledger = functools.cache(self._read_ledger)
        self._rules = functools.cache(lambda root: IgnoreRules(Path(root), self._look))
        self._records = functools.lru_cache(1)(_records_in)
        self._root = functools.cache(self._find_root)
        self._has_documents = functools.cache(self._find_documents)

    def link(self, pack: str) -> SourceLink | None:
        """None if no build has noted a source for the pack, or its folder of documents is not there."""
        folder, name = os.path.split(pack)
        try:
            entries = self._ledger(folder)
            if name not in entries and os.path.islink(pack) and os.path.exists(pack):  # noqa: PTH114
                return self.link(os.path.realpath(pack))
            return self._link(folder, entries[name]) if name in entries else None
        except KvpackError as error:
            return SourceLink(None, "unchecked", f"its source cannot be checked: {str(error).rstrip('.')}")

    def status(self, link: SourceLink | None, header: Header, *, rereads: bool = False) -> SourceStatus:
        """With rereads, the source is read even if it has the stamp that the build saw."""
        source = header.source.file
        if link is None or source is None or link.name not in (None, header.source.name):
            return SourceStatus("unknown")
        if link.freshness is not None:
            return SourceStatus(link.freshness, link.problem)
        if link.proof and link.proof == self._key.proof_of(header) and not rereads:
            return SourceStatus("current")
        if not link.is_named and self._rules(link.root).target_of(link.file) is None:
            return SourceStatus("excluded", f"its source is {LEADS_OUT}")
        try:
            document = self._read_source(link, source, header)
        except KvpackError as error:
            freshness: Freshness = "excluded" if isinstance(error, SecretError) else "changed"
            return SourceStatus(freshness, f"its source has changed: {str(error).rstrip('.')}")
        if document is None:
            return SourceStatus(
                "gone", f"{Path(link.root, link.file)} no longer has its record, or that cannot be read"
            )
        if (digest(document.text), document.fields) == (source.sha256, header.fields):
            return SourceStatus("current")
        if not header.source.has_text:
            return SourceStatus("changed", "its source has changed, and it may hold no text. Build it again")
        return SourceStatus("changed", document=document)

    def _read_source(self, link: SourceLink, source: SourceFile, header: Header) -> Document | None:
        """None for a record that its file no longer has."""
        path = Path(link.root, link.file)
        if not os.path.isfile(path):
            raise DocumentError(f"Cannot read {path}. Check that it is a file, and its permissions.")
        if source.is_record:
            document = self._records(path, source.encoding).get(link.name or "")
        else:
            document = read_document(path, encoding=source.encoding)
            document = msgspec.structs.replace(document, name=link.name, fields=header.fields)
        if document is not None and (source.is_record or not link.is_named):
            check_not_secret(document.text, str(path))
        return document

    def _read_ledger(self, folder: str) -> dict[str, LedgerEntry]:
        return read_ledger(folder) if self._look(os.path.join(folder, LEDGER_FILE)) else {}  # noqa: PTH118

    def _link(self, folder: str, entry: LedgerEntry) -> SourceLink | None:
        if entry.kind == "excluded":
            return SourceLink(entry.name, "excluded", "its source is left out of the folder")
        is_sealed, file = self._key.has_sealed(entry), unescape(entry.file)
        if (root := self._root(folder, entry.root, entry.file.count("/"), is_sealed)) is None:
            return None
        if is_sealed and entry.kind == "found" and (reason := self._rules(root).why_skipped(file)):
            return SourceLink(entry.name, "excluded", f"its source is {reason}")
        stamp = self._look(path := f"{root}/{file}")
        if stamp is None and is_gone(Path(path)):
            return SourceLink(entry.name, "gone", "its source is gone")
        if is_sealed:
            proof = entry.proof if stamp == entry.stamp else ""
            return SourceLink(entry.name, None, None, stamp, proof, root, file, entry.kind == "named")
        # Someone else built this pack, so its source is never opened, and only the stamps can tell.
        if stamp is not None and not _looks_unchanged(stamp, entry, is_copy=self._inode(root) != entry.root.inode):
            problem = "its source has changed, and another user built it. Build it again"
            return SourceLink(entry.name, "changed", problem)
        return SourceLink(entry.name, "unchecked")

    def _find_root(self, folder: str, noted: SourceRoot, depth: int, is_sealed: bool) -> str | None:
        """The folder of documents, if it is there. An empty mount point, or another folder in its place, is not it.

        depth is how many subfolders deep the source lies in it.
        """
        root, absolute = str(decode_path(noted.relative, Path(folder))), unescape(noted.absolute)
        if self._inode(root) == noted.inode:
            return root
        if self._inode(folder or ".") == noted.packs_inode and self._inode(absolute) == noted.inode:
            return absolute  # The packs were moved, not copied, and the documents stayed.
        # Otherwise the documents may have been copied together with the packs.
        home = real_path(Path(folder)).joinpath(*[".."] * depth)
        is_copy = os.path.isdir(root) and os.path.realpath(root) == root
        return root if is_copy and self._has_documents(root, real_path(home), noted.inode, is_sealed) else None

    def _find_documents(self, root: str, home: Path, inode: int, is_sealed: bool) -> bool:
        """Whether root has a source of any pack under home. For another user's packs, its size must match too."""
        for entry in _entries_under(home):
            stamp = self._look(f"{root}/{unescape(entry.file)}") if entry.root.inode == inode else None
            if stamp is not None and (is_sealed or _looks_unchanged(stamp, entry, is_copy=True)):
                return True
        return False

    def _inode(self, path: str) -> int | None:
        return stamp.inode if (stamp := self._look(path)) else None


def _looks_unchanged(stamp: Stamp, entry: LedgerEntry, *, is_copy: bool) -> bool:
    """A copy keeps only a file's size. The ctime is not compared, since a change of permissions moves it."""
    seen = entry.stamp
    if seen is None or stamp.size != seen.size:
        return False
    return is_copy or (stamp.mtime, stamp.inode) == (seen.mtime, seen.inode)


def _entries_under(home: Path) -> Iterator[LedgerEntry]:
    for folder, _, files in os.walk(home):
        if LEDGER_FILE in files:
            yield from readable_entries(Path(folder)).values()


def _records_in(file: Path, encoding: str | None) -> dict[str, Document]:
    return {name: record for name, record in read_records(file, encoding) if isinstance(record, Document)}


def with_present_text(header: Header, texts: list[str], document: Document) -> tuple[Header, list[str]]:
    """The header and the parts' texts that a pack would have with its source's present text, and no slots yet.

    No tokenizer is at hand, so the parts' lengths are estimates. Text that was appended to the pack stays.
    """
    if (appended := _appended_text(header, texts)) and appended not in document.text:
        document = joined(document, Document(appended))
    token_bytes = min(_MOST_BYTES_PER_TOKEN, max(1, sum(len(text.encode()) for text in texts) // header.num_tokens))
    usual = max(part.tokens for part in header.parts) if header.parts[1:] else DEFAULT_PART_TOKENS
    cuts = split_roughly(document, header.settings.part_tokens or max(usual, FEWEST_PART_TOKENS), token_bytes)
    parts = tuple(
        PartInfo(
            kind="document",
            tokens=len(text.encode()) // token_bytes + 1,
            slots=0,
            estimate=UNMEASURED,
            checksum="",
            span=span if cuts[1:] else None,
            storage="text",
        )
        for text, span in cuts
    )
    changes = {"format": FORMAT_VERSION, "source": source_of(document), "fields": document.fields, "parts": parts}
    return msgspec.structs.replace(header, **changes), [text for text, _ in cuts]


def _appended_text(header: Header, texts: list[str]) -> str:
    """The text that was appended to a pack.

    The header has the hash of the text before it, but not its length. So each place beside white space is tried.
    """
    if not header.source.is_appended or header.source.file is None:
        return ""
    text, hashed, done = document_of(header, texts).text, hashlib.sha256(), 0
    for match in re.finditer(r"(?=\s)|(?<=\s)", text):
        hashed.update(text[done : match.start()].encode())
        done = match.start()
        if hashed.hexdigest() == header.source.file.sha256:
            return text[done:].strip()
    return ""
