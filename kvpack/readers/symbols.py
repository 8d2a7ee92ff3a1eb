"""How text writes what a page shows by other means: symbol fonts, tick boxes, raised digits and list numbers."""

import re
import string
import unicodedata

TICKED, UNTICKED = "[x]", "[ ]"

# Adobe's Symbol encoding, from code 0x20 and from 0xA0. Later codes are pieces of tall brackets.
_SYMBOL_LOW = " !∀#∃%&∋()*+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}~"
_SYMBOL_HIGH = "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…|—↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑"
_ORNAMENTS = dict.fromkeys(range(0x21, 0x100), "•") | {0x20: " "}
_FONTS = {
    "symbol": dict(enumerate(_SYMBOL_LOW, 0x20)) | dict(enumerate(_SYMBOL_HIGH, 0xA0)),
    "wingdings": _ORNAMENTS
    | dict(zip(b"JLopqr\xa8x\xdf\xe0\xe7\xe8\xfb\xfc\xfd\xfe", "☺☹☐☐☐☐☐☒←→←→✗✓☒☑", strict=True)),
    "wingdings2": _ORNAMENTS | dict(zip(b"OPQRST\xa3", "✗✓☒☑☒☒☐", strict=True)),
    "wingdings3": _ORNAMENTS,
    "webdings": _ORNAMENTS | dict(zip(b"acr", "✓☐✗", strict=True)),
}
# Word and PDF also store these fonts' codes in the private use area, from U+F000.
_FONTS = {name: codes | {0xF000 + code: sign for code, sign in codes.items()} for name, codes in _FONTS.items()}

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_UNPRINTED = dict.fromkeys([*range(0x09), *range(0x0E, 0x20), *range(0x7F, 0xA0), 0xAD, 0x200B, 0xFEFF], "")
_PLAIN = _LIGATURES | _UNPRINTED | {ord("☐"): UNTICKED, ord("☒"): TICKED, ord("☑"): "[✓]", 0x2011: "-"}
_LOWERED = str.maketrans(string.digits, "₀₁₂₃₄₅₆₇₈₉")
_ORDINAL_ENDINGS = {"st", "nd", "rd", "th", "er", "ère", "ème"}
_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl", 10: "x", 9: "ix", 5: "v"}
_ROMAN |= {4: "iv", 1: "i"}


def in_font(text: str, font: str) -> str:
    """What these characters show in this font. In Symbol, "m" is a mu."""
    return text.translate(codes) if font and (codes := _FONTS.get(symbol_font(font))) else text


def symbol_font(font: str) -> str:
    """The plain name of a font whose letters are symbols. It is empty for all others."""
    name = re.sub(r"^\w{6}\+|[-,].*|mt$|[ '\"]", "", font.lower())
    return name if name in _FONTS else ""


def plain(text: str) -> str:
    """One spelling for characters that look alike, and none for those that do not print."""
    return text if text.isascii() and text.isprintable() else unicodedata.normalize("NFC", text.translate(_PLAIN))


def tick_box(is_ticked: bool) -> str:
    return f" {TICKED if is_ticked else UNTICKED} "


def shifted(text: str, shift: int, before: str = "", after: str = "") -> str:
    """Raised (1) or lowered (-1) text between its neighbours, marked so that 10 cubed does not read as 103."""
    core = text.strip()
    is_ordinal = shift > 0 and core in _ORDINAL_ENDINGS and before[-1:].isdigit()
    if not shift or is_ordinal or core in ("TM", "SM") or not any(map(str.isalnum, core)):
        return text
    if shift < 0 and core.isdecimal():
        return text.translate(_LOWERED)  # The search then finds CO₂ for CO2.
    runs_on = (text[len(text.rstrip()) :] + after)[:1].isalnum()
    is_one_unit = re.fullmatch(r"\[[^][]*\]|\([^()]*\)", core) or (re.fullmatch(r"[-−]?\w+", core) and not runs_on)
    return text.replace(core, ("^" if shift > 0 else "_") + (core if is_one_unit else f"({core})"), 1)


def numeral(number: int, style: str) -> str:
    """A list item's number in a style that is named by its first: 1, 01, a, A, i or I. After z comes aa, then bb."""
    if style in ("a", "A") and 0 < number <= 26 * 30:
        text = string.ascii_lowercase[(number - 1) % 26] * ((number - 1) // 26 + 1)
    elif style in ("i", "I") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN.items():
            text, number = text + letters * (number // value), number % value
    else:
        text = f"{number:02}" if style == "01" else str(number)
    return text.upper() if style.isupper() else text


def integer(text: str | None, default: int = 0) -> int:
    """The whole number that an attribute starts with."""
    return int(match[0]) if text and (match := re.match(r"\s*-?\d{1,9}", text)) else default


def is_page_number(text: str) -> bool:
    """Whether a page's header or footer has nothing but its number, as in "Page 3 of 9"."""
    return bool(re.fullmatch(r"(?i)(?:\W|\d|page|of)*+", text))
