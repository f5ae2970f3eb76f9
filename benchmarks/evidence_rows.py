"""The rows behind the published tables. Nothing was tuned on these texts."""

import json
import random
from pathlib import Path

from kvdemo.schema.rows import Row

ARTICLES = (
    "Genghis_Khan Pharmacy Immune_system Civil_disobedience Construction Private_school Harvard_University "
    "Jacksonville,_Florida Economic_inequality Doctor_Who"
).split()
RETOLD = "old-dschang black-arts the-flower-queens-daughter".split()
STORIES = ["the-enchanted-deer", *RETOLD, "helge-hal-in-blue-hill", "bamboo-cutter-moon-child"]
REPLY, LONG_REPLY = 16, 400

_LOCKS = "boathouse cellar granary armoury pantry stable library tower chapel dairy attic forge vault laundry".split()
_PETS = "donkey raven goat falcon otter badger parrot tortoise ferret peacock hedgehog camel beaver pigeon".split()
_WORKS = "bridge windmill lighthouse harbour fountain school bakery brewery theatre museum canal prison inn dam".split()
_NAMES = (
    "Barnaby Clementine Ignatius Matilda Percival Rosalind Thaddeus Winifred Leopold Cordelia Horace Beatrix Oswald "
    "Philippa"
).split()
_MONTHS = "January February March April May June July August September October November December".split()


def _read(path: Path, titles: list[str]) -> dict[str, tuple[str, list[Row]]]:
    """Each title's whole text and its questions, from a file in SQuAD's layout."""
    articles = {article["title"]: article["paragraphs"] for article in json.loads(path.read_text("utf-8"))["data"]}
    return {
        title: (
            "\n\n".join(paragraph["context"] for paragraph in articles[title]),
            [
                {"question": asked["question"], "answer": asked["answers"][0]["text"]}
                for paragraph in articles[title]
                for asked in paragraph["qas"]
            ],
        )
        for title in titles
    }


def _asked(text: str, questions: list[Row], count: int) -> list[Row]:
    """So many of the questions, evenly spread. The forced start keeps a reply from wandering."""
    chosen = sorted({(2 * number + 1) * len(questions) // (2 * count) for number in range(count)})
    return [{"context": text, **questions[at], "answer_prefix": "Answer:", "max_new_tokens": REPLY} for at in chosen]


def articles(xquad: Path, count: int, titles: list[str] = ARTICLES) -> list[Row]:
    return [row for text, questions in _read(xquad, titles).values() for row in _asked(text, questions, count)]


def _facts(draw: random.Random) -> list[Row]:
    def date() -> str:
        return f"{draw.randint(1, 28)} {draw.choice(_MONTHS)} {draw.randint(1500, 1899)}"

    facts = [
        *(
            (f"What is the code for the {lock}?", f"The code for the {lock} is", draw.randint(1000, 9999), 6)
            for lock in _LOCKS
        ),
        *(
            (f"What is the name of the pet {pet}?", f"The name of the pet {pet} is", name, 5)
            for pet, name in zip(_PETS, draw.sample(_NAMES, len(_NAMES)), strict=True)
        ),
        *((f"When was the new {work} opened?", f"The new {work} was opened on", date(), 11) for work in _WORKS),
    ]
    columns = "question", "answer_prefix", "answer", "max_new_tokens"
    return [dict(zip(columns, map(str, fact), strict=True)) for fact in draw.sample(facts, len(facts))]


def _planted(text: str, facts: list[Row]) -> str:
    sentences = text.split(". ")
    for number, fact in reversed(list(enumerate(facts))):
        place = (2 * number + 1) * text.count(". ") // (2 * len(facts))
        sentences.insert(place, f"{fact['answer_prefix']} {fact['answer']}")
    return ". ".join(sentences)


def stories(fairytales: Path, count: int, every: int, titles: list[str] = STORIES) -> dict[str, list[Row]]:
    """The rows of three tables: `count` of a story's own questions, one in `every` of its 42 facts, and a retelling.

    The tables share their texts, so that each text is compressed once.
    """
    rows: dict[str, list[Row]] = {"stories": [], "facts": [], "answers": []}
    for title, (text, questions) in _read(fairytales, titles).items():
        facts = _facts(random.Random(title))
        text = _planted(text, facts)
        rows["facts"] += [{"context": text, **fact} for fact in facts[::every]]
        rows["stories"] += _asked(text, questions, count)
        if title in RETOLD:
            retell = {"question": "Retell the whole story in detail.", "answer_prefix": "Once upon a time,"}
            rows["answers"].append({"context": text, **retell, "max_new_tokens": LONG_REPLY})
    return rows


def behind_a_system_prompt(xquad: Path, count: int) -> tuple[str, list[Row]]:
    """A system prompt of 42 facts, and two articles. Each gets `count` of its questions, and as many facts."""
    facts, rows = _facts(random.Random("system")), []
    for number, (text, questions) in enumerate(_read(xquad, ARTICLES[:2]).values()):
        on_facts = facts[number :: len(facts) // count][:count]
        rows += _asked(text, questions, count) + [{"context": text, **fact} for fact in on_facts]
    sentences = [f"{fact['answer_prefix']} {fact['answer']}." for fact in facts]
    return "\n".join(["You answer the questions of a castle's staff. You know these facts:", *sentences]), rows
