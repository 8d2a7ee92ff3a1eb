"""The engine that has a vLLM server run the model. This needs neither vLLM nor torch, and holds no slots.

vLLM writes on by itself, and sends each token with the likeliest others. kvpack takes that as a draft: where its own
sampler chooses another token, or the focus changes, it asks again from there. vLLM's prefix cache makes that cheap.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import httpx
import msgspec
import numpy as np

from kvpack.engines.context import Context
from kvpack.engines.decoding import Chunk, Turn
from kvpack.engines.engine import Engine
from kvpack.engines.identity import own_tokenizer
from kvpack.engines.vllm.protocol import KEY_VARIABLE, URL_VARIABLE, Check, Params, Reading, Source, Stage
from kvpack.errors import GenerationError, KvpackError, ModelMismatchError, OptionError, RemoteError
from kvpack.format.contents import Contents
from kvpack.format.header import Header, ModelIdentity, model_difference
from kvpack.format.slots import Floats
from kvpack.format.tensors import PartTensors

_WAIT_SECONDS = 0.02  # A step ends after this long without a token, so that other turns can join the batch.
_TIMEOUT = httpx.Timeout(600, connect=10)
_MOST_LISTED = 1024  # vLLM takes up to this many allowed or biased tokens.
# Without these, vLLM would take the defaults in the model's generation_config.json.
_PLAIN_SAMPLING = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_NO_PLUGIN = "The vLLM server ignores packs. Start it with kvpack's connector, as docs/engines.md shows."


class _Content(NamedTuple):
    """What a run stands for: tokens that vLLM reads, and then perhaps the slots of the part with this checksum."""

    token_ids: tuple[int, ...]
    checksum: str | None = None


class _Token(NamedTuple):
    chosen: int
    log_probs: dict[int, float]
    """Those of the chosen token and of the likeliest ones, before any bias."""


class Client:
    def __init__(self) -> None:
        if not (url := os.environ.get(URL_VARIABLE)):
            raise OptionError(f"Set {URL_VARIABLE} to the vLLM server's address, such as http://127.0.0.1:8001.")
        key, self._key = os.environ.get("VLLM_API_KEY"), os.environ.get(KEY_VARIABLE, "")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._url, limits = f"{url.rstrip('/').removesuffix('/v1')}/v1/completions", httpx.Limits(max_connections=None)
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT, limits=limits, trust_env=False)

    def check(self, reading: Reading, token_ids: Sequence[int]) -> Check:
        """Raises with the cause if the server would refuse this."""
        response = self._post(Params(reading, key=self._key, is_check=True), {"prompt": token_ids})
        try:
            reply = msgspec.convert(response.json()["kv_transfer_params"]["kvpack"], Check)
        except (KeyError, TypeError, ValueError) as error:
            raise RemoteError(_NO_PLUGIN) from error
        if reply.refusal is not None:
            raise RemoteError(f"The vLLM server refuses: {reply.refusal}")
        return reply

    def status(self) -> Check:
        """The check of a request that reads nothing, which tells what the server runs and holds."""
        return self.check(Reading((), (Stage(0),)), [0])

    def stream(self, reading: Reading, body: dict[str, Any], into: "_Draft") -> None:
        """Add vLLM's tokens to a draft, until either ends."""
        body = body | {"stream": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        response, count = self._post(Params(reading, key=self._key), body), 0
        try:
            for line in response.iter_lines():
                if into.is_dropped or (line == "data: [DONE]" and count):
                    return
                for choice in msgspec.json.decode(line[5:]).get("choices", ()) if line.startswith("data: {") else ():
                    count += len(token_ids := choice.get("token_ids") or ())
                    if count == 1 and choice.get("finish_reason") == "length":
                        raise RemoteError(_NO_PLUGIN)
                    likeliest = (choice.get("logprobs") or {}).get("top_logprobs") or [{}] * len(token_ids)
                    for token, own in zip(token_ids, likeliest, strict=True):
                        into.add(_Token(token, {int(name.partition(":")[2]): own[name] for name in own}))
        except httpx.HTTPError as error:
            raise self._unreachable(error) from error
        finally:
            response.close()
        self.check(reading, body["prompt"])
        raise RemoteError("The vLLM server failed on a request. Its log has the cause.")

    def _post(self, params: Params, body: dict[str, Any]) -> httpx.Response:
        content = msgspec.json.encode(_PLAIN_SAMPLING | body | {"max_tokens": 1, "kv_transfer_params": params})
        try:
            response = self._http.send(self._http.build_request("POST", self._url, content=content), stream=True)
            if not (response.is_success and body.get("stream")):
                response.read()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._unreachable(error) from error
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise RemoteError("The vLLM server wants its API key. Set VLLM_API_KEY.")
        if not response.is_success:
            raise RemoteError(f"The vLLM server answers with the status {response.status_code}: {response.text:.300}")
        return response

    def _unreachable(self, error: Exception) -> RemoteError:
        return RemoteError(f"No answer from the vLLM server: {error}. Check that it runs, and check {URL_VARIABLE}.")


class VllmEngine(Engine):
    name, number_bytes, holds_caches = "vllm", 0, False

    def __init__(self, own: ModelIdentity | None) -> None:
        """own is the model of the packs that it will read."""
        self.client = Client()
        server = self.client.status().server
        assert server is not None
        if own is not None and (difference := model_difference(own, server.model)):
            raise ModelMismatchError(f"These packs were built with {difference}. Have vLLM serve the packs' model.")
        self.server, self.identity, self.architecture = server, own or server.model, server.architecture
        self.tokenizer = own_tokenizer(self.identity, Path(self.identity.name or ""))
        self.model, self.placer = None, self
        self.stop_ids = {*server.stop_ids, self.tokenizer.eos_token_id} - {None}
        self._empty = Context(self.architecture, _not_here, frequencies=self.identity.frequencies)

    def stock(self) -> NoReturn:
        _not_here()

    def shortened(self, cache: Any, count: int) -> NoReturn:
        _not_here()

    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Context:
        return replace(self._empty, num_tokens=position)

    @property
    def variant(self) -> Hashable:
        return self.name, self.server.identifier

    def size(self, header: Header, index: int) -> int:
        """Only a part's tokens, and where they end, are held here."""
        return 16 * header.parts[index].tokens

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Context:
        info, part = contents.header.parts[index], part or contents.parts[index]()
        prefix = tuple(contents.prefix.token_ids.tolist())
        if info.is_pending:
            assert part.token_ids is not None
            return self._prefill((*prefix, *part.token_ids.tolist())).with_text_of(part)
        return self._empty.followed_by([_Content(prefix, info.checksum)], len(prefix) + info.tokens).with_text_of(part)

    def _prefill(self, token_ids: tuple[int, ...]) -> Context:
        self.architecture.check_room(len(token_ids), 1)
        return self._empty.followed_by([_Content(token_ids)], len(token_ids))

    def _runner(self) -> "VllmRunner":
        return VllmRunner(self)


def _not_here(*_: object) -> NoReturn:
    raise OptionError("The vllm engine has no model or cache in this process. Choose another engine for this.")


def head_of(context: Context) -> tuple[list[int], tuple[Source, ...]]:
    """The tokens that stand before a turn in vLLM's prompt, and the context's runs as sources among those."""
    token_ids, starts, sources = list[int](), dict[tuple[int, ...], int](), []
    for run in context.runs:
        ((own, checksum),) = run.layers
        if own not in starts:
            starts[own] = len(token_ids)
            token_ids += own
        steps = [(gain, len(list(same))) for gain, same in groupby(() if run.gains is None else run.gains.tolist())]
        ends = accumulate(length for _, length in steps)
        gains = [(end - length, end, gain) for (gain, length), end in zip(steps, ends, strict=True) if gain]
        sources.append(Source(starts[own], starts[own] + len(own), checksum, tuple(gains)))
    return token_ids, tuple(sources)


class _Draft:
    """What vLLM has written for one request. Its thread adds to it, and ends with None or with an error."""

    def __init__(self, changed: threading.Condition, gains: dict[int, float], is_constrained: bool) -> None:
        self.tokens, self.is_dropped, self._changed = deque[_Token | KvpackError | None](), False, changed
        self.gains, self.is_constrained = gains, is_constrained
        self.last_taken: int | None = None

    def add(self, token: _Token | KvpackError | None) -> None:
        with self._changed:
            self.tokens.append(token)
            self._changed.notify()


class _Asked:
    """One turn, as vLLM is asked for it. It is the turn's `read`, since vLLM reads all of a prompt."""

    def __init__(self, turn: Turn, engine: VllmEngine, changed: threading.Condition) -> None:
        self._turn, self._engine, self._changed, self.num_tokens = turn, engine, changed, len(turn.token_ids)
        self._head, self._sources = head_of(turn.context)
        weights = tuple(run.log_weight for run in turn.context.runs if run.log_weight is not None)
        self._stages = [Stage(len(self._head), True, weights or None)]
        # Where nothing leans on or constrains the answer, vLLM's own sampler gives what kvpack's would.
        self._is_guided = turn.sampling.lean is not None or turn.sampling.grammar is not None
        self.draft = _Draft(changed, {}, False)
        self._ask()

    def next_logits(self) -> Floats | None:
        """The logits of the turn's next token, if they have come. Tokens that vLLM did not list have no chance."""
        turn, draft, stage = self._turn, self.draft, self._stages[-1]
        state = turn.is_focused, turn.log_weights or self._stages[0].log_weights
        if state != (stage.is_focused, stage.log_weights):
            self._stages.append(Stage(len(self._head) + len(turn.token_ids) + len(turn.answer) - 1, *state))
            self._ask()
        elif draft.last_taken is not None and draft.last_taken != turn.answer[-1]:
            self._ask()
        elif draft.tokens:
            if isinstance(token := draft.tokens.popleft(), KvpackError):
                raise token
            if token is None or (self._is_guided and not self._settles(token)):
                self._ask(is_constrained=token is not None)
                return None
            logits, known = np.full(self._engine.server.vocabulary_size, -math.inf, np.float32), token.log_probs
            logits[list(known) or token.chosen], draft.last_taken = list(known.values()) or 0, token.chosen
            return logits
        return None

    def _settles(self, token: _Token) -> bool:
        """Whether the likeliest token, after the lean and the grammar, is among those that vLLM has listed."""
        turn, draft, known = self._turn, self.draft, token.log_probs
        if draft.is_constrained and draft.last_taken is None:
            return True
        gains, allowed = turn.sampling.gains(turn.answer), self._allowed()
        scores = (value + gains.get(each, 0) for each, value in known.items() if allowed is None or allowed[each])
        if (best := max(scores, default=None)) is None:
            return False
        if not self._engine.server.takes_logit_bias or (gains == draft.gains and allowed is None):
            return True
        floor = sorted(known.values(), reverse=True)[: self._engine.server.num_logprobs][-1]
        return all(each in known or floor + gain <= best for each, gain in gains.items())

    def _allowed(self) -> Any:
        grammar = self._turn.sampling.grammar
        return grammar and grammar.allowed(self._engine.server.vocabulary_size)

    def _ask(self, is_constrained: bool = False) -> None:
        turn, sampling, server = self._turn, self._turn.sampling, self._engine.server
        body: dict[str, Any] = {"prompt": [*self._head, *turn.token_ids, *turn.answer]}
        body["stop_token_ids"], gains = sorted(sampling.stop), sampling.gains(turn.answer) if self._is_guided else {}
        if not self._is_guided:
            names = ("temperature", "top_p", "frequency_penalty", "presence_penalty")
            body |= {name: getattr(sampling, name) for name in names}
            body["seed"] = sampling.generator and int(sampling.generator.integers(2**31))
        else:
            body["logprobs"] = server.num_logprobs
            if server.takes_logit_bias:
                body["logit_bias"] = dict(sorted(gains.items(), key=lambda each: -abs(each[1]))[:_MOST_LISTED])
            if is_constrained and (allowed := self._allowed()) is not None:
                body["allowed_token_ids"] = np.flatnonzero(allowed)[:_MOST_LISTED].tolist()
        reading = Reading(self._sources, tuple(self._stages), server.identifier, max(2, turn.num_left))
        self.draft.is_dropped = True
        self.draft = draft = _Draft(self._changed, gains, is_constrained)

        def receive() -> None:
            outcome: KvpackError | None = RemoteError("The vLLM server sent something other than a completion.")
            try:
                if (count := len(body["prompt"])) + 2 > server.max_tokens:
                    raise GenerationError(f"This takes {count:,} tokens in vLLM. Raise its --max-model-len.")
                with suppress(ValueError, KeyError, AttributeError):
                    self._engine.client.stream(reading, body, draft)
                    outcome = None
            except KvpackError as error:
                outcome = error
            finally:
                draft.add(outcome)

        threading.Thread(target=receive, name="kvpack-vllm", daemon=True).start()


class VllmRunner:
    """Turns do not wait for each other: a step gives a token to those for which one has come."""

    overflow_message = "The model overflowed in vLLM. Serve it in bfloat16 or float32."

    def __init__(self, engine: VllmEngine) -> None:
        self._engine, self._changed, self._asked = engine, threading.Condition(), dict[Turn, _Asked]()

    def forward(self, chunks: Sequence[Chunk]) -> list[tuple[list[Turn], Floats]]:
        for turn, _, _ in chunks:
            if turn not in self._asked:
                turn.read = self._asked[turn] = _Asked(turn, self._engine, self._changed)
        if not (logits := self._arrived()) and chunks:
            with self._changed:
                self._changed.wait_for(lambda: any(each.draft.tokens for each in self._asked.values()), _WAIT_SECONDS)
            logits = self._arrived()
        return [(list(logits), np.stack(list(logits.values())))] if logits else []

    def _arrived(self) -> dict[Turn, Floats]:
        logits = {}
        for turn, asked in self._asked.items():
            try:
                if not turn.is_done and (own := asked.next_logits()) is not None:
                    logits[turn] = own
            except KvpackError as error:  # Logits that are not finite end the turn, and no other.
                turn.failure, logits[turn] = error, np.full(self._engine.server.vocabulary_size, np.nan, np.float32)
        return logits

    def cache_of(self, turn: Turn) -> NoReturn:
        _not_here()

    def drop(self, turns: Collection[Turn]) -> None:
        for turn in self._asked.keys() & turns:
            self._asked.pop(turn).draft.is_dropped = True
