"""A pack: load it, save it, and ask it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kvpack.api.answers import Answer, AnswerStream, Source, make_answer
from kvpack.api.models import load_model
from kvpack.api.options import DEFAULT_MAX_NEW_TOKENS, check_sampling, check_text
from kvpack.errors import ModelError, OptionError, PackError
from kvpack.format.container import StrPath
from kvpack.format.destination import write_whole
from kvpack.format.file import Contents, open_contents, serialise
from kvpack.format.header import Header
from kvpack.format.tensors import PartTensors
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import architecture_of, unwrap
from kvpack.runtime.context import Context
from kvpack.runtime.decoding import decode, inputs_for, stop_ids
from kvpack.runtime.identity import check_identity
from kvpack.runtime.placement import place
from kvpack.runtime.prompt import Prompt

Messages = Sequence[Mapping[str, str]]

MAX_BATCH = 64


class Part:
    """A stretch of the document that was prefilled and compacted on its own."""

    def __init__(self, contents: Contents, index: int) -> None:
        self._header = contents.header
        self._read = contents.parts[index]
        self.num_tokens = contents.header.parts[index].tokens
        self.num_slots = contents.header.parts[index].slots

    @property
    def text(self) -> str:
        return self._source[0]

    @property
    def token_ids(self) -> list[int]:
        return list(self._source[1])

    def slots_per_head(self) -> list[list[int]]:
        """By layer, then by KV head."""
        return torch.tensor(self._read().slots_per_head()).view(-1, self._header.model.heads).tolist()

    def kept_by_token(self) -> list[tuple[str, float]]:
        """Each token's text, and the share of heads that keep a slot for it in the layers that can shrink."""
        text, _, lengths = self._source
        tensors, model = self._read(), self._header.model
        can_shrink = torch.tensor([window is None for window in model.windows]).repeat_interleave(model.heads)
        origins = tensors.origins.long()[can_shrink.repeat_interleave(torch.tensor(tensors.slots_per_head()))]
        shares = (origins.bincount(minlength=self.num_tokens) / can_shrink.sum()).tolist()
        ends = torch.tensor(lengths).cumsum(0).tolist()
        return [(text[end - length : end], share) for end, length, share in zip(ends, lengths, shares, strict=True)]

    @cached_property
    def _source(self) -> tuple[str, list[int], list[int]]:
        tensors = self._read()
        if tensors.text is None or tensors.token_ids is None or tensors.token_lengths is None:
            raise PackError("This pack holds no text or token ids. To have them, rebuild it without --no-text.")
        return tensors.text.numpy().tobytes().decode(), tensors.token_ids.tolist(), tensors.token_lengths.tolist()


class Pack:
    """The compacted cache of one document for one model. It never changes, and threads may share it.

    Get one from kvpack.build or kvpack.load.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._just_read: PartTensors | None = None  # Spares the first question a second reading of the file.
        self._context: tuple[object, Context] | None = None
        self._lock = threading.Lock()
        self.parts = tuple(Part(contents, index) for index in range(len(contents.parts)))

    def __repr__(self) -> str:
        header = self.header
        return f"<Pack of {header.num_tokens:,} tokens at ratio {header.settings.ratio:g} for {header.model.label}>"

    @property
    def header(self) -> Header:
        return self._contents.header

    @property
    def fidelity(self) -> float | None:
        """1 is the full cache and 0 is no document. None where the document makes almost no difference."""
        return self.header.fidelity

    @property
    def prefix_ids(self) -> list[int]:
        return self._contents.prefix.token_ids.tolist()

    @property
    def file_bytes(self) -> int:
        """The size of the file that save writes."""
        return len(serialise(self._contents))

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write the pack whole or not at all. It replaces another pack, but any other file only with force."""
        write_whole(path, serialise(self._contents), force=force)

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
        """The pack's own model and tokenizer, at its revision. Give name or adapter if they have moved."""
        own = self.header.model
        if not (name or own.name):
            raise ModelError("This pack's model was never saved under a name. Name its folder with -m, or pass it in.")
        if name in (None, own.name):
            name, revision = own.name, revision or own.revision
        return load_model(
            name, revision=revision, adapter=adapter or own.adapter, device=device, dtype=dtype, progress=progress
        )

    def prepare(
        self,
        model: Any,
        tokenizer: Any,
        question: str | Sequence[str] | None = None,
        *,
        messages: Messages | None = None,
        parts: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        """Keyword arguments for model.generate or model(...), with a fresh cache. A list of questions is a batch.

        messages are the earlier turns, which the question follows; without a question they must end with the user's.
        input_ids holds only what comes after the document.
        """
        questions = [question] if question is None or isinstance(question, str) else question
        return inputs_for(*self._turns(model, tokenizer, questions, messages, parts))

    def ask(self, model: Any, tokenizer: Any, question: str | None = None, **options: Any) -> Answer:
        """Answer one question. The options are those of ask_many."""
        return self.ask_many(model, tokenizer, [question], **options)[0]

    def ask_many(
        self,
        model: Any,
        tokenizer: Any,
        questions: Sequence[str | None],
        *,
        messages: Messages | None = None,
        parts: Sequence[int] | None = None,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> list[Answer]:
        """Answer questions side by side, up to 64 at a time, from one copy of the slots."""
        steps, stop = self._decode(model, tokenizer, questions, messages, parts, max_new_tokens, temperature, seed)
        answers: list[list[int]] = [[] for _ in questions]
        for row, token in steps:
            answers[row].append(token)
        return [make_answer(tokenizer, token_ids, stop, self._sources) for token_ids in answers]

    def stream(
        self,
        model: Any,
        tokenizer: Any,
        question: str | None = None,
        *,
        messages: Messages | None = None,
        parts: Sequence[int] | None = None,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> AnswerStream:
        """Answer one question, yielding the text as it is written."""
        steps, stop = self._decode(model, tokenizer, [question], messages, parts, max_new_tokens, temperature, seed)
        return AnswerStream(tokenizer, (token for _, token in steps), stop, self._sources)

    @property
    def _sources(self) -> tuple[Source, ...]:
        return (Source(self.header.source.name, 0),)

    def _decode(
        self,
        model: Any,
        tokenizer: Any,
        questions: Sequence[str | None],
        messages: Messages | None,
        parts: Sequence[int] | None,
        max_new_tokens: int,
        temperature: float,
        seed: int | None,
    ) -> tuple[Iterator[tuple[int, int]], set[int]]:
        """Each new token with its question's index, and the tokens that end an answer."""
        check_sampling(max_new_tokens, temperature, seed)
        model, context, turns = self._turns(model, tokenizer, questions, messages, parts)
        stop = stop_ids(model, tokenizer)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        steps = (
            (start + row, token)
            for start in range(0, len(turns), MAX_BATCH)
            for step in decode(
                model,
                context,
                turns[start : start + MAX_BATCH],
                stop=stop,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                generator=generator,
            )
            for row, (token, _) in step.items()
        )
        return steps, stop

    def _turns(
        self,
        model: Any,
        tokenizer: Any,
        questions: Sequence[str | None],
        messages: Messages | None,
        parts: Sequence[int] | None,
    ) -> tuple[Any, Context, list[list[int]]]:
        if len(self.parts) > 1:
            raise PackError(f"This pack has {len(self.parts)} parts, and this kvpack reads one. Upgrade kvpack.")
        if parts is not None and list(parts) != [0]:
            raise OptionError(f"This pack has one part, so parts must be [0]; got {parts!r}.")
        if isinstance(questions, str) or not isinstance(questions, Sequence) or not questions:
            raise OptionError(f"Expected a list of one or more questions; got {questions!r}.")
        conversations = [_conversation(messages, question) for question in questions]
        model = unwrap(model)
        check_identity(self.header.model, model, tokenizer)
        prompt = Prompt(tokenizer, self.header.settings.system, self.header.settings.template_args)
        return model, self._context_for(model), [prompt.turn(conversation) for conversation in conversations]

    def _context_for(self, model: Any) -> Context:
        """The slots in the model's dtype, made once and kept until a model with another dtype or device asks."""
        architecture = architecture_of(model.config)
        key = (architecture, model.dtype, model.device)
        with self._lock:
            if self._context is None or self._context[0] != key:
                context = place(
                    self._contents.prefix,
                    self._just_read or self._contents.parts[0](),
                    architecture=architecture,
                    num_document_tokens=self.parts[0].num_tokens,
                    frequencies=self.header.model.frequencies,
                    dtype=model.dtype,
                )
                self._context, self._just_read = (key, context), None
            return self._context[1]


def load(path: StrPath) -> Pack:
    """Open a pack, and check all of it against its checksums."""
    contents = open_contents(Path(path))
    pack = Pack(contents)
    for read in reversed(contents.parts):
        pack._just_read = read()
    return pack


def _conversation(messages: Messages | None, question: str | None) -> Messages:
    turns = [*(messages or ()), *([] if question is None else [{"role": "user", "content": question}])]
    for turn in turns:
        if not isinstance(turn, Mapping) or not isinstance(turn.get("content"), str):
            raise OptionError("A question is a string, and a message has a role and a string as its content.")
        if turn.get("role") not in ("user", "assistant"):
            raise OptionError(
                f"A message's role must be user or assistant; got {turn.get('role')!r}. "
                "A system prompt stands before the document, so give it when you build the pack."
            )
        if turn["content"] or turn["role"] == "user":
            check_text(turn["content"], "The question" if turn["role"] == "user" else "An earlier answer")
    if not turns or turns[0]["role"] != "user" or turns[-1]["role"] != "user":
        raise OptionError("Give a question, or messages that start and end with the user's turn.")
    return turns
