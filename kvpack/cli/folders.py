"""Report on a build of many documents."""

import dataclasses
import shlex
from collections import Counter
from pathlib import Path

import kvpack
from kvpack.cli import summary
from kvpack.cli.terminal import out, print_json, printable, tell, warn
from kvpack.documents.ignoring import IGNORED
from kvpack.documents.selection import NOT_MATCHED, OTHER_TYPE
from kvpack.errors import some_of

_NAMES_SHOWN = 20
_REMEDIES = {
    OTHER_TYPE: "; --also adds them",
    NOT_MATCHED: "; --reset forgets those",
    IGNORED: "; a line !NAME in .ignore adds one",
}


def print_result(result: "kvpack.FileResult") -> None:
    """Print one file's result to standard error, as soon as it is finished."""
    if result.status == "failed":
        error = " ".join(str(result.error).splitlines())
        tell(f"Failed: {error if Path(result.name).name in error else f'{result.name}: {error}'}", "red")
    elif result.status == "built":
        is_low = result.fidelity is not None and result.fidelity < summary.LOW_FIDELITY
        fidelity = f"fidelity {summary.fidelity_text(result.fidelity)}" + (
            ", which is low: keep more" if is_low else ""
        )
        tell(f"Built {result.name}: {_sizes(result)}, {fidelity}", "yellow" if is_low else "")
    if result.status not in ("orphaned", "pruned", "ignored"):
        warn(result.notes)


def print_results(results: "list[kvpack.FileResult]", *, is_dry: bool, as_json: bool, folder: str) -> None:
    new = [result for result in results if result.status in ("built", "planned")]
    counts = Counter(result.status for result in results)
    sums = {name: sum(getattr(each, name) for each in new) for name in ("tokens", "parts", "bytes", "seconds")}
    if as_json:
        files = [dataclasses.asdict(result) | {"path": result.path and str(result.path)} for result in results]
        print_json({"dry_run": is_dry, "counts": counts, **sums, "files": files})
        return
    for result in results:
        if result.status == "planned":
            print(printable(f"Would build {result.name}: {_sizes(result)}"))
        elif result.status == "reused":
            print(printable(f"{'Would reuse' if is_dry else 'Reused'} stored slots for {result.name}"))
        elif result.status == "pruned":
            print(printable(f"{'Would remove' if is_dry else 'Removed'} {result.path}: {result.notes[0]}"))
        elif result.status == "orphaned":
            warn([f"{result.path} stays on disk: {result.notes[0]}. kvpack keep holds it in the library."])
    words = [f"{len(new):,} {'to build' if is_dry else 'built'}"]
    words += [
        f"{counts[status]:,} {status}" for status in ("reused", "unchanged", "failed", "orphaned") if counts[status]
    ]
    if counts["pruned"]:
        words.append(f"{counts['pruned']:,} {'to prune' if is_dry else 'pruned'}")
    out.print(", ".join(words), style="bold")
    rows = {}
    if new:
        rows["Text"] = f"{sums['tokens']:,} tokens in {summary.count_of(sums['parts'], 'part')}"
        rows["Disk"] = f"{'up to ' if is_dry else ''}{summary.size_of(sums['bytes'])}"
        rows["Disk"] += ". Packs are thousands of times larger than their text." if is_dry else ""
        rows["Time"] = _duration(sums["seconds"])
        if is_dry:
            untimed = "not estimated: the weights are not downloaded, or do not fit here"
            rows["Time"] = f"roughly {rows['Time']} on this machine" if sums["seconds"] else untimed
            rows["Memory"] = f"at least {summary.size_of(max(each.memory for each in new))}, the weights included"
    if ignored := _ignored_lines(results):
        rows["Ignored"] = "\n".join(ignored)
    if rows:
        summary.print_rows(rows)
    if new and not is_dry:
        out.print(printable(f'Try: kvpack ask {shlex.quote(folder)} "Your question?"'), soft_wrap=True)


def _ignored_lines(results: "list[kvpack.FileResult]") -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for result in results:
        if result.status == "ignored":
            by_reason.setdefault(result.notes[0], []).append(result.name)
    lines = []
    for reason, names in by_reason.items():
        kinds = Counter(Path(name).suffix or "no suffix" for name in names).most_common()
        types = f" ({some_of(kind for kind, _ in kinds)})" if reason == OTHER_TYPE else ""
        lines.append(f"{len(names):,} {reason}{types}: {some_of(names, _NAMES_SHOWN)}{_REMEDIES.get(reason, '')}")
    return lines


def _sizes(result: "kvpack.FileResult") -> str:
    parts = f" in {result.parts:,} parts" if result.parts > 1 else ""
    parts += f" ({result.kept_parts:,} kept from before)" if result.kept_parts else ""
    return f"{summary.count_of(result.tokens, 'token')}{parts}, {summary.size_of(result.bytes)}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
