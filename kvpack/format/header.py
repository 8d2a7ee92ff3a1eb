"""The header: all that can be known of a pack without reading a tensor."""

import hashlib
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvpack.errors import PackError
from kvpack.format.document import Heading
from kvpack.format.limits import MAX_HEADING_LEVEL, MAX_PARTS, RESERVED_TEMPLATE_ARGS, is_too_deep

FORMAT_VERSION = 3
METADATA_KEY = "kvpack"

Count = Annotated[int, Meta(ge=0, le=2**40)]
Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Name = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z")]
Digest = Annotated[str, Meta(max_length=64)]


class NewerFormatError(PackError):
    """Unlike a damaged pack, such a pack is whole, and so is not replaced unasked."""


class ModelIdentity(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Where to find the model. These never decide whether a model is accepted.
    name: Name
    revision: Annotated[str, Meta(pattern=r"\A\w[\w.-]{0,200}\Z")] | None  # The hub's cache makes a file name of it.
    adapter: Name | None
    dtype: str
    quantization: Name | None = None
    """"8" or "4" where kvpack quantised the weights on loading. Otherwise the library that did, if any."""
    # What the model is.
    family: str
    heads: Size
    head_size: Size
    windows: Annotated[tuple[Size | None, ...], Meta(min_length=1, max_length=1000)]
    attention: dict[str, Any]
    frequencies: dict[str, list[float]]
    tokenizer: str
    weight_layout: str
    weight_samples: bytes
    state_size: Count = 0
    """How many numbers a hybrid model's recurrent layers hold."""

    def __post_init__(self) -> None:
        _require(len(self.weight_samples) > 0 == len(self.weight_samples) % 2, "the weight samples are cut")
        _require(None in self.windows, "no layer can shrink")
        _require(not is_too_deep(self.attention), "the attention settings are nested too deeply")

    @property
    def label(self) -> str:
        name = self.name or f"an unnamed {self.family} model"
        return name if self.adapter is None else f"{name} with the adapter {self.adapter}"

    @property
    def label_with_revision(self) -> str:
        return self.label if self.revision is None else f"{self.label} ({self.revision[:7]})"

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_size

    def full_slots(self, num_tokens: int) -> int:
        """The slots that so many tokens take uncompacted. A sliding layer holds only its window."""
        return self.heads * sum(
            num_tokens if window is None else min(num_tokens, window - 1) for window in self.windows
        )

    def cache_bytes(self, num_prefix_tokens: int, num_slots: int) -> int:
        """Keys and values at 16 bits, without a recurrent state."""
        return (num_prefix_tokens * self.heads * len(self.windows) + num_slots) * self.head_size * 2 * 2


class Settings(Struct, frozen=True, kw_only=True):
    ratio: Annotated[float, Meta(gt=0, le=1)]
    bits: Literal[2, 3, 4, 8, 16, 32]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    system: str | None
    template_args: dict[str, Any]
    effort: Literal["fast", "standard", "best"] = "standard"
    portable: bool = False
    """Every head has as many slots, and no bias, which is all that other engines can hold."""
    keep_recent: Annotated[int, Meta(ge=0)] = 0
    part_tokens: Annotated[int, Meta(ge=64)] | None = None
    """The most tokens in a part, where the user chose that."""
    questions_sha256: str | None = None
    """The hash of the questions that the build was told to expect."""
    # What was asked for, where the ratio was chosen to meet it.
    max_size: Annotated[int, Meta(ge=0)] | None = None
    min_fidelity: Annotated[float, Meta(gt=0, lt=1)] | None = None

    def __post_init__(self) -> None:
        _require(not RESERVED_TEMPLATE_ARGS & self.template_args.keys(), "a template argument is no variable")
        _require(not is_too_deep(self.template_args), "the template arguments are nested too deeply")

    @property
    def is_coded(self) -> bool:
        return self.bits <= 4


def stores_prefix(model: ModelIdentity, settings: Settings) -> bool:
    """Whether a pack holds its prefix's keys and values. Otherwise its reader's model makes them from the tokens.

    LongRoPE turns them otherwise behind a long document, and a connector cannot run its engine's model.
    """
    return settings.portable or model.attention.get("rope_type") == "longrope"


class SourceFile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: Name
    """The file's path, relative to the pack's folder."""
    sha256: Digest
    """The hash of the text that was read from the file, without what was appended since."""
    is_record: bool = False
    """Whether the file is JSON Lines, of which the pack holds one record."""
    encoding: Name | None = None
    """The file's encoding, if the user gave one."""


class SourceInfo(Struct, frozen=True, kw_only=True):
    name: str | None
    sha256: str
    has_text: bool
    collection: str | None = None
    """The name of the folder, or of the file of records, that it was built with."""
    title: str | None = None
    pages: tuple[Count, ...] = ()
    headings: tuple[Heading, ...] = ()
    is_appended: bool = False
    """Whether it holds text that its source file may not have."""
    file: SourceFile | None = None

    def __post_init__(self) -> None:
        starts = [0, *(heading.start for heading in self.headings), 2**40]
        _require(_ascend(self.pages) and _ascend(starts), "pages or headings are out of order")
        _require(all(0 <= each.level <= MAX_HEADING_LEVEL for each in self.headings), "a heading has no such level")


class PrefixInfo(Struct, frozen=True, kw_only=True):
    tokens: Count
    checksum: Digest
    has_states: bool = True
    """Whether its keys and values are stored. Otherwise the model makes them from its tokens."""


class Estimate(Struct, frozen=True, kw_only=True):
    """Measured on probes that the fit never saw."""

    fidelity: Annotated[float, Meta(ge=-1e9, le=1)] | None
    kl: Annotated[float, Meta(ge=0, le=1e9)]
    kl_without_document: Annotated[float, Meta(ge=0, le=1e9)]
    probes: Count


UNMEASURED = Estimate(fidelity=None, kl=0, kl_without_document=0, probes=0)  # For a part without slots.


class PartInfo(Struct, frozen=True, kw_only=True):
    kind: Literal["document", "conversation"]
    tokens: Size
    slots: Count
    estimate: Estimate
    checksum: Digest
    span: tuple[Count, Count] | None = None
    """The characters of the source that its text ends with. None where it is the whole source."""
    storage: Literal["plain", "coded", "text"] = "plain"

    @property
    def is_pending(self) -> bool:
        """Whether a build has yet to fit it. It is read from its text until then."""
        return self.storage == "text"


class ConversationInfo(Struct, frozen=True, kw_only=True):
    messages: tuple[dict[str, str], ...]
    start: Size
    """The position of its first token."""
    ends: tuple[Size, ...]
    """For each exchange that has been read, the number of tokens up to its end."""
    compacted: Count
    """How many of the first exchanges are compacted. The later ones are exact."""
    max_live_tokens: Annotated[int, Meta(ge=0)]
    is_searched: bool
    """Whether a search chooses among the documents, as in a library."""
    documents: Annotated[tuple["Header", ...], Meta(min_length=1)]
    """The packs that it was held over. Their tensors are in this file too."""

    def __post_init__(self) -> None:
        turns = [(turn.get("role"), "content" in turn) for turn in self.messages]
        _require(turns == [("user", True), ("assistant", True)] * len(self.ends), "the messages are no exchanges")
        _require(self.compacted <= len(self.ends) == len(set(self.ends)) and _ascend(self.ends), "exchanges overlap")
        _require(not any(each.conversation for each in self.documents), "a conversation holds another")


class Header(Struct, frozen=True, kw_only=True):
    format: Size = 1
    model: ModelIdentity
    settings: Settings
    source: SourceInfo
    prefix: PrefixInfo
    parts: Annotated[tuple[PartInfo, ...], Meta(min_length=1, max_length=MAX_PARTS)]
    fields: dict[str, Any] = {}
    """The user's own JSON values, such as a record's fields."""
    conversation: ConversationInfo | None = None

    def __post_init__(self) -> None:
        _require(not is_too_deep(self.fields), "the fields are nested too deeply")
        _require(self.format > 1 or not self.model.state_size, "format 1 has no recurrent state")
        is_plain = all(part.storage == "plain" for part in self.parts)
        _require(self.format > 2 or (is_plain and self.prefix.has_states), "this takes format 3")
        _require(self.settings.bits >= 4 or all(part.storage != "plain" for part in self.parts), "too few bits")
        is_document = self.source.has_text and self.conversation is None
        _require(all(is_document and not part.slots for part in self.parts if part.is_pending), "a part has nothing")
        _require(all(part.slots <= self.model.full_slots(part.tokens) for part in self.parts), "too many slots")
        spans = [(0, 0), *(part.span or (0, 1) for part in self.parts)]
        _require(all(start <= done < end for (_, done), (start, end) in pairwise(spans)), "the parts leave a gap")
        _require(len(self.parts) == 1 or all(part.span for part in self.parts), "a part has no span")
        if self.conversation is None:
            _require(all(part.kind == "document" for part in self.parts), "a conversation has no messages")
        else:
            is_whole = [(part.kind, (part.tokens,)) for part in self.parts] == [
                ("conversation", self.conversation.ends[-1:])
            ]
            _require(is_whole and self.source.has_text, "the messages do not match their part")

    @property
    def num_tokens(self) -> int:
        return sum(part.tokens for part in self.parts)

    @property
    def memory_bits(self) -> int:
        """A pack of an older format is held as it always was, so that it answers as it did."""
        return self.settings.bits if self.format > 2 else 16

    @property
    def num_pending(self) -> int:
        """How many parts have no slots yet."""
        return sum(part.is_pending for part in self.parts)

    @property
    def num_slots(self) -> int:
        return sum(part.slots for part in self.parts)

    @property
    def fidelity(self) -> float | None:
        """The mean over the parts where it could be measured."""
        measured = [part.estimate.fidelity for part in self.parts if part.estimate.fidelity is not None]
        return sum(measured) / len(measured) if measured else None

    @property
    def full_slots(self) -> int:
        """The slots that the document takes in the full cache."""
        return sum(self.model.full_slots(part.tokens) for part in self.parts)

    @property
    def full_cache_bytes(self) -> int:
        """The full cache of prefix and document, keys and values, at 16 bits."""
        return self.model.cache_bytes(self.prefix.tokens, self.full_slots) + len(self.parts) * self.model.state_bytes


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)  # While decoding, msgspec reports it as it does a wrong type.


def _ascend(numbers: Iterable[int]) -> bool:
    return all(a <= b for a, b in pairwise(numbers))


class _Versioned(Struct):
    format: int


def encode_header(header: Header) -> str:
    return _seal(msgspec.json.encode(header).decode()[1:])


def decode_header(text: str, name: str) -> Header:
    if text != _seal(text[len(_opening("")) :]):
        raise damaged(name, "its header does not match its checksum")
    try:
        version = msgspec.json.decode(text, type=_Versioned).format
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{name} has format {version}, and this kvpack reads up to {FORMAT_VERSION}. Upgrade kvpack."
            )
        return msgspec.json.decode(text, type=Header)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(name, f"its header is not valid ({error})") from error


def require_document(header: Header, name: object) -> None:
    if header.conversation is not None:
        raise PackError(f"{name} is a conversation, not a document. Go on with it in: kvpack chat {name}")


def require_finished(header: Header, name: object) -> None:
    if header.num_pending:
        raise PackError(f"{name} has parts without slots. Wait for its build to end, or run that again.")


def damaged(name: str, cause: str) -> PackError:
    return PackError(f"{name} is damaged: {cause}. Copy it again, or rebuild it from its document.")


def _opening(body: str) -> str:
    return f'{{"checksum":"{hashlib.sha256(body.encode(errors="replace")).hexdigest()}",'


def _seal(body: str) -> str:
    """The checksum comes first and covers the very bytes after it, so a reader needs no canonical form of JSON."""
    return _opening(body) + body
