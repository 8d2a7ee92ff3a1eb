"""A pack's contents, in memory or in a file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kvpack.format.checks import Form, part_fault, part_forms, prefix_fault, prefix_forms
from kvpack.format.container import read_header
from kvpack.format.header import METADATA_KEY, Header, damaged, decode_header
from kvpack.format.tensors import Array, PartTensors, PrefixTensors, checksum
from kvpack.format.text import texts_in


@dataclass(frozen=True)
class Contents:
    header: Header
    prefix: PrefixTensors
    parts: Sequence[Callable[[], PartTensors]]
    """Each gives a part's tensors. From a file they are read and checked anew, so they take no memory in between."""
    texts: Callable[[], Sequence[str]]
    """Gives every part's text, without reading the slots."""
    documents: Sequence["Contents"] = ()
    """For a conversation, the packs that it was held over."""


def open_contents(path: Path) -> Contents:
    """The file stays open, so the parts can still be read after it has been replaced or deleted."""
    read_header(path)  # For its errors. The header that counts is that of the open file, which no rename can swap.
    try:
        file = safe_open(path, "np", backend="pread")  # Read, not mapped, so that a file that shrinks cannot crash us.
    except (SafetensorError, OSError) as error:
        raise damaged(str(path), f"its table is broken ({error})") from error
    return _contents(file, path, decode_header((file.metadata() or {}).get(METADATA_KEY, ""), str(path)))


def _contents(file: Any, path: Path, header: Header, root: str = "") -> Contents:
    """root is what the names of its tensors start with."""

    def read_group(group: str, forms: Mapping[str, Form], expected: str) -> dict[str, Array]:
        try:
            entries = {name: file.get_slice(f"{root}{group}.{name}") for name in forms}
            if not all(forms[name].admits(entry.get_dtype(), entry.get_shape()) for name, entry in entries.items()):
                raise damaged(str(path), f"the shapes or types in {root}{group} do not match its header")
            tensors = {name: file.get_tensor(f"{root}{group}.{name}") for name in forms}
        except (SafetensorError, OSError) as error:
            raise damaged(str(path), f"{root}{group} cannot be read ({error})") from error
        if checksum(tensors) != expected:
            raise damaged(str(path), f"{root}{group} does not match its checksum")
        return tensors

    def reader(index: int) -> Callable[[], PartTensors]:
        def read() -> PartTensors:
            info = header.parts[index]
            part = PartTensors(**read_group(f"parts.{index}", part_forms(header, info), info.checksum))
            if fault := part_fault(header, info, part):
                raise damaged(str(path), f"{root}parts.{index} {fault}")
            return part

        return read

    prefix = PrefixTensors(**read_group("prefix", prefix_forms(header), header.prefix.checksum))
    if fault := prefix_fault(prefix):
        raise damaged(str(path), f"{root}prefix {fault}")
    texts = functools.cache(lambda: texts_in(header, lambda name: file.get_tensor(root + name), str(path)))
    held = header.conversation.documents if header.conversation else ()
    documents = [_contents(file, path, each, f"documents.{index}.") for index, each in enumerate(held)]
    return Contents(header, prefix, [reader(index) for index in range(len(header.parts))], texts, documents)


def check_whole(contents: Contents) -> None:
    """Read all that it holds, a part at a time."""
    for each in (contents, *contents.documents):
        for read in each.parts:
            read()
        if each.header.source.has_text:
            each.texts()
