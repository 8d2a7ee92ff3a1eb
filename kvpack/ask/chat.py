"""A conversation over packs, which compacts itself as it grows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import msgspec

from kvpack.ask.answering import AnswerStream, AnswerWriter
from kvpack.ask.answers import Answer
from kvpack.ask.hits import Route
from kvpack.ask.options import DEFAULT_MAX_LIVE_TOKENS, Answering, Options, checked
from kvpack.ask.pack import Composition, Pack
from kvpack.ask.parts import Part, check_joinable
from kvpack.ask.planning import AnswerPlan, Planner
from kvpack.ask.routing import Documents
from kvpack.checks import check_count
from kvpack.compact.conversation import ArrayHistory, Exchanges, conversation_pack
from kvpack.compact.settings import make_settings
from kvpack.engines.array_engine import Decoder
from kvpack.engines.engine import Engine
from kvpack.engines.prompt import Prompt
from kvpack.errors import GenerationError, ModelError, NoMatchError, OptionError
from kvpack.format.contents import write_contents
from kvpack.format.files import StrPath, read_header
from kvpack.format.guard import OWNER, ConflictError, Guard, check_destination
from kvpack.format.header import ConversationInfo, check_identity
from kvpack.format.tensors import PartTensors
from kvpack.progress import Progress

KEPT_EXACT = "All turns stay exact, since compacting them needs the model in transformers."


class Chat:
    """Get one from Session.chat. It is for one thread at a time."""

    def __init__(
        self,
        documents: Documents,
        engine: Engine,
        max_live_tokens: int | None,
        ratio: float | None,
        effort: str | None,
        resume: Documents | None,
        progress: Progress,
        options: dict[str, Any],
    ) -> None:
        if not engine.holds_caches:
            raise OptionError(f"The {engine.name} engine holds no chat. Send the earlier turns as messages, or serve.")
        own = _saved_conversation(documents)
        saved = own if resume is None else _saved_conversation(resume)
        if resume is not None and saved is None:
            raise OptionError("resume takes a conversation that was saved, as kvpack.load gives it.")
        if saved is not None:
            max_live_tokens = _info(saved).max_live_tokens if max_live_tokens is None else max_live_tokens
            ratio = saved._header.settings.ratio if ratio is None else ratio
            effort = effort or saved._header.settings.effort
        self._max_live_tokens = DEFAULT_MAX_LIVE_TOKENS if max_live_tokens is None else max_live_tokens
        check_count(self._max_live_tokens, "max_live_tokens", "tokens", 0)
        Options(**options)  # A mistake in the options is reported now, and not with the first question.
        self._documents = documents = documents if own is None else _documents_in(own)
        self._settings, self._options = make_settings(ratio=ratio, effort=effort), options
        self._engine, self._progress, self._can_compact = engine, progress, True

        self._messages: list[dict[str, str]] = []
        self._history = _history_in(engine)
        self._first: Part | None = None  # The first part that was read. Later ones must be joinable with it.
        self._start: Any = None  # A context without slots, which has the position at which the conversation starts.
        self._room: int | None = None  # The positions behind the documents.
        self._recurrent_state: Any = None  # The documents' state from which the history was read.
        # The packs that are saved with the conversation. Those of a library are added as they are read.
        self._packs = _by_pack(documents.parts if isinstance(documents, Composition) else ())
        if saved is not None:
            self._resume(saved)

    def _resume(self, saved: Part) -> None:
        check_identity(saved._header.model, self._engine.identity)
        info, tensors = _info(saved), saved._read()
        assert tensors.token_ids is not None
        self._messages, self._first = list(info.messages), saved
        self._history = _history_in(
            self._engine,
            tensors,
            token_ids=tensors.token_ids.tolist(),
            ends=info.ends,
            num_compacted_exchanges=info.compacted,
            estimate=saved._header.parts[0].estimate,
        )
        self._start = self._engine.place_at(info.start, saved._header.model.frequencies)
        self._room = self._start.room
        self._packs = self._packs or _by_pack(_documents_in(saved).parts)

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
        """The positions that the model has left. Compacting frees none. None until the first question."""
        return None if self._room is None else max(0, self._room - self.num_tokens)

    def ask(self, question: str, **options: Unpack[Answering]) -> Answer:
        """The options are those of Session.ask, except messages."""
        stream = self.stream(question, **options)
        for _ in stream:
            pass
        assert stream.answer is not None
        return stream.answer

    def stream(self, question: str, **options: Unpack[Answering]) -> AnswerStream:
        """The exchange becomes part of the conversation when the stream has been read to its end."""
        planner, route = self._route(question, options)
        if not route.hits:
            return AnswerStream(self._engine, route.declined)
        plan, context = self._load(planner, route)
        with self._engine.lock:
            writer = AnswerWriter(self._engine, plan, self._history.behind(context))
        return AnswerStream(self._engine, writer, lambda answer: self._remember(planner, plan, context, answer.text))

    def add(self, question: str, answer: str) -> None:
        """Add an exchange whose answer is given, such as one from an earlier transcript."""
        checked([{"role": "assistant", "content": answer}], question)
        planner, route = self._route(question, {})
        if not route.hits:
            raise NoMatchError(f"No part matches {question[:60]!r}. Start with a question on the documents.")
        self._remember(planner, *self._load(planner, route), answer)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Save the conversation as a pack, with the packs that it is about. Of a library, those that were read.

        Only its owner can read it. Without force, the file that it replaces must be an earlier state of this
        conversation, or one of the packs that are saved with it.
        """
        if self._first is None or self._start is None or not self.num_tokens:
            raise OptionError("There is no conversation to save yet. Ask a question first.")
        guard = Guard.begin(path)
        if check_destination(path, force=force) and not force and self._would_drop_text(guard.path):
            raise ConflictError(
                f"{path} holds turns or text that this chat lacks. Choose another name, or use --force."
            )
        first = self._first._contents
        prompt, named_packs = self._engine.prompt(first.header.settings), self._documents._named_packs
        # The format needs one document, even if the conversation was only small talk.
        documents = [part._with_tokens(prompt)._contents for part in self._packs.values()] or [first]
        info = ConversationInfo(
            messages=tuple(self._messages),
            start=self._start.num_tokens,
            ends=self._history.ends,
            compacted=self._history.num_compacted_exchanges,
            max_live_tokens=self._max_live_tokens,
            is_searched=named_packs is None or len(named_packs) == 1,
            documents=tuple(document.header for document in documents),
        )
        model = msgspec.structs.replace(first.header.model, frequencies=self._start.frequencies)
        contents = conversation_pack(
            self._history, info, documents, first, model, self._settings, self._engine.tokenizer
        )
        guard.write(partial(write_contents, contents), OWNER, lambda: self._continues(guard.path))

    def _would_drop_text(self, path: Path) -> bool:
        header = read_header(path)
        if header.conversation is not None:
            return not self._continues(path)
        return header.source.is_appended or all(part._header.source != header.source for part in self._packs.values())

    def _continues(self, path: Path) -> bool:
        """Whether this conversation starts with all the turns of the one that is saved at this path."""
        saved = read_header(path).conversation if path.exists() else None
        return saved is not None and list(saved.messages) == self._messages[: len(saved.messages)]

    def _route(self, question: str, options: Any) -> tuple[Planner, Route]:
        asking = Options(messages=self._messages, **self._options | options)
        return Planner(self._documents, self._engine, asking), self._documents._route(question, asking)

    def _load(self, planner: Planner, route: Route) -> tuple[AnswerPlan, Any]:
        """The route's plan, with only those tokens of its turn that the history lacks, and its documents' context."""
        if self._first is not None:
            check_joinable([self._first, *planner.open(route.hits[:1])])
        (plan,) = planner.plans([route], self._room)
        (context,) = self._engine.contexts([plan], like=self._start)
        if len(plan.turn) > context.room:
            raise GenerationError(
                f"This conversation has reached the model's last position: with this question it has "
                f"{len(plan.turn):,} tokens, and there is room for {context.room:,} behind the document. Compacting "
                "frees memory, not positions. Start a new conversation."
            )
        if context.state is not None and self._messages and not _is_same(context.state, self._recurrent_state):
            self._read_again(plan.prompt, context)
        return replace(plan, turn=tuple(self._history.unread(plan.turn))), context

    def _read_again(self, prompt: Prompt, context: Any) -> None:
        """A recurrent state runs from the document into the conversation, so other documents need a new history."""
        history, model = _history_in(self._engine), self._engine.model
        for end in range(2, len(self._messages) + 1, 2):
            with self._engine.lock:
                history = history.read(model, context, history.unread(prompt.settled(self._messages[:end])))
        self._history, self._recurrent_state = history, context.state

    def _remember(self, planner: Planner, plan: AnswerPlan, context: Any, answer: str) -> None:
        """Add the exchange to the history. It is read again, since a template may rewrite an earlier turn."""
        route, prompt, model = plan.route, plan.prompt, self._engine.model
        parts = planner.open(route.hits)
        messages = [*self._messages, dict(route.conversation[-1]), {"role": "assistant", "content": answer}]
        # An answer that ran into the last position leaves no room for its end, nor for any next question.
        unread = self._history.unread(prompt.settled(messages)[: context.room])
        with self._engine.lock:
            history = self._history.read(model, context, unread)
        self._messages, self._history, self._room = messages, history, context.room
        self._first, self._start = self._first or parts[0], self._start or context.without_slots()
        self._recurrent_state = context.state
        if route.sources:
            self._packs |= _by_pack(parts)
        if self._can_compact and history.is_over(self._max_live_tokens, context):
            self._history = self._compacted(history, plan, context)

    def _compacted(self, history: Any, plan: AnswerPlan, context: Any) -> Exchanges:
        """Only transformers can compact, so another engine's model is loaded there for the while."""
        try:
            stock = self._engine.stock()
        except ModelError as error:
            self._progress(f"{KEPT_EXACT} {error}", 0, 0)
            self._can_compact = False
            return history
        is_elsewhere = stock is not self._engine
        if is_elsewhere:
            (context,) = stock.contexts([plan], like=stock.place_at(context.num_tokens, context.frequencies))
            history = _moved(history, stock)
        with stock.lock:
            history = history.compacted(
                self._max_live_tokens, stock.model, context, plan.prompt, self._messages, self._settings, self._progress
            )
        return _moved(history, self._engine) if is_elsewhere else history


def _saved_conversation(documents: object) -> Part | None:
    """The one part of a saved conversation's pack. None for any other documents."""
    if isinstance(documents, Composition) and len(documents.parts) == 1 and documents.parts[0]._header.conversation:
        return documents.parts[0]
    return None


def _info(saved: Part) -> ConversationInfo:
    assert saved._header.conversation is not None
    return saved._header.conversation


def _documents_in(saved: Part) -> Composition:
    """The packs that a saved conversation was held over. Those of a library become one, in which the search chooses."""
    packs = [Pack(contents, saved._path).parts for contents in saved._contents.documents]
    return Composition([[part for pack in packs for part in pack]] if _info(saved).is_searched else packs)


def _by_pack(parts: Iterable[Part]) -> dict[object, Part]:
    """One part of each pack."""
    return {(part._header.source.name, part._header.source.sha256): part for part in parts}


def _moved(history: Exchanges, engine: Engine) -> Exchanges:
    return _history_in(engine, PartTensors.of(history.stored()[0], 32), **history.bookkeeping)


def _history_in(engine: Engine, part: PartTensors | None = None, **exchanges: Any) -> Exchanges:
    """The engine's kind of history, with this cache and these fields of Exchanges. Without them it is empty."""
    if isinstance(engine.model, Decoder):
        return ArrayHistory.of(engine.model, part, **exchanges)
    from kvpack.compact.appending import History

    with engine.lock:
        return History.of(engine.model, part, **exchanges)


def _is_same(state: Any, other: Any) -> bool:
    return other is not None and (state is other or state.equal(other))
