"""What a request's kv_transfer_params say to kvpack's plugin in vLLM, and what the plugin says of its server."""

from typing import Annotated

import msgspec

from kvpack.engines.models import Architecture
from kvpack.format.header import ModelIdentity

URL_VARIABLE, KEY_VARIABLE = "KVPACK_VLLM_URL", "KVPACK_VLLM_KEY"

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Logit = Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]


class Source(msgspec.Struct, frozen=True):
    """One run of a context: some tokens at the head of the prompt, and then perhaps a stored part's slots."""

    start: Count
    end: Count
    checksum: str | None = None
    """The part's. Its tokens are then the pack's prefix."""
    gains: tuple[tuple[Count, Count, Logit], ...] = ()
    """What the focus adds to the slots from each range of the run's positions."""


class Stage(msgspec.Struct, frozen=True):
    """How the prompt's and the answer's tokens attend to the sources, from this position on."""

    start: Count
    is_focused: bool = True
    log_weights: tuple[Logit, ...] | None = None
    """The shares of joined sources."""


class Reading(msgspec.Struct, frozen=True):
    """The first stage starts with the turn. Before that, each source's tokens attend only to themselves."""

    sources: tuple[Source, ...]
    stages: Annotated[tuple[Stage, ...], msgspec.Meta(min_length=1)]
    server: str = ""
    """The `Server.identifier` that the engine has checked."""
    max_tokens: Count = 0
    """The request itself asks for one token. So a server without the plugin, which would ignore the packs, shows."""


class Params(msgspec.Struct):
    kvpack: str | Reading
    """An ordinary chat names a pack by its path in the folder."""
    part: int | None = None
    """Counted from 1."""
    key: str = ""
    is_check: bool = False
    """Whether to read nothing, and reply with a `Check`. vLLM sends a client no cause for a request that fails."""


class Server(msgspec.Struct):
    identifier: str
    """It changes with any of the model's or the server's settings that the engine relies on."""
    model: ModelIdentity
    architecture: Architecture
    vocabulary_size: int
    stop_ids: list[int]
    max_tokens: int
    """In a prompt and its answer. Slots take none."""
    num_logprobs: int
    takes_logit_bias: bool


class Check(msgspec.Struct):
    refusal: str | None = None
    server: Server | None = None
    num_loads: int = 0
    """How often a part has been loaded since the server started."""
    num_bytes: int = 0
    """The memory that loaded parts take, at most."""
