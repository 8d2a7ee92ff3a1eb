"""The ways of asking that a pack, a composition of packs and a library have in common. It needs no torch until used."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

from kvpack.api.options import DEFAULT_MAX_NEW_TOKENS, check_not_moved, check_sampling, check_text, check_top_k
from kvpack.errors import ModelError, OptionError
from kvpack.format.header import ModelIdentity
from kvpack.library.passages import Source
from kvpack.progress import Progress, silent

if TYPE_CHECKING:
    from kvpack.api.answers import Answer
    from kvpack.api.chat import Chat
    from kvpack.api.drafts import AnswerStream
    from kvpack.api.pack import Pack
    from kvpack.api.part import Part

Messages = Sequence[Mapping[str, str]]

# Unless told how many, read up to this many parts, of those that score at least this share of the best.
USUAL_PARTS = 3
CLOSE_SCORE = 0.85


class Choice(NamedTuple):
    """A part to read for one question."""

    key: Hashable
    """What the reader knows the part by."""
    source: Source


class Reading(TypedDict, total=False):
    """The options that say what the model reads."""

    messages: Messages | None
    parts: Sequence[int] | None
    top_k: int | None
    quote: bool
    exact: bool


class Writing(TypedDict, total=False):
    """The options that say how the model writes."""

    max_new_tokens: int
    temperature: float
    top_p: float
    stop: str | Sequence[str]
    seed: int | None


class Answering(Reading, Writing, total=False):
    all_parts: bool
    progress: Progress


@dataclass(frozen=True)
class Options:
    messages: Messages | None = None
    parts: Sequence[int] | None = None
    top_k: int | None = None
    quote: bool = False
    exact: bool = False
    all_parts: bool = False
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    temperature: float = 0.0
    top_p: float = 1.0
    stop: str | Sequence[str] = ()
    seed: int | None = None
    progress: Progress = silent

    def __post_init__(self) -> None:
        check_sampling(self.max_new_tokens, self.temperature, self.top_p, self.seed)
        if not all(isinstance(text, str) and text for text in self.stop_texts):
            raise OptionError(f"stop is a text, or a list of texts, and none may be empty; got {self.stop!r}.")
        if self.top_k is not None:
            check_top_k(self.top_k)
        if self.top_k is not None and (self.all_parts or self.parts is not None):
            raise OptionError("top_k lets a search choose the parts. Leave it out to read all parts, or your own.")
        if self.all_parts and self.quote:
            raise OptionError(
                "Quotes come from a search, and reading all parts makes none. Leave out one or the other."
            )

    @property
    def stop_texts(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Reader(ABC):
    @property
    @abstractmethod
    def num_parts(self) -> int:
        """How many there are to choose from."""

    def load_model(
        self,
        name: str | None = None,
        *,
        revision: str | None = None,
        adapter: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        progress: Progress = silent,
    ) -> tuple[Any, Any]:
        """The first pack's own model and tokenizer, at its revision. Give name or adapter if they have moved."""
        from kvpack.api.models import load_model

        own = self._model()
        if not (name or own.name):
            raise ModelError("This pack's model was never saved under a name. Name its folder with -m, or pass it in.")
        if name is None:
            check_not_moved(own)
        if name in (None, own.name):
            name, revision = own.name, revision or own.revision
        return load_model(
            name, revision=revision, adapter=adapter or own.adapter, device=device, dtype=dtype, progress=progress
        )

    def search(self, query: str, *, top_k: int = 5) -> list[Source]:
        """The parts whose words match the query's best, the best first. Empty if none has any of them."""
        check_text(query, "The query")
        check_top_k(top_k)
        return [choice.source for choice in self._search(query, top_k)]

    def prepare(
        self, model: Any, tokenizer: Any, question: str | Sequence[str] | None = None, **options: Unpack[Reading]
    ) -> dict[str, Any]:
        """Keyword arguments for model.generate or model(...), with a fresh cache. A list of questions is a batch.

        messages are the earlier turns, which the question follows; without a question they must end with the user's.
        input_ids holds only what comes after the document.
        """
        from kvpack.api.answering import prepare

        if others := options.keys() - Reading.__annotations__.keys():
            raise TypeError(f"prepare() got an unexpected keyword argument {min(others)!r}")
        questions = [question] if question is None or isinstance(question, str) else question
        return prepare(self, model, tokenizer, questions, Options(**options))

    def ask(self, model: Any, tokenizer: Any, question: str | None = None, **options: Unpack[Answering]) -> "Answer":
        """Answer one question."""
        return self.ask_many(model, tokenizer, [question], **options)[0]

    def ask_many(
        self, model: Any, tokenizer: Any, questions: Sequence[str | None], **options: Unpack[Answering]
    ) -> "list[Answer]":
        """Answer many. Those that read the same parts run side by side, up to 64 at a time."""
        from kvpack.api.answering import answer_many

        return answer_many(self, model, tokenizer, questions, Options(**options))

    def stream(
        self, model: Any, tokenizer: Any, question: str | None = None, **options: Unpack[Answering]
    ) -> "AnswerStream":
        """Answer one question, yielding the text as it is written."""
        from kvpack.api.answering import stream

        return stream(self, model, tokenizer, question, Options(**options))

    def chat(
        self,
        model: Any,
        tokenizer: Any,
        *,
        max_live_tokens: int | None = None,
        ratio: float | None = None,
        effort: str | None = None,
        top_k: int | None = None,
        resume: "Pack | None" = None,
        progress: Progress = silent,
    ) -> "Chat":
        """Hold a conversation. Past max_live_tokens, its older exchanges are compacted at this ratio and effort.

        The pack of a saved conversation goes on with it. Pass that as resume to go on over these documents instead.
        """
        from kvpack.api.chat import Chat

        return Chat(self, model, tokenizer, max_live_tokens, ratio, effort, top_k, resume, progress)

    def _choose(self, query: str, options: Options) -> list[Choice]:
        """The parts to read, the best first."""
        if options.parts is not None:
            raise OptionError("A library has no numbered parts. Load the packs, and join them with kvpack.compose.")
        return (
            self._everything()
            if options.all_parts
            else closest(self._search(query, options.top_k or USUAL_PARTS), options)
        )

    @abstractmethod
    def _model(self) -> ModelIdentity: ...

    @abstractmethod
    def _search(self, query: str, count: int) -> list[Choice]: ...

    @abstractmethod
    def _everything(self) -> list[Choice]: ...

    @abstractmethod
    def _open(self, choice: Choice) -> "Part": ...


def closest(found: list[Choice], options: Options) -> list[Choice]:
    if options.top_k is not None:
        return found[: options.top_k]
    return [
        each for each in found[:USUAL_PARTS] if (each.source.score or 0) >= CLOSE_SCORE * (found[0].source.score or 0)
    ]
