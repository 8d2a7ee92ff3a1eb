"""A number or a date as its cell shows it, by one of Excel's format codes (ECMA-376, 18.8.31).

The one library for this, ssf, has had no release since 2020.
"""

import datetime
import functools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import NamedTuple

# Quoted text, an escaped character, a currency, anything else in brackets, padding, or the rest.
_TOKEN = re.compile(r'(?s)"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*\]|\[([^]]*)\]|[_*].|((?i:general|e[-+][0#]+)|.)')
_CONDITION = re.compile(r"(<>|[<>]?=?) *(-?[\d.]+)")
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
_FRACTION = re.compile(r"(?:([#0?,]+)\0+)?[#0?]+\0*/\0*([#0?]+|[1-9]\d*)")
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)
_LITERAL, _GENERAL = "\0", "@"
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


class _Section(NamedTuple):
    """A format has up to three: for positive numbers, for negative ones and for zero, unless they have conditions."""

    form: str
    """A character for each token."""
    texts: list[str]
    """What each token shows if it gets no digit."""
    condition: tuple[str, Decimal] | None


def shown_number(stored: str | float, code: str, *, is_1904: bool = False) -> str:
    """0.15 as 15%. An unknown format gives the bare number. A whole date is in ISO 8601, since 03/04 is ambiguous."""
    try:
        number = Decimal(f"{float(stored):.15g}")
        if code == "General":
            return _general(number)
        sections = _sections(code)
        if letters := _time_letters(code):
            return _shown_time(float(number), letters, is_1904)
        section, is_for_negatives = _choose(number, sections)
        text = _shown_size(abs(number), section)
        # A negative number that only its colour marks gets a sign too.
        is_marked = is_for_negatives and re.search("(?i)[-(−]|[cd]r", "".join(section.texts))
        return "-" * (number < 0 and not is_marked and bool(re.search("[1-9]", text))) + text
    except (ValueError, ArithmeticError):
        return str(stored)


def iso_date(moment: str) -> str:
    return moment.replace("T", " ").removesuffix(" 00:00:00").removesuffix(":00")


@functools.lru_cache(1024)
def _sections(code: str) -> list[_Section]:
    sections, form, texts, condition = [], "", list[str](), None
    for quoted, escaped, currency, bracketed, other in _TOKEN.findall(code[:255].removesuffix("\\") + ";"):
        if other == ";":
            sections.append(_Section(form, texts, condition))
            form, texts, condition = "", [], None
        elif (match := _CONDITION.fullmatch(bracketed)) and match[1]:
            condition = _COMPARISONS[match[1]], Decimal(match[2])
        elif len(other) > 1 or other == _GENERAL:
            form, texts = form + (_GENERAL if other[-1] in "lL@" else "E"), [*texts, ""]
        elif other and other in "#?.,%/0123456789":
            form, texts = form + other, [*texts, "" if other in "#?.,0" else other]
        else:
            form, texts = form + _LITERAL, [*texts, quoted + escaped + currency + other]
    return sections[:3]


def _choose(number: Decimal, sections: list[_Section]) -> tuple[_Section, bool]:
    """The section, and whether it is only for negative numbers."""
    usual = [("gt" if sections[2:] else "ge", Decimal(0)), ("lt", Decimal(0))]
    for at, section in enumerate(sections):
        condition = section.condition or (None if at == len(sections) - 1 else usual[at])
        if condition is None or getattr(operator, condition[0])(number, condition[1]):
            return section, at > 0 or (section.condition is not None and section.condition[1] <= 0)
    return _sections("General")[0], False


def _general(number: Decimal) -> str:
    return f"{number:f}" if not number or abs(number.adjusted()) < 15 else f"{number:E}"


def _shown_size(size: Decimal, section: _Section) -> str:
    form, texts = section.form, section.texts.copy()
    size, places = size.scaleb(2 * form.count("%")), [at for at, token in enumerate(form) if token in "#0?"]
    if _GENERAL in form or "E" in form:
        texts[form.replace("E", _GENERAL).index(_GENERAL)] = _general(size.normalize())
    elif fraction := _FRACTION.search(form):
        texts[slice(*fraction.span())] = [_shown_fraction(Fraction(size), fraction[1] is not None, fraction[2])]
    elif form.strip(f"{_LITERAL}?"):  # Accounting formats pad their dash for zero with question marks.
        point = form.index(".") if "." in form else len(form)
        wholes, decimals = [at for at in places if at < point], [at for at in places if at > point]
        # Each comma after the digits divides by a thousand.
        size = size.scaleb(-3 * sum(map(len, re.findall(r"(?<=[#0?]),+(?![#0?,])", form))))
        left, _, right = f"{size.quantize(Decimal(1).scaleb(-len(decimals)), context=_ROUNDING):f}".partition(".")
        right = right.rstrip("0").ljust(len("".join(form[at] for at in decimals).rstrip("#?")), "0")
        left = left.zfill(len("".join(form[at] for at in wholes).lstrip("#?")))
        digits = list(left)
        if re.search(r"[#0?],[#0?]", form[:point]):
            for at in range(len(left) - 4, -1, -3):
                digits[at] += ","
        for at in reversed(wholes):  # The first place takes all the digits that are left.
            count = len(digits) if at == wholes[0] else 1
            texts[at], digits = "".join(digits[-count:]), digits[:-count]
        for at, digit in zip(decimals, right, strict=False):
            texts[at] = digit
        if decimals:
            texts[point] = "".join(digits) + "." * bool(right)
    return "".join(texts).strip()


def _shown_fraction(size: Fraction, has_whole: bool, below: str) -> str:
    is_fixed = below[0] not in "#0?"
    denominator = int(below) if is_fixed else size.limit_denominator(10 ** len(below) - 1).denominator
    whole, rest = divmod(count := round(size * denominator), denominator)
    if not has_whole:
        return f"{count}/{denominator}"
    return f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)


@functools.lru_cache(1024)
def _time_letters(code: str) -> str:
    """What a format shows of a moment, such as "dd mm yyyy", or "[]" for a duration. Empty for any other format."""
    first = re.sub(r'"[^"]*"|[\\_*].', " ", code.lower()).partition(";")[0]  # Without literal text.
    if re.search(r"\[(hh?|mm?|ss?)\]", first):
        return "[]"
    return " ".join(re.findall(r"y+|d+|m+|h+|s+|aaaa?", re.sub(r"\[[^]]*\]|am/pm|general", " ", first)))


def _shown_time(days: float, letters: str, is_1904: bool) -> str:
    seconds, fields = round(days * 86400), letters.replace("a", "d").split()
    has_time, has_year = "h" in letters or "s" in letters, "y" in letters
    if letters == "[]" or (has_time and not re.search("[yda]|mmm", letters)):
        minutes, rest = divmod(abs(seconds) if letters == "[]" else seconds % 86400, 60)
        return f"{'-' * (seconds < 0)}{minutes // 60:02}:{minutes % 60:02}" + (f":{rest:02}" if rest else "")
    # Excel counts a 29 February in 1900, so the days before that are counted from one day later.
    epoch = datetime.datetime(1904, 1, 1) if is_1904 else datetime.datetime(1899, 12, 31 if days < 60 else 30)
    moment = epoch + datetime.timedelta(seconds=seconds)
    names = [_DAYS.split()[moment.weekday()]] * any(each.startswith("ddd") for each in fields)
    has_day, has_month = "d" in fields or "dd" in fields, "m" in re.sub(r"h+ m+|m+ s+", "", letters)
    if has_day and (has_month or has_year):
        return " ".join([*names, iso_date(str(moment))])
    names += [str(moment.day)] * has_day + [_MONTHS.split()[moment.month - 1]] * has_month
    return " ".join(names + [str(moment.year)] * has_year + [f"{moment:%H:%M}"] * has_time)
