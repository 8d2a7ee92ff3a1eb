"""Show answers, with their sources."""

import sys
from collections.abc import Sequence
from textwrap import shorten

import kvpack
from kvpack.cli import sources, summary
from kvpack.cli.terminal import printable, tell
from kvpack.errors import some_of

_SOURCES_SHOWN, _NEAREST_CHARACTERS = 5, 200


def print_stream(stream: "kvpack.AnswerStream") -> "kvpack.Answer":
    """Reasoning goes to standard error, so that a pipe gets the answer alone."""
    is_reasoning = False
    for piece in stream.pieces():
        if piece.reasoning:
            print(
                f"{'' if is_reasoning else 'Reasoning: '}{printable(piece.reasoning)}",
                end="",
                file=sys.stderr,
                flush=True,
            )
            is_reasoning = True
        if piece.text and is_reasoning:
            print("\n", file=sys.stderr)
            is_reasoning = False
        print(printable(piece.text), end="", flush=True)
    print()
    assert stream.answer is not None
    return stream.answer


def source_lines(answer: "kvpack.Answer", num_parts: int, quote: bool) -> list[str]:
    """None for one plain pack, where the source goes without saying."""
    read = answer.sources
    if not read or (num_parts == 1 and not read[0].passages and not read[0].is_pending):
        return []
    lines = [f"Sources (read {len(read):,} of {summary.count_of(num_parts, 'part')}):"]
    for source in read[:_SOURCES_SHOWN]:
        lines.append(f"  {sources.describe(source)}")
        if quote and source.passages and source is read[0]:
            lines.append(f"    > {' '.join(source.passages[0].text.split())}")
    return lines + ([f"  and {len(read) - _SOURCES_SHOWN:,} more"] if len(read) > _SOURCES_SHOWN else [])


def citation_lines(answer: "kvpack.Answer") -> list[str]:
    """Such as: [1] manual.pdf, page 6, Leave: "Staff get 27 days." """
    lines = []
    for number, citation in enumerate(answer.citations, 1):
        page, heading = citation.passage.page, citation.passage.heading
        place = ", ".join(filter(None, [citation.name, f"page {page}" if page else None, heading]))
        lines.append(f'[{number}] {place or "unnamed"}: "{" ".join(citation.quote.split())}"')
    return lines


def doubt_lines(answer: "kvpack.Answer") -> list[str]:
    """What a reader must know before trusting the answer."""
    lines = ["The documents seem to leave this question open, so the answer may be made up."] * answer.is_open
    if answer.unsupported:
        lines.append(f"Unsupported: what was read does not have {some_of(answer.unsupported)}.")
    return lines


def nearest_lines(nearest: "Sequence[kvpack.Source]") -> list[str]:
    lines = [
        f"  {sources.describe(each)}: {shorten(each.passages[0].text, _NEAREST_CHARACTERS, placeholder=' ...')}"
        for each in nearest
        if each.passages
    ]
    return ["The nearest passages:", *lines] if lines else []


def tell_grounds(answer: "kvpack.Answer") -> None:
    for line in citation_lines(answer) + nearest_lines(answer.nearest):
        tell(line, "dim")
    for line in doubt_lines(answer):
        tell(line, "yellow")


def note_cuts(answers: "list[kvpack.Answer]", max_new_tokens: int) -> None:
    if count := sum(answer.finish_reason == "loop" for answer in answers):
        which = "The answer" if len(answers) == 1 else f"{count} of {len(answers)} answers"
        tell(f"{which} kept repeating, so kvpack stopped there. Try a larger model, or --temperature 0.3.", "yellow")
    lengths = [len(answer.token_ids) for answer in answers if answer.finish_reason == "length"]
    which = "The answer was" if len(answers) == 1 else f"{len(lengths)} of {len(answers)} answers were"
    if lengths and min(lengths) < max_new_tokens:
        tell(f"{which} cut off: the model has no more positions. Rebuild with --part-tokens 1024.", "yellow")
    elif lengths:
        tell(f"{which} cut off at {max_new_tokens} tokens. Raise --max-new-tokens for more.", "yellow")
