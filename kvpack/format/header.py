"""A pack's header, which is all that can be known of it without reading a tensor, and the identity of its model."""

import hashlib
import math
import struct
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvpack.errors import ModelMismatchError, PackError, some_of

FORMAT_VERSION = 3

# What a pack may hold. A build keeps to these limits too, so that it stores nothing that would not open.
MAX_PARTS = 10_000
FEWEST_PART_TOKENS = 64
MAX_FIELDS_BYTES = 1_000_000
MAX_DEPTH = 64  # How deeply the user's own JSON values may be nested.
MAX_HEADING_LEVEL = 100
# Arguments of apply_chat_template itself. They would not reach the template, and one of them replaces it.
RESERVED_TEMPLATE_ARGS = frozenset(
    {
        *("conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message", "chat_template"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    }
)

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=2**40)]
Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Name = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z")]
Digest = Annotated[str, Meta(max_length=64)]


class NewerFormatError(PackError):
    """A later kvpack wrote this pack. It is not damaged, so a build does not replace it unless told to."""


class ModelIdentity(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Where to find the model. These never decide whether a model is accepted.
    name: Name
    revision: Annotated[str, Meta(pattern=r"\A\w[\w.-]{0,200}\Z")] | None  # The hub's cache makes a file name of it.
    adapter: Name | None
    dtype: str
    quantization: Name | None = None
    """Either "8" or "4" if kvpack quantised the weights on loading, or else the library that did, if any."""
    # What the model is. docs/format.md says how each field is compared.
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
    """Whether all heads have the same number of slots and no bias, which an ordinary KV cache can hold."""
    keep_recent: Annotated[int, Meta(ge=0)] = 0
    part_tokens: Annotated[int, Meta(ge=FEWEST_PART_TOKENS)] | None = None
    """The most tokens in a part, where the user chose that."""
    questions_sha256: str | None = None
    """The hash of the questions that the build was told to expect."""
    # The target that the ratio was chosen to meet, if the user gave one.
    max_size: Annotated[int, Meta(ge=0)] | None = None
    min_fidelity: Annotated[float, Meta(gt=0, lt=1)] | None = None

    def __post_init__(self) -> None:
        _require(not RESERVED_TEMPLATE_ARGS & self.template_args.keys(), "a template argument is reserved")
        _require(not is_too_deep(self.template_args), "the template arguments are nested too deeply")

    @property
    def is_coded(self) -> bool:
        return self.bits <= 4


def stores_prefix(model: ModelIdentity, settings: Settings) -> bool:
    """Whether a pack holds its prefix's keys and values. If not, the model computes them from the tokens.

    A portable pack has them so that a server can take it as it is. A LongRoPE model needs them because it
    rotates the prefix's keys differently when a long document follows.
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


class Heading(Struct, frozen=True, array_like=True):
    start: int
    """Where the heading starts, in characters of the text."""
    level: int
    text: str


class SourceInfo(Struct, frozen=True, kw_only=True):
    """The document that a pack was built from."""

    name: str | None
    sha256: str
    has_text: bool
    collection: str | None = None
    """The name of the folder, or of the file of records, that the document was built from."""
    title: str | None = None
    pages: tuple[Count, ...] = ()
    headings: tuple[Heading, ...] = ()
    is_appended: bool = False
    """Whether the pack holds appended text, which its source file may not have."""
    file: SourceFile | None = None

    def __post_init__(self) -> None:
        starts = [0, *(heading.start for heading in self.headings), 2**40]
        _require(_ascend(self.pages) and _ascend(starts), "pages or headings are out of order")
        _require(all(0 <= each.level <= MAX_HEADING_LEVEL for each in self.headings), "a heading has no such level")


class PrefixInfo(Struct, frozen=True, kw_only=True):
    tokens: Count
    checksum: Digest
    has_states: bool = True
    """Whether its keys and values are stored. If not, the model computes them from its tokens."""


class Estimate(Struct, frozen=True, kw_only=True):
    """A part's fidelity, measured on probes that the fit never saw."""

    fidelity: Annotated[float, Meta(ge=-1e9, le=1)] | None
    kl: Annotated[float, Meta(ge=0, le=1e9)]
    kl_without_document: Annotated[float, Meta(ge=0, le=1e9)]
    probes: Count


UNMEASURED = Estimate(fidelity=None, kl=0, kl_without_document=0, probes=0)  # For a part without slots.


class PartInfo(Struct, frozen=True, kw_only=True):
    """What the header says about one part."""

    kind: Literal["document", "conversation"]
    tokens: Size
    slots: Count
    estimate: Estimate
    checksum: Digest
    span: tuple[Count, Count] | None = None
    """The characters of the document that the part's text ends with. None if the part is the whole document."""
    storage: Literal["plain", "coded", "text"] = "plain"

    @property
    def is_pending(self) -> bool:
        """Whether a build has yet to compact the part. Until then, the model reads its text."""
        return self.storage == "text"


class ConversationInfo(Struct, frozen=True, kw_only=True):
    messages: tuple[dict[str, str], ...]
    start: Size
    """The position of the conversation's first token."""
    ends: tuple[Size, ...]
    """For each exchange that has been read, the number of tokens up to its end."""
    compacted: Count
    """How many of the first exchanges are compacted. The later ones are exact."""
    max_live_tokens: Annotated[int, Meta(ge=0)]
    is_searched: bool
    """Whether a search chooses among the documents, as in a library."""
    documents: Annotated[tuple["Header", ...], Meta(min_length=1)]
    """The packs that the conversation is about. Their tensors are stored in the same file."""

    def __post_init__(self) -> None:
        turns = [(turn.get("role"), "content" in turn) for turn in self.messages]
        _require(turns == [("user", True), ("assistant", True)] * len(self.ends), "the turns do not alternate")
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
        _require(self.format > 2 or (is_plain and self.prefix.has_states), "it needs format 3")
        _require(self.settings.bits >= 4 or all(part.storage != "plain" for part in self.parts), "too few bits")
        may_wait = self.source.has_text and self.conversation is None
        _require(all(may_wait and not part.slots for part in self.parts if part.is_pending), "a pending part is wrong")
        _require(all(part.slots <= self.model.full_slots(part.tokens) for part in self.parts), "too many slots")
        spans = [(0, 0), *(part.span or (0, 1) for part in self.parts)]
        _require(all(start <= done < end for (_, done), (start, end) in pairwise(spans)), "the parts leave a gap")
        _require(len(self.parts) == 1 or all(part.span for part in self.parts), "a part has no span")
        if self.conversation is None:
            _require(all(part.kind == "document" for part in self.parts), "a conversation has no messages")
        else:
            part, *others = self.parts
            is_whole = not others and part.kind == "conversation" and (part.tokens,) == self.conversation.ends[-1:]
            _require(is_whole and self.source.has_text, "the messages do not match their part")

    @property
    def num_tokens(self) -> int:
        return sum(part.tokens for part in self.parts)

    @property
    def memory_bits(self) -> int:
        """The precision of the slots in memory. Formats 1 and 2 get 16 bits, since rounding would change answers."""
        return self.settings.bits if self.format > 2 else 16

    @property
    def num_pending(self) -> int:
        """How many parts have no slots yet."""
        return sum(part.is_pending for part in self.parts)

    def is_as_built(self, part: PartInfo) -> bool:
        """Whether the part has the slots that the settings ask for. A server may have shrunk or dropped them."""
        return not part.is_pending and (part.storage == "plain" or self.settings.is_coded)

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


class _Versioned(Struct):
    format: int


def encode_header(header: Header) -> str:
    return _with_checksum(msgspec.json.encode(header).decode()[1:])


def decode_header(text: str, name: object) -> Header:
    if text != _with_checksum(text[len(_with_checksum("")) :]):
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


def _with_checksum(body: str) -> str:
    """The checksum comes first and covers the very bytes after it, so a reader needs no canonical form of JSON."""
    return f'{{"checksum":"{hashlib.sha256(body.encode(errors="replace")).hexdigest()}",{body}'


def require_document(header: Header, name: object) -> None:
    if header.conversation is not None:
        raise PackError(f"{name} is a conversation, not a document. Go on with it in: kvpack chat {name}")


def require_finished(header: Header, name: object) -> None:
    if header.num_pending:
        raise PackError(f"{name} has parts without slots. Wait for its build to end, or run that again.")


def damaged(name: object, cause: str) -> PackError:
    return PackError(f"{name} is damaged: {cause}. Copy it again, or rebuild it from its document.")


def is_too_deep(value: object, depth: int = MAX_DEPTH) -> bool:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or is_too_deep(child, depth - 1) for child in children)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)  # While decoding, msgspec reports it as it does a wrong type.


def _ascend(numbers: Iterable[int]) -> bool:
    return all(a <= b for a, b in pairwise(numbers))


# Comparing models


def check_identity(expected: ModelIdentity, actual: ModelIdentity, name: object = None) -> None:
    """Raise unless the model is the one that the pack was built with. name is the pack's, for the message."""
    if mismatch := model_difference(expected, actual):
        raise ModelMismatchError(
            f"{name or 'This pack'} was built with {mismatch}. Use the pack's own model, or rebuild the pack with this "
            f"one: kvpack build {name or 'PACK'} -m {actual.name or 'MODEL'}"
        )


def model_difference(first: ModelIdentity, second: ModelIdentity) -> str | None:
    """How two models differ, in words that can follow "It was built with". None if they are the same model."""
    has_same_samples = first.weight_samples == second.weight_samples or _are_close(_samples(first), _samples(second))
    if first.weight_layout != second.weight_layout or not has_same_samples:
        is_quantised = {first.quantization, second.quantization} - {None, "8", "4"}
        cause = "has other weights or another adapter" + (", or is quantised otherwise" if is_quantised else "")
    elif _design(first) != _design(second) or not _are_close(_frequencies(first), _frequencies(second)):
        cause = "has other attention or position settings"
    elif first.tokenizer != second.tokenizer:
        cause = "has a tokenizer with another vocabulary or chat template"
    else:
        return None
    return f"{first.label_with_revision}, and {second.label_with_revision} {cause}"


def group_by_model(items: Iterable[tuple[ModelIdentity, T]]) -> list[tuple[ModelIdentity, list[T]]]:
    """Each distinct model with its items, in the order in which the models first occur."""
    groups: list[tuple[ModelIdentity, list[T]]] = []
    for model, item in items:
        members = next((members for known, members in groups if model_difference(known, model) is None), None)
        if members is None:
            groups.append((model, [item]))
        else:
            members.append(item)
    return groups


def describe_mix(groups: Sequence[tuple[ModelIdentity, Sequence[object]]]) -> str:
    kinds = "; ".join(f"{model.label_with_revision}: {some_of(names, 3)}" for model, names in groups)
    return f"The packs were built with {len(groups)} different models ({kinds})."


def _design(model: ModelIdentity) -> tuple[Any, ...]:
    """The fields that must be exactly equal."""
    sizes = [len(table) for _, table in sorted(model.frequencies.items())]
    return model.family, model.heads, model.head_size, model.windows, model.attention, sizes, model.state_size


def _samples(model: ModelIdentity) -> list[float]:
    """The samples are bfloat16 numbers, each of which is the upper half of a float32."""
    return [struct.unpack("<f", b"\0\0" + half)[0] for (half,) in struct.iter_unpack("2s", model.weight_samples)]


def _frequencies(model: ModelIdentity) -> list[float]:
    return [value for _, values in sorted(model.frequencies.items()) for value in values]


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether they are equal but for a model's dtype: within one step of bfloat16, or near zero of float16."""
    return len(first) == len(second) and all(
        a == b or abs(a - b) <= 2**-24 + 2**-7 * 1.01 * abs(b) < math.inf or (math.isnan(a) and math.isnan(b))
        for a, b in zip(first, second, strict=True)
    )
