"""The verbs that write packs, and prepare for that: build, append, calibrate, keep and export."""

import os
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.checks import given
from kvpack.cli import options, summary
from kvpack.cli.options import Encoding, FitFlags, Flags, Json, LoadFlags, Model, parse_ratio, parse_size
from kvpack.cli.summary import count_of, fidelity_text, size_of
from kvpack.cli.terminal import ask_yes, print_json, print_rows, progress_bars, show, tell, warn
from kvpack.documents.selection import IGNORED, NOT_MATCHED, OTHER_TYPE
from kvpack.errors import some_of
from kvpack.readers.reading import is_pack

_NAMES_SHOWN = 20
_HOW_TO_INCLUDE = {
    OTHER_TYPE: "; --also adds them",
    NOT_MATCHED: "; --reset forgets those",
    IGNORED: "; a line !NAME in .ignore adds one",
}

_Patterns = list[str] | None


@dataclass
class _BuildFlags(Flags):
    ratio: Annotated[
        float | None,
        Option(
            metavar="SHARE", parser=parse_ratio, help="The share of the cache to keep. The default, 0.2, keeps 20%."
        ),
    ] = None
    max_size: Annotated[
        int | None,
        Option(
            metavar="SIZE", parser=parse_size, help="In place of a ratio: keep as much as fits in this, such as 20MB."
        ),
    ] = None
    min_fidelity: Annotated[
        float | None,
        Option(metavar="SHARE", help="In place of a ratio: the smallest pack that reaches this, such as 0.98."),
    ] = None
    part_tokens: Annotated[
        int | None,
        Option(metavar="N", help="Cut into parts of at most N tokens. Default: 1,024, if it passes the window."),
    ] = None
    encoding: Encoding = None
    keep_text: Annotated[
        bool | None, Option("--text/--no-text", help="Whether to store the text. Without it a pack is still secret.")
    ] = None
    reset: Annotated[
        bool, Option("--reset", help="Take the default settings and patterns, not those that the folder has.")
    ] = False
    early: Annotated[
        bool,
        Option("--early/--no-early", help="Save new packs with their text first, so that they can be asked at once."),
    ] = True
    force: Annotated[bool, Option("--force", help="Fit again what has not changed.")] = False
    discard: Annotated[bool, Option("--discard", help="Let go of text that may have no other copy.")] = False


@dataclass
class _FolderFlags(Flags):
    """The options that only build_folder takes. With any of them, even one file is built as a folder."""

    records: Annotated[
        bool, Option("--records", help='Read JSON Lines of "id", "text" and your own fields: a pack for each.')
    ] = False
    include: Annotated[_Patterns, Option(metavar="GLOB", help="In a folder: only these files. Repeatable.")] = None
    exclude: Annotated[_Patterns, Option(metavar="GLOB", help="In a folder: never these. Repeatable.")] = None
    also: Annotated[
        _Patterns, Option(metavar="GLOB", help="In a folder: these too, whatever their type. Repeatable.")
    ] = None
    prune: Annotated[bool, Option("--prune", help="Remove the packs whose source is gone or left out.")] = False
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the tokens, disk and time it would take.")] = False
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the documents over a Ray cluster; local starts one here.")
    ] = None
    workers: Annotated[int | None, Option(metavar="N", help="With --ray: how many. Default: one a GPU.")] = None


def build(
    document: Annotated[
        str,
        Argument(
            metavar="DOCUMENT | DIR | PACK",
            help="Text, HTML, PDF, an Office file or e-mail; a folder; a pack to rebuild; - for standard input.",
        ),
    ],
    *,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file or folder for the pack. Default: DOCUMENT.safetensors."),
    ] = None,
    building: _BuildFlags,
    fitting: FitFlags,
    questions: Annotated[
        str | None, Option(metavar="FILE", help="Questions that you expect, a line each or as JSON Lines.")
    ] = None,
    many: _FolderFlags,
    model: Model = None,
    loading: LoadFlags,
    as_json: Json = False,
) -> None:
    """Read a document, or a folder of them, and save each as a pack.

    \b
    kvpack build doc.txt --ratio 0.2
    kvpack build docs/ -o packs/ --dry-run
    """

    def confirm(change: str) -> bool:
        tell(change, "yellow")
        return building.force or many.dry_run or document == "-" or ask_yes("Go on?")

    if document == questions == "-":
        raise kvpack.OptionError("Standard input can hold the document or the questions. Put one of them in a file.")
    keywords = building.keywords | fitting.keywords | loading.keywords | given(model=model, confirm=confirm)
    if questions is not None:
        keywords["questions"] = kvpack.read_questions(questions)
    if many == _FolderFlags() and not os.path.isdir(document):
        with progress_bars() as progress:
            result = kvpack.build_file(document, output, progress=progress, **keywords)
        _print_pack(result, f"Wrote {result.path}{', replacing the earlier file' if result.replaced else ''}", as_json)
        return

    if is_pack(document):
        raise kvpack.OptionError(f"{document} is a pack, which is rebuilt on its own. Leave out the folder options.")
    with progress_bars() as progress:
        results = kvpack.build_folder(
            document, output, progress=progress, on_result=_tell_result, on_note=warn, **many.keywords, **keywords
        )
    written = [result.path.parent for result in results if result.path and result.status in ("built", "reused")]
    folder = output or (str(written[0]) if written and not Path(document).is_dir() else document)
    _print_results(results, folder, is_dry=many.dry_run, as_json=as_json)
    raise Exit(1 if any(result.status == "failed" for result in results) else 0)


def append(
    pack: Annotated[str, Argument(metavar="PACK", help="It is replaced, whole or not at all.")],
    document: Annotated[str, Argument(metavar="DOCUMENT", help="Any file that build reads; - for standard input.")],
    *,
    encoding: Encoding = None,
    model: Model = None,
    loading: LoadFlags,
    as_json: Json = False,
) -> None:
    """Add text to a pack. Only the new text is read.

    \b
    kvpack append diary.txt.safetensors today.txt
    """
    with progress_bars() as progress:
        result = kvpack.append_file(
            pack, document, encoding=encoding, model=model, progress=progress, **loading.keywords
        )
    _print_pack(result, f"Added to {result.path}", as_json)


def calibrate(
    sources: Annotated[
        list[str],
        Argument(metavar="DOCUMENT | DIR...", help="Text like that which you will pack: 4,000 words or more."),
    ],
    *,
    model: Model = None,
    loading: LoadFlags,
    as_json: Json = False,
) -> None:
    """Learn once what a model looks up, so that its builds need fewer probes.

    \b
    kvpack calibrate docs/
    """
    with progress_bars() as progress:
        result = kvpack.calibrate_on_files(sources, model=model, progress=progress, **loading.keywords)
    if as_json:
        print_json(result)
        return
    show(f"Wrote {result.path}", "bold")
    before, after = map(fidelity_text, (result.fidelity_before, result.fidelity))
    print_rows(
        {
            "Learnt from": f"{count_of(result.tokens, 'token')} in {result.seconds:.0f} s",
            "Trial": f"{before} fidelity without it and {after} with it, for --effort fast --ratio 0.1",
        }
    )
    show("This model's builds now use it for long documents, and with --effort fast. Delete the file to stop that.")


def keep(
    packs: Annotated[list[str], Argument(metavar="PACK...", help="Packs whose source is gone or left out.")],
) -> None:
    """Keep packs in their library, whatever becomes of their sources.

    \b
    kvpack keep packs/old-contract.pdf.safetensors
    """
    for pack in packs:
        kvpack.keep(pack)
        show(f"Kept {pack}. It no longer follows a source.")


@dataclass
class _ExportFlags(Flags):
    to: Annotated[str, Option(metavar="ENGINE", help="llama.cpp.")]
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A folder or a .llama file. Default: beside the pack."),
    ] = None
    server: Annotated[
        str | None, Option(metavar="URL", help="A running llama-server: follow its layout and check its model.")
    ] = None
    gguf: Annotated[str | None, Option(metavar="FILE", help="The model's GGUF file, to check against the pack.")] = None
    force: Annotated[bool, Option("--force", help="Overwrite a file that is not an export.")] = False
    model: Model = None
    revision: options.Revision = None
    dtype: options.Dtype = "auto"


def export(
    pack: Annotated[str, Argument(metavar="PACK", help="One that was built with --portable.")],
    flags: _ExportFlags,
    part: Annotated[int | None, Option(metavar="N", help="Of a pack of several, counted from 1.")] = None,
    as_json: Json = False,
) -> None:
    """Write a portable pack as a state for llama-server.

    \b
    kvpack export doc.txt.safetensors --to llama.cpp --gguf model.gguf
    """
    with progress_bars() as progress:
        result = kvpack.export_file(pack, part=None if part is None else part - 1, progress=progress, **flags.keywords)
    path, size = result.path, result.path.stat().st_size
    if as_json:
        print_json({"path": path, "cells": result.cells, "file_bytes": size, "notes": result.notes})
    else:
        show(f"Wrote {path}: {result.cells:,} cells, {size_of(size)}", "bold")
        start = ["llama-server", "-m", flags.gguf or "MODEL.gguf", "--slot-save-path", str(path.parent)]
        ask = ["kvpack", "ask", str(path), "What is this document about?"]
        if flags.server is None:
            show(f"Try: {shlex.join(start)}\nThen: {shlex.join(ask)}")
        else:
            show(f"Try: {shlex.join([*ask, '--server', flags.server])}")
    warn(*result.notes)
    summary.warn_if_low(kvpack.read_header(pack))


def _print_pack(result: "kvpack.BuildResult", headline: str, as_json: bool) -> None:
    header = result.pack.header
    if as_json:
        more = {"seconds": result.seconds, "replaced": result.replaced, "kept_parts": result.kept_parts}
        print_json(summary.pack_record(result.path, header) | more)
    else:
        show(headline, "bold")
        kept = f", with {count_of(result.kept_parts, 'part')} kept from before" if result.kept_parts else ""
        print_rows(summary.main_rows(result.path, header) | {"Time": f"{result.seconds:.1f} s{kept}"})
        question = '"What is this document about?"' + (" --all" if len(header.parts) > 1 else "")
        show(f"Try: kvpack ask {shlex.quote(str(result.path))} {question}")
    warn(*result.notes)
    summary.warn_if_low(header)


def _tell_result(result: "kvpack.FileResult") -> None:
    """Report one file of a folder on standard error, as soon as it is finished."""
    if result.status == "failed":
        error = " ".join(str(result.error).splitlines())
        tell(f"Failed: {error if Path(result.name).name in error else f'{result.name}: {error}'}", "red")
    elif result.status == "built":
        line = f"Built {result.name}: {_sizes(result)}, fidelity {fidelity_text(result.fidelity)}"
        if result.fidelity is not None and result.fidelity < summary.LOW_FIDELITY:
            tell(f"{line}, which is low: keep more", "yellow")
        else:
            tell(line)
    if result.status not in ("orphaned", "pruned", "ignored"):  # Their notes are part of the final report.
        warn(*result.notes)


def _print_results(results: "list[kvpack.FileResult]", folder: str, *, is_dry: bool, as_json: bool) -> None:
    new = [result for result in results if result.status in ("built", "planned")]
    counts = Counter(result.status for result in results)
    sums = {name: sum(getattr(each, name) for each in new) for name in ("tokens", "parts", "bytes", "seconds")}
    if as_json:
        print_json({"dry_run": is_dry, "counts": counts, **sums, "files": results})
        return
    for result in results:
        if result.status == "planned":
            show(f"Would build {result.name}: {_sizes(result)}")
        elif result.status == "reused":
            show(f"{'Would reuse' if is_dry else 'Reused'} stored slots for {result.name}")
        elif result.status == "pruned":
            show(f"{'Would remove' if is_dry else 'Removed'} {result.path}: {result.notes[0]}")
        elif result.status == "orphaned":
            warn(f"{result.path} stays on disk: {result.notes[0]}. kvpack keep holds it in the library.")
    words = [f"{len(new):,} {'to build' if is_dry else 'built'}"]
    for status in ("reused", "unchanged", "failed", "orphaned", "pruned"):
        if counts[status]:
            words.append(f"{counts[status]:,} {'to prune' if is_dry and status == 'pruned' else status}")
    show(", ".join(words), "bold")
    rows = _cost_rows(sums, max(each.memory for each in new), is_dry=is_dry) if new else {}
    if ignored := _ignored_lines(results):
        rows["Ignored"] = "\n".join(ignored)
    if rows:
        print_rows(rows)
    if new and not is_dry:
        show(f'Try: kvpack ask {shlex.quote(folder)} "Your question?"')


def _cost_rows(sums: dict[str, Any], memory: int, *, is_dry: bool) -> dict[str, str]:
    text = f"{sums['tokens']:,} tokens in {count_of(sums['parts'], 'part')}"
    disk, time = size_of(sums["bytes"]), _duration(sums["seconds"])
    if not is_dry:
        return {"Text": text, "Disk": disk, "Time": time}
    untimed = "not estimated: the weights are not downloaded, or do not fit here"
    return {
        "Text": text,
        "Disk": f"up to {disk}. Packs are thousands of times larger than their text.",
        "Time": f"roughly {time} on this machine" if sums["seconds"] else untimed,
        "Memory": f"at least {size_of(memory)}, the weights included",
    }


def _ignored_lines(results: "list[kvpack.FileResult]") -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for result in results:
        if result.status == "ignored":
            by_reason.setdefault(result.notes[0], []).append(result.name)
    lines = []
    for reason, names in by_reason.items():
        kinds = Counter(Path(name).suffix or "no suffix" for name in names).most_common()
        types = f" ({some_of(kind for kind, _ in kinds)})" if reason == OTHER_TYPE else ""
        lines.append(f"{len(names):,} {reason}{types}: {some_of(names, _NAMES_SHOWN)}{_HOW_TO_INCLUDE.get(reason, '')}")
    return lines


def _sizes(result: "kvpack.FileResult") -> str:
    parts = f" in {result.parts:,} parts" if result.parts > 1 else ""
    parts += f" ({result.kept_parts:,} kept from before)" if result.kept_parts else ""
    return f"{count_of(result.tokens, 'token')}{parts}, {size_of(result.bytes)}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
