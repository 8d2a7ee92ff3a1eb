"""The portable packs that a vLLM server may answer from. This needs nothing of vLLM's."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open

from kvpack.engines.cells import cells_of, num_cells
from kvpack.engines.guests.identity import check_design, check_weights
from kvpack.engines.guests.layers import Weight
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.sizes import empty_model
from kvpack.errors import OptionError, PackError
from kvpack.format.container import SUFFIX, Stamp, stamp_of
from kvpack.format.file import Contents, open_contents
from kvpack.format.header import require_document, require_finished
from kvpack.format.identity import check_identity
from kvpack.format.slots import Floats, Integers

_PACKS_OPEN = 64


class Named(msgspec.Struct):
    """What a request's kv_transfer_params say."""

    kvpack: str
    part: int | None = None
    """Counted from 1."""


class Chosen(NamedTuple):
    path: str
    part: int
    checksum: str
    num_cells: int
    room: int
    """The positions that the model has left behind the document."""


class Packs:
    def __init__(self, folder: Path, config: Any, tokenizer: Any, weights: Path) -> None:
        """config and tokenizer are those of the running model, and weights is the folder of its checkpoint."""
        self._folder, self._tokenizer, self._weights = folder, tokenizer, weights
        self._running, self._max_positions = identify(empty_model(config), tokenizer), config.max_position_embeddings
        self._open = functools.lru_cache(_PACKS_OPEN)(self._checked)
        self._accepted: set[bytes] = set()

    def choose(self, params: dict[str, Any], token_ids: list[int]) -> tuple[Chosen, list[int]]:
        """The part that a request names, and the tokens that follow it: the request's own, less the prefix."""
        try:
            named = msgspec.convert(params, Named)
        except msgspec.ValidationError as error:
            raise OptionError(f'kv_transfer_params name a pack as {{"kvpack": NAME, "part": N}}: {error}.') from error
        name = Path(named.kvpack.removesuffix(SUFFIX) + SUFFIX)
        if name.is_absolute() or ".." in name.parts or not os.path.isfile(path := self._folder / name):
            raise PackError(f"There is no pack {named.kvpack!r:.200} in {self._folder}.")
        contents, prompt = self._open(path, stamp_of(path))
        header, index = contents.header, (named.part or 1) - 1
        if named.part not in range(1, len(header.parts) + 1) and (named.part is not None or len(header.parts) > 1):
            raise OptionError(f'{path} has {len(header.parts):,} parts. Name one, as "part", from 1.')
        # Some templates write today's date, so the request may start otherwise than the pack did.
        for prefix in (contents.prefix.token_ids.tolist(), prompt.prefix_ids()):
            if token_ids[: len(prefix)] == prefix:
                info = header.parts[index]
                room = self._max_positions - header.prefix.tokens - info.tokens
                chosen = Chosen(str(path), index, info.checksum, num_cells(header, index), room)
                return chosen, prompt.text("\n\nA")[: -len(prompt.text("A"))] + token_ids[len(prefix) :]
        raise OptionError(f"The request does not start as {path} does. Send the system prompt that it was built with.")

    def _checked(self, path: Path, stamp: Stamp | None) -> tuple[Contents, Prompt]:
        """The stamp is only part of the cache's key, so that a changed file is opened anew."""
        contents = open_contents(path)
        header, own = contents.header, contents.header.model
        require_document(header, path)
        require_finished(header, path)
        check_design(own, "vLLM")
        if not header.settings.portable:
            raise PackError(f"{path} is not portable, and vLLM holds no bias. Rebuild it with --portable.")
        check_identity(own, msgspec.structs.replace(self._running, weight_samples=own.weight_samples), path)
        if not np.allclose([*own.frequencies.values()], [*self._running.frequencies.values()], rtol=1e-4, atol=0):
            raise PackError(f"{path} comes from a model that was cast after loading. Rebuild it with kvpack build.")
        if own.weight_samples not in self._accepted:
            check_weights(own, _weights_in(self._weights), self._running.label)
            self._accepted.add(own.weight_samples)
        return contents, Prompt(self._tokenizer, header.settings.system, header.settings.template_args)


def read_cells(chosen: Chosen) -> tuple[Floats, Floats]:
    contents = open_contents(Path(chosen.path))
    parts, prefix = contents.header.parts, contents.prefix
    if chosen.part >= len(parts) or parts[chosen.part].checksum != chosen.checksum:
        raise PackError(f"{chosen.path} was replaced while it was being asked. Ask again.")
    if prefix.keys is None or prefix.values is None:
        raise PackError(f"{chosen.path} lacks its prefix's keys. Rebuild it with --portable.")
    return cells_of(contents, chosen.part, (prefix.keys, prefix.values))


def checkpoint_folder(name: str, revision: str | None) -> Path:
    """vLLM has downloaded it by now."""
    if os.path.isdir(name):
        return Path(name)
    return Path(snapshot_download(name, revision=revision, allow_patterns=[f"model*{SUFFIX}"]))


def _weights_in(folder: Path) -> dict[str, Weight]:
    """The checkpoint's, since the running ones are fused and may be spread over several processes."""
    weights = {}
    for path in folder.glob(f"model*{SUFFIX}"):
        file = safe_open(path, "pt")
        for name in file.keys():  # noqa: SIM118 (It is no dict.)
            own = file.get_slice(name)
            weights[name] = Weight(tuple(own.get_shape()), 16, functools.partial(_sample, own))
    return weights


def _sample(tensor: Any, places: Integers) -> Floats:
    indices = zip(*(each.tolist() for each in np.unravel_index(places, tensor.get_shape())), strict=True)
    return torch.stack([tensor[index] for index in indices]).float().numpy()
