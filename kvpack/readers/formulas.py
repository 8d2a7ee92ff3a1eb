"""Formulas, from MathML or Office's own markup, on one line: (a+b)/2, x^2, sqrt(x)."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvpack.readers.archives import Element, attribute, child, name_of
from kvpack.readers.symbols import shifted


class MathNode(NamedTuple):
    """An element of MathML, whichever parser read it."""

    name: str
    text: str
    attributes: dict[str, str]
    children: Sequence["MathNode"]


def from_xml(element: Element) -> MathNode:
    return MathNode(name_of(element), element.text or "", dict(element.items()), [from_xml(each) for each in element])


def mathml(node: MathNode) -> str:
    if node.name in ("annotation", "annotation-xml", "mphantom"):
        return ""
    parts = [mathml(each) for each in node.children]
    first, second, third = [*parts, "", "", ""][:3]
    match node.name:
        case "msup" | "mover":
            return _scripts(first, "", second)
        case "msub" | "munder" | "msubsup" | "munderover":
            return _scripts(first, second, third)
        case "mmultiscripts":
            return _scripts(first, second, third) + "".join(f" {each}" for each in parts[3:] if each)
        case "mfrac":
            is_binomial = node.attributes.get("linethickness", "1").rstrip("ptxem") == "0"
            return f"{first} over {second}" if is_binomial else _fraction(first, second)
        case "msqrt":
            return _root("".join(parts), "")
        case "mroot":
            return _root(first, second)
        case "mfenced":
            return node.attributes.get("open", "(") + ", ".join(parts) + node.attributes.get("close", ")")
        case "mtable":
            return "; ".join(parts)
        case "mtr" | "mlabeledtr":
            return ", ".join(parts)
        case "mspace":
            return " "
    return _row([node.text if node.name == "mtext" else node.text.strip(), *parts])


def office_math(element: Element | None) -> str:
    if element is None or (name := name_of(element)).endswith("Pr") or name in ("del", "moveFrom", "phant"):
        return ""

    def part(own: str) -> str:
        return office_math(child(element, own))

    def setting(own: str, default: str) -> str:
        value = attribute(child(element, f"{name}Pr", own), "val")
        return default if value is None else value

    def each(own: str) -> list[str]:
        return [office_math(one) for one in element if name_of(one) == own]

    match name:
        case "t":
            return element.text or ""
        case "sSup" | "sSub" | "sSubSup":
            return _scripts(part("e"), part("sub"), part("sup"))
        case "sPre":
            return _scripts("", part("sub"), part("sup")) + " " + part("e")
        case "limLow":
            return _scripts(part("e"), part("lim"), "")
        case "limUpp":
            return _scripts(part("e"), "", part("lim"))
        case "f":
            is_binomial = setting("type", "bar") == "noBar"
            return f"{part('num')} over {part('den')}" if is_binomial else _fraction(part("num"), part("den"))
        case "rad":
            return _root(part("e"), part("deg"))
        case "nary":
            return _scripts(setting("chr", "∫"), part("sub"), part("sup")) + " " + part("e")
        case "d":
            return setting("begChr", "(") + setting("sepChr", "|").join(each("e")) + setting("endChr", ")")
        case "func":
            return f"{part('fName')} {part('e')}"
        case "acc":
            return part("e") + setting("chr", "\u0302")
        case "bar":
            return f"bar({part('e')})"
        case "m" | "eqArr" | "oMathPara":
            return "; ".join(filter(None, map(office_math, element)))
        case "mr":
            return ", ".join(each("e"))
    return _row([office_math(one) for one in element])


def _row(parts: Sequence[str]) -> str:
    """A space keeps a neighbour out of an exponent or a fraction: x^2 y, and 1 1/2."""
    pieces: list[str] = []
    for part in filter(None, (re.sub("[\u2061-\u2064]", " ", each) for each in parts)):
        are_touching = pieces and pieces[-1][-1].isalnum() and part[0].isalnum()
        pieces.append(
            " " + part if are_touching and re.search("[_^/]", pieces[-1] + part) and _joins(pieces[-1], part) else part
        )
    return "".join(pieces)


def _joins(left: str, right: str) -> bool:
    return bool(re.search(r"[_^/][-−]?\w+$", left[-40:]) or "/" in right or right[0].isdigit())


def _scripts(base: str, low: str, high: str) -> str:
    if "/" in base and not base.endswith(")"):
        base = f"({base})"
    for text, shift, mark in ((low, -1, "_"), (high, 1, "^")):
        # A sign alone, such as the limit of a sum, is marked too. A prime is raised already.
        base += own if (own := shifted(text, shift)) != text or not text.strip("′″'") else mark + text
    return base


def _fraction(top: str, bottom: str) -> str:
    return "/".join(each if re.fullmatch(r"[\d.]+|\w|\([^()]*\)", each) else f"({each})" for each in (top, bottom))


def _root(body: str, degree: str) -> str:
    return f"({body})^(1/{degree})" if degree else f"sqrt({body})"


def equation_field(code: str) -> str:
    """What Word's old EQ field shows: the word under a reading, or else the formula as the field writes it."""
    if not code.lstrip().startswith("EQ "):
        return ""
    ruby = re.search(r"\(\\s\\up ?\d+\([^)]*\)[,;](.*)\)", code)
    return ruby[1] if ruby else code.strip().removeprefix("EQ ")
