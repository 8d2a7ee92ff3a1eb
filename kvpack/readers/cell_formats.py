"""A spreadsheet's number as its cell shows it: 0.15 as 15%, and 45000 as a date."""

import datetime
import functools
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import NamedTuple

_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*\]|\[[^]]*\]|[_*].|((?i:general)|[#0?,.]+(?:[Ee][-+]0+)?)|(.)')
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)
_EPOCHS = {False: datetime.datetime(1899, 12, 30), True: datetime.datetime(1904, 1, 1)}


class _Section(NamedTuple):
    """The part of a format for positive numbers, for negative ones, or for zero."""

    before: str
    digits: str
    after: str
    is_percent: bool


def shown_number(stored: str | float, code: str, *, is_1904: bool = False) -> str:
    """Dates are in ISO 8601, since 03/04 means two days. A format that is not understood gives the bare number."""
    try:
        number = Decimal(f"{float(stored):.15g}")
        if kind := _date_kind(code):
            return _date(float(number), kind, is_1904)
        return _formatted(number, _sections(code))
    except (ValueError, ArithmeticError):
        return str(stored)


@functools.lru_cache(1024)
def _date_kind(code: str) -> str | None:
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format

    if not is_date_format(code):
        return None
    letters = re.sub(r'"[^"]*"|\[[^]]*\]|\\.', "", code.lower())
    has_date = "y" in letters or "d" in letters or "mmm" in letters
    return "duration" if is_timedelta_format(code) else "date" if has_date else "time"


def _date(days: float, kind: str, is_1904: bool) -> str:
    seconds = round(days * 86400)
    if kind != "date":
        minutes, rest = divmod(abs(seconds) if kind == "duration" else seconds % 86400, 60)
        return f"{'-' * (seconds < 0)}{minutes // 60:02}:{minutes % 60:02}" + (f":{rest:02}" if rest else "")
    # Excel counts a 29 February in 1900.
    return iso_date(str(_EPOCHS[is_1904] + datetime.timedelta(days=days < 60 and not is_1904, seconds=seconds)))


def iso_date(moment: str) -> str:
    return moment.replace("T", " ").removesuffix(" 00:00:00").removesuffix(":00")


@functools.lru_cache(1024)
def _sections(code: str) -> list[_Section | None]:
    sections: list[_Section | None] = []
    texts, digits, is_percent = [""], list[str](), False
    for quoted, escaped, currency, number, other in _TOKEN.findall(code[:255] + ";"):
        if other == ";":
            is_understood = len(digits) <= 1 and not re.search(r"\[[<>=]", code)
            sections.append(
                _Section(texts[0], "".join(digits), "".join(texts[1:]), is_percent) if is_understood else None
            )
            texts, digits, is_percent = [""], [], False
        elif number or other == "@":
            digits.append(number or "General")
            texts.append("")
        else:
            texts[-1] += quoted + escaped + currency + other
            is_percent |= other == "%"
    return sections


def _formatted(number: Decimal, sections: list[_Section | None]) -> str:
    index = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    if (section := sections[index]) is None:
        return f"{number:f}"
    before, digits, after, is_percent = section
    size = abs(number).scaleb(2 if is_percent else 0)
    whole, _, decimals = digits.rstrip(",").partition(".")
    if "e" in digits.lower():  # General, or scientific.
        text = f"{size:f}" if not size or abs(size.adjusted()) < 15 else f"{size:E}"
    elif not digits.strip("?"):
        text = ""
    else:
        size = size.scaleb(-3 * (len(digits) - len(digits.rstrip(","))))  # A comma at the end counts in thousands.
        text = f"{size.quantize(Decimal(1).scaleb(-len(decimals)), context=_WIDE):{',' if ',' in whole else ''}f}"
        left, _, right = text.partition(".")
        right = right.rstrip("0").ljust(decimals.count("0"), "0")
        text = left.zfill(whole.count("0")) + (f".{right}" if right else "")
    # A negative number that only its colour marks gets a sign too.
    sign = "-" if number < 0 and text and not set("-(−") & set(before + after if index else "") else ""
    return (sign + before + text + after).strip()
