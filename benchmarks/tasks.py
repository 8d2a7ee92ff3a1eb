"""Write the documents whose questions an average would hide, as JSON Lines for fidelity.py.

Facts are planted in the given stories. The log, the table and the source code are made up from a seed.
"""

import random
import re
import sys

import msgspec
from documents import Document, TaskQuestion, make_parser, read_documents

THINGS = (
    *("cellar", "granary", "chapel", "stable", "tower", "orchard", "library", "kitchen", "armoury", "bakery"),
    *("harbour", "vineyard", "treasury", "brewery", "quarry", "market", "forge", "dairy", "prison", "lighthouse"),
)
ANIMALS = (
    *("falcon", "donkey", "parrot", "badger", "otter", "tortoise", "squirrel", "heron", "ferret", "peacock"),
    *("beaver", "pigeon", "lizard", "rabbit", "camel"),
)
CITIES = ("Lisbon", "Oslo", "Nairobi", "Lima", "Hanoi", "Quito", "Dublin", "Perth", "Tunis", "Riga", "Osaka", "Porto")
# None of these is worded like the requests for a summary that every build uses as probes.
SUMMARIES = (
    "Give me a short summary of the whole text.",
    "Retell the story in three sentences.",
    "What are the main events, from beginning to end?",
    "Summarise this document for a child.",
)
NUM_LOOKUPS = 20


def made_up_name(rng: random.Random) -> str:
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)).title()


def planted_story(story: Document, rng: random.Random) -> Document:
    facts, questions = [], []  # A fact is where it goes, from 0 to 1, and its sentence.
    for index, thing in enumerate(rng.sample(THINGS, 10)):
        code = str(rng.randrange(100_000, 1_000_000))
        facts.append(((index + rng.random()) / 10, f"The secret code of the {thing} is {code}."))
        questions.append(TaskQuestion(f"What is the secret code of the {thing}?", (code,), task="planted"))
    animals = rng.sample(ANIMALS, 15)
    for index, animal in enumerate(animals[:10]):
        name = made_up_name(rng)
        facts.append(((index + rng.random()) / 10, f"The pet {animal} was named {name}."))
        questions.append(TaskQuestion(f"What was the name of the pet {animal}?", (name,), task="planted"))
    for animal, city in zip(animals[10:], rng.sample(CITIES, 5), strict=True):
        name = made_up_name(rng)
        facts.append((rng.random() / 3, f"The golden {animal} belongs to {name}."))
        facts.append((1 - rng.random() / 3, f"{name} lives in the city of {city}."))
        questions.append(
            TaskQuestion(f"In which city does the owner of the golden {animal} live?", (city,), task="two facts")
        )
    questions += [TaskQuestion(question, task="summary") for question in SUMMARIES]
    sentences = re.split(r"(?<=\.)(?=\s)", story.text)
    for place, fact in facts:
        sentences[int(place * (len(sentences) - 1))] += f" {fact}"
    return Document(f"planted-{story.id}", "".join(sentences), questions)


def lookups(task: str, heading: str, rows: list[tuple[str, str, str]], rng: random.Random) -> Document:
    """A row is its text, a question on it and the answer."""
    questions = [TaskQuestion(question, (answer,), task=task) for _, question, answer in rng.sample(rows, NUM_LOOKUPS)]
    return Document(task, "\n".join([heading, *(text for text, _, _ in rows)]), questions)


def log(rng: random.Random) -> Document:
    rows = []
    for second in range(50):
        job, worker, time = made_up_name(rng).lower(), rng.randrange(1, 9), str(rng.randrange(100, 1000))
        line = f"09:14:{second:02} INFO worker-{worker} job {job} finished in {time} ms"
        rows.append((line, f"In how many ms did job {job} finish?", time))
    return lookups("log", "Scheduler log", rows, rng)


def table(rng: random.Random) -> Document:
    rows = []
    for _ in range(70):
        name, extension = made_up_name(rng), str(rng.randrange(1000, 10_000))
        line = f"| {name} | {extension} | {rng.choice(CITIES)} | {rng.choice(THINGS)} |"
        rows.append((line, f"What is the phone extension of {name}?", extension))
    return lookups("table", "| Name | Phone extension | City | Workplace |\n|---|---|---|---|", rows, rng)


def source_code(rng: random.Random) -> Document:
    rows = []
    for thing in THINGS:
        for verb in rng.sample(("open", "close", "inspect", "repair", "list"), 2):
            timeout = str(rng.randrange(100, 1000))
            text = f'\n\ndef {verb}_{thing}(client, timeout={timeout}):\n    return client.{verb}("{thing}", timeout)'
            rows.append((text, f"What is the default timeout of {verb}_{thing}?", timeout))
    return lookups("code", '"""Calls to the estate service."""', rows, rng)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    documents = [log(rng), table(rng), source_code(rng)]
    documents += [planted_story(story, rng) for story in read_documents(arguments)]
    sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(documents))


if __name__ == "__main__":
    main()
