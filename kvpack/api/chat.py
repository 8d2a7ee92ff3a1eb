"""A conversation over packs, which compacts itself as it grows."""

from functools import partial
from pathlib import Path
from typing import Any, Unpack

import msgspec

from kvpack.api.answering import drafts_for, stream_of
from kvpack.api.answers import Answer
from kvpack.api.composition import Composition, check_joinable
from kvpack.api.drafts import AnswerStream
from kvpack.api.messages import checked
from kvpack.api.options import DEFAULT_MAX_LIVE_TOKENS, check_count, make_settings
from kvpack.api.pack import Pack
from kvpack.api.part import Part, Store
from kvpack.api.planning import Planner, Request
from kvpack.api.reader import Options, Reader, Writing
from kvpack.building.conversation import restored, stored
from kvpack.building.history import History
from kvpack.errors import GenerationError, NoMatchError, OptionError
from kvpack.format.container import StrPath, read_header
from kvpack.format.destination import check_destination
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.header import ConversationInfo, Header
from kvpack.format.identity import check_identity
from kvpack.format.writing import write_contents
from kvpack.progress import Progress
from kvpack.runtime.architecture import architecture_of, unwrap
from kvpack.runtime.context import Context
from kvpack.runtime.identity import identify
from kvpack.runtime.prompt import Prompt


class Chat:
    """Get one from the chat method of a pack, a composition or a library. It is for one thread at a time."""

    def __init__(
        self,
        reader: Reader,
        model: Any,
        tokenizer: Any,
        max_live_tokens: int | None,
        ratio: float | None,
        effort: str | None,
        top_k: int | None,
        resume: Pack | None,
        progress: Progress,
    ) -> None:
        if isinstance(reader, Pack) and reader.header.conversation is not None:
            resume = resume or reader
            reader = _documents_of(reader)
        saved = resume and _conversation_of(resume)
        if resume and saved:
            max_live_tokens = saved.max_live_tokens if max_live_tokens is None else max_live_tokens
            ratio = resume.header.settings.ratio if ratio is None else ratio
            effort = effort or resume.header.settings.effort
        self._max_live_tokens = DEFAULT_MAX_LIVE_TOKENS if max_live_tokens is None else max_live_tokens
        check_count(self._max_live_tokens, "max_live_tokens", "tokens", 0)
        self._settings = make_settings(ratio=ratio, effort=effort or "standard")
        self._reader, self._model, self._tokenizer = reader, unwrap(model), tokenizer
        self._top_k, self._progress = Options(top_k=top_k).top_k, progress

        self._messages: list[dict[str, str]] = []
        self._history = History.empty(self._model)
        self._first: Part | None = None  # All later parts must suit this one.
        self._start: Context | None = None  # Where the conversation stands, without slots.
        self._room: int | None = None
        # The packs that a saved conversation takes along.
        self._stores = dict(map(_named, reader.parts)) if isinstance(reader, Composition) else {}
        self._is_searched = not isinstance(reader, Composition) or reader._num_groups == 1
        if resume and saved:
            self._resume(resume, saved)

    def _resume(self, pack: Pack, saved: ConversationInfo) -> None:
        check_identity(pack.header.model, identify(self._model, self._tokenizer))
        architecture, frequencies = architecture_of(self._model.config), pack.header.model.frequencies
        self._messages, self._first = list(saved.messages), pack.parts[0]
        self._history = restored(pack._contents, architecture, self._model.dtype)
        self._start = Context(architecture, [], saved.start, self._model.dtype, frequencies)
        self._room = self._start.room
        self._stores = self._stores or dict(map(_named, _documents_of(pack).parts))

    @property
    def messages(self) -> list[dict[str, str]]:
        return [dict(message) for message in self._messages]

    @property
    def num_tokens(self) -> int:
        """Of the exchanges so far, without the documents."""
        return len(self._history.token_ids)

    @property
    def num_live_tokens(self) -> int:
        """Those that are held exact."""
        return self._history.num_live

    @property
    def num_slots(self) -> int:
        """That the exchanges take, over all layers and heads."""
        return self._history.slots.num_slots

    @property
    def positions_left(self) -> int | None:
        """Compacting frees none. None until the first question has chosen its parts."""
        return None if self._room is None else max(0, self._room - self.num_tokens)

    def ask(self, question: str, **options: Unpack[Writing]) -> Answer:
        stream = self.stream(question, **options)
        for _ in stream:
            pass
        assert stream.answer is not None
        return stream.answer

    def stream(self, question: str, **options: Unpack[Writing]) -> AnswerStream:
        """The exchange becomes part of the conversation when the stream has been read to its end."""
        if others := options.keys() - Writing.__annotations__.keys():
            raise TypeError(f"A chat takes no {min(others)!r} with a question.")
        planner, request = self._plan(question, options)
        if not request.choices:
            return stream_of(planner, None)
        documents, turn = self._open(planner, request)
        (draft,) = drafts_for(planner, [request], self._history.slots.behind(documents), [turn])
        return stream_of(planner, draft, lambda answer: self._remember(planner, request, documents, answer.text))

    def add(self, question: str, answer: str) -> None:
        """Take in an exchange whose answer is given, such as one from an earlier transcript."""
        checked([{"role": "assistant", "content": answer}], question)
        planner, request = self._plan(question, {})
        if not request.choices:
            raise NoMatchError(f"No part has any word of {question[:60]!r}. Start with a question on the documents.")
        self._remember(planner, request, self._open(planner, request)[0], answer)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """As a pack, which also holds the packs that it was held over: of a library, those that were read.

        Without force it replaces no appended text, and no conversation but an earlier state of this one.
        """
        if self._first is None or self._start is None or not self.num_tokens:
            raise OptionError("There is no conversation to save yet. Ask a question first.")
        guard = Guard.begin(path)
        if check_destination(path, force=force) and not force and self._would_drop_text(guard.path):
            raise ConflictError(
                f"{path} holds turns or appended text that this conversation lacks. Choose another name, or use --force."
            )
        documents = [store.contents for store in self._stores.values()]
        info = ConversationInfo(
            messages=tuple(self._messages),
            start=self._start.num_tokens,
            ends=self._history.ends,
            compacted=self._history.num_compacted,
            max_live_tokens=self._max_live_tokens,
            is_searched=self._is_searched,
            documents=tuple(document.header for document in documents),
        )
        first = self._first._store.contents
        model = msgspec.structs.replace(first.header.model, frequencies=self._start.frequencies)
        contents = stored(self._history, info, documents, first, model, self._settings, self._tokenizer)
        guard.write(partial(write_contents, contents), lambda: self._continues(guard.path))

    def _would_drop_text(self, path: Path) -> bool:
        header = read_header(path)
        return header.source.is_appended or (header.conversation is not None and not self._continues(path))

    def _continues(self, path: Path) -> bool:
        """Whether this conversation starts with all the turns of the one that is saved there."""
        saved = read_header(path).conversation if path.exists() else None
        return saved is not None and list(saved.messages) == self._messages[: len(saved.messages)]

    def _plan(self, question: str, options: Writing) -> tuple[Planner, Request]:
        reading = Options(messages=self._messages, top_k=self._top_k, **options)
        planner = Planner(self._reader, self._model, self._tokenizer, reading)
        return planner, planner.requests([question])[0]

    def _open(self, planner: Planner, request: Request) -> tuple[Context, list[int]]:
        """The parts that this question reads, and its tokens that are not in the history."""
        parts = planner.open(request.choices)
        check_joinable([self._first or parts[0], *parts])
        documents, (turn,) = planner.plan([request], like=self._start)
        if len(turn) > documents.room:
            raise GenerationError(
                f"This conversation has reached the model's last position: with this question it has {len(turn):,} "
                f"tokens, and there is room for {documents.room:,} behind the document. Compacting frees memory, not "
                "positions. Start a new conversation."
            )
        return documents, self._history.unread(turn)

    def _remember(self, planner: Planner, request: Request, documents: Context, answer: str) -> None:
        """The exchange is read again as the template writes it before a next turn, which can differ from the answer."""
        parts = planner.open(request.choices)
        prompt = planner.prompt(parts[0])
        messages = [*self._messages, dict(request.conversation[-1]), {"role": "assistant", "content": answer}]
        history = self._read(prompt, messages, documents)
        self._messages, self._history, self._room = messages, history, documents.room
        self._first, self._start = self._first or parts[0], self._start or documents.without_slots()
        self._stores |= dict(map(_named, parts))
        self._history = history.held_to(
            self._max_live_tokens, self._model, documents, prompt, messages, self._settings, self._progress
        )

    def _read(self, prompt: Prompt, messages: list[dict[str, str]], documents: Context) -> History:
        # An answer that ran into the last position leaves no room for its end, nor for any next question.
        return self._history.read(
            self._model, documents, self._history.unread(prompt.settled(messages)[: documents.room])
        )


def _named(part: Part) -> tuple[object, Store]:
    header: Header = part._header
    return (header.source.name, header.source.sha256), part._store


def _conversation_of(pack: Pack) -> ConversationInfo:
    if not isinstance(pack, Pack) or pack.header.conversation is None:
        raise OptionError("resume takes a conversation that was saved, as kvpack.load gives it.")
    return pack.header.conversation


def _documents_of(pack: Pack) -> Composition:
    groups = [Pack(contents, pack._store.path).parts for contents in pack._contents.documents]
    return Composition([sum(groups, ())] if _conversation_of(pack).is_searched else groups)
