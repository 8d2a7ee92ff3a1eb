"""Tell which documents are versions of one another, and which of them a query means.

Two documents are versions if their names differ only in a date, a number or a word such as "old", and their texts are
alike. Minutes, invoices and other records of different dates are a series, and are all kept.
"""

import datetime
import heapq
import re
import zlib
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

import msgspec

from kvpack.search.words import MONTHS, YEAR

# The least share of their word pairs that two versions have in common.
_NEAR_EQUAL = 0.7  # If a date in their names is the only sign that they are versions.
_ALIKE = 0.1  # If there is another sign.
_SKETCH = 48  # That share is estimated from this many hashes of each text's word pairs.
_OPENING = 800  # A statement of when a document is valid is looked for in this many characters at its start.
_MAX_TEXT = 50_000
_MAX_COMPARED = 16
_RETIRED_STAGE, _DRAFT_STAGE = -2, -1

_OLD = r"old|older|archived?|archives|superseded|obsolete|deprecated|previous|outdated|retired|expired|bak"
_NEW = r"new|current|latest|final|updated|revised|neu"
_MARK = re.compile(rf"\b(?:{_OLD}|{_NEW}|drafts?|copy|versions?|edition)\b")
_VERSION = re.compile(r"\b(?:v|ver|version|rev|revision|edition)[ .:*]{0,4}(\d{1,3}(?:\.\d{1,3}){0,3})\b(?!-\d)")
_MONTH = "|".join(f"{month[:3]}(?:{month[3:]})?".lower() for month in MONTHS)
_DATE = re.compile(  # "2 May 2023", "May 2, 2023", "02.05.2023", "2023-05-02", "FY2023", or a year alone.
    rf"(?<![^\W_])(?:(?:(?P<day>\d\d?)(?:st|nd|rd|th)? )?(?P<name>{_MONTH})\.? (?:(?P<after>\d\d?)\w{{0,2}}, )?"
    r"|(?P<first>\d\d?)[./](?P<second>\d\d?)[./]|fy)?"
    rf"(?P<year>{YEAR})(?:[-. ]?(?P<month>0[1-9]|1[0-2])(?:[-. ]?(?P<last>[0-3]\d))?)?(?!\d)"
)
_VALID = re.compile(
    r"\b(?:(?:valid|applies|applicable|in force|in effect)[ _](?:from|since|as of)|effective|takes effect"
    r"|last (?:updated|revised)|gültig ab)[^\d\n]{0,24}\d.{0,24}"
)
_REPLACES = re.compile(r"\b(?:replaces|supersedes|ersetzt)\b")
_RETIRED = re.compile(
    r"(?m)^\W*(?:status\W+)?(?:superseded|obsolete|withdrawn|archived)\b"
    r"|\bthis (?:\w+ ){1,2}(?:is|was|has been) (?:superseded|replaced|withdrawn|no longer (?:valid|in force))"
)
# A document of a series records something that happened, so a later one does not replace an earlier one.
_SERIES = re.compile(
    r"\b(?:minute|meeting|agenda|note|invoice|inv|receipt|bill|order|offer|quote|report|review|result|account|statement"
    r"|newsletter|letter|e?mail|log|incident|postmortem|audit|survey|budget|sale|payslip|timesheet|standup|retro"
    r"|summary|update|release|changelog|journal|diary|protokoll|rechnung|bericht)s?\b"
)
# A standing document says what holds until its next version replaces it.
_STANDING = re.compile(
    r"\b(?:polic(?:y|ies)|handbook|manual|guide(?:line)?|terms|price|pricing|pricelist|rate|tariff|procedure|runbook"
    r"|rule|regulation|conduct|faq|instruction|specification|template|richtlinie)s?\b"
)
_EDITIONS = re.compile(
    r"\b(?:version|edition|revision|policy|rules?|rates?|terms|handbook|manual|guide|list|prices?|limit|document)\b"
)
_EARLIER = re.compile(rf"\b(?:(?<!how )(?<!years )(?:{_OLD}|earlier|former|prior|original))((?: \w+){{1,3}})")
_PAST = re.compile(r"\b(?:previously|formerly|old (?:and|vs) (?:the )?new|used to be|before the change)\b")
_PRESENT = re.compile(r"\b(?:now|today|current|currently|latest|this year|(?:and|to|than|with|vs) (?:the )?new)\b")

Date = tuple[int, int, int]  # Year, month and day. An unknown month or day is 0.


class Edition(msgspec.Struct, array_like=True, frozen=True):
    """What a document's name and opening say about its version."""

    name: str
    folder: str
    stem: str
    title: str
    """folder, stem and title have the words of its folders, file name and title, without marks such as v2 or old."""
    marks: str
    """The marks in its name, other than a date."""
    date: Date | None
    """Since when it is valid, if the opening says so, or else the date in its name."""
    is_date_stated: bool
    number: tuple[int, ...]
    stage: int
    """_RETIRED_STAGE if it is called old, _DRAFT_STAGE for a draft, 1 if it is called new, or else 0."""
    replaces: bool
    """Whether its opening says that it replaces another document."""
    sketch: tuple[int, ...]

    @property
    def words(self) -> str:
        """The words of its file name and title together, in a fixed order."""
        return " ".join(sorted({*self.stem.split(), *self.title.split()}))


class Version(NamedTuple):
    """A document that may be one of several versions, with the keys that its passages have in the index."""

    edition: Edition
    keys: tuple[str, ...]


class VersionChoice(NamedTuple):
    """Of one document's versions: those that a query means, and the others, the newest first."""

    meant: list[Version]
    others: list[Version]


def edition_of(name: str | None, title: str | None, texts: Sequence[str]) -> Edition:
    path = PurePosixPath((name or "")[-400:])
    file = path.stem if path.suffix[1:2].isalpha() else path.name
    folder, stem, heading = _plain(str(path.parent)), _plain(file), _plain((title or "")[:200])
    label, opening = f"{folder} / {stem}", texts[0][:_OPENING].lower()
    stated = next((date for line in _VALID.findall(opening) for date in _dates(line)), None)
    named = next((date for words in (stem, folder, heading) for date in _dates(words)), None)
    marks = _MARK.findall(label) + _VERSION.findall(label)
    number = _VERSION.search(label) or _VERSION.search(opening[:300])
    if re.search(rf"\b(?:{_OLD})\b", label) or _RETIRED.search(opening):
        stage = _RETIRED_STAGE
    else:
        stage = _DRAFT_STAGE if re.search(r"\bdrafts?\b", label) else int(bool(re.search(rf"\b(?:{_NEW})\b", label)))
    is_series = _kind(folder, stem, heading) == "series"
    words = re.findall(r"\w+", "".join(text[:_MAX_TEXT] for text in texts[:64])[:_MAX_TEXT].lower())
    hashes = {zlib.crc32(" ".join(pair).encode(errors="replace")) for pair in pairwise(words)}
    return Edition(
        name or "",
        _unmarked(folder, keep_dates=is_series),
        _unmarked(stem, keep_dates=is_series),
        _unmarked(heading, keep_dates=is_series),
        " ".join(marks),
        stated or named,
        stated is not None and not is_series,
        tuple(map(int, number[1].split("."))) if number else (),
        stage,
        bool(_REPLACES.search(opening)),
        tuple(heapq.nsmallest(_SKETCH, hashes)),
    )


class Versions:
    """The families of versions among some documents."""

    def __init__(self, versions: Iterable[Version]) -> None:
        # A document is compared only with the families that are filed under its file's name, its title or their words.
        families, places = list[list[Version]](), dict[tuple[str, ...], list[list[Version]]]()
        for version in sorted(versions, key=lambda each: (each.edition.stage == _RETIRED_STAGE, each.edition.name)):
            own, words = version.edition, version.edition.words
            shared = [("stem", own.folder, own.stem), ("words", own.folder, words), ("title", own.folder, own.title)]
            anywhere = [("stem", own.stem), ("words", words)]  # An archive may gather files from any folder.
            near = (
                family
                for place in (shared + anywhere if own.stage == _RETIRED_STAGE else shared)
                for family in places.get(place, [])[-_MAX_COMPARED:]
                if place[-1] and any(_are_versions(own, other.edition) for other in (family[0], family[-1]))
            )
            if (family := max(near, key=lambda each: _likeness(own, each[0].edition), default=None)) is None:
                families.append(family := [])
                for place in shared + anywhere:
                    places.setdefault(place, []).append(family)
            family.append(version)
        self._families = [family for family in families if len(family) > 1]

    def choose(self, query: str, keys: Collection[str] | None) -> list[VersionChoice]:
        """For each family, the versions that the query means. Only those under these keys take part."""
        allowed, choices = None if keys is None else set(keys), []
        query = query[-2000:].lower()
        for family in self._families:
            versions = _newest_first([each for each in family if allowed is None or not allowed.isdisjoint(each.keys)])
            if len(versions) > 1:
                meant = _meant(query, versions)
                choices.append(VersionChoice(meant, [each for each in versions if each not in meant]))
        return choices


def _are_versions(one: Edition, other: Edition) -> bool:
    """The weaker the signs in their names and openings, the more alike two texts must be."""
    folders = sorted((set(one.folder.split()), set(other.folder.split())), key=len)
    if not folders[0] <= folders[1]:
        return False
    likeness = _likeness(one, other)
    is_restated = one.is_date_stated and other.is_date_stated and one.date != other.date
    is_renumbered = bool(one.number and other.number) and one.number != other.number
    if one.stem != other.stem and one.words != other.words:  # Only the titles agree, as those of two clients' terms do.
        is_replaced = one.replaces != other.replaces or (one.stage == _RETIRED_STAGE) != (other.stage == _RETIRED_STAGE)
        return (is_restated or is_renumbered) and is_replaced and likeness >= _NEAR_EQUAL / 2
    kind = _kind(one.folder, one.stem, one.title)
    is_alike = likeness >= _ALIKE or (kind == "standing" and one.title == other.title)
    if is_restated or is_renumbered:
        return is_alike
    are_days = one.date != other.date and all(each.date and each.date[2] for each in (one, other))
    if are_days and kind != "standing":  # What is named after a day is mostly a record of that day.
        return False
    if one.marks != other.marks or one.stage != other.stage:
        return is_alike
    if one.date == other.date or kind == "series":
        return False
    return is_alike if kind == "standing" or one.replaces or other.replaces else likeness >= _NEAR_EQUAL


def _kind(folder: str, stem: str, title: str) -> Literal["series", "standing"] | None:
    """The last telling word of a name decides: a "report policy" is standing, and a "pricing report" is a series."""
    if re.search(r"\b(?:minutes|meetings|agenda)\b", f"{folder} {stem} {title}"):
        return "series"
    for words in (stem, title, folder):
        for word in reversed(words.split()):
            if _SERIES.fullmatch(word):
                return "series"
            if _STANDING.fullmatch(word):
                return "standing"
    return None


def _likeness(one: Edition, other: Edition) -> float:
    """An estimate of the Jaccard index of two texts' word pairs."""
    both = {*one.sketch} & {*other.sketch}
    lowest = sorted({*one.sketch, *other.sketch})[:_SKETCH]
    return len(both.intersection(lowest)) / max(len(lowest), 1)


def _newest_first(versions: list[Version]) -> list[Version]:
    """Versions that are called old, drafts, and versions that are not yet valid come last."""
    today, are_dated = datetime.date.today().timetuple()[:3], all(each.edition.date for each in versions)

    def rank(version: Version) -> tuple[object, ...]:
        own = version.edition
        # Beside "v1" or "2022", a plain name is the later one. Beside "v2" it is the earlier one.
        date, number = own.date or today, own.number or (1, 1000)
        order = (date, number, own.stage) if are_dated else (own.stage, number, date)
        return min(own.stage, 0), date <= today, *order, -len(own.name)

    return sorted(versions, key=rank, reverse=True)


def _meant(query: str, versions: list[Version]) -> list[Version]:
    """The versions that the query names by file, number, time or a word such as "old". By default, the first."""
    current = versions[0]
    files = [PurePosixPath(each.edition.name).name.lower() for each in versions]
    meant = [
        each
        for each, file in zip(versions, files, strict=True)
        if "." in file and (file if files.count(file) == 1 else each.edition.name.lower()) in query
    ]
    if meant:
        return [each for each in meant if not any(_is_in_name_of(each, other, query) for other in meant)]
    for asked in _VERSION.findall(query):
        number = tuple(map(int, asked.split(".")))
        meant += [each for each in versions if each.edition.number[: len(number)] == number][:1]
    for date in _dates_asked(query):
        valid = [each for each in versions if each.edition.date and each.edition.date <= date]
        latest = max(valid, key=lambda each: each.edition.date or (), default=None)
        if latest and (current.edition.date or date[0] == (latest.edition.date or (0,))[0]):
            meant.append(latest)
    if not meant and (_PAST.search(query) or any(map(_EDITIONS.search, _EARLIER.findall(query)))):
        earlier = [each for each in versions[1:] if each.edition.stage != _DRAFT_STAGE]
        meant += [each for each in earlier if (each.edition.date or ()) <= (current.edition.date or (9999,))][:1]
    if re.search(r"\bdraft\b", query):
        meant += [each for each in versions if each.edition.stage == _DRAFT_STAGE][:1]
    return [*meant, current] if not meant or _PRESENT.search(query) else meant


def _is_in_name_of(one: Version, other: Version, query: str) -> bool:
    """Whether the query has one's name only as the end of the other's, as "old/a.md" has "a.md"."""
    short, long = one.edition.name.lower(), other.edition.name.lower()
    return short != long and short in long and query.count(short) == query.count(long)


def _dates_asked(query: str) -> Iterable[Date]:
    """The last day of each time that the query asks about."""
    if "last year" in query:
        yield datetime.date.today().year - 1, 12, 31
    for match in _DATE.finditer(query):
        (year, month, day), before = _date(match), query[max(0, match.start() - 16) : match.start()]
        if re.match(r" ?(?:euro|pound|dollar|mile|km|kg|unit|word|hour|item|[$£€%])", query[match.end() :]):
            continue
        if re.search(r"\b(?:before|until|prior to) (?:the )?$", before):
            yield year, month, day - 1
        elif not re.search(r"(?:\b(?:since|(?:joined|started|hired|born) in) |[$£€#]|[a-z]-)$", before):
            yield year, month or 12, day or 31


def _dates(text: str) -> list[Date]:
    return [_date(match) for match in _DATE.finditer(text)]


def _date(match: re.Match[str]) -> Date:
    named = [month[:3].lower() for month in MONTHS].index(match["name"][:3]) + 1 if match["name"] else 0
    month = int(match["month"] or match["second"] or named)
    day = int(match["last"] or match["first"] or match["day"] or match["after"] or 0)
    return (int(match["year"]), day, month) if month > 12 else (int(match["year"]), month, day)


def _plain(name: str) -> str:
    return re.sub(r"[\s_/()-]+", " ", re.sub(rf"(?<=[a-z])(?=[A-Z]|{YEAR})", " ", name)).lower()


def _unmarked(words: str, *, keep_dates: bool) -> str:
    words = _MARK.sub(" ", _VERSION.sub(" ", words))
    return " ".join(re.findall(r"\w+", words if keep_dates else _DATE.sub(" ", words)))
