"""Find the Markdown tables in a text, so that rows which are cut off from their header can be given it again."""

import re
from bisect import bisect_right
from typing import NamedTuple

_RULE = re.compile(r"(?m)^(?=[ :-]*+\|)(?=[ :|]*+-)[ :|-]++\n")  # The line under a header.
_ROWS = re.compile(r"(?:[^\n|]*+\|[^\n]*+\n?)*+")


def without_rules(text: str) -> str:
    """The text without the lines under its tables' headers, which cost a model tokens and say nothing."""
    return _RULE.sub("", text) if "|" in text else text


class Table(NamedTuple):
    start: int
    first_row: int
    end: int


class Tables:
    def __init__(self, text: str) -> None:
        self._text, self.all = text, list[Table]()
        place = 0
        while (rule := _RULE.search(text, place)) and (rows := _ROWS.match(text, place := rule.end())):
            start = text.rfind("\n", 0, max(0, rule.start() - 1)) + 1
            if "|" in text[start : rule.start()]:
                self.all.append(Table(start, rule.end(), place := rows.end()))

    def at(self, place: int) -> Table | None:
        """The table that a cut here would go through."""
        index = bisect_right(self.all, place - 1, key=lambda table: table.start) - 1
        return self.all[index] if index >= 0 and place < self.all[index].end else None

    def is_clean_cut(self, place: int) -> bool:
        """Whether a cut here leaves every row whole, and a header with its first row."""
        return (table := self.at(place)) is None or (place > table.first_row and self._text[place - 1] == "\n")

    def header_for(self, place: int) -> str:
        """The two lines that a text which starts here lacks, if it starts with a table's row."""
        table = self.at(place)
        return self._text[table.start : table.first_row] if table and self.is_clean_cut(place) else ""

    def without_header(self) -> str:
        """The text after the header that it starts with."""
        return self._text[self.all[0].first_row :] if self.all and self.all[0].start == 0 else self._text
