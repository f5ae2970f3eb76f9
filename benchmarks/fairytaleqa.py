"""Puts the long stories of FairytaleQA into SQuAD's layout, with their explicit, local questions.

python benchmarks/fairytaleqa.py CLONE OUT.json, for a clone of https://github.com/uci-soe/FairytaleQAData at a24ddc1.
"""

import csv
import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

SHORTEST, LONGEST = 2000, 7700  # in SmolLM2's tokens


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def article(root: Path, split: str, title: str) -> dict[str, Any]:
    sections = rows(root / "section-stories" / split / f"{title}-story.csv")
    questions = [
        {"question": row["question"].strip(), "answers": [{"text": row["answer1"].strip()}]}
        for row in rows(root / "questions" / split / f"{title}-questions.csv")
        if (row["local-or-sum"], row["ex-or-im1"]) == ("local", "explicit")
    ]
    text = "\n\n".join(" ".join(section["text"].split()) for section in sections)
    return {"title": title, "paragraphs": [{"context": text, "qas": questions}]}


def main(clone: str, out: str) -> None:
    root, tokenizer = (
        Path(clone, "data-by-train-split"),
        Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
    articles = [
        article(root, split, path.name.removesuffix("-story.csv"))
        for split in ("test", "val")
        for path in sorted((root / "section-stories" / split).glob("*-story.csv"))
    ]
    chosen = [one for one in articles if SHORTEST <= len(tokenizer.encode(one["paragraphs"][0]["context"])) <= LONGEST]
    Path(out).write_text(json.dumps({"data": chosen}), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
