"""A page's words from PDFium's characters."""

import ctypes
import math
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from kvpack.errors import DocumentError
from kvpack.readers.pdf.words import WORD_GAP, Box, Word
from kvpack.readers.symbols import in_font, symbol_font

MAX_PAGE_CHARACTERS = 500_000
UNKNOWN = "\ufffd"  # For a glyph whose font does not say what it is.

# TeX and other old programs print an accent as a character of its own, over the letter.
_ACCENTS = dict(
    zip(
        "´`¨ˆ^˜~¯ˉ˘˙˚˝ˇ¸˛",
        "\u0301\u0300\u0308\u0302\u0302\u0303\u0303\u0304\u0304\u0306\u0307\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)


class Kind(NamedTuple):
    """What the words of one group share."""

    turn: int
    """Their direction, in quarter turns against the clock. Their places are given with the page turned upright."""
    ink: str = "dark"
    """It is "none" for the invisible text that OCR puts over a scan, and "white"."""


class _Run(NamedTuple):
    kind: Kind
    size: float
    font: str
    slope: float


def upright(box: Box, turn: int) -> Box:
    """A box of the page, where y grows upwards, as it lies once text of this direction is upright."""
    x0, y0, x1, y1 = box
    xs, ys = (((x0, x1), (-y0, -y1)), ((y0, y1), (x0, x1)), ((-x0, -x1), (y0, y1)), ((-y0, -y1), (-x0, -x1)))[turn]
    return min(xs), min(ys), max(xs), max(ys)


def on_page(box: Box, turn: int) -> Box:
    return upright(box, turn)  # Each of the four maps is a mirror, and so its own inverse.


def read_words(page: pdfium.PdfPage, label: str) -> dict[Kind, list[Word]]:
    text_page = page.get_textpage()
    handle, bounds = text_page.raw, page.get_bbox()
    if (count := text_page.count_chars()) > MAX_PAGE_CHARACTERS:
        raise DocumentError(
            f"{label} has a page of over {MAX_PAGE_CHARACTERS:,} characters. Export it in smaller pages."
        )
    glyphs: dict[Kind, list[Word]] = defaultdict(list)
    runs: dict[int, _Run] = {}
    x, y, box, is_spaced = ctypes.c_double(), ctypes.c_double(), raw.FS_RECTF(), False
    for index in range(count):
        letter = chr(min(raw.FPDFText_GetUnicode(handle, index), 0x10FFFF))
        if letter in " \r\n\t\xa0":
            is_spaced |= not raw.FPDFText_IsGenerated(handle, index)
            continue
        if not (owner := raw.FPDFText_GetTextObject(handle, index)):
            continue
        if (run := runs.get(key := ctypes.addressof(owner.contents))) is None:
            run = runs[key] = _run(handle, index, owner)
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        raw.FPDFText_GetLooseCharBox(handle, index, box)
        if box.right < bounds[0] or box.left > bounds[2] or box.top < bounds[1] or box.bottom > bounds[3]:
            continue
        if turn := run.kind.turn:
            left, _, right, _ = upright((box.left, box.bottom, box.right, box.top), turn)
            base = upright((x.value, y.value, x.value, y.value), turn)[1]
        else:
            left, right, base = box.left, box.right, -y.value
        if not " " < letter < "\x7f" or run.font:
            letter = _spelled(letter, run.font, handle, index)
        glyphs[run.kind].append(Word(letter, left, right, base + run.slope * left, run.size, index, is_spaced))
        is_spaced = False
    text_page.close()
    words = {kind: _once(list(_joined(_with_accents(own)))) for kind, own in glyphs.items()}
    for order, word in enumerate(sorted((word for own in words.values() for word in own), key=lambda word: word.order)):
        word.order = order
    return words


def _run(handle: Any, index: int, owner: Any) -> _Run:
    matrix, name, colour = raw.FS_MATRIX(), ctypes.create_string_buffer(80), [ctypes.c_uint() for _ in range(4)]
    raw.FPDFText_GetMatrix(handle, index, matrix)
    raw.FPDFText_GetFontInfo(handle, index, name, len(name), None)
    nominal = raw.FPDFText_GetFontSize(handle, index)
    quarters = math.atan2(matrix.b, matrix.a) / (math.pi / 2) + 2 * (nominal < 0)
    size = abs(nominal * (matrix.a * matrix.d - matrix.b * matrix.c)) / (math.hypot(matrix.a, matrix.b) or 1)
    raw.FPDFText_GetLooseCharBox(handle, index, box := raw.FS_RECTF())
    height = box.right - box.left if round(quarters) % 2 else box.top - box.bottom
    if not name.value or size < 0.2 * height:  # A Type 3 font can have any scale, so its nominal size says nothing.
        size = size if 0.5 * height < size < 4 * height else _type_3_size(owner, round(quarters))
    mode = raw.FPDFTextObj_GetTextRenderMode(owner)
    raw.FPDFText_GetFillColor(handle, index, *colour)
    is_filled = mode == raw.FPDF_TEXTRENDERMODE_FILL
    ink = "white" if is_filled and min(each.value for each in colour[:3]) >= 253 else "dark"
    ink = "none" if mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE or (is_filled and colour[3].value == 0) else ink
    slope = math.tan((quarters - round(quarters)) * math.pi / 2)
    # Text at a slant, such as a watermark, is no part of the lines that it crosses.
    kind = Kind(round(quarters) % 4, "slanted" if abs(slope) > 0.1 and ink == "dark" else ink)
    return _Run(kind, max(size, 0.1), symbol_font(name.value.decode("latin-1").replace("OpenSymbol", "Symbol")), slope)


def _type_3_size(owner: Any, turn: int) -> float:
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    raw.FPDFPageObj_GetBounds(owner, left, bottom, right, top)
    return max(1.1 * (right.value - left.value if turn % 2 else top.value - bottom.value), 8.0)


def _spelled(letter: str, font: str, handle: Any, index: int) -> str:
    if letter in "\xad\x02\ufffe" and (letter == "\xad" or raw.FPDFText_IsHyphen(handle, index)):
        return "-"
    if "\uf020" <= letter <= "\uf0ff":  # In an unknown font, these are mostly bullets.
        letter = in_font(letter, font or "wingdings")
    elif font != "symbol" or letter in string.ascii_letters:  # Symbol's signs mostly have their names.
        letter = in_font(letter, font)
    if "\ufb00" <= letter <= "\ufefc":  # Ligatures, and the joined forms of Arabic letters.
        return unicodedata.normalize("NFKC", letter)
    return UNKNOWN if unicodedata.category(letter) in ("Cc", "Co", "Cn") else letter


def _with_accents(glyphs: list[Word]) -> list[Word]:
    if not (accents := [each for each in glyphs if each.text in _ACCENTS]):
        return glyphs
    near: dict[tuple[int, int], list[Word]] = defaultdict(list)
    for glyph in (each for each in glyphs if each.text.isalpha() and each.text not in _ACCENTS):
        near[int(glyph.left // 20), int(glyph.base // 20)].append(glyph)
    for accent in accents:
        middle, x, y = (accent.left + accent.right) / 2, int(accent.left // 20), int(accent.base // 20)
        for glyph in (each for dx in (-1, 0, 1) for dy in (0, 1, -1) for each in near.get((x + dx, y + dy), ())[:100]):
            if glyph.left < middle < glyph.right and -0.1 < (glyph.base - accent.base) / glyph.size < 0.5:
                glyph.text = unicodedata.normalize("NFC", glyph.text.replace("ı", "i") + _ACCENTS[accent.text])
                glyph.is_spaced |= accent.is_spaced and accent.order < glyph.order
                accent.text = ""
                break
    return [each for each in glyphs if each.text]


def _joined(glyphs: list[Word]) -> Iterator[Word]:
    """Glyphs that follow each other in the file, on one baseline and without a gap, are a word."""
    word = last = None
    for glyph in glyphs:
        if word is not None and last is not None and not glyph.is_spaced:
            gap, size = max(glyph.left - word.right, word.left - glyph.right), word.size
            runs_on = glyph.left >= last.left - 0.01 or not glyph.text.isascii() or not last.text.isascii()
            if runs_on and gap < WORD_GAP * size and abs(glyph.base - word.base) < 0.1 * size:
                word.text += glyph.text
                word.left, word.right = min(word.left, glyph.left), max(word.right, glyph.right)
                word.size, last = max(size, glyph.size), glyph
                continue
        if word is not None:
            yield word
        word, last = (
            Word(glyph.text, glyph.left, glyph.right, glyph.base, glyph.size, glyph.order, glyph.is_spaced),
            glyph,
        )
    if word is not None:
        yield word


def _once(words: list[Word]) -> list[Word]:
    """Bold or shaded text is often printed twice, a hair apart. Characters beyond U+FFFF come in halves."""
    seen: dict[tuple[str, int, int], Word] = {}
    kept = []
    for word in words:
        word.text = (
            word.text
            if word.text.isascii()
            else word.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
        x, y = round(word.left), round(word.base)
        near = (seen.get((word.text, x + dx, y + dy)) for dx in (0, -1, 1) for dy in (0, -1, 1))
        if not any(other and abs(other.left - word.left) < 0.1 * word.size for other in near):
            seen[word.text, x, y] = word
            kept.append(word)
    return kept


def main_turn(words: dict[Kind, list[Word]], default: int) -> int:
    counts: Counter[int] = Counter()
    for kind, own in words.items():
        counts[kind.turn] += sum(len(word.text) for word in own)
    return max(counts, key=counts.__getitem__, default=default)
