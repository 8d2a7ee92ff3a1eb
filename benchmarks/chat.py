"""Recall of facts from a long conversation's first turns: with the full cache, compacted, and with old turns dropped.

The user states made-up facts, and then quizzes the assistant on a document, a few sentences at a time. With smaller
talk in between, the small model recalls nothing even from its full cache. Every way gets the same exchanges, and each
fact is asked for on its own at the end.
"""

import copy
import random
import re
from collections import Counter
from collections.abc import Iterator

from documents import make_parser, print_conditions, read_documents

import kvpack

NOTICE = "Notes for the reading club. We meet on Tuesdays in the back room, and take turns to read a story aloud."
NUMBERS = ("locker code", "bus line", "room number", "membership number", "door code", "flight number")
NAMES = ("dog", "dentist", "sister", "boat", "neighbour", "piano teacher")
SYLLABLES = ("bar", "del", "fen", "gor", "lin", "mar", "nor", "pel", "ros", "tam", "vin", "zor")
ANSWER_TOKENS = 20
UNLIMITED = 10**9


def facts(rng: random.Random) -> list[tuple[str, kvpack.Question]]:
    values = {what: str(rng.randrange(100, 10_000)) for what in NUMBERS}
    values |= {f"{whose}'s name": "".join(rng.sample(SYLLABLES, 2)).title() for whose in NAMES}
    told = [
        (f"My {what} is {value}.", kvpack.Question(f"What is my {what}?", [value])) for what, value in values.items()
    ]
    return rng.sample(told, len(told))


def readings(text: str) -> Iterator[tuple[str, str]]:
    sentences = re.split(r"(?<=[.!?])\s+", text)
    while True:
        for start in range(0, len(sentences) - 4, 4):
            part = sentences[start : start + 4]
            yield f"Here is the next part: {' '.join(part)} What is its last sentence?", part[-1]


def ask_aside(chat: kvpack.Chat, question: str) -> str:
    twin = copy.copy(chat)
    twin._max_live_tokens = UNLIMITED  # The twin is thrown away, so compacting it would only take time.
    return twin.ask(question, max_new_tokens=ANSWER_TOKENS).text


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--max-live-tokens", type=int, default=1000)
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    pack, totals = kvpack.build(model, tokenizer, NOTICE, ratio=1), Counter[str]()
    for document in read_documents(arguments):
        rng = random.Random(document.id)
        told, filler = facts(rng), readings(document.text)
        exchanges = [(statement, statement.replace("My", "Noted: your")) for statement, _ in told]
        chats = {
            way: kvpack.Session(pack, model, tokenizer).chat(focus=False, max_live_tokens=UNLIMITED)
            for way in ("full", "dropped")
        }
        chats["compacted"] = kvpack.Session(pack, model, tokenizer).chat(
            focus=False, max_live_tokens=arguments.max_live_tokens
        )
        lengths, most_live = [0], 0
        while lengths[-1] < arguments.tokens:
            if len(lengths) > len(exchanges):
                exchanges.append(next(filler))
            for way in ("full", "compacted"):
                chats[way].add(*exchanges[len(lengths) - 1])
            lengths.append(chats["full"].num_tokens)
            most_live = max(most_live, chats["compacted"].num_live_tokens)
        for exchange, start in zip(exchanges, lengths, strict=False):
            if lengths[-1] - start <= arguments.max_live_tokens:
                chats["dropped"].add(*exchange)
        recalled = {
            way: sum(bool(question.is_answered_by(ask_aside(chat, question.question))) for _, question in told)
            for way, chat in chats.items()
        }
        share = chats["compacted"].num_slots / chats["full"].num_slots
        print(
            f"{document.id}: {lengths[-1]:,} tokens, at most {most_live:,} live, {share:.0%} of the slots; {recalled}",
            flush=True,
        )
        totals.update(recalled | {"facts": len(told)})
    print(f"In all: {dict(totals)}")


if __name__ == "__main__":
    main()
