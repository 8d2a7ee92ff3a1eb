"""How numbers are written, and how a pack is described: as JSON, as rows of text, and as pictures of what it kept."""

import bisect
import json
import math
from pathlib import Path
from typing import Any

import msgspec
from rich.cells import cell_len
from rich.filesize import decimal
from rich.text import Text

from kvpack.cli.terminal import out, printable, show, warn
from kvpack.format.header import Header

LOW_FIDELITY = 0.9

# The pictures have five shades. Without colour, the block characters alone show them.
_BLOCKS = "·░▒▓█"
_STYLES = ("grey50 on grey7", "grey74 on grey15", "white on dark_green", "black on green3", "black on yellow1")
_HEAD_LEVELS = (0.02, 0.1, 0.3, 0.6)
# Tokens are shaded against the pack's own mean, so that the picture has contrast at every ratio.
_TOKEN_LEVELS = (0.5, 0.85, 1.2, 1.7)


def size_of(num_bytes: int) -> str:
    return decimal(num_bytes)


def one_line(text: str) -> str:
    return " ".join(text.split())


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(ratio: float) -> str:
    return f"{100 * ratio:.4g}%"


def fidelity_text(fidelity: float | None) -> str:
    """A pack that lost anything is not rounded up to 100%."""
    return "-" if fidelity is None else f"{min(fidelity, 0.999) if fidelity < 0.99999 else 1:.1%}"


def pack_record(path: Path, header: Header) -> dict[str, Any]:
    model, talk = header.model, header.conversation
    identity = {
        name: getattr(model, name) for name in ("name", "revision", "adapter", "family", "dtype", "quantization")
    }
    shape = {"layers": len(model.windows), "heads": model.heads, "head_size": model.head_size}
    parts = [
        {name: getattr(part, name) for name in ("kind", "tokens", "slots", "span", "is_pending")}
        | msgspec.to_builtins(part.estimate)
        for part in header.parts
    ]
    documents = [document.source.name for document in talk.documents] if talk else []
    return {
        "path": path,
        "format": header.format,
        "model": identity | shape | {"sliding_layers": _num_sliding(header)},
        "source": msgspec.to_builtins(header.source),
        "settings": msgspec.to_builtins(header.settings),
        "tokens": header.num_tokens,
        "prefix_tokens": header.prefix.tokens,
        "slots": header.num_slots,
        "full_slots": header.full_slots,
        "file_bytes": path.stat().st_size,
        "full_cache_bytes": header.full_cache_bytes,
        "fidelity": header.fidelity,
        "parts": parts,
        "fields": header.fields,
        "conversation": talk and {"messages": talk.messages, "compacted": talk.compacted, "documents": documents},
    }


def main_rows(path: Path, header: Header) -> dict[str, str]:
    """What both build and inspect show."""
    size, full_size = path.stat().st_size, header.full_cache_bytes
    kept = f"keeps {percent(header.settings.ratio)}"
    if num_sliding := _num_sliding(header):
        kept += f" in the {len(header.model.windows) - num_sliding} layers that can shrink; {num_sliding} sliding "
        kept += f"layers stay exact, so {header.num_slots / header.full_slots:.0%} in all"
    kept += ", portable" if header.settings.portable else ""
    pages = f"{count_of(len(header.source.pages), 'page')}, " if header.source.pages else ""
    parts = f" in {len(header.parts):,} parts" if len(header.parts) > 1 else ""
    slots = f"({header.num_slots:,} of {header.full_slots:,} slots)"
    rows = {
        "Document": f"{header.source.name or 'unnamed'}, {pages}{count_of(header.num_tokens, 'token')}{parts}",
        "Model": header.model.label,
        "Cache": f"{kept} {slots}",
        "Size": f"{size_of(size)}, {size / full_size:.0%} of the full 16-bit cache ({size_of(full_size)})",
    }
    if num_built := sum(map(header.is_as_built, header.parts)):
        rows["Fidelity"] = _explain_fidelity(header.fidelity)
    if num_shrunk := len(header.parts) - num_built - header.num_pending:
        rows["Shrunk"] = (
            f"A server has halved {count_of(num_shrunk, 'part')}, with no new estimate. A build undoes that."
        )
    if header.num_pending:
        rows["Unfinished"] = f"{describe_unfinished(header)}. Build it again, unless that still runs."
    if talk := header.conversation:
        exchanges = count_of(len(talk.ends), "exchange")
        names = ", ".join(each.source.name or "unnamed" for each in talk.documents)
        rows["Document"] = f"a conversation of {exchanges}, {header.num_tokens:,} tokens, over {names}"
        rows["Cache"] = f"{kept} of {count_of(talk.compacted, 'exchange')}, and all of the later ones {slots}"
        rows["Size"] = f"{size_of(size)}, with the packs that it was held over"
    return rows


def all_rows(path: Path, header: Header) -> dict[str, str]:
    """The main rows, with the model's shape and the settings."""
    model, settings, rows = header.model, header.settings, main_rows(path, header)
    if header.conversation is None:
        rows["Document"] += ", text included" if header.source.has_text else ", text left out"
    rows["Model"] += f"\n{len(model.windows)} layers of {model.heads} KV heads, built in {model.dtype}"
    rows["Model"] += f", revision {model.revision[:7]}" if model.revision else ""
    words = [f"ratio {settings.ratio:g}", f"{settings.effort} effort", f"{settings.bits} bits", f"seed {settings.seed}"]
    if settings.keep_recent:
        words.append(f"last {settings.keep_recent:,} tokens exact")
    if settings.part_tokens:
        words.append(f"parts of up to {settings.part_tokens} tokens")
    if settings.questions_sha256:
        words.append("fitted to expected questions")
    rows["Settings"] = ", ".join([*words, f"format {header.format}"])
    extras = {"System": settings.system, "Template": settings.template_args, "Fields": header.fields}
    return rows | {label: json.dumps(value, ensure_ascii=False) for label, value in extras.items() if value}


def describe_unfinished(header: Header) -> str:
    return f"{header.num_pending:,} of {count_of(len(header.parts), 'part')} can be read only from the text"


def warn_if_low(header: Header, path: Path | None = None) -> None:
    """Warn of a low estimate of fidelity. A pack of several parts is judged by its worst."""
    lowest = min((part.estimate.fidelity for part in header.parts if part.estimate.fidelity is not None), default=1)
    if lowest >= LOW_FIDELITY:
        return
    remedy = f"--ratio {min(1, max(2 * header.settings.ratio, 0.1)):g}"
    remedy += "" if header.settings.bits > 4 else " or --bits 8"
    remedy += "" if header.settings.effort == "best" else ", or try --effort best"
    verb = "Rebuild it" if header.conversation is None else "Start again"
    where = " in one part" if len(header.parts) > 1 else ""
    warn(
        f"{path or 'this pack'}'s fidelity is low ({lowest:.0%}{where}), so its answers will often differ from those "
        f"on the whole document. {verb} to keep more, with {remedy}."
    )


def _num_sliding(header: Header) -> int:
    return sum(window is not None for window in header.model.windows)


def _explain_fidelity(fidelity: float | None) -> str:
    if fidelity is None:
        return "not measurable: the document makes almost no difference to this model"
    return (
        f"{fidelity_text(fidelity)}, estimated (100% is the whole document, 0% is none).\n"
        "It says how closely the pack follows the model, not whether the model is right."
    )


def draw_heads(slots: list[list[int]], num_tokens: int) -> None:
    show(f"\nSlots by layer and KV head, of {num_tokens:,} tokens", "bold")
    out.print(_legend([f"{level:.0%}" for level in _HEAD_LEVELS]))
    width = len(f"{num_tokens:,}") + 1
    num_heads = len(slots[0])
    has_counts = 6 + num_heads * (width + 3) <= out.width
    titles = [f"{head:>{width + 2}} " if has_counts else f"{head % 10} " for head in range(num_heads)]
    show("layer " + "".join(titles), "dim")
    for layer, counts in enumerate(slots):
        line = Text(f"{layer:>5} ")
        for count in counts:
            level = bisect.bisect(_HEAD_LEVELS, count / num_tokens)
            line.append(_BLOCKS[level] * 2 + (f"{count:>{width},} " if has_counts else ""), _STYLES[level])
        out.print(line, soft_wrap=True)


def draw_tokens(tokens: list[tuple[str, float]]) -> None:
    mean = sum(share for _, share in tokens) / len(tokens)
    show("\nThe share of heads that keep each token", "bold")
    out.print(_legend([f"{level * mean:.1%}" for level in _TOKEN_LEVELS if level * mean <= 1]), end="\n\n")
    text = Text()
    for piece, share in tokens:
        text.append(printable(piece), _STYLES[bisect.bisect(_TOKEN_LEVELS, share / mean if mean else math.inf)])
    if out.color_system is not None and not out.no_color:
        out.print(text)
        return
    for line in text.wrap(out, out.width):
        blocks = [" " * cell_len(character) for character in line.plain]
        for span in line.spans:
            for index in range(span.start, min(span.end, len(blocks))):
                blocks[index] = _BLOCKS[_STYLES.index(str(span.style))] * len(blocks[index])
        print(f"{line.plain}\n{''.join(blocks)}" if blocks else "")


def _legend(bounds: list[str]) -> Text:
    labels = [f"under {bounds[0]}", *(f"{bound}+" for bound in bounds)]
    cells = zip(_BLOCKS, labels, _STYLES, strict=False)
    return Text("  ").join(Text(f"{block * 2} {label}", style) for block, label, style in cells)
