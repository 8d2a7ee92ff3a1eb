"""Describe a pack, to scripts and to people."""

import shlex
from pathlib import Path
from typing import Any

import msgspec

import kvpack
from kvpack.cli.terminal import out, print_json, print_table, printable, tell, warn
from kvpack.format.header import Header

LOW_FIDELITY = 0.9


def as_json(path: Path, header: Header) -> dict[str, Any]:
    model, talk = header.model, header.conversation
    return {
        "path": str(path),
        "format": header.format,
        "model": {
            **{
                name: getattr(model, name)
                for name in ("name", "revision", "adapter", "family", "dtype", "quantization")
            },
            **{"layers": len(model.windows), "heads": model.heads, "head_size": model.head_size},
            "sliding_layers": sum(window is not None for window in model.windows),
        },
        "source": msgspec.to_builtins(header.source),
        "settings": msgspec.to_builtins(header.settings),
        "tokens": header.num_tokens,
        "prefix_tokens": header.prefix.tokens,
        "slots": header.num_slots,
        "full_slots": header.full_slots,
        "file_bytes": path.stat().st_size,
        "full_cache_bytes": header.full_cache_bytes,
        "fidelity": header.fidelity,
        "parts": [
            {
                "kind": part.kind,
                "tokens": part.tokens,
                "slots": part.slots,
                "span": part.span,
                "is_pending": part.is_pending,
                **msgspec.to_builtins(part.estimate),
            }
            for part in header.parts
        ],
        "fields": header.fields,
        "conversation": talk
        and {
            "messages": talk.messages,
            "compacted": talk.compacted,
            "documents": [document.source.name for document in talk.documents],
        },
    }


def main_rows(path: Path, header: Header) -> dict[str, str]:
    """What both build and inspect show."""
    model, size = header.model, path.stat().st_size
    slots = f"keeps {percent(header.settings.ratio)}"
    if num_sliding := sum(window is not None for window in model.windows):
        slots += (
            f" in the {len(model.windows) - num_sliding} layers that can shrink; {num_sliding} sliding layers stay "
        )
        slots += f"exact, so {header.num_slots / header.full_slots:.0%} in all"
    slots += ", portable" if header.settings.portable else ""
    pages = f"{count_of(len(header.source.pages), 'page')}, " if header.source.pages else ""
    parts = f" in {len(header.parts):,} parts" if len(header.parts) > 1 else ""
    counts = f"({header.num_slots:,} of {header.full_slots:,} slots)"
    rows = {
        "Document": f"{header.source.name or 'unnamed'}, {pages}{count_of(header.num_tokens, 'token')}{parts}",
        "Model": model.label,
        "Cache": f"{slots} {counts}",
        "Size": f"{size_of(size)}, {size / header.full_cache_bytes:.0%} of the full 16-bit cache "
        f"({size_of(header.full_cache_bytes)})",
        "Fidelity": _explain_fidelity(header.fidelity),
    }
    if header.num_pending:
        rows["Unfinished"] = f"{unfinished(header)}. Build it again, unless that still runs."
    if header.num_pending == len(header.parts):
        del rows["Fidelity"]
    if talk := header.conversation:
        exchanges, names = (
            count_of(len(talk.ends), "exchange"),
            (each.source.name or "unnamed" for each in talk.documents),
        )
        rows["Document"] = f"a conversation of {exchanges}, {header.num_tokens:,} tokens, over {', '.join(names)}"
        rows["Cache"] = f"{slots} of {count_of(talk.compacted, 'exchange')}, and all of the later ones {counts}"
        rows["Size"] = f"{size_of(size)}, with the packs that it was held over"
    return rows


def unfinished(header: Header) -> str:
    return f"{header.num_pending:,} of {count_of(len(header.parts), 'part')} can be read only from the text"


def print_result(result: "kvpack.BuildResult", headline: str, is_json: bool) -> None:
    header = result.pack.header
    if is_json:
        more = {"seconds": result.seconds, "replaced": result.replaced, "kept_parts": result.kept_parts}
        print_json(as_json(result.path, header) | more)
    else:
        out.print(printable(headline), style="bold", soft_wrap=True)
        kept = f", with {count_of(result.kept_parts, 'part')} kept from before" if result.kept_parts else ""
        print_rows({**main_rows(result.path, header), "Time": f"{result.seconds:.1f} s{kept}"})
        question = '"What is this document about?"' + (" --all" if len(header.parts) > 1 else "")
        out.print(printable(f"Try: kvpack ask {shlex.quote(str(result.path))} {question}"), soft_wrap=True)
    warn(result.notes)
    warn_if_low(header)


def print_rows(rows: dict[str, str]) -> None:
    from rich.table import Table

    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        table.add_row(label, printable(value))
    print_table(table, folds_in_pipes=False)


def warn_if_low(header: Header, path: Path | None = None) -> None:
    """Warn of a low estimate of fidelity. A pack of several parts is judged by its worst."""
    if (fidelity := _lowest(header)) is not None and fidelity < LOW_FIDELITY:
        ratio = min(1, max(2 * header.settings.ratio, 0.1))
        remedy = f"with --ratio {ratio:g}" if header.settings.bits > 4 else f"with --ratio {ratio:g} or --bits 8"
        remedy += "" if header.settings.effort == "best" else ", or try --effort best"
        verb = "Rebuild it" if header.conversation is None else "Start again"
        where = " in one part" if len(header.parts) > 1 else ""
        tell(
            f"Warning: {path or 'this pack'}'s fidelity is low ({fidelity:.0%}{where}), so its answers will often "
            f"differ from those on the whole document. {verb} to keep more, {remedy}.",
            "yellow",
        )


def _lowest(header: Header) -> float | None:
    return min((part.estimate.fidelity for part in header.parts if part.estimate.fidelity is not None), default=None)


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(ratio: float) -> str:
    return f"{100 * ratio:.4g}%"


def fidelity_text(fidelity: float | None) -> str:
    """A pack that lost anything is not rounded up to 100%."""
    return "-" if fidelity is None else f"{min(fidelity, 0.999) if fidelity < 0.99999 else 1:.1%}"


def size_of(num_bytes: int) -> str:
    from rich.filesize import decimal

    return decimal(num_bytes)


def _explain_fidelity(fidelity: float | None) -> str:
    if fidelity is None:
        return "not measurable: the document makes almost no difference to this model"
    return (
        f"{fidelity_text(fidelity)}, estimated (100% is the whole document, 0% is none).\n"
        "It says how closely the pack follows the model, not whether the model is right."
    )
