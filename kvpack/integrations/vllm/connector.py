"""The connector, through which vLLM's scheduler tells its workers what each request reads. It moves no cache.

The scheduler's side checks a request, reads its parts from their files, and decides which parts the workers hold. So
nothing can fail in a worker, where vLLM has no way to end a request before its first token.
"""

import copy
import hashlib
import hmac
import os
import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, KVConnectorRole
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvpack.ask.parts import PartCache
from kvpack.attention.arrays import PAGE_SLOTS
from kvpack.engines.transformers.devices import require_memory
from kvpack.engines.transformers.placement import loaded_bytes
from kvpack.engines.vllm.protocol import KEY_VARIABLE, Check, Params, Reading, Source, Stage
from kvpack.errors import GenerationError, KvpackError, OptionError
from kvpack.integrations.vllm.attention import Backend, Loaded, Update
from kvpack.integrations.vllm.packs import Packs, StoredPart

_USUAL_MEMORY = 2 * 10**9
_FEWEST_KEY_CHARACTERS = 16
_log = init_logger("vllm.kvpack")


@dataclass
class _Metadata(KVConnectorMetadata):  # type: ignore[misc]
    update: Update = field(default_factory=Update)
    refused_blocks: set[int] = field(default_factory=set)
    """A load that fails is the only way in which a connector can end a request with an error."""


@dataclass
class _Accepted:
    reading: Reading
    parts: list[StoredPart | None]
    sizes: dict[Hashable, int]
    is_admitted: bool = False


class KvpackConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """vLLM makes one in its scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _check_server(vllm_config)
        option, self._key = vllm_config.kv_transfer_config.get_from_extra_config, os.environ.get(KEY_VARIABLE, "")
        folder, memory = option("packs", None), option("max_memory", _default_memory(vllm_config))
        if not (isinstance(folder, str) and Path(folder).is_dir() and isinstance(memory, int | float) and memory > 0):
            raise OptionError('kv_connector_extra_config needs "packs", a folder, and takes "max_memory" in bytes.')
        self._is_public = option("public", False) is True
        if not self._is_public and len(self._key) < _FEWEST_KEY_CHARACTERS:
            raise OptionError(
                f"Set {KEY_VARIABLE} to a secret of {_FEWEST_KEY_CHARACTERS} characters or more. To let every caller "
                'ask every pack, add "public": true to kv_connector_extra_config.'
            )
        self._next, self._refused_blocks, self._memory = _Metadata(), set[int](), int(memory)
        if role == KVConnectorRole.SCHEDULER:
            self._packs, self._secret = Packs(Path(folder).absolute(), vllm_config), secrets.token_bytes()
            self._cache, self._sent = PartCache(self._memory), set[str]()
            self._accepted, self._refused, self._checks = dict[str, _Accepted](), set[str](), dict[str, Check]()

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """A graph of the whole model would replay vLLM's attention, and skip kvpack's."""
        return True

    # In the scheduler.

    def on_new_request(self, request: Any) -> None:
        if "kvpack" not in (given := request.kv_transfer_params or {}):
            return
        if given.get("is_check") is True:
            self._checks[request.request_id] = self._check(request)
            request.max_tokens = 1
            self._rewrite(request, [0], lambda end: None)
            return
        try:
            accepted, token_ids = self._accept(request)
        except KvpackError as error:
            self._refuse(request, error)
        else:
            self._accepted[request.request_id] = accepted
            self._rewrite(request, token_ids, partial(_state_until, accepted))

    def _check(self, request: Any) -> Check:
        try:
            accepted, _ = self._accept(request)
            for part in filter(None, accepted.parts):
                part.read()
        except KvpackError as error:
            return Check(str(error))
        return Check(None, self._packs.server, self._cache.num_loads, self._cache.num_bytes)

    def _accept(self, request: Any) -> tuple[_Accepted, list[int]]:
        """What the request reads, and its whole prompt."""
        try:
            params = msgspec.convert(request.kv_transfer_params, Params)
        except msgspec.ValidationError as error:
            raise OptionError(f'kv_transfer_params name a pack as {{"kvpack": NAME, "part": N}}: {error}.') from error
        if not (self._is_public or hmac.compare_digest(ascii(params.key), ascii(self._key))):
            raise OptionError(f"The request lacks the server's {KEY_VARIABLE}.")
        own = request.sampling_params
        is_plain = own is not None and own.prompt_logprobs is None and request.prompt_embeds is None
        if not is_plain or request.lora_request or request.mm_features or request.resumable:
            raise OptionError("A pack is asked with text alone, all at once, without an adapter or prompt_logprobs.")
        reading, parts, token_ids = self._reading_of(params, request)

        pairs = zip(reading.sources, parts, strict=True)
        lengths = [source.end - source.start + (part.info.tokens if part else 0) for source, part in pairs]
        num_turn, most = len(token_ids) - reading.stages[0].start, self._vllm_config.model_config.max_model_len
        if (room := self._packs.server.architecture.room_behind(max(lengths, default=0)) + 1 - num_turn) < 1:
            raise GenerationError(f"The question is {1 - room:,} tokens too long for the model. Shorten it.")
        # There is always room for two tokens, since a stream of one looks like that of a server without kvpack.
        if len(token_ids) + 2 > most:
            raise GenerationError(f"The request has {len(token_ids):,} tokens. Raise vLLM's --max-model-len.")
        request.max_tokens = own.max_tokens = min(max(reading.max_tokens, 1), max(room, 2), most - len(token_ids))
        return _Accepted(reading, parts, self._sizes(request.request_id, parts, lengths)), token_ids

    def _reading_of(self, params: Params, request: Any) -> tuple[Reading, list[StoredPart | None], list[int]]:
        """The reading, the part of each of its sources, and the prompt."""
        token_ids, reading = request.prompt_token_ids, params.kvpack
        if isinstance(reading, str):
            part, turn = self._packs.named(reading, params.part, token_ids)
            head = part.contents.prefix.token_ids.tolist()
            if part.info.is_pending and (text := part.read().token_ids) is not None:
                head += text.tolist()
            reading = Reading((Source(0, len(head)),), (Stage(len(head)),), max_tokens=request.max_tokens)
            return reading, [None if part.info.is_pending else part], head + turn
        if reading.server != self._packs.server.identifier and (reading.server or not params.is_check):
            raise OptionError("vLLM was started again with another model or other settings. Start kvpack again too.")
        parts = [self._packs.with_checksum(each.checksum) if each.checksum else None for each in reading.sources]
        _check_reading(reading, parts, token_ids)
        return reading, parts, token_ids

    def _sizes(self, name: str, parts: list[StoredPart | None], lengths: list[int]) -> dict[Hashable, int]:
        """The bytes of each source's pages. Those of a text belong to its request alone."""
        dtype, device = self._vllm_config.model_config.dtype, self._vllm_config.device_config.device
        model, sizes = self._packs.server.model, dict[Hashable, int]()
        for number, (part, length) in enumerate(zip(parts, lengths, strict=True)):
            if part is None:
                sizes[name, number] = model.full_slots(length + PAGE_SLOTS) * (2 * model.head_size * dtype.itemsize + 8)
            else:
                sizes[part.key] = loaded_bytes(part.contents.header, part.number, dtype, device)
        if (needed := sum(sizes.values())) > self._memory:
            raise OptionError(f'The request needs {needed:,} bytes. Raise "max_memory" in kv_connector_extra_config.')
        return sizes

    def _refuse(self, request: Any, error: KvpackError) -> None:
        _log.error("Request %s is refused: %s", request.request_id, error)
        self._refused.add(request.request_id)
        salt = secrets.token_hex()
        self._rewrite(request, [0, 0], lambda end: salt)

    def _rewrite(self, request: Any, token_ids: list[int], state_until: Callable[[int], object]) -> None:
        """vLLM's prefix cache knows a block by its tokens. Here it also depends on what those have attended to."""
        request.prompt_token_ids, request.num_prompt_tokens = token_ids, len(token_ids)
        request._all_token_ids[:] = token_ids
        if (stock := request._block_hasher) is None:
            return
        size, secret, hashes = self._vllm_config.cache_config.block_size, self._secret, list[bytes]()

        def hasher(request: Any) -> list[bytes]:
            twin, first = copy.copy(request), len(hashes)
            twin.block_hashes = hashes
            hashes.extend(stock(twin))
            states = ([secret, hashes[at], state_until((at + 1) * size)] for at in range(first, len(hashes)))
            return [hashlib.sha256(msgspec.msgpack.encode(each)).digest() for each in states]

        request._block_hasher, request.block_hashes = hasher, []
        request.update_block_hashes()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        """None has the request wait, here until the workers have memory for its parts."""
        name = request.request_id
        if (accepted := self._accepted.get(name)) is None or accepted.is_admitted:
            return int(name in self._refused), False
        if not self._cache.reserve(accepted.sizes):
            return None, False
        accepted.is_admitted, update = True, self._next.update
        try:
            for part in filter(None, accepted.parts):
                self._cache.get(part.key, None, accepted.sizes[part.key], partial(self._send, part))
            update.readings[name] = accepted.reading, [part and part.key for part in accepted.parts]
        except KvpackError as error:
            self._cache.release(self._accepted.pop(name).sizes)
            self._refuse(request, error)
            return None, False
        return 0, False

    def _send(self, part: StoredPart) -> bool:
        self._next.update.loads[part.key] = Loaded(part.read(), part.info.tokens, part.contents.header.memory_bits)
        self._sent.add(part.key)
        return True

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if request.request_id in self._refused:
            self._next.refused_blocks.update(blocks.get_block_ids()[0])

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        metadata, self._next = self._next, _Metadata()
        update = metadata.update
        for name in scheduler_output.num_scheduled_tokens.keys() & self._accepted.keys():
            update.blocks[name] = self._kv_cache_manager.get_block_ids(name)[0]
        if update.readings:
            update.server, update.evicted = self._packs.server, {key for key in self._sent if key not in self._cache}
            self._sent -= update.evicted
        return metadata

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._refused.discard(name := request.request_id)
        if (accepted := self._accepted.pop(name, None)) and accepted.is_admitted:
            self._cache.release(accepted.sizes)
            self._next.update.readings.pop(name, None)
            self._next.update.finished.append(name)
        return False, {"kvpack": msgspec.to_builtins(self._checks.pop(name))} if name in self._checks else None

    # In the workers.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if (device := next(iter(kv_caches.values())).device).type != "cpu":
            remedy = 'Lower "max_memory" in kv_connector_extra_config, or --gpu-memory-utilization.'
            require_memory(device, self._memory, "Holding packs", remedy)
        self._backend = Backend(self._vllm_config)

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._refused_blocks |= connector_metadata.refused_blocks
        self._backend.begin(connector_metadata.update)

    def clear_connector_metadata(self) -> None:
        super().clear_connector_metadata()
        self._backend.end()

    def get_block_ids_with_load_errors(self) -> set[int]:
        refused, self._refused_blocks = self._refused_blocks, set()
        return refused

    def _moves_nothing(self, *args: Any, **kwargs: Any) -> None:
        """The slots stay outside vLLM's blocks."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _moves_nothing


def _default_memory(config: Any) -> int:
    """On a GPU, at most half of what vLLM leaves. The rest is for loading parts, and for attention's own results."""
    if current_platform.is_cpu():
        return _USUAL_MEMORY
    left = (1 - config.cache_config.gpu_memory_utilization) * current_platform.get_device_total_memory()
    return max(1, min(_USUAL_MEMORY, int(left / 2)))


def _state_until(accepted: _Accepted, end: int) -> object:
    """All that the tokens before this position depend on, beside themselves."""
    reading = accepted.reading
    if not (stages := [stage for stage in reading.stages if stage.start < end]):
        return [(source.start, source.end) for source in reading.sources]
    return reading.sources, [part and part.key for part in accepted.parts], stages


def _check_reading(reading: Reading, parts: list[StoredPart | None], token_ids: list[int]) -> None:
    """A reading that makes no sense would end the worker, and with it the server."""
    starts, ranges = (
        [stage.start for stage in reading.stages],
        sorted({(own.start, own.end) for own in reading.sources}),
    )
    is_right = starts == sorted(starts) and starts[0] < len(token_ids)
    is_right &= [0, *(end for _, end in ranges)] == [*(start for start, _ in ranges), starts[0]]
    is_right &= all(len(stage.log_weights or parts) == len(parts) for stage in reading.stages)
    for source, part in zip(reading.sources, parts, strict=True):
        is_right &= source.start <= source.end
        is_right &= part is None or token_ids[source.start : source.end] == part.contents.prefix.token_ids.tolist()
    if not is_right:
        raise OptionError("The request's sources do not fit its prompt. Run the same version of kvpack on both sides.")


def _check_server(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    splits = (
        parallel.pipeline_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.prefill_context_parallel_size,
    )
    unsupported = {
        "pipeline or context parallelism, or micro-batches": max(splits) > 1 or parallel.use_ubatching,
        "fusions that need full CUDA graphs": config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto",
        "--hf-overrides or --hf-config-path": model.hf_overrides or model.hf_config_path,
        "--logprobs-mode or --max-logprobs 0": not (model.logprobs_mode.startswith("raw") and model.max_logprobs),
        'the kv_load_failure_policy "recompute"': config.kv_transfer_config.kv_load_failure_policy != "fail",
    }
    if found := [name for name, is_set in unsupported.items() if is_set]:
        raise OptionError(f"kvpack does not work with {found[0]}. Start vLLM without that.")
