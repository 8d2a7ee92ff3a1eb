"""kvpack chat"""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.ask.options import DEFAULT_MAX_NEW_TOKENS, Options
from kvpack.checks import check_count, given
from kvpack.cli import options, sources, summary
from kvpack.cli.answers import source_lines, tell_grounds
from kvpack.cli.terminal import complain, printable, progress_bars, tell
from kvpack.compact.settings import make_settings
from kvpack.engines.models import ModelSpec
from kvpack.format.container import stamp_of
from kvpack.format.destination import check_destination
from kvpack.format.guard import ConflictError
from kvpack.readers.reading import is_pack

_FEW_POSITIONS = 256


def chat(
    paths: Annotated[
        list[str],
        Argument(metavar="(PACK | DIR)...", help="Packs to join, folders to search, or a saved conversation."),
    ],
    save: Annotated[
        str | None, Option(metavar="FILE", help="Store the conversation as a pack, after each answer.")
    ] = None,
    max_live_tokens: Annotated[
        int | None, Option(metavar="N", help="Past this many exact tokens, compact the older turns. Default: 2,048.")
    ] = None,
    ratio: Annotated[
        str | None, Option(metavar="SHARE", help="The share of those turns to keep. Default: 0.2.")
    ] = None,
    effort: options.Effort = None,
    top_k: options.TopK = None,
    all_parts: options.AllParts = False,
    quote: options.Quote = False,
    exact: options.Exact = False,
    focus: options.Focus = True,
    where: options.Where = None,
    retriever: options.Retriever = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: options.Temperature = 0.0,
    seed: options.SamplingSeed = None,
    stop_loops: options.StopLoops = True,
    split_reasoning: options.SplitReasoning = True,
    force: Annotated[bool, Option("--force", help="Let --save overwrite another file.")] = False,
    model: options.Model = None,
    engine: options.Engine = "auto",
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
) -> None:
    """Hold a conversation over packs, a line at a time. Ctrl-D ends it.

    \b
    kvpack chat doc.txt.safetensors --save talk.safetensors
    kvpack chat talk.safetensors --save talk.safetensors
    """
    from kvpack.engines.starting import check_compacting, chosen_engine

    fitting = given(ratio=None if ratio is None else options.parse_ratio(ratio), effort=effort)
    asking: dict[str, Any] = {"top_k": top_k, "all_parts": all_parts, "quote": quote, "exact": exact}
    asking |= {"focus": focus, "where": options.parse_where(where), "retriever": retriever}
    asking |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    asking |= {"stop_loops": stop_loops, "split_reasoning": split_reasoning}
    # A mistake in these is reported before the model is loaded.
    make_settings(**fitting)
    Options(**asking)
    check_count(max_live_tokens or 0, "max_live_tokens", "tokens", 0)
    chosen = chosen_engine(engine, ModelSpec(model, revision, adapter, device, dtype, quantize))
    check_compacting(chosen, max_live_tokens=max_live_tokens, **fitting)
    if force and save is None:
        raise kvpack.OptionError("--force is for the file of --save. Name one, or leave --force out.")
    saved = [path for path in paths if is_pack(path) and kvpack.read_header(path).conversation is not None]
    if len(saved) > 1:
        raise kvpack.OptionError("A chat goes on with one conversation. Name only one.")
    if save is not None:
        _check_save(save, saved, force)

    with progress_bars() as progress:
        resume, documents = kvpack.load(saved[0]) if saved else None, [path for path in paths if path not in saved]
        reader = resume if resume and not documents else sources.open_reader(documents, progress)
        if resume is None or documents:  # Index, and check --where, now and not within the first answer.
            reader.declines("Is this searched?", where=asking["where"], retriever=retriever, progress=progress)
        session = kvpack.Session(
            reader,
            model,
            engine=engine,
            revision=revision,
            adapter=adapter,
            device=device,
            dtype=dtype,
            quantize=quantize,
            progress=progress,
        )
    screen = _Screen()
    talk = session.chat(max_live_tokens=max_live_tokens, resume=resume, progress=screen.report, **fitting, **asking)
    if resume:
        tell(f"Going on after {summary.count_of(len(talk.messages) // 2, 'exchange')}.", "dim")
    has_failed, saver = False, None if save is None else _Saver(talk, save, force)
    for question in _questions():
        try:
            screen.answer(talk, question, reader.num_parts, quote)
            if saver is not None:
                saver.save()
        except kvpack.KvpackError as error:
            if not sys.stdin.isatty():
                raise
            complain(error)  # A person can shorten the question, or make room on the disk, and go on.
            has_failed = True
    if saver is not None and talk.messages:
        saver.save()
        tell(f"Saved the conversation in {saver.path}.", "dim")
        has_failed |= saver.path != save
    raise Exit(1 if has_failed else 0)


class _Saver:
    """Saves each new answer. If another chat takes the file, this one goes on under a name of its own."""

    def __init__(self, talk: "kvpack.Chat", path: str, force: bool) -> None:
        self.path, self._talk, self._num_saved = path, talk, 0
        self._overwritable = stamp_of(path) if force else None  # --force is for the file as it is now.

    def save(self) -> None:
        if len(self._talk.messages) == self._num_saved:
            return
        force = self._overwritable is not None and self._overwritable == stamp_of(self.path)
        try:
            if not force and is_pack(self.path) and kvpack.read_header(self.path).conversation is None:
                raise ConflictError(f"{self.path} has become a document's pack.")
            self._talk.save(self.path, force=force)
        except ConflictError:
            taken = Path(self.path)
            self.path = str(taken.with_name(f"{taken.stem}.{uuid.uuid4().hex[:6]}{taken.suffix}"))
            tell(f"Warning: something else has written to {taken}. This conversation goes to {self.path}.", "yellow")
            self._talk.save(self.path)
        self._num_saved = len(self._talk.messages)


def _check_save(path: str, resumed: list[str], force: bool) -> None:
    if check_destination(path, force=force) and not force and not any(os.path.samefile(path, each) for each in resumed):  # noqa: PTH121
        is_talk = kvpack.read_header(path).conversation is not None
        advice = "To go on with it, name it before --save too. Or choose" if is_talk else "Choose"
        raise kvpack.PackError(f"{path} exists. {advice} another name, or overwrite it with --force.")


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


class _Screen:
    """An answer, then its sources and notes. Compacting starts while its last line is still open."""

    def __init__(self) -> None:
        self._is_line_open = self._has_reported = False
        self._sources: list[str] = []
        self._paths: set[Path] = set()

    def report(self, stage: str, done: int, total: int) -> None:
        if not self._has_reported:
            self._end_line()
            self._has_reported = True
            tell("Compacting the older turns...", "dim")

    def answer(self, talk: "kvpack.Chat", question: str, num_parts: int, quote: bool) -> None:
        self._has_reported, num_messages = False, len(talk.messages)
        try:
            stream = talk.stream(question)
            for piece in stream:
                self._is_line_open = True
                print(printable(piece), end="", flush=True)
        except KeyboardInterrupt:
            self._end_line()
            if not sys.stdin.isatty():
                raise
            tell(
                "Stopped."
                + (" That turn is not part of the conversation." if len(talk.messages) == num_messages else ""),
                "dim",
            )
            return
        finally:
            self._end_line()
        assert stream.answer is not None
        if (lines := source_lines(stream.answer, num_parts, quote)) != self._sources:
            self._sources = lines
            for line in lines:
                tell(line, "dim")
        tell_grounds(stream.answer)
        for path in {source.path for source in stream.sources if source.path} - self._paths:
            self._paths.add(path)
            summary.warn_if_low(kvpack.read_header(path), path)
        if talk.positions_left == 0:
            tell("The conversation has reached the model's last position. Start a new one.", "yellow")
        elif stream.answer.finish_reason == "length":
            tell("The answer was cut off. Raise --max-new-tokens for more.", "yellow")
        if talk.positions_left and talk.positions_left < _FEW_POSITIONS:
            tell(f"The model has only {talk.positions_left} positions left for this conversation.", "yellow")

    def _end_line(self) -> None:
        if self._is_line_open:
            self._is_line_open = False
            print(flush=True)
