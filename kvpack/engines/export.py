"""Portable packs for llama-server, which keeps its own cache.

That cache is a row of cells, each with a key and a value for every head, and no bias. The cells go into a state
file, laid out as state_write in llama.cpp's src/llama-kv-cache.cpp does it.
"""

import hashlib
import io
import random
import struct
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel

from kvpack.attention.arrays import rotated
from kvpack.engines.gguf.design import config_of, weights_of
from kvpack.engines.gguf.files import read_table
from kvpack.engines.gguf.names import locate_file
from kvpack.engines.identity import mismatch, rounding_error
from kvpack.engines.llama_server import LlamaServer
from kvpack.engines.models import FAMILIES
from kvpack.engines.prompt import Prompt
from kvpack.engines.rotary import frequencies_for
from kvpack.engines.transformers.prefill import prefill
from kvpack.errors import ExportError, ModelError, ModelMismatchError
from kvpack.format.contents import Contents
from kvpack.format.header import ModelIdentity
from kvpack.format.slots import Floats

_MAGIC = b"qsgg"
_VERSIONS = (2, 3, 4)  # 3 changes nothing for these models. 4 adds sizes that only a quantised cache uses.
_F16 = 1
# The errors of a server's keys and values that bring a warning, and a refusal.
# For SmolLM2-135M, an f16 GGUF is under 1% off, Q8_0 2%, Q4_K_M 14%, Q4_0 30%, and the base model 48%.
_CLOSE_STATES, _FAR_STATES = 0.04, 0.25
# Whole matrices vary less than the samples that rounding_error allows for, so their limits are tighter.
_FLOAT_ERROR, _QUANTISED_ERROR = 0.004, 0.35
_SAMPLE_QUESTIONS = ("Who signed it?", "12 of them, or 价格")

States = NDArray[np.float16]  # [L, cells, H × D]


def cells_of(contents: Contents, index: int, prefix: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
    """Keys and values [L, H, cells, D], given those of the prefix.

    The server puts the question right behind the cells, so all keys are rotated back by the tokens that were dropped.
    """
    header = contents.header
    slots, (frequencies,) = contents.parts[index]().slots(header.model.head_size), header.model.frequencies.values()
    if len(set(slots.counts)) > 1 or slots.bias.any():
        raise ExportError("This pack's heads differ in length or have a bias. Rebuild it with --portable.")
    keys, values = (
        np.concatenate([first.astype(np.float32), own.reshape(*first.shape[:2], -1, first.shape[3])], axis=2)
        for first, own in zip(prefix, (slots.keys, slots.values), strict=True)
    )
    return rotated(keys, frequencies, int(slots.counts[0]) - header.parts[index].tokens), values


def as_states(family: str, keys: Floats, values: Floats) -> tuple[States, States]:
    """Keys and values [L, H, cells, D], in the order and type of llama.cpp's cache."""
    with np.errstate(over="ignore"):
        k, v = (each.astype(np.float16).swapaxes(1, 2) for each in (_in_gguf_order(family, keys), values))
    if not (np.isfinite(k).all() and np.isfinite(v).all()):
        raise ExportError("This model's keys or values are too large for llama.cpp's f16 cache. Choose another model.")
    return k.reshape(*k.shape[:2], -1), v.reshape(*v.shape[:2], -1)


def _in_gguf_order(family: str, keys: Floats) -> Floats:
    """[..., D] -> [..., D]."""
    if not FAMILIES[family].is_interleaved:
        return keys
    return np.stack(np.split(keys, 2, axis=-1), axis=-1).reshape(keys.shape)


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
    yield _MAGIC + struct.pack(f"<2I{num_cells}i", layout.version, num_cells, *token_ids)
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
        expect(file.read(4) == _MAGIC)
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
            "another layout. Check its model, or use a build that docs/engines.md names."
        ) from error
    return StateLayout(version, num_streams, bool(is_transposed)), keys, values


def _layer_header(width: int, is_transposed: bool) -> bytes:
    return struct.pack("<iII", _F16, 2, width) if is_transposed else struct.pack("<iQ", _F16, 2 * width)


def stand_ins(tokenizer: Any, count: int, checksum: str) -> list[int]:
    """Made-up tokens by which the server recognises the cells as a cached prompt.

    They differ from pack to pack, and from any real prompt. Not even the prefix keeps its own: its keys have been
    rotated, and the server would hand them to any chat that starts with the same template.
    """
    plain = sorted(set(range(tokenizer.vocab_size)) - tokenizer.added_tokens_decoder.keys())
    return random.Random(hashlib.sha256(checksum.encode()).digest()).choices(plain, k=count)


def around_question(prompt: Prompt) -> tuple[str, str, list[int]]:
    """What a client without a tokenizer sends: the text before a question and after it, and the closing tokens."""
    tokenizer, token_ids = prompt.tokenizer, prompt.question(_SAMPLE_QUESTIONS[0])
    end = next((at for at, token in enumerate(token_ids) if token in tokenizer.added_tokens_decoder), len(token_ids))
    # Behind another token, a decoder drops no leading space.
    lead = prompt.text("0")
    text = tokenizer.backend_tokenizer.decode(lead + token_ids[:end])[len(tokenizer.backend_tokenizer.decode(lead)) :]
    before, _, after = text.partition(_SAMPLE_QUESTIONS[0])
    if any(prompt.text(before + each + after) + token_ids[end:] != prompt.question(each) for each in _SAMPLE_QUESTIONS):
        raise ExportError(
            "This model's chat template changes a question, which a client could not follow. Use kvpack serve."
        )
    return before, after, token_ids[end:]


def check_gguf(path: Path, model: PreTrainedModel, tokenizer: Any, identity: ModelIdentity) -> list[str]:
    """Compare a GGUF file with the pack's model, which is loaded. Returns notes for the user.

    No engine runs the file here, so its settings and vocabulary are read from its table. With the model at hand, each
    layer's norm and key weights are compared whole, which finds more than the samples in a pack's header could.
    """
    try:
        table = read_table(locate_file(path))
        settings = config_of(table)
        tensors = weights_of(table, settings)
    except ModelError as error:
        raise ExportError(str(error)) from error

    def require(is_same: bool, what: str) -> None:
        if not is_same:
            raise mismatch(identity, path.name, what)

    require(settings["model_type"] == FAMILIES[identity.family].architecture, "another architecture")
    sizes = {name: getattr(model.config, name) for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")}
    for name, size in (sizes | {"num_key_value_heads": identity.heads, "head_dim": identity.head_size}).items():
        require(settings[name] == size, f"another {name}")
    tokens = table.fields.get("tokenizer.ggml.tokens", [])
    own = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    # A converter may respell added tokens and fill gaps.
    require(sum(a == b for a, b in zip(tokens, own, strict=False)) > 0.98 * len(own), "another vocabulary")

    rope, (expected,) = settings["rope_parameters"], identity.frequencies.values()
    is_close = np.allclose(frequencies_for(rope, identity.head_size), expected, rtol=1e-4, atol=0)
    require(is_close and rope["rope_type"] in ("default", "llama3"), "other position settings")

    is_quantised = False
    for name, ours in model.named_parameters():
        if name.endswith(("input_layernorm.weight", "k_proj.weight")):
            require(name in tensors and tensors[name].shape == ours.shape, "other layers or sizes")
            theirs, bits = tensors[name].read(0, len(ours)), tensors[name].bits
            is_quantised |= bits < 16
            most = _FLOAT_ERROR if bits >= 16 else min(rounding_error(bits), _QUANTISED_ERROR)
            require(_error(theirs, ours.detach().float().numpy()) <= most, "other weights")
    note = f"{path.name} is quantised, so answers will differ more than the pack's fidelity says. f16 is closest."
    return [note] if is_quantised else []


def check_server(
    server: LlamaServer, folder: Path, model: PreTrainedModel, identity: ModelIdentity, token_ids: list[int]
) -> tuple[StateLayout, list[str]]:
    """Have the server read these tokens and save its state, which shows its layout and how its model runs."""
    probe = folder / f".kvpack-{uuid.uuid4().hex}.tmp"
    # The server has to write one token, and fails if that is not valid UTF-8.
    forced = [[token_ids[-1], 1000]]
    server.post("/completion", prompt=token_ids, n_predict=1, id_slot=0, cache_prompt=False, logit_bias=forced)
    server.post("/slots/0?action=save", filename=probe.name)
    try:
        data = probe.read_bytes()
        probe.unlink()
    except OSError as error:
        raise ExportError(
            f"The server does not save its slots in {folder}. Give its --slot-save-path as -o."
        ) from error
    ours = as_states(identity.family, *(each.numpy() for each in prefill(model, token_ids).first(len(token_ids))))
    layout, *theirs = decode(data, (ours[0].shape[0], ours[0].shape[1], ours[0].shape[2]))
    # The first token is left out: its keys and values are far larger than the others', or far smaller.
    errors = [
        np.mean([_error(a[1:], b[1:]) for a, b in zip(*pair, strict=True)]) for pair in zip(theirs, ours, strict=True)
    ]
    if not (worst := float(np.max(errors))) <= _FAR_STATES:
        raise ModelMismatchError(
            f"The server's keys and values are {worst:.0%} off those of {identity.label}. Run that model, with less "
            "quantisation and without adapters or --rope options."
        )
    note = f"The server's keys and values are {worst:.0%} off those of the pack's model."
    return layout, [note] if worst > _CLOSE_STATES else []


def _error(theirs: NDArray[Any], ours: NDArray[Any]) -> float:
    ours = ours.astype(np.float32)
    return float(np.linalg.norm(theirs - ours) / np.linalg.norm(ours))
