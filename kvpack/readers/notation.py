"""Plain text for what a page shows by other means: symbol fonts, tick boxes, exponents, list numbers and formulas."""

import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from kvpack.readers.archives import Element, attribute, child, children, name_of

TICKED, UNTICKED = "[x]", "[ ]"
SHIFTS = {"superscript": 1, "super": 1, "sup": 1, "subscript": -1, "sub": -1}  # As the formats name them.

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


def with_scripts(pieces: Iterable[tuple[str, int]]) -> str:
    """Join texts, each with its shift, and mark the superscripts and subscripts among them."""
    runs = [("".join(map(itemgetter(0), run)), shift) for shift, run in groupby(pieces, itemgetter(1))]
    texts = ["", *map(itemgetter(0), runs), ""]
    return "".join(_shifted(text, shift, texts[at], texts[at + 2]) for at, (text, shift) in enumerate(runs))


def _shifted(text: str, shift: int, before: str = "", after: str = "") -> str:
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
    """A list item's number in the style 1, 01, a, A, i or I. After z comes aa, then bb."""
    if style in ("a", "A") and 0 < number <= 26 * 30:
        text = string.ascii_lowercase[(number - 1) % 26] * ((number - 1) // 26 + 1)
    elif style in ("i", "I") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN.items():
            text, number = text + letters * (number // value), number % value
    else:
        text = f"{number:02}" if style == "01" else str(number)
    return text.upper() if style.isupper() else text


def is_page_number(text: str) -> bool:
    """Whether a page's header or footer has nothing but its number, as in "Page 3 of 9"."""
    return bool(re.fullmatch(r"(?i)(?:\W|\d|page|of)*+", text))


def mathml(element: Element) -> str:
    """A MathML formula on one line: (a+b)/2, x^2, sqrt(x)."""
    if (name := name_of(element)) in ("annotation", "annotation-xml", "mphantom"):
        return ""
    terms, text = [mathml(each) for each in element], element.text or ""
    first, second, third = [*terms, "", "", ""][:3]
    match name:
        case "msup" | "mover":
            return _scripts(first, "", second)
        case "msub" | "munder" | "msubsup" | "munderover":
            return _scripts(first, second, third)
        case "mmultiscripts":
            return _scripts(first, second, third) + "".join(f" {each}" for each in terms[3:] if each)
        case "mfrac":
            return _fraction(first, second, has_bar=element.get("linethickness", "1").rstrip("ptxem") != "0")
        case "msqrt":
            return _root("".join(terms), "")
        case "mroot":
            return _root(first, second)
        case "mfenced":
            return element.get("open", "(") + ", ".join(terms) + element.get("close", ")")
        case "mtable":
            return "; ".join(terms)
        case "mtr" | "mlabeledtr":
            return ", ".join(terms)
        case "mspace":
            return " "
    return _side_by_side([text if name == "mtext" else text.strip(), *terms])


def office_math(element: Element | None) -> str:
    """A formula in Office's markup (OMML) on one line."""
    if element is None or (name := name_of(element)).endswith("Pr") or name in ("del", "moveFrom", "phant"):
        return ""

    def term(tag: str) -> str:
        return office_math(child(element, tag))

    def setting(tag: str, default: str) -> str:
        value = attribute(child(element, f"{name}Pr", tag), "val")
        return default if value is None else value

    match name:
        case "t":
            return element.text or ""
        case "sSup" | "sSub" | "sSubSup":
            return _scripts(term("e"), term("sub"), term("sup"))
        case "sPre":
            return _scripts("", term("sub"), term("sup")) + " " + term("e")
        case "limLow":
            return _scripts(term("e"), term("lim"), "")
        case "limUpp":
            return _scripts(term("e"), "", term("lim"))
        case "f":
            return _fraction(term("num"), term("den"), has_bar=setting("type", "bar") != "noBar")
        case "rad":
            return _root(term("e"), term("deg"))
        case "nary":
            return _scripts(setting("chr", "∫"), term("sub"), term("sup")) + " " + term("e")
        case "d":
            inside = setting("sepChr", "|").join(map(office_math, children(element, "e")))
            return setting("begChr", "(") + inside + setting("endChr", ")")
        case "func":
            return f"{term('fName')} {term('e')}"
        case "acc":
            return term("e") + setting("chr", "\u0302")
        case "bar":
            return f"bar({term('e')})"
        case "m" | "eqArr" | "oMathPara":
            return "; ".join(filter(None, map(office_math, element)))
        case "mr":
            return ", ".join(map(office_math, children(element, "e")))
    return _side_by_side([office_math(each) for each in element])


def equation_field(code: str) -> str:
    """What Word's old EQ field shows: the word under a pronunciation guide, or else the formula's code."""
    if not code.lstrip().startswith("EQ "):
        return ""
    ruby = re.search(r"\(\\s\\up ?\d+\([^)]*\)[,;](.*)\)", code)
    return ruby[1] if ruby else code.strip().removeprefix("EQ ")


def _side_by_side(terms: Sequence[str]) -> str:
    """A space keeps a neighbour out of an exponent or a fraction: x^2 y, and 1 1/2."""
    pieces = [""]
    for term in filter(None, (re.sub("[\u2061-\u2064]", " ", each) for each in terms)):  # Invisible operators.
        left = pieces[-1]
        could_fuse = left[-1:].isalnum() and term[0].isalnum() and re.search("[_^/]", left + term)
        needs_space = could_fuse and (re.search(r"[_^/][-−]?\w+$", left[-40:]) or "/" in term or term[0].isdigit())
        pieces.append(f" {term}" if needs_space else term)
    return "".join(pieces)


def _scripts(base: str, low: str, high: str) -> str:
    if "/" in base and not base.endswith(")"):
        base = f"({base})"
    for text, shift, mark in ((low, -1, "_"), (high, 1, "^")):
        # A sign alone, such as the limit of a sum, is marked too. A prime is raised already.
        base += marked if (marked := _shifted(text, shift)) != text or not text.strip("′″'") else mark + text
    return base


def _fraction(top: str, bottom: str, *, has_bar: bool) -> str:
    if not has_bar:  # A binomial coefficient.
        return f"{top} over {bottom}"
    return "/".join(each if re.fullmatch(r"[\d.]+|\w|\([^()]*\)", each) else f"({each})" for each in (top, bottom))


def _root(body: str, degree: str) -> str:
    return f"({body})^(1/{degree})" if degree else f"sqrt({body})"
