"""The names that a query can give exactly: codes, clause numbers and file names. Each becomes a term of the index.

A name gives the same term however it is typed:

    ktr-40-20, =ktr4020   the code KTR-40-20, "ktr 40 20" or ktr40/20, with its groups and without
    ~ktr-40               some groups of a longer code
    ktr-*                 any code with these letters
    §4.2, §clause:4.2     a numbered division, without and with its kind
    §clause               a text that calls its divisions clauses
    /offer.html           a file
    !ktr-40-20, !§4.2     what a passage is about, and does not merely mention or continue
"""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from kvpack.documents.passages import Passage
from kvpack.format.document import LONGEST_HEADING
from kvpack.format.header import SourceInfo
from kvpack.search.words import MONTHS, WORD, YEAR, words_of

ABOUT = "!"
_MAX_RUNS = 8  # A run is a group of letters or of digits: KTR40-20 has three.
_MAX_PIECES = 5  # A code that is typed with spaces has up to this many words.

_TOKEN = re.compile(r"[A-Za-z0-9]+(?:[-_./][A-Za-z0-9]+)*")
_RUN = re.compile(r"[a-z]+|[0-9]+")
_DASHES = dict.fromkeys(range(0x2010, 0x2016), "-")
_SPACED_CODE = re.compile(
    r"\b(?!EUR|GBP|USD|CHF|[AI] )[A-Z]{1,6} [0-9]{2,}(?:[- ][0-9]+\b)*(?:[- ]?[A-Z]\b)?(?![\w.,]?\d)"
)
_NO_CODE = re.compile(  # Such as v2, FY-24, Q3 and 5pm.
    r"(?:v|rev)-\d\d?(?:-\d+)*|(?:fy|cy|eur|gbp|usd)-[\d-]+|[qh]-\d(?:-\d+)?|\d\d?(?:-\d+)?(?:-[a-z]+)+"
)
_AMOUNT = re.compile(r"(?i)\d{3}[a-z]+|\d+(?:0[a-z]+|-[a-z]{3,}.*|[a-z]{2,})|\d+\.\d+[a-z]+")  # 125kg, but not 125-B.
_NUMBERED = re.compile(r"(?i)\b(?:error|fault|code|alarm|room|bay|gate|form|model|type) \d\d?(?![.,-]?\w)")
_YEAR = re.compile(YEAR)
_DATE = re.compile(rf"{YEAR}(?:-\d\d?){{1,2}}|(?:\d\d?-){{1,2}}(?:19|20)?\d\d|{YEAR}-{YEAR}")
_ID_WORDS = "error|code|fault|invoice|order|ticket|case|account|id|no|nr|number|ref|reference|room|part|item|sku|po"
_BEFORE_ID = re.compile(rf"(?i)(?:\b(?:{_ID_WORDS})\.?:? |#)\Z")
_REFERENCE = re.compile(r"(?im)^[\w *]{0,24}\b(?:reference|ref|number|no|id)\b[.*]*:[ *]*(\S+) *$")
_FILE = re.compile(r"[\w-][\w.-]{0,120}\.[A-Za-z][A-Za-z0-9]{1,4}\b")

_CLAUSES = ("clause", "section", "article", "paragraph", "rule", "point", "item", "step")
_ANNEXES = ("part", "appendix", "annex", "schedule", "exhibit", "table", "figure")  # Each is numbered on its own.
_KINDS = {kind: kind for kind in (*_CLAUSES, "chapter", *_ANNEXES)} | {
    **{"§": "section", "sec": "section", "subsection": "section", "subclause": "clause", "cl": "clause"},
    **{"art": "article", "para": "paragraph", "ch": "chapter", "chap": "chapter", "fig": "figure"},
    **{"abschnitt": "section", "ziffer": "clause", "artikel": "article", "kapitel": "chapter", "chapitre": "chapter"},
}
_SPELLED = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
eighteen nineteen twenty"""
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_ROMAN = [
    tens * "x" + ones for tens in range(4) for ones in ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
]
_HAN = [tens + ones for tens in ("", "十", "二十", "三十") for ones in ("", *"一二三四五六七八九")]
_VALUES = {
    word: str(value)
    for row in (_SPELLED.split(), _ORDINALS.split(), _ROMAN[1:], _HAN[1:])
    for value, word in enumerate(row, start=1)
}
_DIGITS = r"\d{1,3}(?:\.\d{1,3}){0,4}"
_NUMBER = rf"(?:{_DIGITS}[a-z]?|{'|'.join(_SPELLED.split())}|[ivx]{{1,7}}|[a-h])(?!\.?\w)"
_KIND = rf"(?<!\w)({'|'.join(_KINDS)})s?(?:\.? ?(?=\d)|\.? (?:no\.? |number |#)?)"
_LABEL = re.compile(  # A line that opens a division: "Clause 4.2", "4.2 Fees" or "IV. Fees".
    rf"(?im)^[#*_ ]{{0,12}}(?:{_KIND}({_NUMBER})(?=[.:)*]| ?$| [-(]| +(?-i:[^a-z]))"
    rf"|(?:\(?({_DIGITS})[.)]?|((?-i:[IVX]{{1,7}}))\.)[*_]*[ \t]+(?-i:(?![a-z\d])))"
)
_ASKED_LABEL = re.compile(  # In a query: "clauses 2 and 3", "the third chapter" or "what does 4.2 say".
    rf"(?i){_KIND}({_NUMBER}(?:(?:, ?| and | or | & ){_DIGITS}\b){{0,5}})"
    rf"|\b({'|'.join(_ORDINALS.split())}|\d+(?=st|nd|rd|th))(?:st|nd|rd|th)? (clause|section|chapter|article)\b"
    r"|\b(?:does|in|under|is|about|explain) (\d{1,2}(?:\.\d{1,2}){1,3})(?=[?.]?\s*$| (?:say|of|about|mean|cover))"
)
_HAN_LABEL = re.compile(r"(?m)(^[# ]*)?第 ?([一二三四五六七八九十]{1,3}|\d{1,3}) ?[章条节]")


class Code(NamedTuple):
    """Some characters of a query that may be a code."""

    start: int
    end: int
    runs: tuple[str, ...]
    """Its groups of letters and of digits, in lower case."""
    is_plain: bool
    """Whether it clearly looks like a code, and not like a word beside a number or an amount."""

    @property
    def terms(self) -> list[str]:
        """The terms that it may be indexed under, the most exact first."""
        return _code_terms(self.runs)

    @property
    def family(self) -> list[str]:
        """The term that it shares with codes of the same letters, if it has enough digits to be taken for one."""
        return _family(self.runs) if self.is_plain or len(self.runs[-1]) > 2 else []


class Label(NamedTuple):
    """A clause, chapter or the like that a query names."""

    start: int
    end: int
    kind: str
    number: str

    @property
    def terms(self) -> list[str]:
        """A passage that has one of these terms belongs to the division."""
        numbered = [] if self.kind in _ANNEXES else [f"§{self.number}"]
        steps = [f"§step:{self.number}"] if self.kind in _CLAUSES else []
        return [f"§{self.kind}:{self.number}", *numbered, *steps]

    @property
    def hints(self) -> dict[str, float]:
        """Terms that favour the likeliest of several divisions with this number, with their BM25 bonuses."""
        return {f"§{self.kind}:{self.number}": 3, f"{ABOUT}§{self.number}": 1.5, f"§{self.kind}": 1}


def normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_DASHES)


def title_words(source: SourceInfo) -> str:
    """What each passage of a document is indexed under: its title, and what its path adds to that."""
    path, title = PurePosixPath(source.name or ""), (source.title or "")[:LONGEST_HEADING]
    known = set(WORD.findall(title.lower()))
    names = [re.sub(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name) for name in (*path.parent.parts[-3:], path.stem)]
    names = [name for name in names if not known.issuperset(WORD.findall(name.lower()))]
    if date := re.search(rf"(?<!\d){YEAR}[-_](0[1-9]|1[0-2])(?!\d)", source.name or ""):
        month = MONTHS[int(date[1]) - 1]
        if month.lower() not in known:
            names.append(month)
    return f"{' '.join(names)[-LONGEST_HEADING:]} {title}".strip()


def document_terms(name: str | None, opening: str) -> set[str]:
    """The terms of all the passages of a document: its file's name, and a reference that it opens with."""
    references = _REFERENCE.findall(normalised(opening[:600]))
    own = _codes_in(references[0]) if len(references) == 1 else ()
    return {*own, *file_terms(PurePosixPath(name or "").name[-200:].rpartition(" ")[2])}


def kind_terms(text: str) -> set[str]:
    """The terms for what a text calls its own divisions, such as clauses or sections."""
    return {f"§{kind.lower()}" for kind in re.findall(r"(?i)\b(clause|section|article|chapter)s? \d", text)}


def passage_terms(passage: Passage, context: str, headings: tuple[str, ...]) -> set[str]:
    text = normalised(passage.text)
    terms = {*_codes_in(text), *_codes_in(normalised(context))}
    for heading in map(normalised, headings):
        terms.update(term for term in _labels_in(f"# {heading}") if not term.startswith(ABOUT))
    openings = [normalised(passage.heading or ""), *re.findall(r"(?m)^[-#*|` ]*(\S+)", text)]
    return terms | set(_labels_in(text)) | {ABOUT + term for term in _codes_in("\n".join(openings))}


def file_terms(text: str) -> list[str]:
    return [f"/{name.lower()}" for name in _FILE.findall(text)]


def labels_asked(query: str) -> Iterator[Label]:
    for match in _ASKED_LABEL.finditer(query):
        kind = _KINDS.get((match[1] or match[4] or "clause").lower(), "clause")
        for number in re.split(r"(?i), ?| and | or | & ", match[2] or match[3] or match[5]):
            is_word = number in ("a", "i") or (number == "I" and kind in _CLAUSES[4:])  # As in "the step I missed".
            if not is_word:
                yield Label(*match.span(), kind, _as_digits(number))
    for match in _HAN_LABEL.finditer(query):
        yield Label(*match.span(), "chapter", _as_digits(match[2]))


def codes_asked(query: str) -> Iterator[Code]:
    """Each stretch of the query that may be a code. Of those that start at one place, the longest comes first."""
    tokens = list(_TOKEN.finditer(query))
    for at, first in enumerate(tokens):
        stretch = [first]
        for token in tokens[at + 1 : at + _MAX_PIECES] if first[0].isupper() or words_of(first[0]) else ():
            if query[stretch[-1].end() : token.start()] not in (" ", " - "):
                break
            stretch.append(token)
        for last in reversed(stretch):
            runs = _runs(typed := query[first.start() : last.end()])
            if _code_terms(runs):
                is_plain = _is_plain(typed, query[max(0, first.start() - 12) : first.start()])
                yield Code(first.start(), last.end(), runs, is_plain)


def looks_alike(code: Code, text: str) -> bool:
    """Whether the text has a code that could be taken for this one."""
    text = normalised(text)
    for typed in (*_TOKEN.findall(text), *_SPACED_CODE.findall(text)):
        if not _code_terms(runs := _runs(typed)):
            continue
        if runs[0] == code.runs[0] and runs[0].isalpha() and code.runs[1].isdigit():
            return True
        if code.is_plain and not _DATE.fullmatch("-".join(runs)):
            numbers = {run for run in runs if run.isdigit() and len(run) > 2}
            is_bare = len(code.runs) == 1 and len(code.runs[0]) in map(len, numbers)
            if is_bare or _shape(runs) == _shape(code.runs) or numbers.intersection(code.runs):
                return True
    return False


def _is_plain(typed: str, before: str) -> bool:
    runs = _runs(typed)
    if " " in typed:
        return bool(_SPACED_CODE.fullmatch(typed)) and not _YEAR.fullmatch(runs[1])
    if _AMOUNT.fullmatch(typed):
        return False
    if not "".join(runs).isdigit():
        return sum(map(str.isdigit, typed)) > 1 or "-" in typed or len(typed) == 2
    if before.endswith(tuple("$£€,")) or "." in typed or _DATE.fullmatch("-".join(runs)) or _YEAR.fullmatch(typed):
        return False
    if typed.endswith("00") and not re.search(r"(?i)error|code|#", before):
        return False
    return bool(_BEFORE_ID.search(before)) or max(map(len, runs)) > 4 or len(runs) > 2


def _shape(runs: tuple[str, ...]) -> list[int]:
    return [len(run) if run.isdigit() else -len(run) for run in runs]


def _family(runs: tuple[str, ...]) -> list[str]:
    is_lettered = len(runs) > 1 and runs[0].isalpha() and runs[1].isdigit() and _code_terms(runs)
    return [f"{runs[0]}-*"] if is_lettered and not (len(runs) == 2 and _YEAR.fullmatch(runs[1])) else []


def _runs(typed: str) -> tuple[str, ...]:
    return tuple(_RUN.findall(typed.lower()))


def _code_terms(runs: tuple[str, ...]) -> list[str]:
    exact, joined = "-".join(runs), "".join(runs)
    if joined.isalpha() or len(runs) > 2 * _MAX_RUNS or len(joined) > 64 or _NO_CODE.fullmatch(exact):
        return []
    if joined.isdigit() and len(joined) < 5:
        return [exact] if len(runs) == 1 and len(joined) > 2 else []
    return [exact, f"={joined}"] if joined else []


def _codes_in(text: str) -> Iterator[str]:
    """The terms of the codes in a text, and those of their first groups, their last groups and each single one."""
    yield from (term for typed in _NUMBERED.findall(text) for term in _code_terms(_runs(typed)))
    for typed in (*_TOKEN.findall(text), *_SPACED_CODE.findall(text)):
        if typed.isalpha():
            continue
        runs = _runs(typed)
        if re.fullmatch(r"\d+\.\d+", typed):  # 486.05 is not 48605.
            yield "-".join(runs)
            continue
        yield from _code_terms(runs) + _family(runs)
        if "/" in typed:
            yield from (term for piece in typed.split("/") for term in _code_terms(_runs(piece)))
        if len(runs) > 1:
            pieces = [runs[:size] for size in range(2, min(len(runs), _MAX_RUNS))]
            pieces += [runs[size:] for size in range(1, min(len(runs) - 1, _MAX_RUNS))] + [(run,) for run in runs]
            yield from (f"~{terms[0]}" for piece in pieces if (terms := _code_terms(piece)))


def _labels_in(text: str) -> Iterator[str]:
    for match in _LABEL.finditer(text):
        kind, number = _KINDS.get((match[1] or "").casefold()), _as_digits(match[2] or match[3] or match[4])
        if kind:
            yield f"§{kind}:{number}"
        line, _, rest = text[match.start() : match.start() + 200].partition("\n")
        is_heading = line.startswith(("#", "*")) or line.isupper() or _is_title(line, rest)
        if kind in _ANNEXES or kind == "step":
            yield f"{ABOUT}§{number}"
        elif kind or "." in number or is_heading:
            pieces = number.split(".")
            yield from (f"§{'.'.join(pieces[:size])}" for size in range(1, len(pieces) + 1))
            yield f"{ABOUT}§{number}"
        elif re.search(r"[.)]", match[0]):
            yield f"§step:{number}"
    for match in _HAN_LABEL.finditer(text):
        if match[1] is not None:
            yield from (f"§{_as_digits(match[2])}", f"{ABOUT}§{_as_digits(match[2])}")


def _is_title(line: str, rest: str) -> bool:
    """Whether a numbered line is a heading, and not a step of a list. rest is the text after it."""
    is_short = len(line) < 80 and not line.rstrip().endswith(tuple(".,;:"))
    return is_short and bool(re.match(r"\n(?!\d+\. )|\d+\.\d|[A-Z]", rest))


def _as_digits(number: str) -> str:
    return _VALUES.get(number.lower(), number.lower().lstrip("0") or "0")
