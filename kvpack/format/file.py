"""A pack's contents, in memory or in a file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvpack.format.container import read_header
from kvpack.format.header import METADATA_KEY, Header, damaged, decode_header
from kvpack.format.tensors import PartTensors, PrefixTensors, checksum, part_shapes, prefix_shapes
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
    """Those that a conversation was held over."""


def open_contents(path: Path) -> Contents:
    """The file stays open, so the parts can still be read after it has been replaced or deleted."""
    read_header(path)  # For its errors. The header that counts is that of the open file, which no rename can swap.
    try:
        file = safe_open(path, "pt", backend="pread")  # Read, not mapped, so that a file that shrinks cannot crash us.
    except (SafetensorError, OSError) as error:
        raise damaged(str(path), f"its table is broken ({error})") from error
    return _contents(file, path, decode_header((file.metadata() or {}).get(METADATA_KEY, ""), str(path)))


def _contents(file: Any, path: Path, header: Header, root: str = "") -> Contents:
    """root is what the names of its tensors start with."""

    def read_group(group: str, shapes: Mapping[str, tuple[int, ...] | None], expected: str) -> dict[str, Tensor]:
        try:
            tensors = {name: file.get_tensor(f"{root}{group}.{name}") for name in shapes}
        except (SafetensorError, OSError) as error:
            raise damaged(str(path), f"{group} cannot be read ({error})") from error
        if checksum(tensors) != expected:
            raise damaged(str(path), f"{group} does not match its checksum")
        if any(shape not in (None, tensors[name].shape) for name, shape in shapes.items()):
            raise damaged(str(path), f"the shapes in {group} do not match its header")
        return tensors

    def reader(index: int) -> Callable[[], PartTensors]:
        def read() -> PartTensors:
            info = header.parts[index]
            part = PartTensors(**read_group(f"parts.{index}", part_shapes(header, info), info.checksum))
            counts = part.slots_per_head()
            if min(counts) < 0 or sum(counts) != info.slots:
                raise damaged(str(path), f"the offsets in parts.{index} do not match its slots")
            return part

        return read

    prefix = PrefixTensors(**read_group("prefix", prefix_shapes(header), header.prefix.checksum))
    texts = functools.cache(lambda: texts_in(header, lambda name: file.get_tensor(root + name).numpy(), str(path)))
    held = header.conversation.documents if header.conversation else ()
    documents = [_contents(file, path, each, f"documents.{index}.") for index, each in enumerate(held)]
    return Contents(header, prefix, [reader(index) for index in range(len(header.parts))], texts, documents)
