"""llama.cpp's file for the state of one sequence, as state_write in its src/llama-kv-cache.cpp lays it out."""

import io
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpack.errors import ExportError

MAGIC = b"qsgg"
_VERSIONS = (2, 3, 4)  # 3 changes nothing for these models. 4 adds sizes that only a quantised cache uses.
_F16 = 1

States = NDArray[np.float16]  # [L, cells, H × D]


class StateLayout(NamedTuple):
    """The defaults are those of llama-server build 9222, started without options."""

    version: int = 2
    num_streams: int = 1
    """One for each slot, unless the slots share one cache."""
    is_transposed: bool = False
    """Whether values are stored transposed, as llama.cpp does without flash attention."""


def encode(layout: StateLayout, token_ids: Sequence[int], keys: States, values: States) -> Iterator[bytes]:
    """The bytes of a state file, whose cells take the positions from 0."""
    num_layers, num_cells, width = keys.shape
    yield MAGIC + struct.pack(f"<2I{num_cells}i", layout.version, num_cells, *token_ids)
    yield struct.pack("<2I", layout.num_streams, num_cells)
    yield b"".join(struct.pack("<iIi", position, 1, 0) for position in range(num_cells))  # Each is in one sequence.
    yield struct.pack("<2I", layout.is_transposed, num_layers) + bytes(8 if layout.version >= 4 else 0)
    for states, is_transposed in ((keys, False), (values, layout.is_transposed)):
        for layer in states:
            yield _layer_header(width, is_transposed) + (layer.T if is_transposed else layer).astype("<f2").tobytes()
    yield bytes(4 * (layout.num_streams - 1))  # The other streams have no cells.


def decode(data: bytes, shape: tuple[int, int, int]) -> tuple[StateLayout, States, States]:
    """Read what a server saved from its first slot. The layout has changed unannounced before, so all is checked."""
    (num_layers, num_cells, width), file = shape, io.BytesIO(data)

    def numbers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", file.read(4 * count))

    def expect(is_as_known: bool) -> None:
        if not is_as_known:
            raise struct.error

    def states(is_transposed: bool) -> Iterator[States]:
        for _ in range(num_layers):
            header = file.read(12)
            if int.from_bytes(header[:4], "little") != _F16:
                raise ExportError("The server's cache is not f16. Start it without --cache-type-k and --cache-type-v.")
            expect(header == _layer_header(width, is_transposed))
            layer = np.frombuffer(file.read(2 * num_cells * width), "<f2")
            yield layer.reshape(width, num_cells).T if is_transposed else layer.reshape(num_cells, width)

    try:
        expect(file.read(4) == MAGIC)
        version, num_tokens = numbers(2)
        numbers(num_tokens)
        num_streams, cells = numbers(2)
        expect(version in _VERSIONS and cells == num_cells)
        expect(numbers(3 * num_cells) == tuple(each for position in range(num_cells) for each in (position, 1, 0)))
        is_transposed, layers, *_ = numbers(4 if version >= 4 else 2)
        expect(layers == num_layers)
        keys, values = np.stack([*states(False)]), np.stack([*states(bool(is_transposed))])
        expect(not any(numbers(num_streams - 1)))
    except (struct.error, ValueError) as error:
        raise ExportError(
            "The server saves a state that kvpack cannot match: it runs a model of another shape, or a llama.cpp with "
            "another layout. Check its model, or use a build that docs/llama-server.md names."
        ) from error
    return StateLayout(version, num_streams, bool(is_transposed)), keys, values


def _layer_header(width: int, is_transposed: bool) -> bytes:
    return struct.pack("<iII", _F16, 2, width) if is_transposed else struct.pack("<iQ", _F16, 2 * width)
