"""A conversation over packs, which compacts itself as it grows."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import msgspec

from kvpack.ask.answers import Answer
from kvpack.ask.choosing import Documents, PartSource
from kvpack.ask.given_parts import GivenParts, check_joinable
from kvpack.ask.messages import checked
from kvpack.ask.options import DEFAULT_MAX_LIVE_TOKENS, Answering, Options
from kvpack.ask.parts import OpenPack, Part
from kvpack.ask.planning import Planner, Request
from kvpack.ask.streams import AnswerStream
from kvpack.checks import check_count
from kvpack.compact.exchanges import Exchanges, GuestHistory
from kvpack.compact.settings import make_settings
from kvpack.engines.engine import Engine
from kvpack.engines.guests.decoding import Decoder
from kvpack.engines.prompt import Prompt
from kvpack.errors import GenerationError, NoMatchError, OptionError
from kvpack.format.container import StrPath, read_header
from kvpack.format.destination import check_destination
from kvpack.format.file import Contents
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.header import ConversationInfo
from kvpack.format.identity import check_identity
from kvpack.format.readers import OWNER
from kvpack.format.writing import write_contents
from kvpack.progress import Progress


class Chat:
    """Get one from Session.chat. It is for one thread at a time."""

    def __init__(
        self,
        source: PartSource,
        engine: Engine,
        max_live_tokens: int | None,
        ratio: float | None,
        effort: str | None,
        resume: Documents | None,
        progress: Progress,
        options: dict[str, Any],
    ) -> None:
        own = _saved_in(source)
        saved = own if resume is None else _saved_in(getattr(resume, "part_source", None))
        if resume is not None and saved is None:
            raise OptionError("resume takes a conversation that was saved, as kvpack.load gives it.")
        if saved is not None:
            max_live_tokens = saved.info.max_live_tokens if max_live_tokens is None else max_live_tokens
            ratio = saved.part.pack.header.settings.ratio if ratio is None else ratio
            effort = effort or saved.part.pack.header.settings.effort
        self._max_live_tokens = DEFAULT_MAX_LIVE_TOKENS if max_live_tokens is None else max_live_tokens
        check_count(self._max_live_tokens, "max_live_tokens", "tokens", 0)
        Options(**options)  # A mistake in them is reported now, and not with the first question.
        self._source = source = source if own is None else own.documents()
        self._settings, self._options = make_settings(ratio=ratio, effort=effort), options
        self._engine, self._progress = engine, progress

        self._messages: list[dict[str, str]] = []
        self._history = _history_of(engine)
        self._first: Part | None = None  # The first part that was read. Later ones must be joinable with it.
        self._start: Any = None  # Where the conversation stands, without slots.
        self._room: int | None = None
        self._read_behind: Any = None  # The recurrent state of the documents that the history follows.
        # The packs that a saved conversation takes along.
        self._packs = _packs_of(source.parts) if isinstance(source, GivenParts) else {}
        self._is_searched = not isinstance(source, GivenParts) or len(source.groups) == 1
        if saved is not None:
            self._resume(saved)

    def _resume(self, saved: "_Saved") -> None:
        pack = saved.part.pack
        check_identity(pack.header.model, self._engine.identity)
        self._messages, self._first = list(saved.info.messages), saved.part
        self._history = _history_of(self._engine, pack.contents)
        self._start = self._engine.place_at(saved.info.start, pack.header.model.frequencies)
        self._room = self._start.room
        self._packs = self._packs or _packs_of(saved.documents().parts)

    @property
    def messages(self) -> list[dict[str, str]]:
        return [dict(message) for message in self._messages]

    @property
    def num_tokens(self) -> int:
        """The tokens of the exchanges so far, without the documents."""
        return len(self._history.token_ids)

    @property
    def num_live_tokens(self) -> int:
        """The tokens that are held exact."""
        return self._history.num_live

    @property
    def num_slots(self) -> int:
        """The slots that the exchanges take, over all layers and heads."""
        return self._history.num_slots

    @property
    def positions_left(self) -> int | None:
        """Compacting frees none. None until the first question has chosen its parts."""
        return None if self._room is None else max(0, self._room - self.num_tokens)

    def ask(self, question: str, **options: Unpack[Answering]) -> Answer:
        """The options are those of Session.ask, but for messages."""
        stream = self.stream(question, **options)
        for _ in stream:
            pass
        assert stream.answer is not None
        return stream.answer

    def stream(self, question: str, **options: Unpack[Answering]) -> AnswerStream:
        """The exchange becomes part of the conversation when the stream has been read to its end."""
        planner, request = self._request(question, options)
        if not request.choices:
            return AnswerStream(self._engine, request.route.declined)
        documents, turn = self._open(planner, request)
        with self._engine.lock:
            writer = planner.writer(request, self._history.behind(documents), turn)
        return AnswerStream(
            self._engine, writer, lambda answer: self._remember(planner, request, documents, answer.text)
        )

    def add(self, question: str, answer: str) -> None:
        """Take in an exchange whose answer is given, such as one from an earlier transcript."""
        checked([{"role": "assistant", "content": answer}], question)
        planner, request = self._request(question, {})
        if not request.choices:
            raise NoMatchError(f"No part matches {question[:60]!r}. Start with a question on the documents.")
        self._remember(planner, request, self._open(planner, request)[0], answer)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Save the conversation as a pack, with the packs that it was held over: of a library, those that were read.

        Only its owner can read it. Without force it replaces no conversation but an earlier state of this one, and no
        document's pack that it does not take along.
        """
        if self._first is None or self._start is None or not self.num_tokens:
            raise OptionError("There is no conversation to save yet. Ask a question first.")
        guard = Guard.begin(path)
        if check_destination(path, force=force) and not force and self._would_drop_text(guard.path):
            raise ConflictError(
                f"{path} holds turns or text that this chat lacks. Choose another name, or use --force."
            )
        # The format needs one document, also after nothing but small talk.
        prompt = self._engine.prompt(self._first.pack.header.settings)
        documents = [pack.for_prompt(prompt).contents for pack in self._packs.values()] or [self._first.pack.contents]
        info = ConversationInfo(
            messages=tuple(self._messages),
            start=self._start.num_tokens,
            ends=self._history.ends,
            compacted=self._history.num_compacted_exchanges,
            max_live_tokens=self._max_live_tokens,
            is_searched=self._is_searched,
            documents=tuple(document.header for document in documents),
        )
        from kvpack.compact.conversation import stored

        first = self._first.pack.contents
        model = msgspec.structs.replace(first.header.model, frequencies=self._start.frequencies)
        contents = stored(self._history, info, documents, first, model, self._settings, self._engine.tokenizer)
        guard.write(partial(write_contents, contents), OWNER, lambda: self._continues(guard.path))

    def _would_drop_text(self, path: Path) -> bool:
        header = read_header(path)
        if header.conversation is not None:
            return not self._continues(path)
        return header.source.is_appended or all(pack.header.source != header.source for pack in self._packs.values())

    def _continues(self, path: Path) -> bool:
        """Whether this conversation starts with all the turns of the one that is saved there."""
        saved = read_header(path).conversation if path.exists() else None
        return saved is not None and list(saved.messages) == self._messages[: len(saved.messages)]

    def _request(self, question: str, options: Any) -> tuple[Planner, Request]:
        planner = Planner(self._source, self._engine, Options(messages=self._messages, **self._options | options))
        return planner, planner.request(question)

    def _open(self, planner: Planner, request: Request) -> tuple[Any, list[int]]:
        """The documents that this question reads, and its tokens that are not in the history."""
        if self._first is not None:
            check_joinable([self._first, *planner.open(request.choices[:1])])
        (plan,) = planner.plans([request]) if request.combines else [planner.plan(request, self._room)]
        (documents,), turn = self._engine.contexts([plan], like=self._start), plan.turn
        if len(turn) > documents.room:
            raise GenerationError(
                f"This conversation has reached the model's last position: with this question it has {len(turn):,} "
                f"tokens, and there is room for {documents.room:,} behind the document. Compacting frees memory, not "
                "positions. Start a new conversation."
            )
        if documents.state is not None and self._messages and not _is_same(documents.state, self._read_behind):
            self._read_again(planner.prompt(planner.open(request.choices[:1])[0]), documents)
        return documents, self._history.unread(turn)

    def _read_again(self, prompt: Prompt, documents: Any) -> None:
        """A recurrent state runs through the document into the conversation, so other documents need it anew."""
        history, model = _history_of(self._engine), self._engine.model
        for end in range(2, len(self._messages) + 1, 2):
            with self._engine.lock:
                history = history.read(model, documents, history.unread(prompt.settled(self._messages[:end])))
        self._history, self._read_behind = history, documents.state

    def _remember(self, planner: Planner, request: Request, documents: Any, answer: str) -> None:
        """The exchange is read again as the template writes it before a next turn, which can differ from the answer."""
        parts, model = planner.open(request.choices), self._engine.model
        prompt = planner.prompt(parts[0])
        messages = [*self._messages, dict(request.conversation[-1]), {"role": "assistant", "content": answer}]
        # An answer that ran into the last position leaves no room for its end, nor for any next question.
        unread = self._history.unread(prompt.settled(messages)[: documents.room])
        with self._engine.lock:
            history = self._history.read(model, documents, unread)
        self._messages, self._history, self._room = messages, history, documents.room
        self._first, self._start = self._first or parts[0], self._start or documents.without_slots()
        self._read_behind = documents.state
        if request.sources:
            self._packs |= _packs_of(parts)
        with self._engine.lock:
            self._history = history.held_to(
                self._max_live_tokens, model, documents, prompt, messages, self._settings, self._progress
            )


class _Saved(NamedTuple):
    """A conversation that was loaded from its pack."""

    part: Part
    info: ConversationInfo

    def documents(self) -> GivenParts:
        groups = [OpenPack(contents, self.part.pack.path).parts() for contents in self.part.pack.contents.documents]
        return GivenParts([[part for group in groups for part in group]] if self.info.is_searched else groups)


def _history_of(engine: Engine, saved: Contents | None = None) -> Exchanges:
    """That of a saved conversation, or an empty one."""
    part, exchanges = None, {}
    if saved is not None:
        part, info = saved.parts[0](), saved.header.conversation
        assert info is not None and part.token_ids is not None
        exchanges = {"token_ids": part.token_ids.tolist(), "ends": info.ends}
        exchanges |= {"num_compacted_exchanges": info.compacted, "estimate": saved.header.parts[0].estimate}
    if isinstance(engine.model, Decoder):
        return GuestHistory.of(engine.model, part, **exchanges)
    from kvpack.compact.history import History

    with engine.lock:
        return History.of(engine.model, part, **exchanges)


def _is_same(state: Any, other: Any) -> bool:
    return other is not None and (state is other or state.equal(other))


def _saved_in(source: PartSource | None) -> _Saved | None:
    if isinstance(source, GivenParts) and len(source.parts) == 1 and (info := source.parts[0].pack.header.conversation):
        return _Saved(source.parts[0], info)
    return None


def _packs_of(parts: Iterable[Part]) -> dict[object, OpenPack]:
    return {(part.pack.header.source.name, part.pack.header.source.sha256): part.pack for part in parts}
