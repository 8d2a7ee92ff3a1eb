"""The connector. vLLM makes one in its scheduler, and one in each worker.

A request that names a pack is an ordinary chat without the document. The scheduler's connector puts stand-in tokens in
the place of the template's prefix, one for each cell, and reports them as computed. The workers' connectors then write
the pack's cells into the blocks of those tokens.
"""

import functools
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from safetensors import safe_open
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, KVConnectorRole
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index
from vllm.tokenizers.registry import cached_tokenizer_from_config

from kvpack.engines.export import cells_of, num_cells
from kvpack.engines.identity import Weight, check_design, identify_checkpoint
from kvpack.engines.models import model_folder
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import empty_model
from kvpack.engines.transformers.identity import identify
from kvpack.errors import GenerationError, KvpackError, OptionError, PackError
from kvpack.format.contents import Contents, open_contents
from kvpack.format.files import SUFFIX, Stamp, stamp_of
from kvpack.format.header import check_identity, require_document, require_finished
from kvpack.format.slots import Floats, Integers

_PACKS_OPEN = 64
_log = init_logger("vllm.kvpack")


class _Params(msgspec.Struct):
    """What a request's kv_transfer_params say."""

    kvpack: str
    part: int | None = None
    """Counted from 1."""


class _ChosenPart(NamedTuple):
    path: str
    part: int
    checksum: str
    num_cells: int
    room: int
    """The positions that the model has left behind the document."""


class Load(NamedTuple):
    chosen: _ChosenPart | None
    """None for a request that was refused. A load that fails is the only way in which a connector can end one."""
    block_ids: list[int]
    start: int
    """The first cell that is not in vLLM's own prefix cache."""


@dataclass
class Loads(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Load] = field(default_factory=list)


class KvpackConnector(KVConnectorBase_V1):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer, model = vllm_config.kv_transfer_config, vllm_config.model_config
        folder = transfer.get_from_extra_config("packs", None)
        if not (isinstance(folder, str) and Path(folder).is_dir()):
            raise OptionError(f'kv_connector_extra_config needs "packs", a folder of portable packs; got {folder!r}.')
        if transfer.kv_load_failure_policy != "fail":
            raise OptionError('kvpack needs the kv_load_failure_policy "fail": vLLM cannot compute a pack again.')
        self._block_size, self._max_positions = vllm_config.cache_config.block_size, model.max_model_len
        self._named: dict[str, _ChosenPart | None] = {}
        self._loads: list[Load] = []
        self._failed_blocks: set[int] = set()
        if role == KVConnectorRole.SCHEDULER:
            self._packs = _Packs(Path(folder).absolute(), model)
            self._secret = secrets.token_hex()

    # In the scheduler.

    def on_new_request(self, request: Any) -> None:
        if "kvpack" not in (request.kv_transfer_params or ()):
            return
        chosen: _ChosenPart | None
        try:
            if request.lora_request or request.mm_features or request.prompt_embeds is not None or request.resumable:
                raise OptionError("A pack is asked with text alone, all at once, and without an adapter.")
            chosen, turn = self._packs.choose(request.kv_transfer_params, request.prompt_token_ids)
            if len(turn) >= (room := min(chosen.room, self._max_positions - chosen.num_cells)):
                raise GenerationError(f"Behind {chosen.path} there is room for {room:,} tokens. Send fewer.")
            request.max_tokens = min(request.max_tokens, room - len(turn))
            token_ids, salt = request.prompt_token_ids[:1] * chosen.num_cells + turn, f"{chosen.path} {chosen.checksum}"
        except KvpackError as error:
            _log.error("Request %s is refused: %s", request.request_id, error)
            chosen, token_ids, salt = None, [0, 0], secrets.token_hex()
        self._named[request.request_id] = chosen
        request.prompt_token_ids, request.num_prompt_tokens = token_ids, len(token_ids)
        request._all_token_ids[:] = token_ids
        # vLLM's prefix cache knows blocks by their tokens, and all packs have the same stand-ins.
        request.cache_salt = f"{self._secret} {salt} {request.cache_salt}"
        request.block_hashes.clear()
        request.update_block_hashes()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        if request.request_id not in self._named:
            return 0, False
        return max(0, _num_cells(self._named[request.request_id]) - num_computed_tokens), False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """vLLM also calls this when a request goes on after it was preempted."""
        if num_external_tokens:
            chosen = self._named[request.request_id]
            self._loads.append(Load(chosen, [*blocks.get_block_ids()[0]], _num_cells(chosen) - num_external_tokens))

    def build_connector_meta(self, scheduler_output: Any) -> Loads:
        loads, self._loads = self._loads, []
        return Loads(loads)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._named.pop(request.request_id, None)
        return False, None

    # In the workers.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for chosen, block_ids, start in self._get_connector_metadata().loads:
            try:
                if chosen is not None:
                    self._write(forward_context.no_compile_layers, chosen, block_ids, start)
                    continue
            except KvpackError as error:
                _log.error("A pack cannot be loaded: %s", error)
            self._failed_blocks.update(block_ids[start // self._block_size :])

    def _write(self, layers: dict[str, Any], chosen: _ChosenPart, block_ids: list[int], start: int) -> None:
        """Each attention backend lays out its cache in its own way, so its own function does the writing."""
        cells, places = _read_cells(chosen), torch.arange(start, chosen.num_cells)
        places = torch.tensor(block_ids)[places // self._block_size] * self._block_size + places % self._block_size
        first_head = get_tensor_model_parallel_rank() * cells[0].shape[1] // get_tensor_model_parallel_world_size()
        for name, layer in layers.items():
            own = (extract_layer_index(name), slice(first_head, first_head + layer.num_kv_heads), slice(start, None))
            device, dtype = layer.kv_cache.device, self._vllm_config.model_config.dtype
            keys, values = (
                torch.from_numpy(each[own]).transpose(0, 1).to(device, dtype).contiguous() for each in cells
            )
            layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, places.to(device))

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def wait_for_layer_load(self, layer_name: str) -> None:
        """The cells are written before the forward pass."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Packs are only read."""

    def wait_for_save(self) -> None:
        """Packs are only read."""


def _num_cells(chosen: _ChosenPart | None) -> int:
    return 1 if chosen is None else chosen.num_cells


class _Packs:
    """The portable packs that the server may answer from."""

    def __init__(self, folder: Path, model: Any) -> None:
        """model is vLLM's ModelConfig."""
        self._folder, self._tokenizer = folder, cached_tokenizer_from_config(model)
        self._max_positions = model.hf_config.max_position_embeddings
        without_weights = identify(empty_model(model.hf_config), self._tokenizer)
        self._running = identify_checkpoint(without_weights, _weights_of(model.model, model.revision))
        self._open = functools.lru_cache(_PACKS_OPEN)(self._checked)

    def choose(self, params: dict[str, Any], token_ids: list[int]) -> tuple[_ChosenPart, list[int]]:
        """The part that a request names, and the tokens that follow it: the request's own, less the prefix."""
        try:
            named = msgspec.convert(params, _Params)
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
                chosen = _ChosenPart(str(path), index, info.checksum, num_cells(header, index), room)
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
        check_identity(own, self._running, path)
        if not np.allclose([*own.frequencies.values()], [*self._running.frequencies.values()], rtol=1e-4, atol=0):
            raise PackError(f"{path} comes from a model that was cast after loading. Rebuild it with kvpack build.")
        return contents, Prompt(self._tokenizer, header.settings.system, header.settings.template_args)


def _read_cells(chosen: _ChosenPart) -> tuple[Floats, Floats]:
    contents = open_contents(Path(chosen.path))
    parts, prefix = contents.header.parts, contents.prefix
    if chosen.part >= len(parts) or parts[chosen.part].checksum != chosen.checksum:
        raise PackError(f"{chosen.path} was replaced while it was being asked. Ask again.")
    if prefix.keys is None or prefix.values is None:
        raise PackError(f"{chosen.path} lacks its prefix's keys. Rebuild it with --portable.")
    return cells_of(contents, chosen.part, (prefix.keys, prefix.values))


def _weights_of(name: str, revision: str | None) -> dict[str, Weight]:
    """The checkpoint's weights, since the running ones are fused and may be spread over several processes."""
    pattern, weights = f"model*{SUFFIX}", {}
    for path in model_folder(name, revision, [pattern]).glob(pattern):
        file = safe_open(path, "pt")
        for key in file.keys():  # noqa: SIM118 (It is no dict.)
            own = file.get_slice(key)
            weights[key] = Weight(tuple(own.get_shape()), 16, functools.partial(_sample, own))
    return weights


def _sample(tensor: Any, places: Integers) -> Floats:
    indices = zip(*(each.tolist() for each in np.unravel_index(places, tensor.get_shape())), strict=True)
    return torch.stack([tensor[index] for index in indices]).float().numpy()
