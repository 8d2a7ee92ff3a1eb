"""Show what a pack kept, by head and by token. Without colour, block characters carry the same picture."""

import bisect
import math

from rich.cells import cell_len
from rich.text import Text

from kvpack.cli.terminal import out, printable

_BLOCKS = "·░▒▓█"
_STYLES = ("grey50 on grey7", "grey74 on grey15", "white on dark_green", "black on green3", "black on yellow1")
_HEAD_LEVELS = (0.02, 0.1, 0.3, 0.6)
# Tokens are shaded against the pack's own mean, so that the picture has contrast at every ratio.
_TOKEN_LEVELS = (0.5, 0.85, 1.2, 1.7)


def print_heads(slots: list[list[int]], num_tokens: int) -> None:
    out.print(f"\nSlots by layer and KV head, of {num_tokens:,} tokens", style="bold")
    out.print(_legend([f"{level:.0%}" for level in _HEAD_LEVELS]))
    width = len(f"{num_tokens:,}") + 1
    num_heads = len(slots[0])
    has_counts = 6 + num_heads * (width + 3) <= out.width
    titles = [f"{head:>{width + 2}} " if has_counts else f"{head % 10} " for head in range(num_heads)]
    out.print("layer " + "".join(titles), style="dim", soft_wrap=True)
    for layer, counts in enumerate(slots):
        line = Text(f"{layer:>5} ")
        for count in counts:
            level = bisect.bisect(_HEAD_LEVELS, count / num_tokens)
            line.append(_BLOCKS[level] * 2 + (f"{count:>{width},} " if has_counts else ""), _STYLES[level])
        out.print(line, soft_wrap=True)


def print_text(tokens: list[tuple[str, float]]) -> None:
    mean = sum(share for _, share in tokens) / len(tokens)
    out.print("\nThe share of heads that keep each token", style="bold")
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
