"""Ask an exported pack through llama-server. This needs neither torch nor the model."""

from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import msgspec

from kvpack.ask.answers import Answer
from kvpack.ask.options import Answering, Options
from kvpack.checks import check_question
from kvpack.documents.passages import Source
from kvpack.engines.engine import Plan, Segment
from kvpack.engines.llama_server import LlamaServer, default_server
from kvpack.errors import ExportError, GenerationError, ModelMismatchError, OptionError
from kvpack.extras import require_extra
from kvpack.format.files import StrPath

# Whenever a request starts, the server may clear its idle slots, such as one that has just been restored.
_TRIES = 4
_ANCHOR = "0"  # A tokenizer may add a space at the start of a text. Behind a digit it adds none.


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """All that a client needs to ask an exported state. It is stored beside the state, as JSON."""

    kvpack_export: int = 1
    source: str | None
    part: int
    num_parts: int
    model: str
    gguf: str | None
    """The name of the file that was checked."""
    width: int
    stand_ins: list[int]
    """Made-up tokens, one for each cell, by which the server recognises the state as a cached prompt."""
    before: str
    after: str
    """The plain text on either side of a question."""
    closing: list[int]
    """The template's tokens between the text after a question and the answer."""
    room: int
    """The positions left for a question and its answer."""


def manifest_path(state: Path) -> Path:
    return state.with_name(f"{state.name}.json")


class LlamaState:
    """An exported pack in a llama-server's folder of slots. Each question restores it into the slot given."""

    def __init__(self, path: StrPath, server: str | None = None, *, slot: int = 0) -> None:
        require_extra("export", "Asking through llama-server")
        self._path, self._named, self._slot = Path(path), None if server is None else LlamaServer(server), int(slot)
        try:
            self._manifest = msgspec.json.decode(manifest_path(self._path).read_bytes(), type=Manifest)
        except (OSError, ValueError) as error:
            raise ExportError(f"{manifest_path(self._path)} is missing or damaged. Export the pack again.") from error
        if self._manifest.kvpack_export > 1:
            raise ExportError(f"{path} comes from a newer kvpack. Upgrade kvpack.")

    @cached_property
    def _server(self) -> LlamaServer:
        return self._named or default_server()

    def ask(self, question: str, **options: Unpack[Answering]) -> Answer:
        """The options are max_new_tokens, temperature, top_p, stop and seed."""
        writing, own = Options(**options), self._manifest
        if others := options.keys() - {"max_new_tokens", "temperature", "top_p", "stop", "seed"}:
            raise OptionError(f"llama-server is asked without {min(others)}. Leave it out, or ask the pack itself.")
        check_question(question)
        self._check_model()
        plan = self._plan(question)
        if len(plan.turn) > own.room:
            raise GenerationError(
                f"The question has {len(plan.turn):,} tokens, and the model has room for {own.room:,}. Shorten it."
            )
        reply = self._complete(
            plan,
            n_predict=min(writing.max_new_tokens, own.room - len(plan.turn) + 1),
            temperature=writing.temperature,
            top_p=writing.top_p,
            stop=list(writing.stop_texts),
            seed=-1 if writing.seed is None else writing.seed % (2**32 - 1),
        )
        source = Source(own.source, own.part, own.num_parts, path=self._path)
        return Answer(
            reply["content"], (source,), "length" if reply["stop_type"] == "limit" else "stop", tuple(reply["tokens"])
        )

    def _check_model(self) -> None:
        own, name = self._manifest, Path(self._server.model_path()).name
        width = self._server.get("/v1/models")["data"][0]["meta"]["n_embd"]
        if (name, width) != (own.gguf or name, own.width):
            raise ModelMismatchError(
                f"{self._path} was exported for {own.gguf or own.model}, and the server runs {name}. Export it again "
                "with --server, which checks that one."
            )

    def _plan(self, question: str) -> Plan:
        """The plan of focus=False. The stand-ins take the place of both the prefix and the slots."""
        own = self._manifest
        anchor, tokens = (
            self._server.post("/tokenize", content=_ANCHOR + text, parse_special=False)["tokens"]
            for text in ("", own.before + question.strip() + own.after)
        )
        return Plan((), (Segment(tuple(own.stand_ins)),), (*tokens[len(anchor) :], *own.closing))

    def _complete(self, plan: Plan, **sampling: Any) -> Any:
        """Run the plan on the server, and return its reply."""
        (stand_ins,) = plan.segments
        assert isinstance(stand_ins.content, tuple)
        for _ in range(_TRIES):
            self._server.post(f"/slots/{self._slot}?action=restore", filename=self._path.name)
            reply = self._server.post(
                "/completion",
                prompt=[*stand_ins.content, *plan.turn],
                id_slot=self._slot,
                cache_prompt=True,
                return_tokens=True,
                samplers=["temperature", "top_p"],  # A penalty would count the stand-ins as text.
                **sampling,
            )
            # With fewer cached tokens, stand-ins were read as text. With more, the slot holds another request's work.
            if reply["timings"]["cache_n"] == stand_ins.num_tokens:
                return reply
        raise ExportError(
            "The server did not answer from the pack: other clients took or cleared the slot, or the file is not the "
            "one that was exported. Start it with --no-cache-idle-slots and ask on a slot of your own, or export again."
        )
