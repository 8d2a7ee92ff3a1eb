"""kvpack search"""

from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.ask.options import Options
from kvpack.checks import check_question
from kvpack.cli import options, sources
from kvpack.cli.terminal import out, print_json, printable, progress_bars, tell

_PASSAGE_LINES = 3


def search(
    arguments: Annotated[
        list[str], Argument(metavar="(PACK | DIR)... QUERY", help="Where to look, then the query in quotes.")
    ],
    top_k: Annotated[int, Option(metavar="N", help="How many parts to show.")] = 5,
    where: options.Where = None,
    retriever: options.Retriever = None,
    as_json: options.Json = False,
) -> None:
    """Find the parts that match a query, by its words and its meaning.

    \b
    kvpack search packs/ "notice period"
    """
    paths, query = options.split_question(arguments, 'kvpack search packs/ "notice period"')
    check_question(query, "The query")
    searching: dict[str, Any] = {"top_k": top_k, "where": options.parse_where(where), "retriever": retriever}
    Options(**searching)  # A mistake in them is reported before the folder is indexed.
    with progress_bars() as progress:
        library = sources.open_library(paths, progress)
        found = library.search(query, **searching)
        if found and library.declines(query, where=searching["where"], retriever=retriever):
            tell("No passage clearly answers this. These are the nearest.", "yellow")
    if as_json:
        print_json([sources.as_json(source) for source in found])
    else:
        for rank, source in enumerate(found, 1):
            _print_source(rank, source)
    if not found:
        tell("Nothing matched. Try other words.", "yellow")
        raise Exit(1)


def _print_source(rank: int, source: "kvpack.Source") -> None:
    from rich.text import Text

    out.print(printable(f"{rank}. {sources.describe(source)}  [{source.score:.2f}]"), style="bold", soft_wrap=True)
    lines = Text(printable(" ".join(source.passages[0].text.split()))).wrap(out, max(out.width - 7, 20))
    for number, line in enumerate(lines[:_PASSAGE_LINES], 1):
        print(f"   {line.plain.rstrip()}{' ...' if number == _PASSAGE_LINES < len(lines) else ''}")
