"""Store a pack of an older format in the newest. Its slots stay, so this needs neither its text nor its model."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from kvpack.building.settings import default_bits
from kvpack.format.file import Contents, open_contents
from kvpack.format.guard import Guard
from kvpack.format.header import FORMAT_VERSION, Header, stores_prefix
from kvpack.format.tensors import PartTensors, PrefixTensors, checksum, named, prefix_info
from kvpack.format.writing import Spool, write_contents


def upgraded_bits(header: Header) -> int:
    """16 bits were the default before format 3, so there they stand for today's."""
    settings = header.settings
    return default_bits(settings.ratio) if header.format < 3 and settings.bits == 16 else settings.bits


def upgrade(path: Path) -> None:
    guard, old = Guard.begin(path), open_contents(path)
    header, bits, spool = old.header, upgraded_bits(old.header), Spool(path.parent)
    infos, parts = list(header.parts), list(old.parts)
    for index in range(len(parts)) if bits != header.settings.bits else ():
        part = parts[index]()
        text = {"text": part.text, "token_ids": part.token_ids, "token_lengths": part.token_lengths}
        part = replace(PartTensors.of(part.slots(header.model.head_size), bits, part.state), **text)
        infos[index], parts[index] = structs.replace(infos[index], checksum=checksum(named(part))), spool.add(part)
    prefix = old.prefix if stores_prefix(header.model, header.settings) else PrefixTensors(old.prefix.token_ids)
    header = structs.replace(
        header,
        format=FORMAT_VERSION,
        settings=structs.replace(header.settings, bits=bits),
        prefix=prefix_info(prefix),
        parts=tuple(infos),
    )
    guard.write(partial(write_contents, Contents(header, prefix, parts, old.texts)))
