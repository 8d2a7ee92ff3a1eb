"""Long stories cut into parts as if the model's window were short, beside the same stories read whole.

The stories' own questions are scored by ROUGE-L, and summaries also by how well its sentences follow the story's
order. The questions on order are made from the stories' sentences.
"""

import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from statistics import mean

from answers import rouge_l
from documents import make_parser, read_documents
from report import print_table

import kvpack
from kvpack.compact.building import split_into_parts, unfinished_pack
from kvpack.compact.settings import make_settings
from kvpack.engines.transformers.identity import identify
from kvpack.format.document import source_of
from kvpack.machine import hub_snapshots
from kvpack.search.wording import summary_subject
from kvpack.search.words import rank_sentences, sentence_spans, split_sentences, words_of

NEAR = 3  # An answer on what follows an event is right if it retells one of so many sentences.


def with_window(name: str, window: int, folder: Path) -> str:
    """The same model with a shorter window, in this folder."""
    for file in (Path(name) if Path(name).is_dir() else next(hub_snapshots(name, None))).iterdir():
        if file.name == "config.json":
            (folder / file.name).write_text(
                json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": window})
            )
        else:
            (folder / file.name).symlink_to(file.resolve())
    return str(folder)


def text_pack(model, tokenizer, text: str) -> kvpack.Pack:
    """A pack without slots, whose parts are read as text."""
    document, settings = kvpack.Document(text), make_settings()
    parts = split_into_parts(model.config, tokenizer, document, settings)
    return kvpack.Pack(unfinished_pack(identify(model, tokenizer), document, parts, source_of(document), settings, {}))


def place_of(text: str, told: str) -> int:
    """The number of the story's sentence that matches best, or -1."""
    ranked = rank_sentences(text, words_of(told))
    return sentence_spans(text).index(ranked[0][:2]) if ranked else -1


def in_order(text: str, summary: str) -> float:
    """The share of the pairs of a summary's sentences that stand as in the story. Chance is a half."""
    places = [place for each in split_sentences(summary) if (place := place_of(text, each)) >= 0]
    return mean([0.5 if a == b else a < b for a, b in combinations(places, 2)] or [0.5])


def order_questions(text: str, count: int) -> Iterator[tuple[str, str, list[str]]]:
    """Each with its kind, and its events in the story's order."""
    rng, sentences = random.Random(0), [" ".join(each.split()) for each in split_sentences(text)]
    events = [each.rstrip(".") for each in sentences[:-NEAR] if 6 <= len(words_of(each)) <= 12 and '"' not in each]
    for number in range(count):
        yield "after", f'What happened after "{(event := rng.choice(events))}"?', [event]
        pair = sorted(rng.sample(events, 2), key=events.index)
        yield "first", 'Which happened first: "{}" or "{}"?'.format(*pair[:: 1 if number % 2 else -1]), pair


def is_right(text: str, kind: str, events: list[str], answer: str) -> bool:
    said = words_of(answer)
    if kind == "after":  # The words that only repeat the question are left out.
        new = " ".join(word for word in answer.split() if not set(words_of(word)) & set(words_of(events[0])))
        return 0 < place_of(text, new) - place_of(text, events[0]) <= NEAR
    first, second = (set(words_of(each)) for each in events)
    return next((word in first for word in said if word in first ^ second), False)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--questions", type=int, default=8, help="Of each kind on order, for each story.")
    parser.add_argument("--effort", help="Build the parts' slots with this effort. Default: read the parts as text.")
    arguments = parser.parse_args()
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        loading = {"device": arguments.device, "dtype": arguments.dtype}
        whole = kvpack.load_model(arguments.model, **loading)
        short = kvpack.load_model(with_window(arguments.model, arguments.window, Path(folder)), **loading)
        for story in read_documents(arguments):
            text = story.text
            cut = kvpack.build(*short, text, effort=arguments.effort) if arguments.effort else text_pack(*short, text)
            exact = kvpack.build(*whole, text, ratio=1, effort="fast")
            ways = {"Whole": (exact, True), "Cut": (cut, True)}
            ways |= {f"{way}, no focus": (pack, False) for way, (pack, _) in ways.items()}
            for way, (pack, focus) in ways.items():
                session, own = kvpack.Session(pack, device=arguments.device), scores[way]
                made = list(order_questions(text, arguments.questions))
                answers = session.ask_many([each.question for each in story.questions], focus=focus)
                for question, answer in zip(story.questions, answers, strict=True):
                    own["ROUGE-L"].append(rouge_l(answer.text, question.answers))
                    if summary_subject(question.question) == "":
                        own["Summaries' ROUGE-L"].append(own["ROUGE-L"][-1])
                        own["Summaries in order"].append(in_order(text, answer.text))
                        print(f"{story.id}, {way}: {answer.text!r}", flush=True)
                answers = session.ask_many([each[1] for each in made], focus=focus, max_new_tokens=48) if made else []
                for (kind, _, events), answer in zip(made, answers, strict=True):
                    own[f'"{kind.title()}" right'].append(is_right(text, kind, events, answer.text))
    columns = list(scores["Cut"])
    header = ["Story", *(f"{column} ({len(scores['Cut'][column])})" for column in columns)]
    print_table(header, ([way, *(f"{mean(own[each]):.1%}" for each in columns)] for way, own in scores.items()))


if __name__ == "__main__":
    main()
