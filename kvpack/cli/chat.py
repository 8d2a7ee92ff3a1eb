"""kvpack chat"""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import kvpack
from kvpack.checks import check_count, given
from kvpack.cli.ask import ROUTING, Opening, StreamPrinter, open_documents, source_lines, tell_cuts, tell_evidence
from kvpack.cli.options import AskFlags, Effort, Engine, LoadFlags, Model, Output, parse_ratio
from kvpack.cli.summary import count_of, warn_if_low
from kvpack.cli.terminal import complain, progress_bars, tell, warn
from kvpack.compact.settings import make_settings
from kvpack.engines.models import ModelSpec
from kvpack.format.files import stamp_of
from kvpack.format.guard import ConflictError, check_destination
from kvpack.readers.reading import is_pack

_FEW_POSITIONS = 256


def chat(
    paths: Annotated[
        list[str],
        Argument(metavar="(PACK | DIR)...", help="Packs to join, folders to search, or a saved conversation."),
    ],
    *,
    save: Annotated[
        str | None, Option(metavar="FILE", help="Store the conversation as a pack, after each answer.")
    ] = None,
    max_live_tokens: Annotated[
        int | None, Option(metavar="N", help="Past this many exact tokens, compact the older turns. Default: 2,048.")
    ] = None,
    ratio: Annotated[
        float | None,
        Option(metavar="SHARE", parser=parse_ratio, help="The share of those turns to keep. Default: 0.2."),
    ] = None,
    effort: Effort = None,
    asking: AskFlags,
    force: Annotated[bool, Option("--force", help="Let --save overwrite another file.")] = False,
    output: Output = None,
    model: Model = None,
    engine: Engine = "auto",
    loading: LoadFlags,
) -> None:
    """Hold a conversation over packs or documents, a line at a time. Ctrl-D ends it.

    \b
    kvpack chat doc.txt.safetensors --save talk.safetensors
    kvpack chat talk.safetensors --save talk.safetensors
    """
    from kvpack.engines.starting import check_engine

    # Report every mistake in the options before the model is loaded.
    make_settings(ratio=ratio, effort=effort)
    check_count(max_live_tokens or 0, "max_live_tokens", "tokens", 0)
    compacting = given(max_live_tokens=max_live_tokens, ratio=ratio, effort=effort)
    check_engine(engine, ModelSpec(model, **loading.keywords))
    if force and save is None:
        raise kvpack.OptionError("--force is for the file of --save. Name one, or leave --force out.")
    resumed = [path for path in paths if is_pack(path) and _is_conversation(path)]
    if len(resumed) > 1:
        raise kvpack.OptionError("A chat goes on with one conversation. Name only one.")
    saver = None if save is None else _Saver(save, resumed, force=force)

    with progress_bars() as progress:
        resume, others = kvpack.load(resumed[0]) if resumed else None, [path for path in paths if path not in resumed]
        opening = Opening(output, model, loading, asking.retriever)
        documents = resume if resume and not others else open_documents(others, progress, opening)
        if others:  # A trial question builds the index and checks --where now, and not within the first answer.
            documents.declines("Is this searched?", progress=progress, **asking.only(*ROUTING))
        session = kvpack.Session(documents, model, engine=engine, progress=progress, **loading.keywords)
    screen = _Screen(asking, documents.num_parts)
    talk = session.chat(resume=resume, progress=screen.report_compacting, **compacting, **asking.keywords)
    if resume:
        tell(f"Going on after {count_of(len(talk.messages) // 2, 'exchange')}.", "dim")
    has_failed = False
    for question in _questions():
        try:
            screen.answer(talk, question)
            if saver is not None:
                saver.save(talk)
        except kvpack.KvpackError as error:
            if not sys.stdin.isatty():
                raise
            complain(error)  # A person can shorten the question, or make room on the disk, and go on.
            has_failed = True
    if saver is not None and talk.messages:
        saver.save(talk)
        tell(f"Saved the conversation in {saver.path}.", "dim")
        has_failed |= saver.path != save
    raise Exit(1 if has_failed else 0)


def _is_conversation(pack: str) -> bool:
    return kvpack.read_header(pack).conversation is not None


def _questions() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (It gives input its line editing.)
        tell("Ask away. Ctrl-C stops an answer, and Ctrl-D ends the chat.", "dim")
    while True:
        try:
            line = input("\n> " if is_typed else "")
        except (EOFError, KeyboardInterrupt):
            print(end=("\n" if is_typed else ""))
            return
        except UnicodeDecodeError as error:
            raise kvpack.OptionError("The question is not valid text. Give it as UTF-8.") from error
        if line := line.removeprefix("\ufeff").strip():
            yield line


class _Saver:
    """Saves the chat after each new answer. If something else writes to the file, the chat moves to a new name."""

    def __init__(self, path: str, resumed: list[str], *, force: bool) -> None:
        exists = check_destination(path, force=force)
        if exists and not force and not any(os.path.samefile(path, each) for each in resumed):  # noqa: PTH121
            advice = "To go on with it, name it before --save too. Or choose" if _is_conversation(path) else "Choose"
            raise kvpack.PackError(f"{path} exists. {advice} another name, or overwrite it with --force.")
        self.path, self._num_saved = path, 0
        self._overwritable = stamp_of(path) if force else None  # --force holds only for the file as it is now.

    def save(self, talk: "kvpack.Chat") -> None:
        if len(talk.messages) == self._num_saved:
            return
        force = self._overwritable is not None and self._overwritable == stamp_of(self.path)
        try:
            if not force and is_pack(self.path) and not _is_conversation(self.path):
                raise ConflictError(f"{self.path} has become a document's pack.")
            talk.save(self.path, force=force)
        except ConflictError:
            taken = Path(self.path)
            self.path = str(taken.with_name(f"{taken.stem}.{uuid.uuid4().hex[:6]}{taken.suffix}"))
            warn(f"something else has written to {taken}. This conversation goes to {self.path}.")
            talk.save(self.path)
        self._num_saved = len(talk.messages)


class _Screen:
    """Prints each answer of a chat. It repeats neither the last answer's sources nor a warning about a pack."""

    def __init__(self, asking: AskFlags, num_parts: int) -> None:
        self._asking, self._num_parts, self._printer = asking, num_parts, StreamPrinter()
        self._has_reported = False
        self._last_sources: list[str] = []
        self._seen_packs: set[Path] = set()

    def report_compacting(self, stage: str, done: int, total: int) -> None:
        from kvpack.ask.chat import KEPT_EXACT

        if not self._has_reported:
            self._has_reported = True
            self._printer.end_line()  # Compacting starts before the answer's stream has ended.
            tell("Compacting the older turns...", "dim")
        if stage.startswith(KEPT_EXACT):
            tell(stage, "yellow")

    def answer(self, talk: "kvpack.Chat", question: str) -> None:
        self._has_reported, num_messages = False, len(talk.messages)
        try:
            answer = self._printer.print(talk.stream(question))
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            is_kept = len(talk.messages) > num_messages
            tell("Stopped." if is_kept else "Stopped. That turn is not part of the conversation.", "dim")
            return
        if (lines := source_lines(answer, self._num_parts, self._asking.quote)) != self._last_sources:
            self._last_sources = lines
            for line in lines:
                tell(line, "dim")
        tell_evidence(answer)
        for path in {source.path for source in answer.sources if source.path} - self._seen_packs:
            self._seen_packs.add(path)
            warn_if_low(kvpack.read_header(path), path)
        if talk.positions_left == 0:
            tell("The conversation has reached the model's last position. Start a new one.", "yellow")
            return
        tell_cuts([answer], self._asking.max_new_tokens)
        if talk.positions_left and talk.positions_left < _FEW_POSITIONS:
            tell(f"The model has only {talk.positions_left} positions left for this conversation.", "yellow")
